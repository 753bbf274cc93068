// Package prefetch asks the processor for memory before it is needed, so that several misses of its cache take
// the time of one. It is only ever a hint: no address is read, and a wrong one does no harm.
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

// Value asks for what p points to, if anything.
func Value[T any](p *T) {
	if p != nil {
		lines(Address(unsafe.Pointer(p)), int(unsafe.Sizeof(*p)))
	}
}

// Start asks for the beginning of what p points to.
func Start[T any](p *T) { lines(Address(unsafe.Pointer(p)), 64) }
