package producer

import "time"

// This file is the batching policy. A request costs both ends as much as tens of kilobytes, and a batch about as
// much as one, so what is sent at once and what gathers is a trade between one message's wait and everyone's rate.

const (
	// promptRequests are in flight before any message waits, and one more for each promptStep of a round trip.
	// The trip is the quickest of late, so that load, which slows it, does not make requests smaller still.
	promptRequests = 2
	promptStep     = 500 * time.Microsecond

	// worthOwnRequest is how many bytes must wait before a request starts beside those.
	worthOwnRequest = 256 << 10
	// worthOwnBatch is how large their batches must be on average. Smaller ones, as with thousands of active
	// queues, go on filling until they are gatherPatience old or the buffer is nearly full.
	worthOwnBatch  = 8 << 10
	gatherPatience = 2 * tick
)

// roundTrips remembers the quickest of the recent calls on a link.
type roundTrips struct {
	// quickest is of the present tick, and before of the last one that had a call. Zero means none.
	quickest, before time.Duration
}

func (r *roundTrips) note(took time.Duration) {
	if r.quickest == 0 || took < r.quickest {
		r.quickest = took
	}
}

func (r *roundTrips) turn() {
	if r.quickest != 0 {
		*r = roundTrips{before: r.quickest}
	}
}

// deserves reports whether what is ready on l should go now, beside so many requests in flight.
func (p *Producer) deserves(l *link, inFlight int) bool {
	switch {
	case l.firstReady == nil:
		return false
	case inFlight == 0:
		return true
	case l.readyBytes < worthOwnRequest:
		return inFlight < promptRequests+int(l.trips.before/promptStep)
	}
	return l.readyBytes >= l.readyQueues*worthOwnBatch || p.buffered >= p.config.BufferBytes/8*7 ||
		p.tickMs-l.firstReady.listedMs >= gatherPatience.Milliseconds()
}

// wantsSender reports whether one more request should start.
func (p *Producer) wantsSender(l *link) bool {
	return (l.senders == 0 || l.hasSeat(&p.config)) && p.deserves(l, l.senders)
}

func (l *link) hasSeat(config *Config) bool {
	return l.senders < config.MaxInFlight && !l.starting && !l.avoided && l.session.id != 0
}
