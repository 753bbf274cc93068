package producer

import (
	"fmt"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/msgid"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

// acknowledge notes where a batch is stored, and finishes those at the front of its queue that are.
func (p *Producer) acknowledge(sent *parcel, result *wire.SendOutcome) {
	q := sent.queue
	sent.batch.first = message.Receipt{
		ID:       msgid.ID{Cluster: uint32(q.link.clusterID), Group: q.link.group.Hash, Epoch: uint32(result.Epoch), Ordinal: uint64(result.Ordinal)},
		Queue:    int(q.id),
		Offset:   result.Offset,
		StoredAt: time.UnixMilli(result.Time),
	}
	for range q.sequencer.succeed(sent.envelope.Sequence) {
		b := q.front
		q.remove(b)
		q.trouble = nil
		q.topic.slow.stored(b)
		p.finish(b)
	}
	if !q.inFlight() {
		q.findUnfixed()
	}
}

// giveUp fails the front batch of q and all behind it, none of which may be in flight: storing those would
// leave a hole in their keys' order.
func (p *Producer) giveUp(q *queue, cause error) {
	if q.front == nil {
		return
	}
	err := q.failure(cause)
	chain := q.cutAfter(nil)
	for b := chain; b != nil; b = chain {
		chain = b.next
		if b.first, b.err = (message.Receipt{}), err; b.doubtful {
			b.err = cluster.Uncertain(err)
		}
		p.finish(b)
	}
}

// giveUpFixed fails only the fixed batches of q. None may be in flight, so the outcome of each is unknown.
func (p *Producer) giveUpFixed(q *queue, cause error) {
	for q.front != q.unfixed {
		b := q.front
		q.remove(b)
		b.first, b.err = message.Receipt{}, cluster.Uncertain(q.failure(cause))
		p.finish(b)
	}
	q.sequencer.release()
	q.trouble = nil
}

func (q *queue) failure(cause error) error {
	return fmt.Errorf("send to queue %d of topic %q: %w", q.id, q.topic.name, cause)
}

// finish hands out the results of b, which has left its queue. Blocked senders get theirs at once, so that
// they never wait for a callback.
func (p *Producer) finish(b *pending) {
	b.dropBytes()
	if p.unheard == nil && len(b.entries) < b.count() {
		p.unheard = b.err
	}
	if b.callbacks < len(b.entries) {
		for i, e := range b.entries {
			switch {
			case e.ticket == forsaken, e.done != nil:
			case e.ticket != nil:
				e.ticket.resolve(Result{b.receipt(i), b.err})
			case p.unheard == nil:
				p.unheard = b.err
			}
		}
	}
	if b.callbacks == 0 {
		p.release(b)
		return
	}
	p.finished = append(p.finished, b)
	signal(p.wakeCalls)
}

func (b *pending) receipt(i int) message.Receipt {
	r := b.first
	if b.err == nil {
		r.ID.Ordinal += uint64(i)
		r.Offset += int64(i)
	}
	return r
}

// runCallbacks calls the application's callbacks, one at a time, until the producer stops. A batch stays
// charged to the buffer until then, so slow callbacks push back.
func (p *Producer) runCallbacks() {
	var due []*pending
	for range p.wakeCalls {
		p.mu.Lock()
		due, p.finished = p.finished, due[:0]
		p.mu.Unlock()
		for _, b := range due {
			for i, e := range b.entries {
				if e.done != nil {
					e.done(b.receipt(i), b.err)
				}
			}
		}
		p.mu.Lock()
		for _, b := range due {
			p.release(b)
		}
		p.mu.Unlock()
		clear(due)
	}
}

func (b *pending) dropBytes() {
	if b.sealed != nil {
		rpc.PutBuffer(b.sealed)
		b.sealed = nil
	}
	b.frozen = true
}

// release ends the life of b, which has left its queue.
func (p *Producer) release(b *pending) {
	p.batches--
	p.charge(b, b.queue.link, -b.charged)
	p.announceRoom()
	p.countFlushes(b, -1)
	b.dropBytes()
	clear(b.entries)
	*b = pending{builder: b.builder, entries: b.entries[:0]}
	if b.count() <= batch.MaxMessages/8 {
		pendings.Put(b)
	}
}

func (p *Producer) countFlushes(b *pending, change int) {
	for _, f := range p.flushes {
		if b.serial <= f.serial {
			if f.left += change; f.left == 0 {
				close(f.done)
			}
		}
	}
}
