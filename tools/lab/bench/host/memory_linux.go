package host

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Touch uses size bytes of free memory and frees them, so that for some seconds they are as quick to use as on a
// physical machine.
//
// A virtual machine may hand each free block of 2 MiB back to its host, and then pays for a fault in the host
// when it next uses one. That can be several times all else that a write into the page cache costs, and whether
// a run pays depends on how long ago the last one's files were deleted. The kernel gives out what was freed last.
func Touch(size int64) error {
	release, err := Hold(size)
	if err != nil {
		return err
	}
	return release()
}

// Hold uses size bytes of free memory until release is called, which keeps a virtual machine from handing them back
// to its host. While it does that, everything on it stalls for tens of milliseconds at a time.
func Hold(size int64) (release func() error, err error) {
	// Small pages come from the scraps between blocks first, which huge ones never reach.
	const small = 128 << 20
	memory, err := unix.Mmap(-1, 0, int(small+size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	// These fail only on a kernel that has no huge pages.
	_, _ = unix.Madvise(memory[:small], unix.MADV_NOHUGEPAGE), unix.Madvise(memory[small:], unix.MADV_HUGEPAGE)
	if err := unix.Madvise(memory, unix.MADV_POPULATE_WRITE); err != nil {
		return nil, errors.Join(err, unix.Munmap(memory))
	}
	return func() error { return unix.Munmap(memory) }, nil
}
