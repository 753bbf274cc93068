package consumer

import (
	"time"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

// stream is a queue, or its retry lane, from the moment this consumer begins to read it until it stops.
// A seek or a new lease makes a new stream.
type stream struct {
	link    *link
	topic   *topic
	source  message.Source
	holding *holding // nil without a group
	stopped bool
	// withheld is set while the consumer has older queues to read first.
	withheld bool

	// cursor is where the next pull starts, and began is where the first did.
	cursor wire.Cursor
	began  int64
	// behind is set unless the last pull reached the queue's end.
	behind bool
	// end is where the queue ended at the last pull.
	end int64
	// place is the stream's in the link's session.
	place place
	// served is set only during servedGoLast.
	served bool
	// notBefore holds back the pulls of a queue that has just failed.
	notBefore time.Duration
	troubled  bool

	// chunks wait to be opened, and head is the one that is being handed out.
	chunks []*chunk
	head   *opened
	// bytes is what the stream holds of the prefetch budget; fullAt is when that last reached its share.
	bytes  int
	fullAt time.Duration
	// grown is the growth of its opened chunks. waitsForRoom places it in Consumer.waitingForRoom.
	grown        int
	waitsForRoom bool

	// queued and next place the stream in Consumer.ready.
	queued bool
	next   *stream

	ledger ledger
	// polled is what Poll has returned and Commit has not yet covered.
	polled []span
	tasks  streamTasks
	others others
	// search is nil unless a member has died in the stream.
	search *search

	// skipped are the messages that an operator has dead-lettered. While there is a question, none is delivered.
	skipped  []*wire.Span
	question *wire.SkipQuestion
}

// chunk is a stored batch that has been pulled.
type chunk struct {
	// span also covers what the broker scanned over before the batch, and maybe after.
	span
	stored *wire.StoredBatch
	count  int // of messages in the batch
	// cost is what it takes of the prefetch budget, and growth the memory that decoding it adds.
	cost, growth int
	skip         []span
	loan         *loan // the memory of stored, if that is to be reused
}

// opened is a chunk's messages. offsets are those in the stream, which a retry does not show.
type opened struct {
	*chunk
	messages []message.Received
	offsets  []int64
	// taken counts the messages handed out, and unfinished those that a handler has yet to finish.
	taken, unfinished int
}

// take hands out the next n messages, and returns the stretch of the stream that they stand for.
func (o *opened) take(n int) span {
	s := o.span
	if o.taken > 0 {
		s.first = o.offsets[o.taken-1] + 1
	}
	if o.taken += n; o.taken < len(o.offsets) {
		s.end, s.term = o.offsets[o.taken-1]+1, o.stored.Epoch
	}
	return s
}

func (l *link) addStream(t *topic, cursor wire.Cursor, h *holding) *stream {
	s := &stream{
		link: l, topic: t, holding: h, cursor: cursor, began: cursor.Offset, behind: true,
		source: SourceOf(t.name, l.clusterID, l.group, cursor.Queue, cursor.Lane != ""),
	}
	if cursor.Lane == "" {
		l.consumer.queues++
	}
	if l.consumer.config.Withholds && cursor.Lane == "" {
		s.withheld, t.withheld, t.patientUntil = true, true, now()+withholdPatience
	}
	l.streams, t.obstacle = append(l.streams, s), obstacle{}
	l.consumer.discardsDue = l.consumer.discardsDue || len(t.route.Topic.Discards) > 0
	l.reconsider(s)
	return s
}

// restoreOrigin gives a retry the receipt of its first delivery.
func restoreOrigin(m *message.Received, name, value string) {
	message.ReadOrigin(&m.Receipt, name, value)
}

// stop ends delivery and drops what was fetched. The ledger stays, for a last commit.
func (s *stream) stop() {
	if s.stopped {
		return
	}
	s.fullAt = 0 // it is not to be pulled again for the room that it leaves
	s.release(s.bytes)
	s.stopped, s.chunks, s.head = true, nil, nil
	delete(s.link.consumer.failures, s)
	s.tasks.drop()
	s.grow(-s.grown)
	if session := s.link.session; session != nil {
		session.review(s, 0)
	}
	if s.cursor.Lane == "" {
		s.link.consumer.queues--
	}
}

// release returns bytes to the prefetch budget, and wakes the pullers that waited for them.
func (s *stream) release(bytes int) {
	if s.stopped {
		return
	}
	c := s.link.consumer
	wasFull, allWasFull := s.fullAt != 0, c.buffered >= c.config.Prefetch
	s.bytes -= bytes
	c.buffered -= bytes
	if wasFull && s.bytes < c.share() {
		s.fullAt = 0
		s.link.reconsider(s)
	}
	if allWasFull && c.buffered < c.config.Prefetch {
		for _, l := range c.links {
			if l.starved {
				l.wakePuller()
			}
		}
	}
}

// advance moves the cursor past a batch, or past a stretch with nothing to deliver if ch has none.
func (s *stream) advance(ch *chunk) {
	s.cursor.Offset, s.cursor.Epoch = ch.end, ch.term
	ch.skip = s.ledger.pulled(ch.span)
	if ch.stored != nil {
		s.chunks = append(s.chunks, ch)
		s.bytes += ch.cost
		s.link.consumer.buffered += ch.cost
		return
	}
	// The stretch joins whatever lies just before it, so that a sparse filter leaves no trail of spans.
	var before *span
	switch {
	case len(s.chunks) > 0:
		before = &s.chunks[len(s.chunks)-1].span
	case s.head != nil:
		before = &s.head.span
	case len(s.polled) > 0:
		before = &s.polled[len(s.polled)-1]
	}
	if before != nil && before.end == ch.first {
		before.end, before.term = ch.end, ch.term
	} else {
		s.finish(ch.span)
	}
}

func (s *stream) finish(done span) {
	if s.holding == nil {
		return
	}
	before := s.ledger.offset
	s.ledger.finish(done)
	// Newer queues may be waiting for the commit that reaches a fence.
	if len(s.topic.fences) > 0 && s.link.consumer.config.Ordered {
		for _, fence := range s.topic.fences[s.cursor.Queue] {
			if before < fence && fence <= s.ledger.offset {
				signal(s.link.member.commitSoon)
			}
		}
	}
}

func (s *stream) popChunk() *chunk {
	ch := s.chunks[0]
	if s.chunks[0] = nil; len(s.chunks) == 1 {
		s.chunks = s.chunks[:0] // a stream that keeps up uses one place again and again
	} else {
		s.chunks = s.chunks[1:]
	}
	return ch
}

// open decodes the next chunk into head. If nothing in it is to be delivered, head stays nil.
func (s *stream) open() error {
	ch := s.popChunk()
	all, err := s.source.AppendVerified(nil, ch.stored, ch.first)
	if err != nil {
		return err
	}
	o := &opened{chunk: ch, messages: all[:0], offsets: make([]int64, 0, len(all))}
	for i := range all {
		offset := offsetOf(ch.stored, ch.count-len(all)+i)
		if covers(ch.skip, offset) || s.isSkipped(ch, offset) {
			continue
		}
		n := len(o.messages)
		if o.messages = o.messages[:n+1]; n != i {
			o.messages[n] = all[i]
		}
		o.offsets = append(o.offsets, offset)
	}
	if o.unfinished = len(o.messages); o.unfinished > 0 {
		s.head = o
		s.grow(ch.growth)
	} else {
		s.finish(ch.span)
		s.release(ch.cost)
	}
	return nil
}

func offsetOf(stored *wire.StoredBatch, index int) int64 {
	if len(stored.Picks) > 0 {
		return stored.Offset + int64(stored.Picks[index])
	}
	return stored.Offset + int64(index)
}

// hasFresh reports whether the stream holds messages that were never handed out.
func (s *stream) hasFresh() bool { return s.head != nil || len(s.chunks) > 0 }

// mayDeliver reports whether the consumer can be sure, by its own clock, that the stream is its own, and no
// skip is being decided.
func (s *stream) mayDeliver(now time.Duration) bool {
	return !s.stopped && (s.holding == nil || now < s.link.member.trustedUntil && s.question == nil && !s.others.unseen)
}

// rotation is the streams that may have something to deliver, in the order of their turns.
type rotation struct{ first, last *stream }

func (r *rotation) push(s *stream) {
	if s.queued {
		return
	}
	if s.queued = true; r.first == nil {
		r.first = s
	} else {
		r.last.next = s
	}
	r.last = s
}

// pushFirst gives back the turn of a stream that was just popped.
func (r *rotation) pushFirst(s *stream) {
	if s.queued {
		return
	}
	if r.first == nil {
		r.last = s
	}
	r.first, s.next, s.queued = s, r.first, true
}

func (r *rotation) pop() *stream {
	s := r.first
	if s != nil {
		r.first, s.next, s.queued = s.next, nil, false
	}
	return s
}

// SourceOf describes a queue, or its lane.
func SourceOf(topic string, clusterID int32, g *cluster.Group, queue int32, lane bool) message.Source {
	source := message.Source{Topic: topic, Queue: int(queue), ClusterID: clusterID, GroupHash: g.Hash}
	if lane {
		source.OnSystemHeader = restoreOrigin
	}
	return source
}
