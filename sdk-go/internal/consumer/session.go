package consumer

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

const (
	// standingPulls is how many pulls a session keeps in flight. Prefetch's bound allows for two replies.
	standingPulls = 2
	// sessionPause is how long no session is asked for, after one that ended before it had served a pull.
	sessionPause = time.Second
	// spareCursors is how many more stopped streams than running ones a session may have before it is replaced.
	spareCursors = 256
)

// session is a run of pulls whose cursors the broker keeps, so that one can be sent before the last is
// answered. Replies are taken in in the order of their turns. Whatever goes wrong ends the session, and the
// link starts again from its streams' own cursors. Consumer.mu guards it.
type session struct {
	link *link
	id   int64
	life context.Context
	stop context.CancelFunc
	// ended is set, and err says why, unless the session was merely lost or given up.
	ended bool
	err   error
	// changed wakes the pullers, which wait for their turn or for a reason to pull.
	changed *sync.Cond

	// topics are those whose filters the broker has.
	topics []*topic
	// streams are by the index of their cursors, and wanted counts those that are to be read.
	streams []*stream
	wanted  int
	// untold are the streams of which the next pull may have something to say. urgent is set if one is wanted.
	untold []*stream
	urgent bool
	// The turns up to sent have been sent, those up to taken are taken in, and those up to hurried do not wait.
	sent, taken, hurried int64
	// sweepAt is when every stream is next reviewed.
	sweepAt time.Duration
	meter   replyMeter
}

// place is a stream's part in a session.
type place struct {
	session int64 // for any other, the rest counts as zero
	// index is that of its cursor, unless the broker has none.
	index  int32
	broker cursorState
	wanted bool
	untold bool
}

// cursorState is what the broker does with a cursor once it has served the pulls sent so far.
type cursorState uint8

const (
	noCursor cursorState = iota
	cursorRead
	cursorPaused
	// cursorFailed is read again when its queue grows, or when it is resumed.
	cursorFailed
)

// runSession pulls in the session that first has opened, until that ends.
func (l *link) runSession(id int64, first *pull) error {
	c := l.consumer
	n := &session{link: l, id: id, changed: sync.NewCond(&c.mu), topics: first.topics, streams: first.streams}
	n.life, n.stop = context.WithCancel(l.life)
	c.mu.Lock()
	l.session = n
	for i, s := range n.streams {
		s.place = place{session: id, index: int32(i), broker: cursorRead}
		if s.notBefore != 0 {
			s.place.broker = cursorFailed
		}
		n.review(s, now())
	}
	n.sweep(now())
	c.mu.Unlock()

	var pullers sync.WaitGroup
	for range standingPulls {
		pullers.Go(n.keepPulling)
	}
	n.supervise()
	pullers.Wait()

	c.mu.Lock()
	defer c.mu.Unlock()
	if l.session = nil; n.taken == 0 {
		l.openAfter = now() + sessionPause
	}
	return n.err
}

func (n *session) end(err error) {
	if !n.ended {
		n.ended, n.err = true, err
		n.stop()
		n.changed.Broadcast()
	}
}

// review notes whether s is to be read, and has the next pull tell the broker if that is news.
func (n *session) review(s *stream, now time.Duration) {
	p := &s.place
	if p.session != n.id {
		*p = place{session: n.id}
	}
	wanted := !s.stopped && !s.withheld && now >= s.notBefore
	if wanted && s.bytes >= n.link.consumer.share() {
		wanted, s.fullAt = false, now
	}
	switch {
	case wanted && !p.wanted:
		n.wanted++
		n.changed.Broadcast()
	case !wanted && p.wanted:
		n.wanted--
	}
	if p.wanted = wanted; wanted && p.broker == cursorRead || !wanted && (p.broker == noCursor || p.broker == cursorPaused) {
		return
	}
	if !p.untold {
		p.untold, n.untold = true, append(n.untold, s)
	}
	if wanted && !n.urgent {
		n.urgent = true
		signal(n.link.wake)
	}
}

// sweep reviews every stream, for what changes with time: the pause after a failure, and the size of a share.
func (n *session) sweep(now time.Duration) {
	l := n.link
	l.streams = slices.DeleteFunc(l.streams, func(s *stream) bool { return s.stopped })
	n.meter.sweep()
	n.sweepAt = now + briefWait
	for _, s := range l.streams {
		if n.review(s, now); now < s.notBefore {
			n.sweepAt = now + queuePause
		}
	}
	if len(n.streams) > 2*len(l.streams)+spareCursors {
		n.end(nil)
	}
}

// supervise does what the pullers cannot while the broker holds their pulls, until the session ends.
func (n *session) supervise() {
	l, c := n.link, n.link.consumer
	timer := time.NewTimer(briefWait)
	defer timer.Stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	for n.life.Err() == nil {
		if now() >= n.sweepAt {
			n.sweep(now())
		}
		if n.urgent && n.sent-n.taken == standingPulls && n.hurried <= n.taken {
			n.hurry()
			continue
		}
		timer.Reset(n.sweepAt - now())
		c.mu.Unlock()
		select {
		case <-l.wake:
		case <-timer.C:
		case <-n.life.Done():
		}
		c.mu.Lock()
	}
	n.end(nil)
}

// hurry has the oldest pull answered, so that its puller is free to tell the broker of a stream that is wanted.
func (n *session) hurry() {
	l, c := n.link, n.link.consumer
	n.hurried = n.taken + 1
	request := &wire.PullRequest{ClusterID: l.clusterID, Session: n.id, Turn: n.hurried, Hurry: true}
	c.mu.Unlock()
	reply, err := cluster.Try(n.life, l.group, cluster.Policy{}, c.cluster.Broker.Pull, request)
	c.mu.Lock()
	n.goesOn(reply, err)
}

// goesOn ends the session unless a call was answered within it, and reports whether it still runs.
func (n *session) goesOn(reply *wire.PullResponse, err error) bool {
	n.link.noteOutcome(n.life, err)
	if err != nil || reply.Session != n.id {
		n.end(err)
	}
	return !n.ended
}

// keepPulling is one of the session's pullers.
func (n *session) keepPulling() {
	l, c := n.link, n.link.consumer
	var (
		p pull
		a arrival
	)
	c.mu.Lock()
	defer c.mu.Unlock()
	for n.plan(&p) {
		c.mu.Unlock()
		reply, err := l.call(n.life, &p)
		if err == nil {
			c.check(&a, reply)
		}
		c.mu.Lock()
		n.goesOn(reply, err)
		for !n.ended && n.taken+1 != p.request.Turn {
			n.changed.Wait()
		}
		if n.ended {
			return
		}
		awaited := c.ready.first == nil
		n.takeIn(&p, &a)
		lone := awaited && c.ready.first != nil && a.size < c.replyBytes()/16
		// While the broker holds the next pull, nothing here may keep this reply alive.
		clear(a.chunks)
		a.PullResponse, p.loan = nil, nil
		if lone {
			// Whoever was woken for the messages is next on this processor. Another pull stands, so it goes first.
			c.mu.Unlock()
			runtime.Gosched()
			c.mu.Lock()
		}
	}
}

// plan waits until there is a reason and room to pull, and makes p the next turn. It returns false once the
// session has ended.
func (n *session) plan(p *pull) bool {
	l, c := n.link, n.link.consumer
	for !n.ended {
		if l.starved = c.buffered >= c.config.Prefetch; !l.starved && n.wanted > 0 {
			break
		}
		n.changed.Wait()
	}
	if n.ended {
		return false
	}
	r := &p.request
	*r = wire.PullRequest{
		ClusterID: l.clusterID, MaxBytes: int32(c.replyBytes()), WaitMs: int32(pullWait.Milliseconds()), Session: n.id, Turn: n.sent + 1,
	}
	for _, s := range n.untold {
		at := &s.place
		switch at.untold = false; {
		case at.wanted && at.broker == noCursor:
			if !slices.Contains(n.topics, s.topic) {
				n.end(nil)
				return false
			}
			at.index, at.broker = int32(len(n.streams)), cursorRead
			// No reply moves the cursor before this request has been written.
			n.streams, r.Cursors = append(n.streams, s), append(r.Cursors, &s.cursor)
		case at.wanted && at.broker != cursorRead:
			at.broker, r.Resumed = cursorRead, append(r.Resumed, at.index)
		case !at.wanted && (at.broker == cursorRead || at.broker == cursorFailed):
			at.broker, r.Paused = cursorPaused, append(r.Paused, at.index)
		}
	}
	clear(n.untold)
	n.untold, n.urgent, n.sent, p.streams = n.untold[:0], false, r.Turn, n.streams
	return true
}

// takeIn takes in the reply whose turn it is.
func (n *session) takeIn(p *pull, a *arrival) {
	if err := n.link.takeIn(p, a); err != nil || p.astray {
		n.end(err)
		return
	}
	n.taken++
	n.changed.Broadcast()
	p.keepsBlock = fillsBlock(a.size)
	if config := &n.link.consumer.config; !config.ReuseMemory {
		n.meter.note(a.size, config.Prefetch)
	}
	now := now()
	for _, pulled := range a.Queues {
		s := p.streams[pulled.Cursor]
		if pulled.Failure != nil {
			s.place.broker = cursorFailed
			n.sweepAt = min(n.sweepAt, now+queuePause)
			signal(n.link.wake)
		}
		n.review(s, now)
	}
}
