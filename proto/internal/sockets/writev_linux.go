package sockets

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// quickWrite is the most that is written without telling Go's scheduler. Telling it wakes its monitor thread,
// which costs more than such a write.
const quickWrite = 32 << 10

// writev tells the scheduler of any write in several pieces: those may be of a mapping, and wait for the disk.
func writev(fd int, pieces [][]byte) (int, error) {
	if len(pieces) > 1 || len(pieces[0]) > quickWrite {
		return unix.Writev(fd, pieces)
	}
	n, _, errno := unix.RawSyscall(unix.SYS_WRITE, uintptr(fd), uintptr(unsafe.Pointer(&pieces[0][0])), uintptr(len(pieces[0])))
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
