package producer

import (
	"testing"
	"time"
)

func TestWhatDeservesARequest(t *testing.T) {
	const buffer = 32 << 20
	for _, c := range []struct {
		what                            string
		inFlight, flying, ready, queues int
		trip                            time.Duration
		flooded, crowded, flushing      bool
		buffered                        int
		age                             time.Duration
		want                            bool
	}{
		{what: "a lone message", ready: 200, queues: 1, want: true},
		{what: "one behind another", inFlight: 1, flying: 900, ready: 200, queues: 1, want: true},
		{what: "one behind two", inFlight: 2, flying: 400, ready: 200, queues: 1},
		{what: "one behind two, far away", inFlight: 2, flying: 400, ready: 200, queues: 1, trip: 10 * time.Millisecond, want: true},
		{what: "a few callers behind many", inFlight: 1, flying: 20 << 10, ready: 4 << 10, queues: 1},
		{what: "as many callers as are in flight", inFlight: 1, flying: 20 << 10, ready: 20 << 10, queues: 1, want: true},
		{what: "bulk", inFlight: 5, flying: 5 << 20, ready: 512 << 10, queues: 1, want: true},
		{what: "the end of a flood", ready: 200, queues: 1, flooded: true, want: true},
		{what: "a flood of small batches", inFlight: 1, ready: 512 << 10, queues: 64, flooded: true},
		{what: "a flood of large ones", inFlight: 1, ready: 512 << 10, queues: 8, flooded: true, want: true},
		{what: "a flood that fills a request", inFlight: 1, ready: requestBytes, queues: 500, flooded: true, want: true},
		{what: "a flood that is flushed", inFlight: 1, ready: 512 << 10, queues: 64, flooded: true, flushing: true, want: true},
		{what: "a flood that fills the buffer", inFlight: 1, ready: 512 << 10, queues: 64, flooded: true, buffered: buffer, want: true},
		{what: "a crowd of small batches", ready: 4 << 20, queues: 4000, crowded: true},
		{what: "a crowd of full ones", ready: 4 << 20, queues: 400, crowded: true, want: true},
		{what: "a crowd that is flushed", ready: 4 << 20, queues: 4000, crowded: true, flushing: true, want: true},
		{what: "a crowd that fills the buffer", ready: 4 << 20, queues: 4000, crowded: true, buffered: buffer, want: true},
		{what: "a crowd that has waited", ready: 4 << 20, queues: 4000, crowded: true, age: gatherPatience, want: true},
	} {
		p := &Producer{config: Config{BufferBytes: buffer}, crowd: crowd{flooded: c.flooded, crowded: c.crowded}, buffered: c.buffered, tickMs: c.age.Milliseconds()}
		if c.flushing {
			p.flushes = []*flush{{}}
		}
		l := &link{firstReady: &queue{}, readyBytes: c.ready, readyQueues: c.queues, flyingBytes: c.flying, trips: roundTrips{before: c.trip}}
		if got := p.deserves(l, c.inFlight); got != c.want {
			t.Errorf("%s: %v", c.what, got)
		}
	}
}

func TestACrowdEndsWhenSomeoneWaitsOrSendsSlowDown(t *testing.T) {
	wide, narrow := &topic{queues: make([]*queue, wideTopic)}, &topic{queues: make([]*queue, wideTopic-1)}
	var c crowd
	after := func(to *topic, messages int) bool {
		for range messages {
			c.note(to, false)
		}
		c.turn()
		return c.crowded
	}
	if after(narrow, crowdMessages) || !after(wide, crowdMessages) || after(wide, crowdMessages-1) || !after(wide, crowdMessages) {
		t.Error("only a tick of many messages for a wide topic makes a crowd")
	}
	if after(narrow, floodMessages-1); c.flooded {
		t.Error("too few messages make a flood")
	}
	if after(wide, floodMessages); !c.flooded {
		t.Error("a tick of very many messages makes no flood")
	}
	if c.note(narrow, true); c.flooded || c.crowded || after(wide, floodMessages) || c.flooded {
		t.Error("a waiting sender is held up")
	}
}
