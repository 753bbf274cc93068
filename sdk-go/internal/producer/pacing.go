package producer

import "time"

// This file is the batching policy. A request costs both ends as much as tens of kilobytes, and a batch about as
// much as one, so what is sent at once and what gathers is a trade between one message's wait and everyone's rate.

const (
	// promptRequests may be in flight however small they are.
	promptRequests = 2
	// promptStep is the share of a round trip for which one more request goes at once. The trip is the quickest
	// of late, so that load, which slows it, does not make requests smaller still.
	promptStep = 2 * time.Millisecond
	// loneBytes in flight are a message or two. Nothing is gained by gathering behind them.
	loneBytes = 1 << 10
	// worthOwnRequest is how many bytes start a request whatever is in flight.
	worthOwnRequest = 256 << 10

	// A producer is flooded while it gets floodMessages a tick, and nobody waits for a result. Behind a request in
	// flight, the next then waits until it is worthOwnRequest and its batches average floodBatch, or it is full.
	floodMessages = 12_500
	floodBatch    = 16 << 10

	// A producer is crowded while it gets crowdMessages a tick for topics of wideTopic queues or more, and nobody
	// waits for a result. Sent at once, every one would pay for a batch. So batches go on filling until they
	// average worthOwnBatch, are gatherPatience old, or the buffer is nearly full.
	crowdMessages  = 2500
	wideTopic      = 1000
	worthOwnBatch  = 8 << 10
	gatherPatience = 3 * tick
)

// crowd tells whether a producer is flooded or crowded.
type crowd struct {
	flooded, crowded bool
	// These are of the present tick.
	messages, wideMessages int
	awaited                bool
}

func (c *crowd) note(t *topic, awaited bool) {
	if c.messages++; awaited {
		c.flooded, c.crowded, c.awaited = false, false, true
	} else if len(t.queues) >= wideTopic {
		c.wideMessages++
	}
}

func (c *crowd) turn() {
	*c = crowd{flooded: c.messages >= floodMessages && !c.awaited, crowded: c.wideMessages >= crowdMessages && !c.awaited}
}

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
	case p.crowd.crowded && len(p.flushes) == 0 && l.readyBytes < l.readyQueues*worthOwnBatch:
		return p.buffered >= p.config.BufferBytes/8*7 || p.tickMs-l.firstReady.listedMs >= gatherPatience.Milliseconds()
	case inFlight <= int(l.trips.before/promptStep):
		return true
	case p.crowd.flooded && len(p.flushes) == 0 && p.buffered < p.config.BufferBytes/2:
		return l.readyBytes >= min(max(worthOwnRequest, l.readyQueues*floodBatch), requestBytes)
	case l.readyBytes >= worthOwnRequest:
		return true
	}
	// Callers that wait for their results settle into two equal groups, and keep both ends busy.
	return inFlight < promptRequests && l.readyBytes+loneBytes >= l.flyingBytes
}

// wantsSender reports whether one more request should start.
func (p *Producer) wantsSender(l *link) bool {
	return (l.senders == 0 || l.mayAddSender(&p.config)) && p.deserves(l, l.senders)
}

func (l *link) mayAddSender(config *Config) bool {
	return l.senders < config.MaxInFlight && !l.starting && l.condition != failing && l.session.id != 0
}
