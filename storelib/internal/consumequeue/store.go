package consumequeue

import (
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perigeemq/perigee/storelib/internal/mapped"
	"github.com/perigeemq/perigee/storelib/internal/vfs"
)

// discardStep is the unit in which the trimmed front of a file is given back.
const discardStep = 64 << 10

// Store is all the queues of a data directory.
type Store struct {
	Layout
	fs       vfs.FS
	cache    *mapped.Cache
	buffered atomic.Int64

	mu       sync.RWMutex      // taken before a Queue's
	bySerial map[uint64]*Queue // those that have had an entry and are not dropped
	dirty    []*Queue          // those with buffered entries, dropped or not

	// The worker's own.
	unsynced *vfs.Dirty
	scratch  []byte
}

// New returns a queue with no entries. The caller keeps names unique.
func (s *Store) New(id ID) *Queue { return &Queue{ID: id, store: s} }

// Queues returns those that have had an entry.
func (s *Store) Queues() []*Queue {
	s.mu.RLock()
	defer s.mu.RUnlock()
	queues := make([]*Queue, 0, len(s.bySerial))
	for _, q := range s.bySerial {
		queues = append(queues, q)
	}
	return queues
}

// BySerial returns a queue, or nil if it was dropped.
func (s *Store) BySerial(serial uint64) *Queue {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.bySerial[serial]
}

// Buffered returns how many entries are in memory only.
func (s *Store) Buffered() int64 { return s.buffered.Load() }

func (s *Store) list(q *Queue, first bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if first {
		s.bySerial[q.serial] = q
	}
	s.dirty = append(s.dirty, q)
}

// Drop makes a queue stale. Its files stay until Remove, since an earlier checkpoint needs them.
func (s *Store) Drop(q *Queue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.dropped = true; q.end.Entry > 0 {
		delete(s.bySerial, q.serial)
	}
}

// Capture returns the state of every queue, in no order.
func (s *Store) Capture() []State {
	s.mu.RLock()
	defer s.mu.RUnlock()
	states := make([]State, 0, len(s.bySerial))
	for serial, q := range s.bySerial {
		states = append(states, State{q.ID, serial, q.end}) // only the applier writes end
	}
	return states
}

// Spill writes the buffered entries and notes the files as unsynced. After an error it can be
// called again.
func (s *Store) Spill() error {
	s.mu.Lock()
	dirty := s.dirty
	s.dirty = nil
	s.mu.Unlock()
	var err error
	again := slices.DeleteFunc(dirty, func(q *Queue) (emptied bool) {
		if err == nil {
			emptied, err = s.spill(q)
		}
		return emptied
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dirty = append(again, s.dirty...)
	return err
}

func (s *Store) spill(q *Queue) (emptied bool, err error) {
	q.mu.Lock()
	c := q.contents
	q.mu.Unlock()
	for number := c.written(); number < c.end.Entry; {
		sp := s.span(number, c.end.Entry)
		s.scratch = s.scratch[:0]
		for ; number < sp.to; number++ {
			s.scratch = appendEntry(s.scratch, c.buffered[number-c.written()], salt(c.serial, number))
		}
		if err := s.write(q, c.serial, sp, s.scratch); err != nil {
			return false, err
		}
	}
	n := len(c.buffered)
	s.buffered.Add(-int64(n))
	q.mu.Lock()
	defer q.mu.Unlock()
	q.buffered = append([]Entry(nil), q.buffered[n:]...)
	q.lastRun, q.listed = n, q.buffered != nil
	return !q.listed, nil
}

func (s *Store) write(q *Queue, serial uint64, sp span, entries []byte) error {
	path := s.path(q.ID, serial, sp)
	f, err := s.fs.Open(path, vfs.Create)
	if errors.Is(err, fs.ErrNotExist) {
		if err = s.fs.Mkdir(filepath.Dir(path)); err == nil {
			f, err = s.fs.Open(path, vfs.Create)
		}
	}
	if err != nil {
		return err
	}
	s.unsynced.AddFile(path)
	if q.prepared != path {
		s.unsynced.AddDir(filepath.Dir(path))
		s.unsynced.AddDir(s.Dir)
		err = f.Write(0, encodeHeader(serial, sp.first))
	}
	if err == nil {
		err = f.Write(sp.offset(sp.from), entries)
	}
	if err == nil {
		q.prepared = path
	}
	return errors.Join(err, f.Close())
}

// Advance moves the start of each queue to where it ended at a durable checkpoint.
func (s *Store) Advance(base []State) {
	for _, state := range base {
		if q := s.BySerial(state.Serial); q != nil {
			q.mu.Lock()
			q.start = state.End
			q.mu.Unlock()
		}
	}
}

// Reclaim frees the space of the entries that Advance passed.
func (s *Store) Reclaim() error {
	for _, q := range s.Queues() {
		q.mu.Lock()
		c := q.contents
		q.mu.Unlock()
		if err := s.reclaim(q, c, c.start.Entry); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) reclaim(q *Queue, c contents, before uint64) error {
	for q.reclaimed < before {
		sp := s.span(q.reclaimed, c.written())
		path := s.path(q.ID, c.serial, sp)
		if sp.to <= before {
			if err := s.fs.Remove(path); err != nil {
				return err
			}
			s.cache.Forget(path)
			s.unsynced.Forget(path)
			q.prepared, q.reclaimed = "", sp.to
			continue
		}
		// The first step holds the header.
		from, to := max(sp.offset(sp.from)/discardStep, 1), sp.offset(before)/discardStep
		if q.reclaimed = before; from < to {
			// A failure only leaves space in use. If the file is gone, the next read reports it.
			_ = vfs.Update(s.fs, path, vfs.ReadWrite, func(f vfs.File) error {
				return f.Discard(from*discardStep, (to-from)*discardStep)
			})
		}
	}
	return nil
}

// Remove deletes the files of dropped queues, whose entries must all have been spilled.
func (s *Store) Remove(dropped []*Queue) error {
	topics := make(map[string]bool)
	for _, q := range dropped {
		if err := s.reclaim(q, q.contents, q.written()); err != nil {
			return err
		}
		topics[q.ID.Topic] = true
	}
	for topic := range topics {
		// This fails, as it should, if a new topic of the name has files.
		if dir := filepath.Join(s.Dir, topic); s.fs.Remove(dir) == nil {
			s.unsynced.Forget(dir)
		}
	}
	return nil
}
