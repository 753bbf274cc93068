package consumer

import (
	"bytes"
	"errors"
	"unsafe"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

// receive checks a reply, reports its gaps, and only then lets the streams move past them.
func (l *link) receive(p *pull, reply *wire.PullResponse) error {
	c := l.consumer
	chunks := make([][]*chunk, len(reply.Queues))
	size := 0
	for i, pulled := range reply.Queues {
		if pulled.Cursor < 0 || int(pulled.Cursor) >= len(p.streams) {
			return errcode.New(errcode.Internal, "a pull's reply names cursor %d of %d", pulled.Cursor, len(p.streams))
		}
		var err error
		if chunks[i], err = c.verify(pulled.Batches); err != nil {
			pulled.Failure = errcode.ToWire(errcode.Wrap(errcode.Damaged, err))
		}
		size += storedSize(chunks[i])
		if gap := pulled.Gap; gap != nil && pulled.Failure == nil {
			c.reportGap(p.streams[pulled.Cursor], gap)
		}
	}

	c.mu.Lock()
	defer c.mu.Unlock()
	for _, changed := range reply.Changed {
		if t := l.topicByID(changed.TopicID); t != nil {
			c.hear(t, changed.Version)
		}
	}
	for _, s := range p.streams {
		// A reply with no batch was not cut short, so the streams that it leaves out are at their ends.
		s.behind = s.behind && size > 0
	}
	for i, pulled := range reply.Queues {
		switch s := p.streams[pulled.Cursor]; {
		case s.stopped:
		case pulled.Failure != nil:
			s.failed(errcode.From(pulled.Failure))
		default:
			// A stream that is stuck must not keep whole replies alive for a few bytes of each.
			copied := s.bytes > 0 && storedSize(chunks[i]) < size/16
			for _, ch := range chunks[i] {
				if copied {
					ch.stored.Data = bytes.Clone(ch.stored.Data)
				} else if ch.loan = p.loan; p.loan != nil {
					p.loan.chunks++
				}
			}
			s.admit(pulled, chunks[i])
			c.offer(s)
		}
	}
	c.openGates()
	l.backlog = l.backlog || size >= int(p.request.MaxBytes)/4
	l.servedGoLast(p, reply.Queues)
	return nil
}

// servedGoLast gives the first places in the next pull to the streams that the broker did not get to.
func (l *link) servedGoLast(p *pull, news []*wire.Pulled) {
	if len(news) == 0 {
		return
	}
	last := news[len(news)-1]
	for _, s := range p.streams[:last.Cursor] {
		s.served = true
	}
	// The last may have had no room for its next batch.
	p.streams[last.Cursor].served = len(last.Batches) > 0 || len(news) == 1
	all := l.streams
	l.streams = all[:0]
	for _, s := range all {
		if s.served {
			s.served, l.spare = false, append(l.spare, s)
		} else {
			l.streams = append(l.streams, s)
		}
	}
	l.streams = append(l.streams, l.spare...)
	clear(l.spare)
	l.spare = l.spare[:0]
}

// verify checks batches, and returns them as chunks that lack only their first offset.
func (c *Consumer) verify(batches []*wire.StoredBatch) ([]*chunk, error) {
	chunks := make([]*chunk, len(batches))
	for i, stored := range batches {
		b, err := batch.Parse(stored.Data)
		if err != nil {
			return nil, err
		}
		if len(stored.Picks) > 0 && len(stored.Picks) != b.Count {
			return nil, errcode.New(errcode.MalformedBatch, "malformed batch: %d messages come with %d positions", b.Count, len(stored.Picks))
		}
		ch := &chunk{stored: stored, count: b.Count, cost: max(len(stored.Data), b.RawSize()) + int(unsafe.Sizeof(chunk{})+unsafe.Sizeof(*stored))}
		ch.end, ch.epoch = offsetOf(stored, b.Count-1)+1, stored.Epoch
		if c.dispatcher != nil {
			ch.cost += b.Count * int(unsafe.Sizeof(message.Received{}))
		}
		chunks[i] = ch
	}
	return chunks, nil
}

func storedSize(chunks []*chunk) (size int) {
	for _, ch := range chunks {
		size += len(ch.stored.Data)
	}
	return size
}

// admit takes in the news of one queue.
func (s *stream) admit(pulled *wire.Pulled, chunks []*chunk) {
	if gap := pulled.Gap; gap != nil && gap.Cause == wire.GapCause_Lost {
		s.ledger.lose(gap.First, s.cursor.Epoch)
		s.cursor.Offset, s.cursor.Epoch = gap.First, 0
	} else if gap != nil {
		s.advance(&chunk{span: span{s.cursor.Offset, gap.End, 0}})
	}
	for _, ch := range chunks {
		if ch.first = s.cursor.Offset; ch.end > ch.first {
			s.advance(ch)
		}
	}
	if pulled.NextOffset > s.cursor.Offset {
		s.advance(&chunk{span: span{s.cursor.Offset, pulled.NextOffset, pulled.NextEpoch}})
	}
	s.behind, s.troubled = s.cursor.Offset < pulled.End, false
}

// failed deals with a queue that the broker could not read.
func (s *stream) failed(err error) {
	c := s.link.consumer
	switch {
	case errors.Is(err, errcode.TopicNotFound) && s.topic.next != nil:
		s.topic.cluster.Invalidate() // reconcile reports what was left unread
		s.notBefore = now() + queuePause
	case errors.Is(err, errcode.TopicNotFound):
		c.dropTopic(s.topic)
	case !passing(err):
		c.fail(err)
	default:
		if !s.troubled && !errors.Is(err, errcode.TopicNotReady) && !errors.Is(err, errcode.StaleLayout) {
			c.alerts.Warn("cannot read a queue; trying again", "topic", s.topic.name, "queue", s.cursor.Queue, "error", err)
		}
		s.troubled, s.notBefore = true, now()+queuePause
	}
}
