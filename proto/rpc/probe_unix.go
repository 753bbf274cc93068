//go:build unix

package rpc

import (
	"errors"
	"net"
	"syscall"
)

// stillOpen reports whether an idle connection has heard nothing from its peer, not even a close.
// It serves under TLS too: what a server sends after the handshake is read along with the first reply.
func stillOpen(c *net.TCPConn) bool {
	raw, err := c.SyscallConn()
	if err != nil {
		return false
	}
	var peekErr error
	err = raw.Control(func(fd uintptr) {
		var b [1]byte
		_, _, peekErr = syscall.Recvfrom(int(fd), b[:], syscall.MSG_PEEK)
	})
	return err == nil && errors.Is(peekErr, syscall.EAGAIN)
}
