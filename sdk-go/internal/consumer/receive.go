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

// arrival is a reply whose batches have been verified.
type arrival struct {
	*wire.PullResponse
	// chunks has those of each of Queues, and size is their bytes as stored.
	chunks [][]chunk
	size   int
	// damaged is set if the batches of some queue were refused. That queue then has a failure.
	damaged bool
}

// receive takes in the reply to a pull that named its cursors.
func (l *link) receive(p *pull, reply *wire.PullResponse) error {
	c := l.consumer
	var a arrival
	c.check(&a, reply)
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range p.streams {
		// A reply with no batch was not cut short, so the streams that it leaves out are at their ends.
		s.behind = s.behind && a.size > 0
	}
	if err := l.takeIn(p, &a); err != nil {
		return err
	}
	l.backlog = a.size >= int(p.request.MaxBytes)/4
	l.servedGoLast(p, reply.Queues)
	return nil
}

// check makes a the arrival of reply. It needs no lock.
func (c *Consumer) check(a *arrival, reply *wire.PullResponse) {
	*a = arrival{PullResponse: reply, chunks: a.chunks[:0]}
	for _, pulled := range reply.Queues {
		chunks, err := c.verify(pulled.Batches)
		if err != nil {
			pulled.Failure, a.damaged = errcode.ToWire(errcode.Wrap(errcode.Damaged, err)), true
		}
		a.chunks = append(a.chunks, chunks)
		a.size += storedSize(chunks)
	}
}

// takeIn reports the gaps of a reply, and only then lets the streams move past them. It takes nothing of a
// session's reply unless each queue's news begins where its stream is. Call it with Consumer.mu, which it
// lets go of while it reports.
func (l *link) takeIn(p *pull, a *arrival) error {
	c := l.consumer
	for _, pulled := range a.Queues {
		if pulled.Cursor < 0 || int(pulled.Cursor) >= len(p.streams) {
			return errcode.New(errcode.Internal, "a pull's reply names cursor %d of %d", pulled.Cursor, len(p.streams))
		}
		if s := p.streams[pulled.Cursor]; a.Session != 0 && !s.stopped && pulled.FromOffset != s.cursor.Offset {
			return errcode.New(errcode.Internal, "a pull's reply goes on from offset %d of queue %d of topic %q, where %d is next",
				pulled.FromOffset, s.cursor.Queue, s.topic.name, s.cursor.Offset)
		}
	}
	c.reportDiscards()
	for _, pulled := range a.Queues {
		if pulled.Gap != nil && pulled.Failure == nil {
			c.mu.Unlock()
			c.reportGap(p.streams[pulled.Cursor], pulled.Gap)
			c.mu.Lock()
		}
	}
	for _, changed := range a.Changed {
		if t := l.topicByID(changed.TopicID); t != nil {
			c.hear(t, changed.Version)
		}
	}
	for i, pulled := range a.Queues {
		switch s, chunks := p.streams[pulled.Cursor], a.chunks[i]; {
		case s.stopped:
		case pulled.Failure != nil:
			s.failed(errcode.From(pulled.Failure))
		default:
			// A stream that is stuck must not keep whole replies alive for a few bytes of each.
			copied := s.bytes > 0 && storedSize(chunks) < a.size/16
			for i := range chunks {
				if ch := &chunks[i]; copied {
					ch.stored.Data = bytes.Clone(ch.stored.Data)
				} else if ch.loan = p.loan; p.loan != nil {
					p.loan.chunks++
				}
			}
			s.admit(pulled, chunks)
			c.offer(s)
		}
	}
	p.astray = a.damaged
	c.endWithholding()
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
func (c *Consumer) verify(batches []*wire.StoredBatch) ([]chunk, error) {
	chunks := make([]chunk, len(batches))
	for i, stored := range batches {
		b, err := batch.Parse(stored.Data)
		if err != nil {
			return nil, err
		}
		if len(stored.Picks) > 0 && len(stored.Picks) != b.Count {
			return nil, errcode.New(errcode.MalformedBatch, "malformed batch: %d messages come with %d positions", b.Count, len(stored.Picks))
		}
		ch := &chunks[i]
		ch.stored, ch.count, ch.growth = stored, b.Count, growthOf(&b)
		ch.cost = max(len(stored.Data), b.RawSize()) + int(unsafe.Sizeof(chunk{})+unsafe.Sizeof(*stored))
		ch.end, ch.term = offsetOf(stored, b.Count-1)+1, stored.Epoch
		if c.dispatcher != nil {
			ch.cost += b.Count * int(unsafe.Sizeof(message.Received{}))
		}
	}
	return chunks, nil
}

func storedSize(chunks []chunk) (size int) {
	for i := range chunks {
		size += len(chunks[i].stored.Data)
	}
	return size
}

// admit takes in the news of one queue.
func (s *stream) admit(pulled *wire.Pulled, chunks []chunk) {
	if pulled.Gap != nil && len(s.others.kept) > 0 {
		s.others.unseen = s.link.consumer.config.Ordered
	}
	if gap := pulled.Gap; gap != nil && gap.Cause == wire.GapCause_Lost {
		s.ledger.lose(gap.First, s.cursor.Epoch)
		s.cursor.Offset, s.cursor.Epoch = gap.First, 0
	} else if gap != nil {
		s.advance(&chunk{span: span{s.cursor.Offset, gap.End, 0}})
	}
	for i := range chunks {
		ch := &chunks[i]
		if ch.first = s.cursor.Offset; ch.end > ch.first {
			s.advance(ch)
		}
	}
	if pulled.NextOffset > s.cursor.Offset {
		s.advance(&chunk{span: span{s.cursor.Offset, pulled.NextOffset, pulled.NextEpoch}})
	}
	if s.troubled {
		delete(s.link.consumer.failures, s)
	}
	s.behind, s.end, s.troubled = s.cursor.Offset < pulled.End, pulled.End, false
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
	case !Passing(err):
		c.fail(err)
	default:
		// Only these mean that there is something to read, and so only these end with news of the queue.
		if code := errcode.Of(err); code == errcode.Damaged || code == errcode.Busy || code.Uncertain() {
			if c.failures[s] == nil {
				c.alerts.Warn("cannot read a queue; trying again", "topic", s.topic.name, "queue", s.cursor.Queue, "error", err)
			}
			c.failures[s] = err
		}
		s.troubled, s.notBefore = true, now()+queuePause
	}
}
