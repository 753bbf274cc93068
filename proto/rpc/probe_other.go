//go:build !unix

package rpc

import "net"

// stillOpen cannot tell here. A call on a closed connection fails, and is retried like any other.
func stillOpen(*net.TCPConn) bool { return true }
