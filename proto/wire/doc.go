// Package wire holds the types generated from proto/idl. Its subpackages hold the Kitex stubs.
package wire
