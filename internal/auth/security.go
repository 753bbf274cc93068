// Package auth is a server's certificates, its users and their rights.
package auth

// Security is a server's certificates and users, kept current with their files.
type Security struct{}
