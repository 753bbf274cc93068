package consumer

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

// enough is how many messages end a Poll that has no limit. More would only push them out of the CPU's
// cache before the application reads them.
const enough = 1024

// poller is the state behind Poll and Commit.
type poller struct {
	wake chan struct{}
	out  []message.Received
	// pieces say which stream each stretch of out came from.
	pieces []piece
	// spent has an item for each chunk that out has the end of.
	spent []*loan
	// grown is the growth of the chunks that out has messages of.
	grown int
	// notices are errors that Poll returns once each.
	notices []error
	// orphaned is what the next Commit returns, because polled messages will be delivered again.
	orphaned error
	wariness
}

// piece is the messages of a Poll from index on, up to the next piece. None lies before offset first.
type piece struct {
	stream *stream
	index  int
	first  int64
}

// Poll waits for at least one message, and returns at most limit if that is positive.
func (c *Consumer) Poll(ctx context.Context, limit int) ([]message.Received, error) {
	for {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		out, err := c.collect(limit)
		if errors.Is(err, errWary) {
			if out, err = c.pollWarily(ctx), nil; len(out) == 0 {
				continue
			}
		}
		if len(out) > 0 || err != nil {
			return out, err
		}
		select {
		case <-c.poller.wake:
		case <-c.life.Done():
		case <-ctx.Done():
		}
	}
}

// notice returns the error that a Poll is to return in place of messages, or nil.
func (c *Consumer) notice() error {
	if p := &c.poller; len(p.notices) > 0 {
		notice := p.notices[0]
		p.notices = p.notices[1:]
		return notice
	}
	return cmp.Or(c.err, c.noTopic)
}

func (c *Consumer) collect(limit int) ([]message.Received, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := &c.poller
	if err := c.notice(); err != nil {
		return nil, err
	}
	goal, now, previous := limit, now(), len(p.out)
	if limit <= 0 {
		goal = enough
	}
	out := p.out[:0]
	p.reclaim()
	p.pieces = slices.Delete(p.pieces, 0, len(p.pieces))
	p.wary, p.guilty, p.suspects = false, nil, 0
	for p.grown = 0; len(out) < goal && p.grown < c.pollBytes() && c.ready.first != nil; {
		s := c.ready.pop()
		if !s.mayDeliver(now) || !s.hasFresh() || s.head == nil && !s.mayOpen() {
			continue
		}
		if p.isWaryOf(s) {
			var more bool
			if out, more = c.collectWarily(s, out, limit); !more {
				break
			}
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
	c.endWithholding()
	if p.out = out; len(out) < previous {
		clear(out[len(out):previous]) // or they keep their replies alive
	}
	if p.wary {
		return nil, errWary
	}
	return slices.Clip(out), nil
}

// poll appends the messages of one chunk to out: at most room, if that is positive.
func (s *stream) poll(out []message.Received, room int) ([]message.Received, error) {
	index, p := len(out), &s.link.consumer.poller
	if s.head == nil {
		if ch := s.chunks[0]; len(ch.skip) == 0 && (room <= 0 || ch.count <= room) && !s.skipsAny(ch, ch.first, ch.end) {
			// The common case decodes straight into the caller's slice.
			out, err := s.source.AppendVerified(out, s.popChunk().stored, ch.first)
			if err == nil {
				s.notePolled(ch.span, index)
				s.release(ch.cost)
				p.spend(ch)
				p.grown += ch.growth
			}
			return out, err
		}
		if err := s.open(); err != nil || s.head == nil {
			return out, err
		}
	}
	head := s.head
	rest := head.messages[head.taken:]
	p.grown += head.growth
	if room > 0 && len(rest) > room {
		rest = rest[:room]
	} else {
		s.head = nil
		s.closeChunk(head)
		p.spend(head.chunk)
	}
	s.notePolled(head.take(len(rest)), index)
	return append(out, rest...), nil
}

func (s *stream) notePolled(polled span, index int) {
	if s.holding == nil {
		return
	}
	p := &s.link.consumer.poller
	p.pieces = append(p.pieces, piece{s, index, polled.first})
	if last := len(s.polled) - 1; last >= 0 && s.polled[last].end == polled.first {
		s.polled[last].end, s.polled[last].term = polled.end, polled.term
	} else {
		s.polled = append(s.polled, polled)
	}
}

// cutsAfter returns, for each stream with messages after the first n of the last Poll, where those begin.
func (p *poller) cutsAfter(n int) map[*stream]int64 {
	if n >= len(p.out) {
		return nil
	}
	cuts, end := make(map[*stream]int64), len(p.out)
	for _, piece := range slices.Backward(p.pieces) {
		switch {
		case end <= n:
			return cuts
		case piece.index >= n:
			cuts[piece.stream] = piece.first
		case p.out[n].HandedBack:
			// It shows the offset of its first delivery, so its place in the lane is counted.
			cuts[piece.stream] = piece.first + int64(n-piece.index)
		default:
			cuts[piece.stream] = p.out[n].Offset
		}
		end = piece.index
	}
	return cuts
}

// Commit stores as finished what Poll has returned, except what follows the first n of the last Poll.
func (c *Consumer) Commit(ctx context.Context, n int) error {
	if c.config.Group == "" {
		return errcode.New(errcode.InvalidArgument, "a consumer without a group has no offsets to commit; set ConsumerConfig.Group")
	}
	c.mu.Lock()
	if errors.Is(c.err, cluster.ErrClosed) {
		c.mu.Unlock()
		return cluster.ErrClosed
	}
	cuts := c.poller.cutsAfter(n)
	for _, l := range c.links {
		for _, h := range l.member.held {
			h.finishPolled(cuts)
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
