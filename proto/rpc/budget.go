package rpc

import (
	"context"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

const (
	// smallFrame is the most that a request or a reply may have without asking the budget. A connection
	// carries one call at a time, so Limits.Connections bounds these, and nothing can starve them.
	smallFrame = 4 << 10
	// maxMethod bounds a method's name.
	maxMethod     = 128
	unknownMethod = "unknown"
)

// budget divides Limits.BytesInFlight, so that no one kind of traffic can take all of it.
type budget struct {
	// requests and replies are for proven connections: those that have seen a large call through promptly,
	// served or refused, and have returned the latest reply's receipt. A peer that only stalls, or never
	// reads, gets no further than newcomers, and so holds up none of them.
	requests, replies, newcomers *share
	// polls is for requests that wait for news, which may take far longer than serving one does.
	polls   *share
	methods map[string]*method
	unknown *method
	held    atomic.Int64
}

// method has a share of its own, so that a flood of sends leaves room for a large heartbeat.
type method struct {
	name string
	own  *share
}

func newBudget(total int64, methods []string) *budget {
	b := &budget{methods: make(map[string]*method)}
	eighth := max(total/8, 1)
	b.requests, b.replies, b.newcomers = b.newShare(3*eighth-eighth/2), b.newShare(2*eighth), b.newShare(2*eighth)
	b.polls = b.newShare(eighth / 2)
	b.unknown = &method{unknownMethod, b.newShare(0)}
	for _, name := range methods {
		b.methods[name] = &method{name, b.newShare(eighth / int64(len(methods)))}
	}
	return b
}

// share is a part of the budget. Those who wait for it are served in order.
type share struct {
	size    int64
	room    *semaphore.Weighted
	held    *atomic.Int64 // of the whole budget
	waiting atomic.Int32
	refused atomic.Pointer[time.Time]
}

func (b *budget) newShare(size int64) *share {
	return &share{size: size, room: semaphore.NewWeighted(size), held: &b.held}
}

// holding is bytes taken from a share.
type holding struct {
	from *share
	n    int64
}

func (h holding) release() {
	h.from.held.Add(-h.n)
	h.from.room.Release(h.n)
}

func (s *share) try(n int64) (holding, bool) {
	if n > s.size || !s.room.TryAcquire(n) {
		return holding{}, false
	}
	s.held.Add(n)
	return holding{s, n}, true
}

// take waits up to patience for n bytes. A frame larger than the whole share gets it when nobody else has any.
func (s *share) take(ctx context.Context, n int64, patience time.Duration) (holding, bool) {
	n = min(n, s.size)
	if h, ok := s.try(n); ok {
		return h, true
	}
	s.waiting.Add(1)
	defer s.waiting.Add(-1)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if s.room.Acquire(ctx, n) != nil {
		s.refused.Store(new(time.Now()))
		return holding{}, false
	}
	s.held.Add(n)
	return holding{s, n}, true
}

// wanted reports whether a call is waiting for the share, or has just been refused it.
func (s *share) wanted(now time.Time) bool {
	refused := s.refused.Load()
	return s.waiting.Load() > 0 || refused != nil && now.Sub(*refused) < 4*sweepEvery
}
