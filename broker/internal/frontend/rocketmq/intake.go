package rocketmq

import (
	"math/bits"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/frontend/access"
	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/rpc"
)

const (
	// mergeBytes is the size up to which neighbours share a batch. A pull reads a batch whole, and these
	// clients ask for 32 messages at a time.
	mergeBytes = 64 << 10
	// A round, which is one entry, ends at either limit, unless its first bundle alone is larger.
	roundBytes   = 4 << 20
	roundBundles = 4096
	// batchOverhead covers a batch's envelope, header and checksum.
	batchOverhead = batch.EnvelopeSize + 32
)

// queueKey is a queue as a client names it.
type queueKey struct {
	topic  string
	number int
}

// parking says why a message waits outside its queue. Its zero value is that of a plain send.
type parking struct {
	due           int64
	producerGroup string
}

// waiter is a send that has not been answered.
type waiter struct {
	reply remoting.Reply
	count int32 // of its messages
	// traceable is for the Go client, which traces a send only if the reply allows it.
	traceable bool
}

// bundle is a batch for one queue, and the sends that are in it. Where it goes is settled only when it is stored.
type bundle struct {
	queueKey
	parking
	// caller and createQueues are those of its first send. The others have the same user.
	caller       caller
	createQueues int
	began        time.Time

	builder batch.Builder
	// sealed is room for an envelope and then the batch, once it can take no more.
	sealed  []byte
	waiters []waiter
	// recallHandle is set once a delayed message is parked.
	recallHandle string

	// to is set for each attempt, and err by one that fails.
	to  destination
	err error
}

var bundles = sync.Pool{New: func() any { return new(bundle) }}

func newBundle(s *sendRequest, park parking) *bundle {
	b := bundles.Get().(*bundle)
	createQueues, _ := s.IntOr(s.names.defaultQueues, 0)
	b.queueKey, b.parking, b.began = queueKey{strings.Clone(s.key.topic), s.key.number}, park, time.Now()
	b.caller, b.createQueues = callerOf(s.Request), int(min(createQueues, access.AutoQueuesPerGroup))
	return b
}

// begin starts the bundle's batch, with room for messages of a size.
func (b *bundle) begin(builder *batch.Builder, size int) {
	builder.Reset(rpc.GetBuffer(batchOverhead + size)[:batch.EnvelopeSize], b.began.UnixMilli())
}

func (b *bundle) size() int {
	if b.sealed != nil {
		return len(b.sealed)
	}
	return batch.EnvelopeSize + b.builder.Size()
}

// bundleMemory is what the buffer of a bundle takes for messages of a size, since rpc.GetBuffer rounds up.
func bundleMemory(size int) int { return 1 << bits.Len(uint(batchOverhead+size-1)) }

func (b *bundle) parked() bool { return b.parking != parking{} }

func (b *bundle) add(s *sendRequest, reply remoting.Reply) {
	if b.builder.Room() < s.size {
		rpc.PutBuffer(b.builder.Move(rpc.GetBuffer(batchOverhead + b.builder.Size() + s.size)))
	}
	if s.batched {
		// It has been checked, so it cannot fail.
		_ = s.each(batch.HighestMaxBody, func() error { b.builder.Add(&s.message.Message); return nil })
	} else {
		b.builder.Add(&s.message.Message)
	}
	b.await(s, reply)
}

// await has a send answered once the bundle is stored.
func (b *bundle) await(s *sendRequest, reply remoting.Reply) {
	b.waiters = append(b.waiters, waiter{reply, int32(s.count), s.Language == remoting.Go})
}

// release is called once every waiter has been answered.
func (b *bundle) release() {
	rpc.PutBuffer(b.sealed)
	clear(b.waiters)
	*b = bundle{builder: b.builder, waiters: b.waiters[:0]}
	bundles.Put(b)
}

// intake is the sends of all connections that wait for the log. Those for one queue stay in their order. The
// listener's limit on bytes in flight bounds it.
type intake struct {
	// filled is signalled when a bundle is added.
	filled chan struct{}

	mu      sync.Mutex
	waiting []*bundle
	// open has each queue's last plain bundle in waiting, unless that is sealed.
	open map[queueKey]*bundle
}

func (q *intake) add(s *sendRequest, reply remoting.Reply, park parking) {
	q.mu.Lock()
	defer q.mu.Unlock()
	plain := park == parking{}
	if b := q.open[s.key]; plain && b != nil && b.builder.Size()+s.size <= mergeBytes && b.caller.user == s.User.Name() {
		b.add(s, reply)
		return
	}
	b := newBundle(s, park)
	b.begin(&b.builder, s.size)
	b.add(s, reply)
	if q.push(b); plain {
		q.open[b.queueKey] = b
	}
}

func (q *intake) addSealed(b *bundle) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.open, b.queueKey) // later sends must not overtake it
	q.push(b)
}

// push is called with mu held.
func (q *intake) push(b *bundle) {
	q.waiting = append(q.waiting, b)
	select {
	case q.filled <- struct{}{}:
	default:
	}
}

// take appends a round's bundles to round, sealed.
func (q *intake) take(round []*bundle) []*bundle {
	q.mu.Lock()
	n := roundOf(q.waiting)
	round = append(round, q.waiting[:n]...)
	q.waiting = slices.Delete(q.waiting, 0, n)
	for _, b := range round {
		if q.open[b.queueKey] == b {
			delete(q.open, b.queueKey)
		}
	}
	q.mu.Unlock()
	for _, b := range round {
		if b.sealed == nil {
			b.sealed = b.builder.Finish(batch.None)
		}
	}
	return round
}

// roundOf returns how many of the first bundles make a round.
func roundOf(waiting []*bundle) int {
	size := 0
	for i, b := range waiting {
		if size += b.size(); i == roundBundles || i > 0 && size > roundBytes {
			return i
		}
	}
	return len(waiting)
}
