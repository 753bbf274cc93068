package parked

import (
	"cmp"
	"maps"
	"slices"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
)

// A compound transaction has several messages, or a delayed one. Until it is decided it is one Half, with one id. Its
// commit is one entry that puts other records in its place, and those reach their queues as any parked message does.

// Compound says where and when each message of such a Half enters.
type Compound = schedulestate.Compound

// SetCompound makes the label that of a compound transaction.
func (l *Label) SetCompound(c *Compound) { l.Error = string(frame.Marshal(c)) }

// IsCompound reports whether the label is that of a compound transaction.
func (l *Label) IsCompound() bool { return (l.Kind == Half || l.Kind == Abandoned) && l.Error != "" }

// Compound returns what SetCompound was given.
func (l *Label) Compound() (*Compound, error) {
	c := new(Compound)
	return c, frame.Unmarshal([]byte(l.Error), c)
}

// Committed reports whether a set holds the messages of compound transactions that were to enter at their commit, and
// are still on their way. They are timers under the name of the producer group, which nobody can list or cancel. Those
// of one transaction that must keep their order share a record.
func (s Set) Committed() bool { return s.Kind == Timer && s.Group != "" }

// Unfold returns the proposal that commits a compound transaction. It has no effect unless id is pending in the set.
func Unfold(set Set, id uint64, immediate, delayed []Record) replication.Proposal {
	head := &schedulestate.Unfold{Set: set.name(), ID: int64(id), Immediate: int32(len(immediate))}
	return recordsProposal(commandUnfold, head, slices.Concat(immediate, delayed))
}

func (s *Store) unfold(e replication.Entry) error {
	var head schedulestate.Unfold
	tail, err := splitCommand(e.Data, &head)
	if err != nil {
		return err
	}
	set, ok := setNamed(head.Set)
	records, err := parseRecords(tail)
	foreign := func(r Record) bool { return r.Kind != Timer || r.TopicID != set.TopicID }
	if !ok || err != nil || len(records) == 0 || head.Immediate < 0 || int(head.Immediate) > len(records) || slices.ContainsFunc(records, foreign) {
		return errCommand
	}
	if !s.holdsEachOnce(set, []int64{head.ID}) {
		return nil
	}
	first, err := s.admitAll(e, tail, records, (*Label).Set)
	if err != nil {
		return err
	}
	s.release(set, uint64(head.ID), Deliver, e.Time)
	s.unfolded.add(schedulestate.Unfolded{ID: head.ID, First: int64(first), End: int64(first) + int64(head.Immediate)}, s.pending)
	return nil
}

// unfolded remembers the immediate records of each transaction while some are pending, so that a repeated commit
// waits for them too. It forgets the others in bulk, and nothing depends on when.
type unfolded struct {
	byID map[int64]schedulestate.Unfolded
	// kept is how many were left after the last clearing.
	kept int
}

func underWay(u schedulestate.Unfolded, pending *roaring64.Bitmap) bool {
	return anyIn(pending, uint64(u.First), uint64(u.End))
}

func (all *unfolded) add(u schedulestate.Unfolded, pending *roaring64.Bitmap) {
	const slack = 64
	if all.byID == nil {
		all.byID = make(map[int64]schedulestate.Unfolded)
	}
	if all.byID[u.ID] = u; len(all.byID) > 2*all.kept+slack {
		maps.DeleteFunc(all.byID, func(_ int64, u schedulestate.Unfolded) bool { return !underWay(u, pending) })
		all.kept = len(all.byID)
	}
}

func (all *unfolded) encode(pending *roaring64.Bitmap) (stored []*schedulestate.Unfolded) {
	for _, u := range all.byID {
		if underWay(u, pending) {
			stored = append(stored, &u)
		}
	}
	slices.SortFunc(stored, func(a, b *schedulestate.Unfolded) int { return cmp.Compare(a.ID, b.ID) })
	return stored
}

// UnderWay returns the records of a committed transaction that were to enter at once, and have not yet.
func (s *Store) UnderWay(transaction uint64) (ids []*wire.ParkedID) {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := s.unfolded.byID[int64(transaction)]
	for id := uint64(u.First); id < uint64(u.End); id++ {
		if s.pending.Contains(id) {
			ids = append(ids, &wire.ParkedID{Epoch: int64(s.termOf(id)), Number: int64(id)})
		}
	}
	return ids
}
