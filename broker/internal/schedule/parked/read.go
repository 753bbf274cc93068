package parked

import (
	"cmp"
	"errors"

	"github.com/perigeemq/perigee/storelib/engine"
)

// ErrNotPending is the error for reading a message that has been settled.
var ErrNotPending = errors.New("the message is no longer parked")

// Read returns the record of a pending id, with the kind that it has now.
func (s *Store) Read(id uint64) (Record, error) {
	return s.ReadIf(id, func(*Label) bool { return true })
}

// ReadLabel is Read without the message.
func (s *Store) ReadLabel(id uint64) (Label, error) {
	r, err := s.ReadIf(id, func(*Label) bool { return false })
	return r.Label, err
}

// ReadIf is Read, but leaves the message out unless it is wanted.
func (s *Store) ReadIf(id uint64, wanted func(*Label) bool) (r Record, err error) {
	// If the record was carried off and its slot trimmed meanwhile, it has a new slot.
	for tried := ^uint64(0); ; {
		s.mu.Lock()
		store, slots, pending, slot := s.engine, s.slots, s.pending.Contains(id), s.slotOf(id)
		s.mu.Unlock()
		if !pending {
			return Record{}, ErrNotPending
		}
		if slot == tried {
			return Record{}, err
		}
		var message engine.Entry
		if r.Label, message, err = readLabel(store, slots, slot); err == nil {
			if r.Kind == Half && s.isAbandoned(&r.Label, id) {
				r.Kind = Abandoned
			}
			if wanted(&r.Label) {
				r.Message, err = store.ReadBatch(message, nil)
			}
		}
		if tried = slot; err == nil {
			return r, nil
		}
	}
}

func (s *Store) isAbandoned(l *Label, id uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.holds(Set{Abandoned, l.Group, l.TopicID}, id)
}

func entryAt(q *engine.Queue, offset uint64) (engine.Entry, error) {
	entries, err := q.Entries(offset, make([]engine.Entry, 0, 1))
	if len(entries) == 0 {
		return engine.Entry{}, cmp.Or(err, engine.ErrNotFound)
	}
	return entries[0], nil
}

// readLabel also returns where the message is: right after the label, ending in a checksum of its own.
func readLabel(store *engine.Engine, slots *engine.Queue, slot uint64) (l Label, message engine.Entry, err error) {
	entry, err := entryAt(slots, slot)
	if err != nil {
		return l, message, err
	}
	data, err := store.ReadBatch(entry, nil)
	if err != nil {
		return l, message, err
	}
	message.Position = entry.Position + int64(entry.Size)
	l, message.Size, err = parseLabel(data)
	return l, message, err
}
