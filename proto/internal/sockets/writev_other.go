//go:build unix && !linux

package sockets

import "golang.org/x/sys/unix"

func writev(fd int, pieces [][]byte) (int, error) {
	return unix.SendmsgBuffers(fd, pieces, nil, nil, 0)
}
