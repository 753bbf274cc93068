//go:build unix

// Package sockets has the system calls that both ends of a connection make on a descriptor that netpoll watches.
package sockets

import (
	"errors"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// maxPieces is the most that one writev takes.
const maxPieces = 1024

// Take moves a socket out of Go's poller, which would otherwise wake for every packet too. It closes socket
// whatever happens. The descriptor keeps the socket's options, and does not block.
func Take(socket *net.TCPConn) (fd int, err error) {
	defer socket.Close()
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, err
	}
	// Netpoll never closes the descriptors 0 to 2.
	failure := raw.Control(func(original uintptr) { fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 3) })
	return fd, errors.Join(failure, os.NewSyscallError("fcntl", err))
}

// Send writes as much of pieces as the socket has room for, and returns the rest. It changes the slice, and not
// the bytes. Only the kernel reads those, so memory that faults is an error here.
func Send(fd int, pieces [][]byte) (rest [][]byte, err error) {
	for pieces = Skip(pieces, 0); len(pieces) > 0; {
		n, err := writev(fd, pieces[:min(len(pieces), maxPieces)])
		switch {
		case err == nil:
			pieces = Skip(pieces, n)
		case errors.Is(err, unix.EAGAIN):
			return pieces, nil
		case !errors.Is(err, unix.EINTR):
			return pieces, os.NewSyscallError("writev", err)
		}
	}
	return nil, nil
}

// Skip drops n bytes from the front of pieces, and any empty pieces that follow.
func Skip(pieces [][]byte, n int) [][]byte {
	for len(pieces) > 0 && n >= len(pieces[0]) {
		n -= len(pieces[0])
		pieces = pieces[1:]
	}
	if n > 0 {
		pieces[0] = pieces[0][n:]
	}
	return pieces
}
