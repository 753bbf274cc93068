package consumer

import (
	"context"
	"errors"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

// enough is how many messages end a Poll that has no limit. More would only push them out of the CPU's
// cache before the application reads them.
const enough = 1024

// poller is the state behind Poll and Commit.
type poller struct {
	wake chan struct{}
	out  []message.Received
	// notices are errors that Poll returns once each.
	notices []error
	// orphaned is what the next Commit returns, because polled messages will be delivered again.
	orphaned error
}

// Poll waits for at least one message, and returns at most limit if that is positive.
func (c *Consumer) Poll(ctx context.Context, limit int) ([]message.Received, error) {
	for {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if out, err := c.collect(limit); len(out) > 0 || err != nil {
			return out, err
		}
		select {
		case <-c.poller.wake:
		case <-c.life.Done():
		case <-ctx.Done():
		}
	}
}

func (c *Consumer) collect(limit int) ([]message.Received, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := &c.poller
	if len(p.notices) > 0 {
		notice := p.notices[0]
		p.notices = p.notices[1:]
		return nil, notice
	}
	if c.err != nil {
		return nil, c.err
	}
	goal, now, previous := limit, now(), len(p.out)
	if limit <= 0 {
		goal = enough
	}
	out := p.out[:0]
	for len(out) < goal && c.ready.first != nil {
		s := c.ready.pop()
		if !s.mayDeliver(now) || !s.hasFresh() {
			continue
		}
		var err error
		if out, err = s.poll(out, limit-len(out)); err != nil {
			c.fail(err)
			break
		}
		if s.hasFresh() {
			c.ready.push(s)
		}
	}
	if p.out = out; len(out) < previous {
		clear(out[len(out):previous]) // or they keep their replies alive
	}
	return slices.Clip(out), nil
}

// poll appends the messages of one chunk to out: at most room, if that is positive.
func (s *stream) poll(out []message.Received, room int) ([]message.Received, error) {
	if s.head == nil {
		if ch := s.chunks[0]; len(ch.skip) == 0 && (room <= 0 || ch.count <= room) {
			// The common case decodes straight into the caller's slice.
			out, err := s.source.AppendVerified(out, s.popChunk().stored, ch.first)
			if err == nil {
				s.notePolled(ch.span)
				s.release(ch.cost)
			}
			return out, err
		}
		if err := s.open(); err != nil || s.head == nil {
			return out, err
		}
	}
	head := s.head
	rest := head.messages[head.taken:]
	if room > 0 && len(rest) > room {
		rest = rest[:room]
	} else {
		s.head = nil
		s.release(head.cost)
	}
	s.notePolled(head.take(len(rest)))
	return append(out, rest...), nil
}

func (s *stream) notePolled(polled span) {
	if s.holding == nil {
		return
	}
	if last := len(s.polled) - 1; last >= 0 && s.polled[last].end == polled.first {
		s.polled[last].end, s.polled[last].epoch = polled.end, polled.epoch
	} else {
		s.polled = append(s.polled, polled)
	}
}

// Commit stores everything that Poll has returned as finished.
func (c *Consumer) Commit(ctx context.Context) error {
	if c.config.Group == "" {
		return errcode.New(errcode.InvalidArgument, "a consumer without a group has no offsets to commit; set ConsumerConfig.Group")
	}
	c.mu.Lock()
	if errors.Is(c.err, cluster.ErrClosed) {
		c.mu.Unlock()
		return cluster.ErrClosed
	}
	for _, l := range c.links {
		for _, h := range l.member.held {
			h.finishPolled()
		}
	}
	c.mu.Unlock()
	if err := c.flushAll(ctx); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.poller.orphaned
	c.poller.orphaned = nil
	return err
}

// Seek moves the consumer, or its whole group, to a position in one of its topics.
func (c *Consumer) Seek(ctx context.Context, name string, to position.Position) error {
	i := slices.IndexFunc(c.topics, func(t *topic) bool { return t.name == name })
	if i < 0 {
		return errcode.New(errcode.InvalidArgument, "the consumer does not subscribe to topic %.130q", name)
	}
	if err := c.Err(); err != nil {
		return err
	}
	t := c.topics[i]
	if c.config.Group == "" {
		return c.place(ctx, t, to)
	}
	route, err := c.routeOf(t)
	if err != nil {
		return err
	}
	place, err := position.Resolve(ctx, c.cluster, route, to)
	if err != nil {
		return err
	}
	request := &wire.SeekGroupRequest{Group: &wire.GroupRef{ClusterID: route.ClusterID, Group: c.config.Group}, TopicID: t.id, To: place, Reader: c.reader()}
	for _, g := range route.Groups {
		if place.One != nil && route.GroupOf(place.One.Queue) != g {
			continue
		}
		moved := c.holdings(g, func(q wire.QueueRef) bool {
			return q.TopicID == t.id && (place.One == nil || q.Queue == place.One.Queue)
		})
		if _, err := cluster.Call(ctx, g, c.groups.SeekGroup, request); err != nil {
			return err
		}
		// The next view says the same, but the next Poll must not have to wait for it.
		c.mu.Lock()
		for _, h := range moved {
			h.overrule()
		}
		c.mu.Unlock()
	}
	return nil
}

func (c *Consumer) holdings(g *cluster.Group, match func(wire.QueueRef) bool) (matches []*holding) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := c.linkTo(g); l != nil {
		for queue, h := range l.member.held {
			if match(queue) {
				matches = append(matches, h)
			}
		}
	}
	return matches
}
