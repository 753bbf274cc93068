package rpc

import (
	"net"

	"golang.org/x/sys/unix"
)

// limitUnsent keeps the kernel from taking megabytes of replies for a peer that reads none. They would be
// outside the budget, and thousands of such peers would use up the memory that all sockets share.
func limitUnsent(conn net.Conn) {
	socket, ok := conn.(*net.TCPConn)
	if !ok {
		return
	}
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a failure leaves the kernel's default
			_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, 256<<10)
		})
	}
}
