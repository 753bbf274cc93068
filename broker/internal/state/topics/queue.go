package topics

import (
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/storelib/engine"
)

// Queue is a hosted queue of a topic, or a lane beside one. A lane holds the retries and resent dead letters of one
// consumer group, so that other groups do not see them. It has offsets of its own, is not in the key index, and
// lasts as long as its topic.
type Queue struct {
	TopicID int64
	ID      int32
	Stored  Stored
	// LastDirectSend is when this broker last took a send without a layout epoch, in Unix milliseconds. It is
	// no part of the replicated state.
	LastDirectSend atomic.Int64

	parent   *Queue        // of a lane
	sums     *sums         // its topic's
	lastTerm atomic.Uint64 // of the last batch; zero until it is known
	in, out  flow          // since the last TakeTraffic

	mu      sync.Mutex
	tally   Tally
	lanes   map[string]*Queue
	waiters []waiter

	name string // of a lane
}

func newQueue(topicID int64, id int32, stored *engine.Queue) *Queue {
	_, end := stored.Bounds()
	return &Queue{TopicID: topicID, ID: id, Stored: Stored{Queue: stored}, tally: unlisted(end)}
}

// KeyHash returns what stands for a key or look-up key in the key index.
func KeyHash(key []byte) uint64 { return xxhash.Sum64(key) }

func appendKeyHashes(hashes []uint64, b *batch.Batch) []uint64 {
	for key := range b.Keys() {
		hashes = append(hashes, KeyHash(key))
	}
	return hashes
}

// AppendKeyHashes appends those that Append gave the store with a batch. dir is the name there of its topic or lane.
func AppendKeyHashes(hashes []uint64, dir string, data []byte) ([]uint64, error) {
	b, err := batch.ParseVerified(data)
	if err != nil || !b.Indexed() || strings.HasPrefix(dir, "@") {
		return hashes, err
	}
	return appendKeyHashes(hashes, &b), nil
}

// Append adds a valid batch, which is a slice of the entry's data, to the end of q, and wakes its
// readers. Only a Part's Apply calls it.
func (t *Table) Append(q *Queue, e replication.Entry, data []byte) (engine.Entry, error) {
	position, err := command.PositionOf(e, data)
	if err != nil {
		return engine.Entry{}, err
	}
	b, err := batch.ParseVerified(data)
	if err != nil {
		return engine.Entry{}, err
	}
	if t.hashes = t.hashes[:0]; b.Indexed() && q.parent == nil {
		t.hashes = appendKeyHashes(t.hashes, &b)
	}
	// The term goes first: a reader that sees the new end must not pair it with the old term.
	q.lastTerm.Store(uint64(e.Term))
	stored, err := q.Stored.Append(engine.Batch{
		Position: position, Size: uint32(len(data)), Count: uint32(b.Count), Time: e.Time, Term: uint64(e.Term), KeyHashes: t.hashes,
	})
	if err != nil {
		return stored, err
	}
	q.grew(stored, e.Feature)
	if q.parent != nil {
		q.parent.wake()
	} else {
		q.in.add(b.Count, len(data))
	}
	return stored, nil
}

// LastTerm returns the Raft term of the queue's last batch, or zero if none is retained. If the queue grows
// meanwhile, it may be the term of a later batch.
func (q *Queue) LastTerm() (replication.Term, error) {
	start, end := q.Stored.Bounds()
	if term := q.lastTerm.Load(); term != 0 || start == end {
		return replication.Term(term), nil
	}
	last, err := q.Stored.LastTerm()
	if err != nil {
		return 0, err
	}
	q.lastTerm.CompareAndSwap(0, last)
	return replication.Term(q.lastTerm.Load()), nil
}

// Survived checks a reader's position, which is an offset and the term of the message before it. It returns the
// offset itself, unless the group has since lost the tail of its log and used offsets again. Then it returns the
// first offset that may hold another message than the reader saw. Term zero skips the check.
//
// The answer depends on what this replica retains, so Apply must not ask. A leader asks before it proposes.
func (q *Queue) Survived(offset uint64, term replication.Term) (uint64, error) {
	start, end := q.Stored.Bounds()
	if offset <= start || term == 0 {
		return min(offset, end), nil
	}
	last, err := q.LastTerm()
	if err != nil || last <= term {
		return min(offset, end), err
	}
	rewritten, err := q.Stored.OffsetAfterTerm(uint64(term))
	return min(offset, rewritten), err
}

// InBucket reports whether reading at an offset may take a bucket, which can be slow or down.
func (q *Queue) InBucket(offset uint64) bool {
	below, remote := q.Stored.Archived()
	return remote && offset <= below
}

// OpenLane returns a lane of q, and makes it if need be. The name must be valid for a consumer group.
// Only a Part's Apply calls it.
func (t *Table) OpenLane(q *Queue, name string) (*Queue, error) {
	if lane := q.Lane(name); lane != nil {
		return lane, nil
	}
	stored, err := t.openStored(q.TopicID, laneDir(q.TopicID, name), q.ID)
	if err != nil {
		return nil, err
	}
	lane := newQueue(q.TopicID, q.ID, stored)
	lane.parent, lane.name, lane.sums = q, name, q.sums
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.lanes == nil {
		q.lanes = make(map[string]*Queue)
	}
	q.lanes[name] = lane
	return lane, nil
}

// Lane returns q itself for the empty name, and nil for a lane that nothing has entered.
func (q *Queue) Lane(name string) *Queue {
	if name == "" {
		return q
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.lanes[name]
}

// LaneName returns that of a lane, which is its group's, or nothing for a queue.
func (q *Queue) LaneName() string { return q.name }

// Lanes returns those of q, in order of name.
func (q *Queue) Lanes() []*Queue {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.lanes) == 0 {
		return nil
	}
	return slices.SortedFunc(maps.Values(q.lanes), func(a, b *Queue) int { return strings.Compare(a.name, b.name) })
}

// QueueOrLane returns a hosted queue, or with a name its lane. It returns nil if there is none.
func (t *Topic) QueueOrLane(id int32, lane string) *Queue {
	if q := t.Queue(id); q != nil {
		return q.Lane(lane)
	}
	return nil
}

// QueuesAndLanes yields each hosted queue, and after it its lanes.
func (t *Topic) QueuesAndLanes() iter.Seq[*Queue] {
	return func(yield func(*Queue) bool) {
		for _, q := range t.Hosted {
			if !yield(q) {
				return
			}
			for _, lane := range q.Lanes() {
				if !yield(lane) {
					return
				}
			}
		}
	}
}
