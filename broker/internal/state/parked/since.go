package parked

import (
	"slices"
	"unique"
)

// FirstSince returns an id that no message parked at or after a time lies below.
func (s *Store) FirstSince(time int64) uint64 {
	s.mu.Lock()
	rows := s.rows
	s.mu.Unlock()
	// The record of an id below the first row may have been copied forward.
	start, _ := rows.Bounds()
	if first, err := rows.OffsetAt(time); err == nil && first > start {
		return first
	}
	return 0
}

// Withdrawn returns, in order, the ids of a set from first on that this replica has seen withdrawn within decisionMemory.
func (s *Store) Withdrawn(set Set, first uint64) (ids []uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	whose := unique.Make(set)
	for _, g := range []*generation{&s.decisions.older, &s.decisions.newer} {
		it := g.withdrawn.Iterator()
		for it.AdvanceIfNeeded(max(first, s.floor)); it.HasNext(); {
			if id := it.Next(); g.sets[id/setBlock] != nil && g.sets[id/setBlock][id%setBlock] == whose {
				ids = append(ids, id)
			}
		}
	}
	slices.Sort(ids)
	return ids
}

// ReadWithdrawn returns the record of an id that Withdrawn gave. It fails once the record has left the log.
func (s *Store) ReadWithdrawn(id uint64) (r Record, err error) {
	s.mu.Lock()
	labels := s.newLabelReader(1)
	s.mu.Unlock()
	label, message, err := labels.read(id)
	if err != nil {
		return r, err
	}
	data, err := labels.store.ReadBatch(message, nil)
	return Record{label, data}, err
}
