package host

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Sync returns once the file system that holds dir has nothing left to write.
func Sync(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer f.Close()
	return unix.Syncfs(int(f.Fd()))
}

// DeviceWritten returns how many bytes anyone has written so far to the block device that holds dir. It
// returns ErrNoDevice for a file system without one of its own.
func DeviceWritten(dir string) (int64, error) {
	const sectorsWritten, sector = 6, 512
	var stat unix.Stat_t
	if err := unix.Stat(dir, &stat); err != nil {
		return 0, err
	}
	text, err := os.ReadFile(fmt.Sprintf("/sys/dev/block/%d:%d/stat", unix.Major(stat.Dev), unix.Minor(stat.Dev)))
	fields := strings.Fields(string(text))
	if err != nil || len(fields) <= sectorsWritten {
		return 0, errors.Join(ErrNoDevice, err)
	}
	sectors, err := strconv.ParseInt(fields[sectorsWritten], 10, 64)
	return sectors * sector, err
}

// TimeDisk times the writing of size bytes, in repeats of block, to a new file in dir, until they are on disk.
func TimeDisk(dir string, block []byte, size int64) (time.Duration, error) {
	f, err := os.CreateTemp(dir, "disk")
	if err != nil {
		return 0, err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	fd := int(f.Fd())
	start := time.Now()
	if err := unix.Fallocate(fd, 0, 0, size); err != nil {
		return 0, err
	}
	for at := int64(0); at < size; at += int64(len(block)) {
		n, err := f.Write(block[:min(int64(len(block)), size-at)])
		// Left alone, the disk would idle until the kernel has many dirty pages.
		if err := errors.Join(err, unix.SyncFileRange(fd, at, int64(n), unix.SYNC_FILE_RANGE_WRITE)); err != nil {
			return 0, err
		}
	}
	err = f.Sync()
	return time.Since(start), err
}

// Evict drops a file from the page cache, but for the pages that a process has mapped.
func Evict(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return errors.Join(f.Sync(), unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))
}

// Cached returns how many of a file's first size bytes are in the page cache, by mincore.
func Cached(path string, size int64) (int64, error) {
	f, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	mapping, err := unix.Mmap(int(f.Fd()), 0, int(size), unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return 0, err
	}
	page := os.Getpagesize()
	pages := make([]byte, (len(mapping)+page-1)/page)
	err = mincore(mapping, pages)
	var cached int64
	for _, state := range pages {
		cached += int64(state&1) * int64(page)
	}
	return cached, errors.Join(err, unix.Munmap(mapping))
}

func mincore(mapping, pages []byte) error {
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mapping[0])), uintptr(len(mapping)), uintptr(unsafe.Pointer(&pages[0])))
	if errno != 0 {
		return errno
	}
	return nil
}
