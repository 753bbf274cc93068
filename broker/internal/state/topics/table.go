// Package topics is the part of the state machine that holds the cluster's catalog, and the queues that
// this broker group hosts.
//
// Lock order: Table.mu, then a Queue's mu. Neither is held while calling out.
package topics

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

// Table is safe for concurrent use. Only the state machine's goroutine changes it.
type Table struct {
	group  string
	onDrop []func(topicID int64)
	hashes []uint64 // Append's scratch
	dirs   dirs
	moves  atomic.Uint64
	// limited is set while the catalog has a quota.
	limited atomic.Bool

	mu       sync.RWMutex
	store    *engine.Engine
	catalog  catalog.Catalog
	groupID  int64 // zero until the log has given one
	byID     map[int64]*Topic
	changing map[int64]*Topic                  // those of byID with a change under way
	tokens   map[int64]int64                   // by topic id: that of the request that created it
	fences   map[int64]*records.RecordedFences // by topic id, while its change is fencing
	changed  chan struct{}
}

// Topic is a live topic as of one catalog version. It does not change.
type Topic struct {
	*wire.Topic
	// Hosted is its queues on this broker group, open or retired, by id. It may be empty.
	Hosted []*Queue

	ids     []int32        // of Hosted, so that Queue can check its guess without loading a queue
	retired map[int32]bool // of Hosted
	sums    *sums
}

// Queue returns the hosted queue with that id, or nil.
func (t *Topic) Queue(id int32) *Queue {
	// Queues are dealt to the groups in turn, so the ids here are mostly evenly spaced. Among thousands, a
	// search would miss the processor's cache at every step.
	if last := len(t.ids) - 1; last > 0 {
		if low, high := t.ids[0], t.ids[last]; id >= low && id <= high {
			if int(high-low) == last { // all of them are here
				return t.Hosted[id-low]
			}
			if i := int64(id-low) * int64(last) / int64(high-low); t.ids[i] == id {
				return t.Hosted[i]
			}
		}
	}
	if i, ok := slices.BinarySearchFunc(t.Hosted, id, func(q *Queue, id int32) int { return cmp.Compare(q.ID, id) }); ok {
		return t.Hosted[i]
	}
	return nil
}

// New returns the empty table of a broker group.
func New(group string) *Table { return &Table{group: group, changed: make(chan struct{})} }

// OnDrop has fn called, on the state machine's goroutine, after each topic is deleted. Call it before the
// log starts.
func (t *Table) OnDrop(fn func(topicID int64)) { t.onDrop = append(t.onDrop, fn) }

// Group returns the name of this broker group.
func (t *Table) Group() string { return t.group }

// Store returns the engine, or nil until the log has opened it.
func (t *Table) Store() *engine.Engine {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.store
}

// Head describes the catalog as a whole. All but Feature is zero until the group has a catalog.
type Head struct {
	ClusterID int32
	Version   int64
	Home      string
	Feature   feature.Version
}

// Head returns the head of the catalog, and a channel that is closed at its next change.
func (t *Table) Head() (Head, <-chan struct{}) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return Head{t.catalog.ClusterID(), t.catalog.Version(), t.catalog.Home(), t.catalog.Feature()}, t.changed
}

// Since returns what a copy of the catalog at version lacks, or nil.
func (t *Table) Since(version int64) *wire.CatalogDelta {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if version >= t.catalog.Version() {
		return nil
	}
	return t.catalog.Since(version)
}

// CheckCluster refuses a request that was routed by another cluster's catalog.
func (t *Table) CheckCluster(clusterID int32) error {
	head, _ := t.Head()
	switch head.ClusterID {
	case 0:
		return errcode.New(errcode.TopicNotReady, "broker group %s has not yet heard from the home group", t.group)
	case clusterID:
		return nil
	}
	return errcode.New(errcode.WrongCluster, "this broker is of cluster %08x, and the request is for cluster %08x",
		uint32(head.ClusterID), uint32(clusterID))
}

// Topic returns a live topic. A topic's id is the catalog version that created it, so the error is TopicNotReady
// for an id beyond this copy of the catalog, and otherwise TopicNotFound.
func (t *Table) Topic(id int64) (*Topic, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if topic := t.byID[id]; topic != nil {
		return topic, nil
	}
	if id > t.catalog.Version() {
		return nil, errcode.New(errcode.TopicNotReady, "broker group %s has not yet heard of the topic", t.group)
	}
	return nil, errcode.New(errcode.TopicNotFound, "the topic has been deleted")
}

// Named returns the live topic of that name, or nil.
func (t *Table) Named(name string) *Topic {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if topic := t.catalog.Topic(name); topic != nil {
		return t.byID[topic.ID]
	}
	return nil
}

// LastDeleted returns the id of the latest topic of a name that was deleted, or zero if the catalog remembers none.
func (t *Table) LastDeleted(name string) int64 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.catalog.LastDeleted(name)
}

// Queue returns a hosted queue. Its errors are those of Topic, and StaleLayout.
func (t *Table) Queue(topicID int64, id int32) (*Queue, error) {
	topic, err := t.Topic(topicID)
	if err != nil {
		return nil, err
	}
	return t.queueOf(topic, id)
}

func (t *Table) queueOf(topic *Topic, id int32) (*Queue, error) {
	if q := topic.Queue(id); q != nil {
		return q, nil
	}
	return nil, errcode.New(errcode.StaleLayout, "queue %d of topic %s is not on broker group %s", id, topic.Name, t.group)
}

// advance applies a delta to the catalog and the hosted queues.
func (t *Table) advance(delta *wire.CatalogDelta) error {
	t.mu.Lock()
	changes, err := t.catalog.Apply(delta)
	var dropped []*Topic
	for _, change := range changes {
		if change.New == nil {
			dropped = append(dropped, t.byID[change.Old.ID])
			delete(t.byID, change.Old.ID)
			delete(t.changing, change.Old.ID)
			delete(t.tokens, change.Old.ID)
			delete(t.fences, change.Old.ID)
		} else if err == nil {
			err = t.host(change.New)
		}
	}
	t.limited.Store(t.catalog.HasQuotas())
	close(t.changed)
	t.changed = make(chan struct{})
	t.mu.Unlock()

	t.moves.Add(1)
	for _, topic := range dropped {
		t.drop(topic)
	}
	return err
}

// host adds a topic, or its new version. A queue that stays in the layout keeps its *Queue, and so its watchers.
func (t *Table) host(meta *wire.Topic) error {
	old := cmp.Or(t.byID[meta.ID], &Topic{sums: new(sums)})
	topic := &Topic{Topic: meta, sums: old.sums}
	dir := topic.Dir()
	for i, slot := range slices.Concat(meta.Layout.Slots, meta.Layout.Retired) {
		if slot.Group != t.group {
			continue
		}
		q := old.Queue(slot.Queue)
		if q == nil {
			stored, err := t.openStored(meta.ID, dir, slot.Queue)
			if err != nil {
				return err
			}
			q = newQueue(meta.ID, slot.Queue, stored)
			q.sums = topic.sums
		}
		topic.Hosted = append(topic.Hosted, q)
		if i >= len(meta.Layout.Slots) {
			if topic.retired == nil {
				topic.retired = make(map[int32]bool)
			}
			topic.retired[q.ID] = true
		}
	}
	slices.SortFunc(topic.Hosted, func(a, b *Queue) int { return cmp.Compare(a.ID, b.ID) })
	var bytes int64 // some queues may have left the layout
	for _, q := range topic.Hosted {
		topic.ids, bytes = append(topic.ids, q.ID), bytes+q.Tally().Bytes()
	}
	topic.sums.bytes.Store(bytes)
	t.byID[meta.ID] = topic
	if delete(t.changing, meta.ID); meta.Change != nil {
		t.changing[meta.ID] = topic
	}
	t.recordFences(topic)
	return nil
}

func (t *Table) drop(topic *Topic) {
	for _, q := range topic.Hosted {
		q.wake()
	}
	t.dropStored(topic.ID)
	for _, fn := range t.onDrop {
		fn(topic.ID)
	}
}

func (t *Table) Snapshot() []byte {
	state := records.TopicsState{Catalog: t.Since(0), Fences: t.Fences()}
	if t.groupID != 0 {
		state.GroupID = &t.groupID
	}
	for _, id := range slices.Sorted(maps.Keys(t.byID)) {
		if token, ok := t.tokens[id]; ok {
			state.Tokens = append(state.Tokens, &records.CreationToken{TopicID: id, Token: token})
		}
		for _, q := range t.byID[id].Hosted {
			for _, lane := range q.Lanes() {
				state.Lanes = append(state.Lanes, &records.Lane{TopicID: id, Queue: q.ID, Name: lane.name})
			}
		}
	}
	return frame.Marshal(&state)
}

func (t *Table) Restore(store *engine.Engine, snapshot []byte) error {
	var state records.TopicsState
	if len(snapshot) > 0 {
		if err := frame.Unmarshal(snapshot, &state); err != nil {
			return err
		}
	}
	t.mu.Lock()
	t.store, t.catalog, t.groupID = store, catalog.Catalog{}, state.GetGroupID()
	t.byID, t.changing, t.tokens = make(map[int64]*Topic), make(map[int64]*Topic), make(map[int64]int64)
	t.fences = make(map[int64]*records.RecordedFences)
	for _, recorded := range state.Fences {
		t.fences[recorded.TopicID] = recorded
	}
	for _, created := range state.Tokens {
		t.tokens[created.TopicID] = created.Token
	}
	t.mu.Unlock()
	t.dirs = dirsIn(store)
	if state.Catalog == nil {
		return nil
	}
	if err := t.advance(state.Catalog); err != nil {
		return err
	}
	for _, lane := range state.Lanes {
		q, err := t.Queue(lane.TopicID, lane.Queue)
		if err == nil {
			_, err = t.OpenLane(q, lane.Name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
