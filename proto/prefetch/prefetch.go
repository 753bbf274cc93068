// Package prefetch asks the processor for memory before it is needed, so that several misses of its cache take
// the time of one. It is only ever a hint: no address is read, and a wrong one does no harm.
//
// It asks for the right to write as well. Otherwise a store to memory that another core has read would still wait.
package prefetch

import "unsafe"

// Address is a place in memory. It does not keep that memory alive.
type Address uintptr

// End returns the address after the last byte of b.
func End(b []byte) Address { return Address(unsafe.Pointer(unsafe.SliceData(b))) + Address(len(b)) }

// Fetch asks for size bytes from a.
func (a Address) Fetch(size int) { lines(a, size) }

// Bytes asks for b.
func Bytes(b []byte) { lines(End(b[:0]), len(b)) }

// Room asks for size bytes that begin skip bytes after the end of b, as far as they are within its capacity.
func Room(b []byte, skip, size int) { lines(End(b)+Address(skip), min(size, cap(b)-len(b)-skip)) }

// Value asks for what p points to, if anything.
func Value[T any](p *T) {
	if p != nil {
		lines(Address(unsafe.Pointer(p)), int(unsafe.Sizeof(*p)))
	}
}

// Start asks for the beginning of what p points to.
func Start[T any](p *T) { lines(Address(unsafe.Pointer(p)), 64) }
