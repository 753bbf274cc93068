package commitlog

import (
	"errors"
	"fmt"

	"github.com/perigeemq/perigee/storelib/internal/storeerr"
)

// patch is good copies of consecutive records of one segment.
type patch struct {
	headers []stored
	records []Record
}

// Repair rewrites the damaged record with an index, and the damaged ones next to it, from the copies
// that fetch returns. It holds no lock while it calls fetch. A record that is whole, or no longer in
// the log, needs nothing.
func (l *Log) Repair(index uint64, fetch func(index uint64) (Record, error)) error {
	for {
		cuts := l.cutCount()
		err := l.checkOnDisk(index)
		d := asDamage(err)
		if errors.Is(err, storeerr.ErrNotFound) {
			return nil
		} else if d == nil {
			return err
		}
		// d is an earlier record if a damaged header hides the way to this one.
		p, err := l.gather(cursor{d.Index, d.Position}, cuts, fetch)
		if err == nil {
			err = l.apply(p, cuts)
		}
		if errors.Is(err, errMoved) {
			continue
		}
		if err != nil || d.Index+uint64(len(p.headers)) > index {
			return err
		}
	}
}

// errMoved says that the records behind a cursor were cut or trimmed.
var errMoved = errors.New("the log changed")

func (l *Log) cutCount() uint64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.cuts
}

func (l *Log) checkOnDisk(index uint64) error {
	f, err := l.locate(index)
	if err != nil {
		return err
	}
	defer l.unpin(f.pin)
	_, _, err = (&scanner{view: f.view}).record(cursor{index, f.header.position})
	return err
}

// pinCursor pins the whole segment of a cursor that was made when the log had seen so many cuts.
func (l *Log) pinCursor(at cursor, cuts uint64) (pin, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s := l.segmentOf(at.index)
	if s == nil || l.cuts != cuts {
		return pin{}, errMoved
	}
	return l.pinLocked(s, s.end.index-1, -1)
}

// gather fetches copies until they lead exactly to a whole record or to the end of the segment.
// Copies of the wrong size never do, so they cannot overwrite good records.
func (l *Log) gather(at cursor, cuts uint64, fetch func(uint64) (Record, error)) (patch, error) {
	var p patch
	before, _, _ := l.Header(at.index - 1) // if it cannot be read, its term of 0 rules nothing out
	for {
		pinned, err := l.pinCursor(at, cuts)
		if err != nil {
			return patch{}, err
		}
		old, _, err := (&scanner{view: pinned.view}).record(at)
		l.unpin(pinned)
		if n := len(p.headers); err == nil && n > 0 && p.headers[n-1].Term > old.Term {
			return patch{}, wrongCopy(at.index - 1)
		} else if asDamage(err) == nil {
			return p, err
		}
		r, err := fetch(at.index)
		if err != nil {
			return patch{}, fmt.Errorf("fetch record %d: %w", at.index, err)
		}
		h := describe(r, at.position)
		next, end := h.end(), pinned.end
		fits := next.index < end.index && next.position < end.position || next.cursor == end.cursor && next.term == end.term
		differs := old.Index == at.index && (old.Term != h.Term || old.size != h.size || old.crc != h.crc)
		if r.Index != at.index || !fits || differs || h.Term < before.Term {
			return patch{}, wrongCopy(at.index)
		}
		p.headers, p.records = append(p.headers, h), append(p.records, r)
		before = h.Header
		if at = next.cursor; at == end.cursor {
			return p, nil
		}
	}
}

func wrongCopy(index uint64) error {
	return fmt.Errorf("%w: the copy of record %d is not the record that was stored", storeerr.ErrInvalid, index)
}

func (l *Log) apply(p patch, cuts uint64) error {
	if len(p.headers) == 0 {
		return errMoved // another call repaired it
	}
	// flushMu keeps out Truncate, and a second sync that could take this one's failure for its own.
	l.flushMu.Lock()
	defer l.flushMu.Unlock()
	if err := l.writable(); err != nil {
		return err
	}
	pinned, err := l.pinCursor(cursor{p.headers[0].Index, p.headers[0].position}, cuts)
	if err != nil {
		return err
	}
	defer l.unpin(pinned)
	if err := new(writer).write(pinned.layout, pinned.file, copyBelow, p.headers, p.records); err != nil {
		return l.o.Failure.Trip(err)
	}
	return l.o.Failure.Trip(pinned.file.Sync())
}
