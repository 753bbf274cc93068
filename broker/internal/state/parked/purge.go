package parked

import (
	"math"
)

// NextID returns the id that the next parked message gets.
func (s *Store) NextID() uint64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, end := s.rows.Bounds()
	return end
}

// PurgeRetries forgets a topic's pending retries with an id below before, and returns how many they were, by group.
// Only a Part's Apply calls it.
func (s *Store) PurgeRetries(topicID int64, before uint64) map[string]int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	dropped := make(map[string]int64)
	for b := range s.byTopic[topicID] {
		if b.kind != Retry {
			continue
		}
		set := Set{Retry, b.group, topicID}
		ids := s.idsOf(set)
		gone := ids.Clone()
		gone.RemoveRange(before, math.MaxUint64)
		gone.AndNot(s.claimed) // those are another broker group's, unless it refuses them
		ids.AndNot(gone)
		s.pending.AndNot(gone)
		s.counts[Retry] -= int64(gone.GetCardinality())
		if !gone.IsEmpty() {
			dropped[b.group] = int64(gone.GetCardinality())
		}
		if ids.IsEmpty() {
			s.dropSet(set)
		}
	}
	signal(s.chores)
	return dropped
}

// DropRetriesIn is DropRetries for one topic.
func (s *Store) DropRetriesIn(group string, topicID int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropSet(Set{Retry, group, topicID})
	signal(s.chores)
}

// DropRetries forgets the pending retries of a consumer group; its dead letters stay. Only a Part's Apply
// calls it.
func (s *Store) DropRetries(group string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for topicID := range s.boxes[box{Retry, group}] {
		s.dropSet(Set{Retry, group, topicID})
	}
	signal(s.chores)
}
