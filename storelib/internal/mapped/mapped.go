// Package mapped reads files through read-only mappings without ever dying of SIGBUS.
package mapped

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"unsafe"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sys/unix"
)

// ErrFault reports a page that could not be read: it is past the end of the file, or the device failed.
var ErrFault = errors.New("mapped page cannot be read")

// Region is a mapping of the start of a file. It may be longer than the file, which can then grow
// into it, and it outlives the descriptor.
type Region struct{ bytes mmap.MMap }

// Map maps the first length bytes of f.
func Map(f *os.File, length int64) (*Region, error) {
	bytes, err := mmap.MapRegion(f, int(length), mmap.RDONLY, 0, 0)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", f.Name(), err)
	}
	return &Region{bytes}, nil
}

// Len returns the length of the mapping.
func (r *Region) Len() int64 { return int64(len(r.bytes)) }

// Read calls fn with a range of the mapping, which fn must not keep or hand to another goroutine.
// A fault on the mapping ends fn and is returned as ErrFault.
func (r *Region) Read(off, length int64, fn func([]byte) error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch p := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			if p.Addr()-uintptr(unsafe.Pointer(&r.bytes[0])) >= uintptr(len(r.bytes)) {
				panic(p)
			}
			err = ErrFault
		default:
			panic(p)
		}
	}()
	return fn(r.bytes[off : off+length : off+length])
}

// Prefetch asks the kernel for the page that holds file[off], and does not wait for it. file is what Read gave
// for a range that begins at 0.
func Prefetch(file []byte, off int64) {
	_ = unix.Madvise(file[off-off%int64(os.Getpagesize()):off+1], unix.MADV_WILLNEED) // only advice
}

// Release takes the first length bytes out of the process's resident set. They stay in the page
// cache, and can still be read.
func (r *Region) Release(length int64) {
	_ = unix.Madvise(r.bytes[:min(length, r.Len())], unix.MADV_DONTNEED) // only advice
}

// Close unmaps the region. No Read may be running.
func (r *Region) Close() {
	_ = r.bytes.Unmap() // fails only for an address that was never mapped
}
