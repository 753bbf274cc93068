package storelib

import (
	"bytes"
	"errors"
	"fmt"
	"iter"
	"math"
	"time"

	"github.com/perigeemq/perigee/storelib/engine"
)

// maxReadBytes ends a Read early, so that a large limit cannot take all the memory.
const maxReadBytes = 16 << 20

// QueueID names a queue.
type QueueID = engine.QueueID

// Stored is a message that was read. Key and Body belong to the caller.
type Stored struct {
	QueueID
	Receipt
	Message
}

// Queues lists the queues that have had a message, by topic and number.
func (s *Store) Queues() []QueueID { return s.engine.Queues() }

// Bounds returns a queue's first retained offset, and the next one to be given.
func (s *Store) Bounds(topic string, queue uint32) (start, end uint64) {
	if q := s.engine.FindQueue(QueueID{Topic: topic, Queue: queue}); q != nil {
		return q.Bounds()
	}
	return 0, 0
}

// OffsetAt returns the offset of a queue's first message stored at or after t, or else its end.
func (s *Store) OffsetAt(topic string, queue uint32, t time.Time) (uint64, error) {
	q := s.engine.FindQueue(QueueID{Topic: topic, Queue: queue})
	if q == nil {
		return 0, s.readError(nil)
	}
	offset, err := q.OffsetAt(t.UnixMilli())
	return offset, s.readError(err)
}

// readError treats a queue that was deleted during a read as the empty one that it now is.
func (s *Store) readError(err error) error {
	select {
	case <-s.stop:
		return ErrClosed
	default:
	}
	if errors.Is(err, engine.ErrStaleQueue) {
		return nil
	}
	return err
}

// Read returns up to limit messages from an offset on, and fewer once it has read 16 MiB. It does not
// wait: at the end of the queue it returns none. Before the start it returns ErrTrimmed.
func (s *Store) Read(topic string, queue uint32, offset uint64, limit int) ([]Stored, error) {
	if limit <= 0 {
		return nil, fmt.Errorf("%w: a limit of %d messages", ErrInvalid, limit)
	}
	id := QueueID{Topic: topic, Queue: queue}
	q := s.engine.FindQueue(id)
	if q == nil {
		return nil, s.readError(nil)
	}
	var messages []Stored
	entries, size := make([]engine.Entry, min(limit, 64)), 0
	for {
		var err error
		if entries, err = q.Entries(offset, entries); err != nil || len(entries) == 0 {
			return messages, s.readError(err)
		}
		for _, entry := range entries {
			messages, err = s.appendMessages(messages, engine.Located{QueueID: id, Entry: entry}, func(m Stored) bool {
				return m.Offset >= offset
			})
			if size += int(entry.Size); err != nil || len(messages) >= limit || size >= maxReadBytes {
				return messages[:min(len(messages), limit)], s.readError(err)
			}
			offset = entry.Offset + uint64(entry.Count)
		}
	}
}

// appendMessages appends the wanted messages of a batch.
func (s *Store) appendMessages(dst []Stored, at engine.Located, wanted func(Stored) bool) ([]Stored, error) {
	batch, err := s.engine.ReadBatch(at.Entry, nil)
	if err != nil {
		return dst, err
	}
	var i uint64
	_, _, err = walkBatch(batch, func(m Message) {
		if stored := (Stored{at.QueueID, receipt(at.Entry, i), m}); wanted(stored) {
			dst = append(dst, stored)
		}
		i++
	})
	return dst, err
}

// ByID returns the message with an id. It fails with ErrTrimmed or ErrNotFound.
func (s *Store) ByID(id uint64) (Stored, error) {
	queue, entry, err := s.engine.ByOrdinal(id)
	var found []Stored
	if err == nil {
		found, err = s.appendMessages(nil, engine.Located{QueueID: queue, Entry: entry}, func(m Stored) bool { return m.ID == id })
	}
	if err = s.readError(err); err != nil {
		return Stored{}, err
	}
	if len(found) == 0 {
		return Stored{}, fmt.Errorf("id %d: %w", id, ErrNotFound)
	}
	return found[0], nil
}

// ByKey yields the retained messages of a topic that have a key, oldest first. An error ends it.
func (s *Store) ByKey(topic string, key []byte) iter.Seq2[Stored, error] {
	key = bytes.Clone(key)
	batches := s.engine.ByKey(topic, s.hash(key), math.MinInt64, math.MaxInt64)
	return s.messagesIn(batches, func(m Stored) bool { return len(key) > 0 && bytes.Equal(m.Key, key) })
}

// ByTime yields the messages of a topic stored from since through until, in that order. A zero time
// is no limit. An error ends it.
func (s *Store) ByTime(topic string, since, until time.Time) iter.Seq2[Stored, error] {
	untilMs := int64(math.MaxInt64)
	if !until.IsZero() {
		untilMs = until.UnixMilli()
	}
	return s.messagesIn(s.engine.ByTime(topic, since.UnixMilli(), untilMs), func(Stored) bool { return true })
}

func (s *Store) messagesIn(batches iter.Seq2[engine.Located, error], wanted func(Stored) bool) iter.Seq2[Stored, error] {
	return func(yield func(Stored, error) bool) {
		var messages []Stored
		for at, err := range batches {
			if err == nil {
				messages, err = s.appendMessages(messages[:0], at, wanted)
			}
			if errors.Is(err, ErrTrimmed) {
				continue // retention overtook the search
			}
			if err = s.readError(err); err != nil {
				yield(Stored{}, err)
				return
			}
			for _, m := range messages {
				if !yield(m, nil) {
					return
				}
			}
		}
	}
}
