package replication

import (
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/storelib/engine"
)

// This file gives a backup what a new replica gets: the base, and the committed log after it.

const (
	// holdLife is how long retention waits for a reader that has gone silent.
	holdLife = time.Minute
	maxHolds = 16
	// exportBytes ends a run of entries. A larger entry goes alone.
	exportBytes = 2 << 20
)

// ErrOvertaken says that the log no longer has what an export began with: retention has deleted it, or
// the group has lost it.
var ErrOvertaken = errors.New("the log no longer holds those entries")

// holds is how far each reader lets the log be trimmed. It lasts for one reign.
type holds struct {
	mu       sync.Mutex
	byReader map[int64]hold
}

type hold struct {
	through uint64
	renewed time.Time
}

func (h *holds) expire() {
	maps.DeleteFunc(h.byReader, func(_ int64, held hold) bool { return time.Since(held.renewed) > holdLife })
}

func (h *holds) set(reader int64, through uint64) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.expire()
	if _, known := h.byReader[reader]; !known && len(h.byReader) >= maxHolds {
		return errcode.New(errcode.Busy, "%d backups of the group are under way, which is the limit", maxHolds)
	}
	if h.byReader == nil {
		h.byReader = make(map[int64]hold)
	}
	h.byReader[reader] = hold{through, time.Now()}
	return nil
}

func (h *holds) release(reader int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.byReader, reader)
}

// lower returns the highest index up to limit that no reader needs.
func (h *holds) lower(limit uint64) uint64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.expire()
	for _, held := range h.byReader {
		limit = min(limit, held.through)
	}
	return limit
}

// Extent is a base, and the committed entries after it through Last. A Base of zero is the empty one.
type Extent struct {
	Base, Last, LastTerm uint64
	Feature              feature.Version // as of Last
}

// BeginExport returns the oldest base and all that is committed. TrimLimit then waits for the reader.
func (r *replica) BeginExport(reader int64) (e Extent, base []byte, err error) {
	if _, err := r.hold(reader, 0); err != nil {
		return e, nil, err
	}
	// The base comes first. What was pending in it has been carried forward by some entry before the end.
	if e.Base, _, base, err = r.store.Base(); err != nil && !errors.Is(err, engine.ErrNotFound) {
		return e, nil, err
	}
	at := r.applier.progress()
	e.Last, e.LastTerm, e.Feature = at.index, at.term, at.feature
	return e, base, nil
}

func (r *replica) hold(reader int64, through uint64) (*holds, error) {
	v := r.view.Load()
	if !v.serving {
		return nil, r.notLeading(v)
	}
	return v.holds, v.holds.set(reader, through)
}

// HoldExport keeps the whole of an extent from being trimmed for a while longer.
func (r *replica) HoldExport(reader int64, e Extent) error {
	_, err := r.hold(reader, e.Base)
	return err
}

// Export returns a sealed run of an extent's entries, from an index on. An earlier leader may have given the extent.
func (r *replica) Export(reader int64, e Extent, from uint64) (entries []byte, err error) {
	if from <= e.Base || from > e.Last {
		return nil, errcode.New(errcode.InvalidArgument, "entry %d is not from %d to %d", from, e.Base+1, e.Last)
	}
	held, err := r.hold(reader, from-1)
	if err != nil {
		return nil, err
	}
	next := from
	for ; next <= e.Last && next-from < maxAppendEntries; next++ {
		var size int
		if _, size, err = r.store.Header(next); err != nil || next > from && len(entries)+size > exportBytes {
			break
		}
		if _, entries, err = readEntry(r.store, next, entries); err != nil {
			break
		}
	}
	// Two logs that agree on an entry's term agree on all before it.
	var last engine.Header
	if err == nil {
		last, _, err = r.store.Header(e.Last)
	}
	switch {
	case errors.Is(err, engine.ErrNotFound), errors.Is(err, engine.ErrTrimmed), err == nil && last.Term != e.LastTerm:
		return nil, ErrOvertaken
	case err != nil:
		return nil, err
	case next > e.Last:
		held.release(reader)
	}
	return sealEntries(entries), nil
}

// ExportedRecords checks what Export returned for an index. The records alias entries.
func ExportedRecords(entries []byte, from uint64) ([]engine.Record, error) {
	logs, err := splitEntries(entries, from-1)
	if err != nil {
		return nil, err
	}
	if len(logs) == 0 {
		return nil, fmt.Errorf("%w: no entries", errMalformed)
	}
	records := make([]engine.Record, len(logs))
	for i, l := range logs {
		records[i] = entryRecord(l.Index, l.Extensions)
	}
	return records, nil
}

// CheckBase refuses a base that no replica could start from.
func CheckBase(base []byte) error {
	state, err := engine.BaseState(base)
	if err == nil {
		_, err = decodeState(state)
	}
	return err
}
