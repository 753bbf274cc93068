package shared

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/msgid"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

const (
	// A Poll without a limit returns about as many messages as the application has lately got through in roundTime,
	// up to enough.
	roundTime = 250 * time.Millisecond
	enough    = 1024
)

// poller is the state behind Poll and Commit.
type poller struct {
	out []message.Received
	// returnedAt is when the last Poll returned out, until the next begins. portion is what one without a limit returns.
	returnedAt time.Duration
	portion    int
	// polled has what Poll has returned and the application has yet to hear the end of. Those from lastPoll on are in out.
	// It is compacted when it has grown to compactAt.
	polled    []polled
	lastPoll  int
	compactAt int
	// index has the first indexed of polled. It is filled only for an application that settles single messages.
	index   map[delivery]*claim
	indexed int
}

type polled struct {
	*claim
	id msgid.ID
}

// delivery tells apart the messages that the application has. A retry has the id of its first delivery.
type delivery struct {
	id      msgid.ID
	attempt int
}

// open reports whether a Commit has something to do or to say about the message.
func (cl *claim) open() bool { return cl.state != settled || cl.stale }

// Poll waits for at least one message, and returns at most limit if that is positive.
func (c *Consumer) Poll(ctx context.Context, limit int) ([]message.Received, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p := &c.poller
	if c.beginPoll(); limit <= 0 {
		limit = max(p.portion, 1)
	}
	defer func() { c.room.free = 0 }()
	for {
		if err := c.follower.Notice(); err != nil {
			return nil, err
		} else if c.stopped {
			return nil, cluster.ErrClosed
		}
		now := now()
		if c.collect(limit, now); len(p.out) > 0 {
			p.returnedAt, c.room.free = now, 0
			c.plan(now)
			return slices.Clip(p.out), nil
		}
		c.room.free = min(limit, largestReceive)
		c.plan(now)
		c.mu.Unlock()
		select {
		case <-c.follower.PollWake():
		case <-c.follower.Done():
		case <-ctx.Done():
		}
		c.mu.Lock()
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}
}

// beginPoll learns from how long the application took over the last Poll's messages, and forgets them.
func (c *Consumer) beginPoll() {
	p := &c.poller
	if n, now := len(p.out), now(); n > 0 {
		c.room.noteCall(n, p.returnedAt, now)
		fits := int64(n) * int64(roundTime) / int64(max(now-p.returnedAt, 1))
		p.portion = int(min(fits, int64(max(4*n, p.portion)), enough))
	}
	clear(p.out)
	if p.out, p.lastPoll = p.out[:0], len(p.polled); len(p.polled) >= p.compactAt {
		p.compact()
	}
}

func (c *Consumer) collect(limit int, now time.Duration) {
	p := &c.poller
	for c.queue.grown = 0; len(p.out) < limit && c.queue.grown < c.follower.PollBytes(); {
		cl, m := c.take(now)
		if cl == nil {
			return
		}
		p.out, p.polled = append(p.out, *m), append(p.polled, polled{cl, m.ID})
	}
}

// compact drops what is over, but keeps the last Poll's messages in their places for CommitFirst.
func (p *poller) compact() {
	earlier := slices.DeleteFunc(p.polled[:p.lastPoll], func(m polled) bool { return !m.open() })
	p.polled = slices.Delete(p.polled, len(earlier), p.lastPoll)
	p.lastPoll, p.compactAt, p.index, p.indexed = len(earlier), 2*len(earlier), nil, 0
}

// Commit finishes what Poll has returned and is not settled, except what follows the first n of the last Poll.
func (c *Consumer) Commit(ctx context.Context, n int) error {
	c.mu.Lock()
	p := &c.poller
	var claims []*claim
	for _, m := range p.polled[:p.lastPoll+min(n, len(p.polled)-p.lastPoll)] {
		if m.open() {
			claims = append(claims, m.claim)
		}
	}
	c.mu.Unlock()
	return c.settleAll(ctx, claims, func(cl *claim) { cl.mark(finished) })
}

// Finish finishes single messages that Poll has returned.
func (c *Consumer) Finish(ctx context.Context, messages []*message.Received) error {
	return c.settleSingly(ctx, messages, func(cl *claim) { cl.mark(finished) })
}

// GiveBack returns single messages to the group, as if they had not been delivered.
func (c *Consumer) GiveBack(ctx context.Context, messages []*message.Received) error {
	return c.settleSingly(ctx, messages, func(cl *claim) { cl.mark(givenBack) })
}

// Fail fails a message that Poll has returned.
func (c *Consumer) Fail(ctx context.Context, m *message.Received, cause error) error {
	v := verdictOf(cause)
	return c.settleSingly(ctx, []*message.Received{m}, func(cl *claim) { cl.fail(v, v.Asked) })
}

// verdictOf returns what cause asks for. The rest is left to the broker's policy.
func verdictOf(cause error) handling.Verdict {
	if cause == nil {
		cause = errors.New("the consumer gave no reason")
	}
	return handling.Policy{MaxRetries: math.MaxInt, Delays: []time.Duration{0}}.Judge(1, cause)
}

func (c *Consumer) settleSingly(ctx context.Context, messages []*message.Received, settle func(*claim)) error {
	c.mu.Lock()
	claims, err := c.poller.find(messages)
	c.mu.Unlock()
	if err != nil {
		return err
	}
	return c.settleAll(ctx, claims, settle)
}

func (p *poller) find(messages []*message.Received) ([]*claim, error) {
	if p.index == nil {
		p.index = make(map[delivery]*claim)
	}
	for _, m := range p.polled[p.indexed:] {
		p.index[delivery{m.id, int(m.attempt)}] = m.claim
	}
	p.indexed = len(p.polled)
	var claims []*claim
	for _, m := range messages {
		if m == nil {
			return nil, message.ErrNil
		}
		// One that is not found was settled before, or taken away by an operator.
		if cl := p.index[delivery{m.ID, m.Attempt}]; cl != nil {
			claims = append(claims, cl)
		}
	}
	return claims, nil
}

// settleAll settles those of claims that the application still has, and waits until the brokers have heard of all.
func (c *Consumer) settleAll(ctx context.Context, claims []*claim, settle func(*claim)) error {
	if errors.Is(c.Err(), cluster.ErrClosed) {
		return cluster.ErrClosed
	}
	var links []*link
	c.mu.Lock()
	for _, cl := range claims {
		if cl.state == taken {
			settle(cl)
		}
		if !slices.Contains(links, cl.lot.link) {
			links = append(links, cl.lot.link)
		}
	}
	c.mu.Unlock()
	if err := c.flush(ctx, links); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	lost := 0
	for _, cl := range claims {
		if cl.stale && !cl.lot.link.Dropped() {
			lost++
		}
		cl.state, cl.stale = settled, false
	}
	if lost > 0 {
		return errcode.New(errcode.LeaseLost, "the lease on up to %d of the messages had ended, so they are delivered again", lost)
	}
	return nil
}

// Seek moves the group to a position in one of its topics.
func (c *Consumer) Seek(ctx context.Context, topic string, to position.Position) error {
	if err := c.follower.Seek(ctx, topic, to); err != nil {
		return err
	}
	// A heartbeat says the same, but the next Poll must not have to wait for it.
	c.mu.Lock()
	defer c.mu.Unlock()
	c.breakReceives()
	c.giveBackQueued(func(l *lot) bool { return l.source.Topic == topic })
	return nil
}
