package consumer

import (
	"context"
	"math/bits"
	"sync"
	"time"
	"weak"

	"github.com/perigeemq/perigee/proto/rpc"
)

// This file makes replies cheap whose memory belongs to the garbage collector, as it does unless ReuseMemory
// is set.

const (
	// headroomBytes is the size of a headroom, unless Prefetch is less. Beyond it, touching new pages costs
	// more than the collections that are saved.
	headroomBytes = 32 << 20
	// headroomRate is how many bytes of replies between two sweeps call for a headroom.
	headroomRate = 8 << 20
)

// headroom is memory that is never touched. The collector runs when the heap has doubled, which in a small
// program would be after every few replies. It counts this as heap, and so runs that much less often.
type headroom struct{ unused []byte }

// sharedHeadroom serves the whole process, for as long as any replyMeter holds it.
var sharedHeadroom struct {
	sync.Mutex
	weak.Pointer[headroom]
}

func holdHeadroom(prefetch int) *headroom {
	size := 1 << (bits.Len(uint(min(prefetch, headroomBytes))) - 1)
	sharedHeadroom.Lock()
	defer sharedHeadroom.Unlock()
	h := sharedHeadroom.Value()
	if h == nil || cap(h.unused) < size {
		h = &headroom{rpc.GetBuffer(size)}
		sharedHeadroom.Pointer = weak.Make(h)
	}
	return h
}

// replyMeter holds the headroom for as long as one link's replies come fast.
type replyMeter struct {
	// received counts their bytes since the last sweep.
	received int
	headroom *headroom
}

func (m *replyMeter) note(size, prefetch int) {
	if m.received += size; m.headroom == nil && m.received >= headroomRate {
		m.headroom = holdHeadroom(prefetch)
	}
}

// sweep gives up the headroom if replies have been few, and begins the next count.
func (m *replyMeter) sweep() {
	if m.received < headroomRate {
		m.headroom = nil
	}
	m.received = 0
}

// fillsBlock reports whether a reply of size bytes is worth keeping in the memory that it was read into,
// whose size is a power of two. Any other is copied to memory of its own size.
func fillsBlock(size int) bool {
	return size >= pullBytes/4 && size > 1<<bits.Len(uint(size-1))/10*7
}

// Intake makes a Link's replies cheap for the garbage collector, as a session does for its own. It needs the lock.
type Intake struct {
	keepsBlock bool
	meter      replyMeter
	sweepAt    time.Duration
}

// Context returns ctx as the next read is to have it.
func (i *Intake) Context(ctx context.Context) context.Context {
	if i.keepsBlock {
		return rpc.Borrow(ctx, new(rpc.Loan)) // never returned, so it is the garbage collector's
	}
	return ctx
}

// Note takes the size of a reply's batches.
func (i *Intake) Note(size, prefetch int) {
	i.Sweep()
	i.keepsBlock = fillsBlock(size)
	i.meter.note(size, prefetch)
}

// Sweep gives up the headroom once replies have become few.
func (i *Intake) Sweep() {
	if now := now(); now >= i.sweepAt {
		i.meter.sweep()
		i.sweepAt = now + briefWait
	}
}
