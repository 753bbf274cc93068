package host

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// KeepBacked makes size bytes of this machine's free memory as quick to use as on a physical one, until
// release is called.
//
// A virtual machine may hand each free block of 2 MiB back to its host within seconds, and then pays for a
// fault in the host when it next uses one. That can be several times all else that a write into the page
// cache costs, and whether a run pays depends on how long ago the last one's files were deleted. So the memory
// is used once and freed, but for one page in each MiB: no such block is then free, and the kernel gives out
// the smaller pieces first.
func KeepBacked(size int64) (release func(), err error) {
	const piece = 1 << 20
	memory, err := unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // fails only on a kernel that has none
	err = unix.Madvise(memory, unix.MADV_POPULATE_WRITE)
	for rest := memory; len(rest) >= piece && err == nil; rest = rest[piece:] {
		err = unix.Madvise(rest[os.Getpagesize():piece], unix.MADV_DONTNEED)
	}
	if err != nil {
		return nil, errors.Join(err, unix.Munmap(memory))
	}
	return func() { _ = unix.Munmap(memory) }, nil
}
