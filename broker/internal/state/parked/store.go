// Package parked is the part of the state machine that holds messages outside their queues: delayed messages,
// retries, dead letters and the messages of open transactions.
//
// A parked message is a Record in the commit log, filed in a queue of the store that no topic owns. Its
// offset there is its row, and its first row is its id. The replicated state is little more than bitmaps
// of the ids that are still pending, so it stays small with millions of them.
//
// A pending record outlasts its segment in the archive, under the same row. Rows below the floor are the exception:
// copy.go says how theirs were given new ones.
//
// Apply never reads a record back, because a replica that replays old entries may no longer have it. A
// command carries whatever it stores. The leader builds those commands from Read and NextDue.
//
// Store.mu is taken before the locks of package topics, and is not held while a record is read.
package parked

import (
	"sync"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/timeline"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

// StoredAs names the rows in the store. It cannot be a topic's name or a lane's, since those have a number after an @.
const StoredAs = "@parked"

var rowsID = engine.QueueID{Topic: StoredAs}

// Store implements command.Part. It is safe for concurrent use.
type Store struct {
	// OnEnter, if set, is told by Apply of each batch that enters a topic's queue, and whose it is if that is known.
	OnEnter func(e replication.Entry, topicID int64, ordinal uint64, owner string)

	topics *topics.Table
	sooner chan struct{} // holds a token once an entry may have come first in the timeline
	chores chan struct{} // holds a token while Sweep or Index has work
	keying chan struct{} // holds a token while a step of ReadKeys runs

	mu sync.Mutex
	// concluded is closed and replaced when a shipment ends.
	concluded chan struct{}
	state
}

// state is all that Restore replaces.
type state struct {
	engine *engine.Engine
	rows   *engine.Queue

	// Replicated.
	boxes     map[box]map[int64]*roaring64.Bitmap // pending ids by topic; no map or bitmap is empty
	byTopic   map[int64]map[box]bool              // the boxes that hold something of each topic
	floor     uint64
	copies    []copyRun // by row
	issued    []termIDs
	writers   *writers
	tokens    tokens
	decisions decisions
	// Of messages that go to other broker groups, or come from them.
	sender     int64
	shipments  []*Shipment
	receipts   []*Receipt // least recent first
	forwarding forwarding
	unfolded   unfolded

	// Derived.
	pending  *roaring64.Bitmap // all boxes together
	claimed  *roaring64.Bitmap // all shipments together
	counts   [Abandoned + 1]int64
	sets     int
	timeline timeline.Timeline
	// unindexed is the ids of the checkpoint that are not in the timeline yet.
	unindexed *roaring64.Bitmap
	keys      keyIndex
	// unkeyed is, by topic, the timers of the checkpoint whose keys have not been read yet.
	unkeyed map[int64]*roaring64.Bitmap
}

// box names the parked messages of one kind and group, over all topics.
type box struct {
	kind  Kind
	group string
}

// Set names the parked messages of one kind, group and topic.
type Set struct {
	Kind    Kind
	Group   string
	TopicID int64
}

// Set returns the set of the labelled message.
func (l *Label) Set() Set { return Set{l.Kind, l.Group, l.TopicID} }

// New returns a store that drops the messages of each topic that table deletes.
func New(table *topics.Table) *Store {
	s := &Store{
		topics: table, sooner: make(chan struct{}, 1), chores: make(chan struct{}, 1), keying: make(chan struct{}, 1),
		concluded: make(chan struct{}), state: newState(),
	}
	table.OnDrop(s.dropTopic)
	return s
}

func newState() state {
	return state{
		boxes: make(map[box]map[int64]*roaring64.Bitmap), byTopic: make(map[int64]map[box]bool),
		writers: newWriters(), decisions: newDecisions(),
		pending: roaring64.New(), unindexed: roaring64.New(), claimed: roaring64.New(), forwarding: forwarding{departed: roaring64.New()},
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (s *state) idsOf(set Set) *roaring64.Bitmap {
	return s.boxes[box{set.Kind, set.Group}][set.TopicID]
}

func (s *state) holds(set Set, id uint64) bool {
	ids := s.idsOf(set)
	return ids != nil && ids.Contains(id)
}

func (s *state) putSet(set Set, ids *roaring64.Bitmap) {
	b := box{set.Kind, set.Group}
	if s.boxes[b] == nil {
		s.boxes[b] = make(map[int64]*roaring64.Bitmap)
	}
	if s.byTopic[set.TopicID] == nil {
		s.byTopic[set.TopicID] = make(map[box]bool)
	}
	s.boxes[b][set.TopicID], s.byTopic[set.TopicID][b] = ids, true
	s.sets++
	s.counts[set.Kind] += int64(ids.GetCardinality())
	s.pending.Or(ids.Clone())
}

func (s *state) dropSet(set Set) {
	ids := s.idsOf(set)
	if ids == nil {
		return
	}
	b := box{set.Kind, set.Group}
	if delete(s.boxes[b], set.TopicID); len(s.boxes[b]) == 0 {
		delete(s.boxes, b)
	}
	if delete(s.byTopic[set.TopicID], b); len(s.byTopic[set.TopicID]) == 0 {
		delete(s.byTopic, set.TopicID)
	}
	s.sets--
	if !ids.IsEmpty() {
		s.counts[set.Kind] -= int64(ids.GetCardinality())
		s.pending.AndNot(ids)
		s.unclaim(func(sh *Shipment) bool { return *sh.Set == *set.name() })
	}
}

func (s *state) add(set Set, id uint64) {
	if s.idsOf(set) == nil {
		s.putSet(set, roaring64.New())
	}
	s.idsOf(set).Add(id)
	s.pending.Add(id)
	s.counts[set.Kind]++
}

// remove takes a pending id out of its set.
func (s *state) remove(set Set, id uint64) {
	ids := s.idsOf(set)
	ids.Remove(id)
	s.pending.Remove(id)
	s.counts[set.Kind]--
	if ids.IsEmpty() {
		s.dropSet(set)
	}
}

func (s *Store) dropTopic(topicID int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for b := range s.byTopic[topicID] {
		s.dropSet(Set{b.kind, b.group, topicID})
	}
	delete(s.unkeyed, topicID)
	signal(s.chores)
}

// Fate is what has become of a parked message.
type Fate int

const (
	// Unknown is for an id that was never given out, was lost with the tail of the log, or is of a timer that
	// was carried to another broker group.
	Unknown Fate = iota
	Pending
	// Delivered is remembered of transactions and dead letters, and Withdrawn of every kind.
	Delivered
	Withdrawn
	// Gone is for the rest: fired, expired, deleted with its topic, or decided too long ago.
	Gone
)

// Fate looks up an id that a client gave.
func (s *Store) Fate(id *wire.ParkedID) Fate {
	s.mu.Lock()
	defer s.mu.Unlock()
	number := uint64(id.Number)
	switch term := s.termOf(number); {
	case term == 0, term != replication.Term(id.Epoch), s.forwarding.departed.Contains(number):
		return Unknown
	case s.pending.Contains(number):
		return Pending
	}
	return s.decisions.of(number)
}

// PublicID returns what clients call a pending id.
func (s *Store) PublicID(id uint64) *wire.ParkedID {
	s.mu.Lock()
	defer s.mu.Unlock()
	return &wire.ParkedID{Epoch: int64(s.termOf(id)), Number: int64(id)}
}

// IsPending reports whether id is in any set.
func (s *Store) IsPending(id uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.pending.Contains(id)
}
