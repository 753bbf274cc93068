package producer

import (
	"context"
	"fmt"
	"iter"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/prefetch"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

const (
	// entryCost and batchCost are charged to the buffer for the bookkeeping of a message and of a batch.
	entryCost = 16
	batchCost = 512
	// framing is what a sealed batch needs beside its messages, rounded up.
	framing = 128
)

// queue is the batches on their way to one queue. They are sent, and finished, in order.
type queue struct {
	topic *topic
	link  *link
	id    int32

	front, back *pending
	// spare is where the last message ended, as a hint to the processor's cache.
	spare prefetch.Address
	// unfixed is the first batch that the sequencer has not fixed, or nil.
	unfixed   *pending
	sequencer sequencer
	// carrier is the token of the request that took the latest batch.
	carrier        int64
	uncertainSince time.Time
	// resting keeps it from being sent until the next tick, or the first after restUntil. singly keeps it to one batch
	// in flight until a little later.
	resting, singly bool
	restUntil       time.Time
	// recutIn is the spell of slowdown in which its batches were last made small.
	recutIn int
	// trouble is the broker's last refusal of the front batch alone.
	trouble error

	// listed is set while it is in link.ready, to whose readyBytes it has added listedBytes.
	listed      bool
	listedBytes int
	listedMs    int64 // when the batch began that it was listed for
	nextReady   *queue
}

// entry says whom to tell about one message. At most one field is set.
type entry struct {
	done   func(message.Receipt, error)
	ticket *ticket
}

// forsaken stands for the ticket of a sender that has stopped waiting.
var forsaken = new(ticket)

// pending is a batch, from its first message until the application has all its results.
type pending struct {
	queue *queue
	next  *pending

	builder batch.Builder
	// sealed is room for an envelope and then the finished batch; nil while the builder has the bytes.
	sealed []byte
	// frozen is set once it takes no more messages. Whoever has it in flight may then seal it unlocked.
	frozen bool
	// entries has one for each message, up to the last that has somebody to tell.
	entries []entry
	// keyless and callbacks count the messages without a key and with a callback.
	keyless, callbacks int
	charged            int

	// A batch that takes over the messages of another inherits these four.
	serial   uint64
	began    time.Time
	beganMs  int64
	doubtful bool // its messages may also have been stored on another queue
	// inherited is set on such a batch. It takes only messages that share that heritage.
	inherited bool

	// first is the receipt of its first message, and err its failure.
	first message.Receipt
	err   error

	// These back the entries and the directory of a small batch, and so come into the cache with it.
	fewEntries   [6]entry
	fewDirectory [128]byte
}

var pendings = sync.Pool{New: func() any {
	b := new(pending)
	b.entries, b.builder = b.fewEntries[:0], batch.NewBuilder(b.fewDirectory[:0])
	return b
}}

// count returns how many messages b holds.
func (b *pending) count() int { return b.builder.Count() }

// takes reports whether a message can join b, which may be nil. from is the batch that it comes out of.
func (b *pending) takes(size int, from *pending, config *Config) bool {
	return b != nil && !b.frozen && b.builder.Size()+size+framing <= b.queue.topic.slow.batchLimit(config) && b.count() < batch.MaxMessages &&
		b.inherited == (from != nil) && (from == nil || from.serial == b.serial && from.doubtful == b.doubtful)
}

// add copies a message, which adds at most size bytes, to the end of q.
func (p *Producer) add(q *queue, m *batch.Message, size int, e entry, from *pending) {
	b := q.back
	wide := len(q.topic.queues) >= wideTopic
	if wide {
		q.prefetchBack(size)
	}
	if !b.takes(size, from, &p.config) {
		b = p.beginBatch(q, size, from)
	} else if b.builder.Room() < size {
		rpc.PutBuffer(b.builder.Move(rpc.GetBuffer(b.builder.Size() + size + framing)))
	}
	if m.Time == 0 && p.tickMs > b.beganMs {
		m.Time = p.tickMs // the batch has been open for a while
	}
	b.builder.Add(m)
	if wide {
		q.spare = b.builder.Spare()
	} else {
		b.prefetchRoom(size, m.Key != "")
	}
	b.enter(e, m.Key == "")
	p.charge(b, q.link, size+entryCost)
	if q.listed {
		q.listedBytes += size
		q.link.readyBytes += size
	} else if b == q.unfixed {
		q.offer()
	}
}

// enter accounts for the message that was added last.
func (b *pending) enter(e entry, keyless bool) {
	if keyless {
		b.keyless++
	}
	if e.done != nil || e.ticket != nil {
		b.listen(e)
	}
}

func (b *pending) listen(e entry) {
	for len(b.entries) < b.count()-1 {
		b.entries = append(b.entries, entry{})
	}
	b.entries = append(b.entries, e)
	if e.done != nil {
		b.callbacks++
	} else if e.ticket != forsaken {
		e.ticket.batch = b
	}
}

func (p *Producer) beginBatch(q *queue, size int, from *pending) *pending {
	b := pendings.Get().(*pending)
	b.queue = q
	if from == nil {
		p.serial++
		b.serial, b.began = p.serial, time.Now()
		b.beganMs = b.began.UnixMilli()
	} else {
		b.serial, b.began, b.beganMs, b.doubtful, b.inherited = from.serial, from.began, from.beganMs, from.doubtful, true
		p.countFlushes(b, +1)
	}
	// A good guess saves copies as the batch grows. Its cap keeps many queues from holding much unused room.
	guess := min(q.topic.lastSize, p.config.BufferBytes/(2*len(q.topic.queues)))
	if p.crowd.crowded { // it is likely to get its share
		guess = min(8*size, p.config.BufferBytes/len(q.topic.queues)*5/4)
	}
	slow := q.topic.slow
	if slow.active() {
		guess = min(guess, slow.batchBytes)
	}
	b.builder.Reset(rpc.GetBuffer(max(size+framing, guess))[:batch.EnvelopeSize], b.beganMs)

	if q.back == nil {
		q.front = b
	} else {
		q.back.next = b
	}
	q.back = b
	if q.unfixed == nil {
		q.unfixed = b
	}
	q.topic.batches++
	p.batches++
	if from == nil || !slow.active() { // what recut makes must not fill the buffer further
		p.charge(b, q.link, batchCost)
	}
	if !p.ticking {
		p.ticking = true
		signal(p.wakeClock)
	}
	return b
}

func (b *pending) seal(codec batch.Codec) {
	if b.sealed == nil {
		b.sealed = b.builder.Finish(codec)
	}
}

func (b *pending) size() int {
	if b.sealed != nil {
		return len(b.sealed)
	}
	return batch.EnvelopeSize + b.builder.Size()
}

// messages seals b, which must not be in flight, and reads it back.
func (b *pending) messages() iter.Seq2[*batch.Message, entry] {
	b.seal(batch.None)
	data, entries := b.sealed[batch.EnvelopeSize:], b.entries
	return func(yield func(*batch.Message, entry) bool) {
		parsed, err := batch.ParseVerified(data)
		var r batch.Reader
		if err == nil {
			r, err = parsed.Messages()
		}
		if err != nil {
			panic(fmt.Sprintf("perigee: a producer cannot read its own batch: %v", err))
		}
		var m batch.Message
		for r.Next() {
			var e entry
			if r.Index < len(entries) {
				e = entries[r.Index]
			}
			if m = r.Message(); !yield(&m, e) {
				return
			}
		}
	}
}

// dropForsaken takes out of b, which is not fixed, the messages whose senders have left.
func (p *Producer) dropForsaken(b *pending) {
	q := b.queue
	messages := b.messages()
	old := b.sealed
	b.sealed, b.entries, b.keyless, b.callbacks = nil, nil, 0, 0
	b.builder.Reset(rpc.GetBuffer(len(old))[:batch.EnvelopeSize], b.beganMs)
	for m, e := range messages {
		if e.ticket != forsaken {
			b.builder.Add(m)
			b.enter(e, m.Key == "")
		} else {
			size, _ := m.Check(batch.HighestMaxBody)
			p.charge(b, q.link, -min(size+entryCost, b.charged))
		}
	}
	rpc.PutBuffer(old)
	p.announceRoom()
	if b.count() == 0 {
		q.remove(b)
		p.release(b)
		q.offer()
	}
}

// frontIsFixed reports whether the front batch must stay as it is and where it is, until a broker answers.
func (q *queue) frontIsFixed() bool { return q.sequencer.fixed > 0 }

// awaitsAnswer is frontIsFixed, unless the broker group is lost for good. Whatever that stored is lost with it.
func (q *queue) awaitsAnswer() bool {
	return q.frontIsFixed() && (q.inFlight() || !q.link.group.Forgotten())
}

func (q *queue) inFlight() bool { return q.sequencer.flying != 0 }

// fixed yields the batches that the sequencer has fixed.
func (q *queue) fixed(yield func(*pending) bool) {
	for b := q.front; b != q.unfixed && yield(b); {
		b = b.next
	}
}

// lastFixed returns the last of those, or nil.
func (q *queue) lastFixed() (last *pending) {
	for b := range q.fixed {
		last = b
	}
	return last
}

// findUnfixed catches up with the sequencer, which may have let go of some batches.
func (q *queue) findUnfixed() {
	q.unfixed = q.front
	for range q.sequencer.fixed {
		q.unfixed = q.unfixed.next
	}
}

// next returns the batch that may be sent now, or nil.
func (q *queue) next() *pending {
	switch {
	case q.resting:
	case q.frontIsFixed() && !q.inFlight():
		return q.front
	case q.topic.moving.IsZero() && (!q.inFlight() || !q.singly && q.sequencer.hasRoom(&q.link.session)):
		return q.unfixed
	}
	return nil
}

func (q *queue) sendable() bool { return q.next() != nil }

// offer lists q for the next request, if it has something to send.
func (q *queue) offer() {
	if b := q.next(); b != nil && !q.listed {
		q.link.list(q, b)
	}
}

func (q *queue) remove(b *pending) {
	var before *pending
	at := &q.front
	for *at != b {
		before, at = *at, &(*at).next
	}
	if *at = b.next; q.back == b {
		q.back = before
	}
	if q.unfixed == b {
		q.unfixed = b.next
	}
	b.next = nil
	q.topic.batches--
}

// cutAfter takes off q the batches behind keep, and returns the first. keep is the last fixed batch, or nil
// if none is in flight.
func (q *queue) cutAfter(keep *pending) *pending {
	chain := q.front
	if keep != nil {
		chain, keep.next = keep.next, nil
	} else if chain != nil {
		for b := range q.fixed {
			b.doubtful = true
		}
		q.sequencer.release()
		q.front, q.trouble = nil, nil
	}
	q.back, q.unfixed = keep, nil
	for b := chain; b != nil; b = b.next {
		q.topic.batches--
	}
	return chain
}

// explain says why the batches on q are still there. The error does not match OutcomeUnknown.
func (q *queue) explain() error {
	err := q.link.retry.Err()
	if err == nil && !q.topic.moving.IsZero() {
		err = q.topic.trouble
	}
	if err == nil {
		err = q.trouble
	}
	if err == nil {
		return q.link.explain()
	}
	return certain(err)
}

// certain returns err without the claim that an outcome is unknown, for a message that was never sent.
func certain(err error) error {
	if errcode.Of(err) == errcode.OutcomeUnknown {
		return errcode.New(errcode.Unreachable, "%s", err)
	}
	return err
}

// inspectQueue does one tick's work for q.
func (p *Producer) inspectQueue(q *queue, now time.Time) {
	if q.front != nil {
		p.reconsider(q, now)
		p.recut(q)
		q.resting, q.singly = now.Before(q.restUntil), q.singly && now.Sub(q.restUntil) < 4*tick
		q.offer()
	}
}

// reconsider moves or gives up what should wait on q no longer.
func (p *Producer) reconsider(q *queue, now time.Time) {
	p.evacuate(q, now)
	if q.front != nil && !q.inFlight() && now.Sub(q.topic.slow.since(q.front)) >= p.config.DeliveryTimeout {
		p.giveUp(q, fmt.Errorf("not acknowledged within %v: %w", p.config.DeliveryTimeout, cluster.WithCause(q.explain(), context.DeadlineExceeded)))
	}
}
