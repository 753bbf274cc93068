package storelib

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/storelib/engine"
)

// MaxAppendSize bounds one Append: keys and bodies, plus 10 bytes a message.
const MaxAppendSize = 64 << 20

// Message is what an application stores. An empty key is no key.
type Message struct {
	Key, Body []byte
}

// Receipt says where a message is. Those of one Append have consecutive offsets and ids.
type Receipt struct {
	Offset uint64    // in its queue, from 0
	ID     uint64    // in the whole store, from 0
	Time   time.Time // of storing, to the millisecond; it never goes back
}

// write is a record on its way through a group commit.
type write struct {
	record engine.Record
	turn   chan bool // yields true to lead the next commit, or false once another has done this write
	entry  engine.Entry
	err    error
}

var writes = sync.Pool{New: func() any { return &write{turn: make(chan bool, 1)} }}

// Append adds messages to a queue, all or none, and returns where the first is. The topic and the
// queue need not exist. A topic's name is up to 200 ASCII letters, digits and - _ . % | @ :, and does
// not start with a dot. The messages are copied.
func (s *Store) Append(topic string, queue uint32, messages ...Message) (Receipt, error) {
	if err := engine.ValidateTopic(topic); err != nil {
		return Receipt{}, err
	}
	size := batchSize(topic, messages)
	if len(messages) == 0 || size > MaxAppendSize {
		return Receipt{}, fmt.Errorf("%w: %d messages in %d bytes; an append takes at least one, in at most %d",
			ErrInvalid, len(messages), size, MaxAppendSize)
	}
	w := writes.Get().(*write)
	defer writes.Put(w)
	data := appendBatch(slices.Grow(w.record.Data[:0], size), engine.QueueID{Topic: topic, Queue: queue}, messages)
	w.record = engine.Record{Header: engine.Header{Command: commandBatch}, Data: data}
	if s.submit(w); w.err != nil {
		return Receipt{}, w.err
	}
	return receipt(w.entry, 0), nil
}

func receipt(e engine.Entry, i uint64) Receipt {
	return Receipt{Offset: e.Offset + i, ID: e.Ordinal + i, Time: time.UnixMilli(e.Time)}
}

// DeleteTopic durably removes a topic's queues, if it has any. A later topic of the same name starts
// empty. The space of the messages comes back with retention.
func (s *Store) DeleteTopic(topic string) error {
	if err := engine.ValidateTopic(topic); err != nil {
		return err
	}
	w := &write{
		record: engine.Record{Header: engine.Header{Command: commandDeleteTopic, Sync: true}, Data: []byte(topic)},
		turn:   make(chan bool, 1),
	}
	s.submit(w)
	return w.err
}

// submit returns when w is done. The first writer in line commits for all that are waiting, and then
// hands the lead to the first that came meanwhile.
func (s *Store) submit(w *write) {
	s.waitingMu.Lock()
	s.waiting = append(s.waiting, w)
	first := len(s.waiting) == 1
	s.waitingMu.Unlock()
	if !first && !<-w.turn {
		return
	}

	s.writeMu.Lock()
	s.waitingMu.Lock()
	group := s.waiting
	s.waitingMu.Unlock()
	s.commit(group)
	s.writeMu.Unlock()

	s.waitingMu.Lock()
	defer s.waitingMu.Unlock()
	for _, other := range group[1:] {
		other.turn <- false
	}
	if s.waiting = slices.Delete(s.waiting, 0, len(group)); len(s.waiting) > 0 {
		s.waiting[0].turn <- true
	}
}

// commit appends and applies a group, and sets each write's result. The caller holds writeMu.
func (s *Store) commit(group []*write) {
	s.lastTime = max(s.lastTime, s.now().UnixMilli())
	records := make([]engine.Record, len(group))
	for i, w := range group {
		records[i] = w.record
		records[i].Index, records[i].Time = s.applied+1+uint64(i), s.lastTime
	}
	err := s.err
	if err == nil {
		err = s.engine.Append(records)
	}
	for _, w := range group {
		if err == nil {
			// A record that is in the log and not applied would put every later offset out of step.
			w.entry, err = s.applyNext()
			s.err = err
		}
		w.err = err
	}
}

func (s *Store) applyNext() (entry engine.Entry, err error) {
	if s.engine.StartsSegment(s.applied+1) || s.sinceCheckpoint >= checkpointBytes {
		s.checkpoint()
		through, _ := s.engine.Expired(s.now(), s.o.Retention, s.o.RetentionBytes)
		s.engine.Trim(min(through, s.applied))
	}
	err = s.engine.View(s.applied+1, func(h engine.Header, position int64, data []byte) error {
		s.sinceCheckpoint += int64(len(data)) + 1
		switch h.Command {
		case commandNothing:
		case commandDeleteTopic:
			s.engine.DropTopic(string(data))
		case commandBatch:
			entry, err = s.applyBatch(h, position, data)
			return err
		default:
			return fmt.Errorf("command %d: %w", h.Command, engine.ErrNewerFormat)
		}
		return nil
	})
	if err != nil {
		return engine.Entry{}, fmt.Errorf("apply record %d: %w", s.applied+1, err)
	}
	s.applied++
	return entry, nil
}

func (s *Store) applyBatch(h engine.Header, position int64, data []byte) (engine.Entry, error) {
	s.hashes = s.hashes[:0]
	id, count, err := walkBatch(data, func(m Message) {
		if len(m.Key) > 0 {
			s.hashes = append(s.hashes, s.hash(m.Key))
		}
	})
	if err != nil {
		return engine.Entry{}, err
	}
	q, err := s.engine.Queue(id)
	if err != nil {
		return engine.Entry{}, err
	}
	return q.Append(engine.Batch{
		Position: position, Size: uint32(len(data)), Count: uint32(count), Time: h.Time, KeyHashes: s.hashes,
	})
}
