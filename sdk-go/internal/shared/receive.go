package shared

import (
	"context"
	"errors"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// failurePause follows a reply that has nothing but failures, since the next would come at once with the same.
const failurePause = 250 * time.Millisecond

// receive is one call of Receive, from when it is planned until its last message is settled.
type receive struct {
	link    *link
	request wire.ReceiveRequest
	ctx     context.Context
	cancel  context.CancelFunc
	// reserved is its part of room.reserved.
	reserved int
	lots     []*lot
	// unsettled counts the claims of its lots that are not settled.
	unsettled int
}

// receiver is a goroutine that makes one receive at a time.
type receiver struct {
	orders chan *receive
	// busy is set from an order until the pause after it is over.
	busy    bool
	current *receive
}

func (r *receiver) order(next *receive) {
	next.ctx, next.cancel = context.WithCancel(next.link.intake.Context(next.link.Life))
	r.busy, r.current = true, next
	r.orders <- next
}

func (c *Consumer) breakReceives() {
	for _, l := range c.links {
		l.breakReceives()
	}
}

// breakReceives gives up the receives in flight. The broker gives back what they get.
func (l *link) breakReceives() {
	for i := range l.receivers {
		if r := l.receivers[i].current; r != nil {
			r.cancel()
		}
	}
}

func (l *link) keepReceiving(by *receiver, first bool) {
	c, pace := l.consumer, l.Pacer("receive", first)
	for {
		var r *receive
		select {
		case r = <-by.orders:
		case <-l.Life.Done():
			return
		}
		pause, err := l.call(r)
		r.cancel()
		if pace.After(err); pause > 0 {
			_ = sleep.For(l.Life, pause) // the loop ends with the link
		}
		c.mu.Lock()
		by.busy, by.current = false, nil
		c.plan(now())
		rests := !by.busy
		c.mu.Unlock()
		if rests {
			pace.Rest()
		}
	}
}

// call makes a receive and takes in its reply. It returns how long to pause, or an error to outwait.
func (l *link) call(r *receive) (pause time.Duration, err error) {
	c := l.consumer
	hold := time.Duration(r.request.WaitMs) * time.Millisecond
	reply, err := cluster.Try(r.ctx, l.Group, cluster.Policy{Hold: hold}, c.stub.Receive, &r.request)
	var lots []*lot
	if err == nil {
		lots, err = verify(reply)
		l.announceGaps(reply.Gaps)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	l.NoteRead(r.ctx, err)
	c.unreserve(r)
	if err == nil && r.ctx.Err() == nil {
		return l.takeIn(r, reply, lots), nil
	}
	l.closeReceive(r)
	l.supply = failing
	lost := errors.Is(err, errcode.LeaseLost)
	if leased := r.request.Request != 0; lost || leased && (reply != nil || r.ctx.Err() != nil || errcode.Of(err).Uncertain()) {
		l.prod()
	}
	c.plan(now()) // the other links need not wait for the pause
	switch {
	case r.ctx.Err() != nil:
		return 0, nil
	case errcode.RetryAfter(err) > 0: // a quota is no outage
		return errcode.RetryAfter(err), nil
	case errors.Is(err, errcode.GroupNotFound) && !l.prodded:
		l.JoinAgain()
		return failurePause, nil
	case lost, errors.Is(err, errcode.GroupNotFound), errors.Is(err, errcode.GroupConflict):
		return briefWait, nil // the heartbeat deals with these
	}
	return 0, err
}

func verify(reply *wire.ReceiveResponse) (lots []*lot, err error) {
	lots = make([]*lot, len(reply.Deliveries))
	for i, d := range reply.Deliveries {
		if lots[i], err = newLot(d); err != nil {
			return nil, err
		}
	}
	return lots, nil
}

// takeIn queues the messages of a reply, and returns how long to pause.
func (l *link) takeIn(r *receive, reply *wire.ReceiveResponse, lots []*lot) (pause time.Duration) {
	c, now, bytes := l.consumer, now(), 0
	for _, lot := range lots {
		var read bool
		lot.link, lot.receive, lot.arrived = l, r, now
		if lot.source, read = l.Source(lot.topicID, lot.queue, lot.retry); !read {
			l.prod()
			continue
		}
		r.lots, r.unsettled, bytes = append(r.lots, lot), r.unsettled+len(lot.claims), bytes+lot.size
		c.queue.push(lot)
		delete(l.failures, place{topicID: lot.topicID, queue: lot.queue})
	}
	switch l.intake.Note(bytes, c.config.Prefetch); {
	case r.unsettled > 0 && (r.unsettled >= int(r.request.MaxMessages) || bytes >= int(r.request.MaxBytes)/2):
		l.supply = plenty
	case r.unsettled > 0 || reply.Available:
		l.supply = some
	default:
		l.supply = dry
	}
	l.noteFailures(reply.Failures, r.request.MaxMessages > 0 && l.supply != plenty)
	if len(lots) == 0 && len(reply.Failures) > 0 {
		pause = failurePause
	}

	switch room := &c.room; {
	case reply.Alone && r.unsettled > 0:
		room.alone = r
	case room.alone == r:
		room.alone = nil
	}
	if reply.DrainMs > 0 {
		c.room.draining, c.room.drainUntil = l, now+time.Duration(reply.DrainMs)*time.Millisecond
	}
	if r.unsettled == 0 {
		l.closeReceive(r)
	} else {
		l.applyRevoked() // the heartbeat that says so may have overtaken the reply
		c.wake()
	}
	c.watchTime()
	return pause
}

// closeReceive forgets a receive that holds nothing any more.
func (l *link) closeReceive(r *receive) {
	delete(l.open, r.request.Request)
	if room := &l.consumer.room; room.alone == r {
		room.alone = nil
	}
}

func (c *Consumer) wake() {
	if c.handler != nil {
		c.handler.pool.Wake()
	} else {
		signal(c.follower.PollWake())
	}
}
