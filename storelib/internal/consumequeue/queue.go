// Package consumequeue keeps, for each queue, one fixed-size entry per batch.
// docs/format/consumequeue.md gives the bytes.
//
// New entries stay in memory, where consumers at the tail read them, until the owner spills them. A
// queue holds no descriptor, and a mapping only while it is in a shared cache.
//
// One applier calls Queue.Append, Store.Drop and Store.Capture. One worker makes the calls that
// touch files. Reads are safe from any goroutine.
package consumequeue

import (
	"errors"
	"sort"
	"sync"

	"github.com/perigeemq/perigee/storelib/internal/codec"
	"github.com/perigeemq/perigee/storelib/internal/mapped"
	"github.com/perigeemq/perigee/storelib/internal/storeerr"
)

// Queue is one queue.
type Queue struct {
	ID    ID
	store *Store

	mu sync.Mutex
	contents
	dropped bool
	listed  bool // in Store.dirty
	lastRun int  // how many entries the last spill wrote, to size the next buffer

	// The worker's own.
	prepared  string // the file whose header this process has written
	reclaimed uint64 // files hold nothing before this entry
}

// contents can be read without a lock once copied: buffered is only ever appended to or replaced.
type contents struct {
	serial     uint64 // set with the first entry
	start, end Mark
	buffered   []Entry // the last entries, which are in no file yet
}

// written returns the number of the first entry that is in no file.
func (c contents) written() uint64 { return c.end.Entry - uint64(len(c.buffered)) }

// Append adds an entry, after setting its offset. It returns the entry and the queue's serial.
func (q *Queue) Append(e Entry) (Entry, uint64, error) {
	q.mu.Lock()
	if q.dropped {
		q.mu.Unlock()
		return Entry{}, 0, storeerr.ErrStaleQueue
	}
	first, listed := q.end.Entry == 0, q.listed
	if first {
		q.serial = e.Ordinal
	}
	if q.buffered == nil {
		q.buffered = make([]Entry, 0, max(4, min(q.lastRun, 1024)))
	}
	e.Offset = q.end.Offset
	q.buffered = append(q.buffered, e)
	q.end = Mark{q.end.Entry + 1, e.Offset + uint64(e.Count)}
	q.listed = true
	q.mu.Unlock()

	q.store.buffered.Add(1)
	if !listed {
		q.store.list(q, first)
	}
	return e, q.serial, nil
}

// Bounds returns the first retained offset and the next one to be given.
func (q *Queue) Bounds() (start, end uint64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.start.Offset, q.end.Offset
}

// read calls fn with a copy of the contents, and again if retention took a file from under it.
func (q *Queue) read(fn func(contents) error) error {
	var (
		err  error
		seen Mark
	)
	for {
		q.mu.Lock()
		c, dropped := q.contents, q.dropped
		q.mu.Unlock()
		if dropped {
			return storeerr.ErrStaleQueue
		}
		if err != nil && c.start == seen {
			return err
		}
		if seen, err = c.start, fn(c); !errors.Is(err, storeerr.ErrDerivedDamage) {
			return err
		}
	}
}

// Scan calls fn for each entry from the one that holds an offset, until it returns false.
// fn must not block: it may be running on a mapping.
func (q *Queue) Scan(offset uint64, fn func(Entry) bool) error {
	return q.read(func(c contents) error {
		if offset < c.start.Offset {
			return storeerr.ErrTrimmed
		}
		if offset >= c.end.Offset {
			return nil
		}
		number, err := q.locate(c, offset)
		if err != nil {
			return err
		}
		return q.each(c, number, func(e Entry) bool {
			offset = e.Offset + uint64(e.Count)
			return fn(e)
		})
	})
}

// locate returns the number of the entry that holds a retained offset.
func (q *Queue) locate(c contents, offset uint64) (uint64, error) {
	if c.end.Offset-c.start.Offset == c.end.Entry-c.start.Entry { // every batch has one message
		return c.start.Entry + offset - c.start.Offset, nil
	}
	if len(c.buffered) > 0 && offset >= c.buffered[0].Offset {
		c.start.Entry = c.written() // a reader at the tail touches no file
	}
	return q.search(c, func(e Entry) bool { return e.Offset+uint64(e.Count) > offset })
}

// FirstOffset returns the offset of the first retained entry that matches, or else the end.
// If an entry matches, every later one must.
func (q *Queue) FirstOffset(matches func(Entry) bool) (offset uint64, err error) {
	err = q.read(func(c contents) error {
		number, err := q.search(c, matches)
		if err != nil {
			return err
		}
		offset = c.end.Offset
		return q.each(c, number, func(e Entry) bool {
			offset = e.Offset
			return false
		})
	})
	return offset, err
}

// search returns the number of the first retained entry that matches, or else that of the end.
func (q *Queue) search(c contents, matches func(Entry) bool) (uint64, error) {
	written := c.written()
	number := written + uint64(sort.Search(len(c.buffered), func(i int) bool { return matches(c.buffered[i]) }))
	if number > written {
		return number, nil
	}
	for number > c.start.Entry {
		s := q.store.span(number-1, number)
		s.from = max(s.first, c.start.Entry)
		err := q.readSpan(c.serial, s, func(r *spanReader) {
			number = s.from + uint64(sort.Search(int(s.to-s.from), func(i int) bool {
				e, ok := r.entry(s.from + uint64(i))
				return !ok || matches(e)
			}))
		})
		if err != nil || number > s.from {
			return number, err
		}
	}
	return number, nil
}

func (q *Queue) each(c contents, number uint64, fn func(Entry) bool) error {
	written, more := c.written(), true
	for more && number < written {
		s := q.store.span(number, written)
		err := q.readSpan(c.serial, s, func(r *spanReader) {
			for ; more && number < s.to; number++ {
				e, ok := r.entry(number)
				more = ok && fn(e)
			}
		})
		if err != nil {
			return err
		}
	}
	for ; more && number < c.end.Entry; number++ {
		more = fn(c.buffered[number-written])
	}
	return nil
}

// spanReader decodes the entries of one mapped file, and remembers a damaged one.
type spanReader struct {
	span
	serial uint64
	file   []byte
	bad    int64 // offset, or 0
}

func (r *spanReader) entry(number uint64) (Entry, bool) {
	e, ok := decodeEntry(r.file[r.offset(number):], salt(r.serial, number))
	if !ok {
		r.bad = r.offset(number)
	}
	return e, ok
}

func (q *Queue) readSpan(serial uint64, s span, fn func(*spanReader)) error {
	path := q.store.path(q.ID, serial, s)
	r := spanReader{span: s, serial: serial}
	err := q.store.cache.Read(path, 0, s.offset(s.to), func(file []byte) error {
		r.file = file
		fn(&r)
		return nil
	})
	switch {
	case r.bad != 0:
		return &storeerr.DerivedError{File: path, Offset: r.bad, Cause: codec.ErrCorrupt}
	case mapped.Damaged(err):
		return &storeerr.DerivedError{File: path, Offset: s.offset(s.from), Cause: err}
	}
	return err
}
