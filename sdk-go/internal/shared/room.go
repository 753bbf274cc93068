package shared

import (
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/wire"
)

// This file decides how many messages to ask for, and where.
//
// A receive reserves room until it is answered. With one broker group it waits there for messages. With several that
// would keep the room from the others, so a probe, which reserves nothing, waits until there is something to take.

const (
	longWait = 15 * time.Second
	// briefWait is for a receive that asks for messages ahead, since the pace soon changes, and for one after a failure,
	// since only a reply shows that an outage is over.
	briefWait = 100 * time.Millisecond
	// largestReceive is the most messages that one receive asks for.
	largestReceive = 1 << 14
	// largestReply is several large batches, since the broker has to cut the one in which a reply ends. It leaves room
	// for the rest of the frame in a block of 4 MiB.
	largestReply = 4<<20 - 64<<10
)

// supply is how many messages a broker group seems to have, by its last reply.
type supply uint8

const (
	unknown supply = iota
	// failing is after a call that failed.
	failing
	dry
	some
	// plenty is after a reply that was full.
	plenty
)

// room is what the consumer can take.
type room struct {
	pace
	// free is how many messages the application could begin now, and left how many more it is ever to get.
	free, left int
	// reserved counts the messages that receives in flight ask for, and asks all receives so far.
	reserved int
	asks     int64
	// alone is a receive that nothing else may be in flight beside, until it is closed.
	alone *receive
	// draining is the link that has messages which must be alone. Until drainUntil nothing else is taken.
	draining   *link
	drainUntil time.Duration
	// timer is set while something depends on time alone.
	timer *time.Timer
}

// plan sends the receives that there is room for.
func (c *Consumer) plan(now time.Duration) {
	r := &c.room
	for !c.stopped && r.alone == nil && c.queue.bytes < c.config.Prefetch {
		ahead, coming := r.ahead(now), c.queue.count+r.reserved
		space := r.free + ahead - coming
		if space < ahead/3 { // a fast consumer would otherwise make a call for every few messages
			return
		}
		if space = min(space, r.free+(ahead+1)/2, r.left-coming, largestReceive); space <= 0 {
			return
		}
		if l := r.draining; l != nil && now < r.drainUntil && l.Life.Err() == nil {
			c.askAlone(l, now)
			return
		}
		l, receiver, supplied := c.nextLink(ahead > 0, now)
		switch {
		case l == nil:
			return
		case len(c.links) > 1 && l.supply <= dry:
			l.ask(receiver, 0, l.wait(false))
		case len(c.links) > 1:
			l.ask(receiver, (space+supplied-1)/supplied, 0)
		default:
			l.ask(receiver, space, l.wait(ahead > 0))
		}
	}
}

func (l *link) wait(ahead bool) time.Duration {
	if ahead || l.supply == failing {
		return briefWait
	}
	return longWait
}

func (l *link) ready(now time.Duration) bool { return l.trusted(now) && len(l.topics) > 0 }

// nextLink returns the link whose turn it is, and counts those that could be asked and have messages.
func (c *Consumer) nextLink(fast bool, now time.Duration) (next *link, idle *receiver, supplied int) {
	for _, l := range c.links {
		r := &l.receivers[0]
		if r.busy && fast && l.supply == plenty {
			r = &l.receivers[1]
		}
		if r.busy || !l.ready(now) {
			continue
		}
		if l.supply > dry {
			supplied++
		}
		if next == nil || l.askedAt < next.askedAt {
			next, idle = l, r
		}
	}
	return next, idle, supplied
}

// askAlone asks for a message that must be alone, once the consumer holds no other.
func (c *Consumer) askAlone(l *link, now time.Duration) {
	for _, other := range c.links {
		if len(other.open) > 0 {
			return
		}
	}
	// The first receiver may be waiting in a probe.
	if i := slices.IndexFunc(l.receivers[:], func(r receiver) bool { return !r.busy }); i >= 0 && l.ready(now) {
		r := l.newReceive(1, 0)
		r.request.Busy, c.room.alone, c.room.draining = false, r, nil
		l.receivers[i].order(r)
	}
}

func (l *link) ask(by *receiver, count int, wait time.Duration) { by.order(l.newReceive(count, wait)) }

// newReceive reserves room for a receive. One of no messages is a probe, which has no number.
func (l *link) newReceive(count int, wait time.Duration) *receive {
	c := l.consumer
	r := &receive{link: l, reserved: count, request: wire.ReceiveRequest{
		Member: l.Member, MaxMessages: int32(count), MaxBytes: int32(min(c.config.Prefetch/8, largestReply)), WaitMs: int32(wait.Milliseconds()),
		MaxRetries: c.maxRetries, Busy: len(c.links) > 1,
	}}
	for _, id := range l.topics {
		r.request.Topics = append(r.request.Topics, &wire.ReceiveTopic{TopicID: id})
	}
	if count > 0 {
		l.requests++
		c.room.asks++
		r.request.Request, l.open[l.requests], l.askedAt = l.requests, r, c.room.asks
		c.room.reserved += count
	}
	return r
}

func (c *Consumer) unreserve(r *receive) {
	c.room.reserved -= r.reserved
	r.reserved = 0
}

// watchTime has the queue and the drain looked at for as long as there is either.
func (c *Consumer) watchTime() {
	r := &c.room
	if r.timer != nil || c.stopped || len(c.queue.lots) == 0 && r.draining == nil {
		return
	}
	r.timer = time.AfterFunc(2*r.window(), func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		now := now()
		// What came later would wait longer still.
		if lots := c.queue.lots; len(lots) > 0 && now-lots[0].arrived > r.patience() && r.free <= 0 {
			c.giveBackQueued(func(*lot) bool { return true })
			r.current, r.previous = 0, 0
		}
		if r.timer = nil; now >= r.drainUntil {
			r.draining = nil
		}
		c.plan(now)
		c.watchTime()
	})
}

func (r *room) stopTimer() {
	if r.timer != nil {
		r.timer.Stop()
	}
}
