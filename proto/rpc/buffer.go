package rpc

import (
	"math/bits"
	"sync"

	"github.com/bytedance/gopkg/lang/dirtmake"
)

const (
	minBufferShift = 9
	maxBufferShift = 25
)

// buffers has a pool for each power of two.
var buffers [maxBufferShift + 1]sync.Pool

// GetBuffer returns an empty slice with room for size bytes, from a pool. Its spare room is not zeroed.
func GetBuffer(size int) []byte {
	shift := bufferShift(size)
	if shift > maxBufferShift {
		return dirtmake.Bytes(0, size)
	}
	if b, ok := buffers[shift].Get().(*[]byte); ok {
		return *b
	}
	return dirtmake.Bytes(0, 1<<shift)
}

// PutBuffer gives b to the pool. Nothing may refer to it afterwards. Not putting a buffer back is harmless.
func PutBuffer(b []byte) {
	shift := bits.Len(uint(cap(b))) - 1
	if shift >= minBufferShift && shift <= maxBufferShift {
		b = b[:0]
		buffers[shift].Put(&b)
	}
}

// bufferShift returns the power of two that GetBuffer rounds size up to.
func bufferShift(size int) int { return max(bits.Len(uint(max(size, 1)-1)), minBufferShift) }
