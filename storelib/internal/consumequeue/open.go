package consumequeue

import (
	"bytes"
	"errors"
	"io"
	"iter"
	"os"
	"path/filepath"

	"github.com/perigeemq/perigee/storelib/internal/codec"
	"github.com/perigeemq/perigee/storelib/internal/mapped"
	"github.com/perigeemq/perigee/storelib/internal/storeerr"
	"github.com/perigeemq/perigee/storelib/internal/vfs"
)

// Retained is a queue at a checkpoint, and where retention had left its start.
type Retained struct {
	State
	Start Mark
}

// Between returns the queues at a checkpoint, each starting where it ended at an earlier one.
func Between(base, latest []State) []Retained {
	starts := make(map[uint64]Mark, len(base))
	for _, state := range base {
		starts[state.Serial] = state.End
	}
	queues := make([]Retained, len(latest))
	for i, state := range latest {
		queues[i] = Retained{state, starts[state.Serial]}
	}
	return queues
}

// files yields the files that a queue needs.
func (l Layout) files(q Retained) iter.Seq2[string, span] {
	return func(yield func(string, span) bool) {
		for number := q.Start.Entry; number < q.End.Entry; {
			s := l.span(number, q.End.Entry)
			if number = s.to; !yield(l.path(q.ID, q.Serial, s), s) {
				return
			}
		}
	}
}

// Check returns an error if a file that the queues need is missing or too short.
func (l Layout) Check(queues []Retained) error {
	for _, q := range queues {
		for path, s := range l.files(q) {
			info, err := os.Stat(path)
			if err == nil && info.Size() < s.offset(s.to) {
				err = io.ErrUnexpectedEOF
			}
			if err != nil {
				return &storeerr.DerivedError{File: path, Cause: err}
			}
		}
	}
	return nil
}

// Open returns a store with the given queues, and removes every file that they do not need.
// Entries beyond a queue's end stay in its file: nothing reads them before they are written again.
func Open(fsys vfs.FS, l Layout, cache *mapped.Cache, unsynced *vfs.Dirty, queues []Retained) (*Store, error) {
	s := &Store{Layout: l, fs: fsys, cache: cache, unsynced: unsynced, bySerial: make(map[uint64]*Queue, len(queues))}
	needed := make(map[string]bool, len(queues))
	for _, r := range queues {
		q := s.New(r.ID)
		q.contents, q.reclaimed = contents{serial: r.Serial, start: r.Start, end: r.End}, r.Start.Entry
		s.bySerial[r.Serial] = q
		for path := range l.files(r) {
			// The name alone is unique, and the directory's may differ in case on macOS.
			needed[filepath.Base(path)] = true
		}
	}
	topics, err := vfs.List(l.Dir)
	if err != nil {
		return nil, err
	}
	for _, topic := range topics {
		if !topic.IsDir() {
			continue
		}
		dir := filepath.Join(l.Dir, topic.Name())
		left, err := vfs.Sweep(fsys, dir, func(name string) bool { return needed[name] })
		if err == nil && left == 0 {
			err = fsys.Remove(dir)
		}
		if err != nil {
			return nil, err
		}
	}
	return s, nil
}

// Inspect reads a queue's files without changing them. It calls entry for each whole entry, and
// damage for each run of others.
func (l Layout) Inspect(q Retained, entry func(e Entry, file string, offset int64) error, damage func(*storeerr.DerivedError)) error {
	for path, s := range l.files(q) {
		f, err := os.Open(path)
		if err != nil {
			damage(&storeerr.DerivedError{File: path, Cause: err})
			continue
		}
		if err := errors.Join(inspectFile(f, q.Serial, s, entry, damage), f.Close()); err != nil {
			return err
		}
	}
	return nil
}

func inspectFile(f *os.File, serial uint64, s span, entry func(Entry, string, int64) error, damage func(*storeerr.DerivedError)) error {
	const perRead = 1024
	b := make([]byte, max(min(s.to-s.from, perRead)*EntrySize, headerSize))
	if n, _ := f.ReadAt(b[:headerSize], 0); !bytes.Equal(b[:n], encodeHeader(serial, s.first)) {
		damage(&storeerr.DerivedError{File: f.Name(), Cause: codec.ErrCorrupt})
	}
	inRun := false
	for number := s.from; number < s.to; number++ {
		i := (number - s.from) % perRead
		if i == 0 {
			n, _ := f.ReadAt(b, s.offset(number))
			clear(b[n:]) // what cannot be read is reported below
		}
		e, ok := decodeEntry(b[i*EntrySize:], salt(serial, number))
		if ok {
			if err := entry(e, f.Name(), s.offset(number)); err != nil {
				return err
			}
		} else if !inRun {
			damage(&storeerr.DerivedError{File: f.Name(), Offset: s.offset(number), Cause: codec.ErrCorrupt})
		}
		inRun = !ok
	}
	return nil
}
