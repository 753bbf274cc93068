package engine

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"time"
	"unsafe"

	"github.com/perigeemq/perigee/storelib/internal/commitlog"
)

// Header describes a record of the log.
type Header struct {
	Index, Term   uint64 // indexes are consecutive from 1, and terms do not decrease
	Time          int64  // Unix milliseconds; retention by age goes by it
	Kind, Command uint8  // the caller's own
	Sync          bool   // flush before Append returns, in any mode
	Roll          bool   // start a new segment, unless the active one is empty
}

// Record is one entry of the log.
type Record struct {
	Header
	Data []byte
	// Checksum is optional, and saves Append a pass over Data.
	Checksum Checksum
}

// Checksum is the CRC-32C of one slice. The zero value is none.
type Checksum struct {
	crc   uint32
	first *byte
	size  int
}

// KnownChecksum vouches that crc is the CRC-32C of data, which must not change afterwards. It counts only
// in a record whose Data is that very slice. A record that is stored with a wrong one reads as damaged.
func KnownChecksum(data []byte, crc uint32) Checksum {
	return Checksum{crc, unsafe.SliceData(data), len(data)}
}

// Equal reports whether both vouch for the same checksum of the same slice. It lets go-cmp compare Records.
func (c Checksum) Equal(other Checksum) bool { return c == other }

func (r Record) internal() commitlog.Record {
	c := r.Checksum
	known := len(r.Data) > 0 && c == KnownChecksum(r.Data, c.crc)
	return commitlog.Record{Header: commitlog.Header(r.Header), Data: r.Data, CRC: c.crc, HasCRC: known}
}

// Append adds records with the next indexes, and does not keep their data. Readers see all of them
// or none; a crash can keep the first few. ErrNoSpace and ErrInvalid leave the store usable.
func (e *Engine) Append(records []Record) error { return e.add(records, e.log.Append) }

// AppendAhead is Append without the flush of SyncFlush, for a caller that has another goroutine follow it with
// FlushThrough. Then records are written while those before them are synced. A record with Sync is still flushed.
func (e *Engine) AppendAhead(records []Record) error { return e.add(records, e.log.AppendAhead) }

// FlushThrough makes durable the records through an index, and costs little if they are. While appends come at hundreds
// of MiB a second, it may first wait up to 10 ms for more of them, so that no page is written twice.
func (e *Engine) FlushThrough(index uint64) error { return e.log.FlushThrough(index) }

func (e *Engine) add(records []Record, write func([]commitlog.Record) error) error {
	e.appendMu.Lock()
	defer e.appendMu.Unlock()
	e.records = e.records[:0]
	for _, r := range records {
		e.records = append(e.records, r.internal())
	}
	defer clear(e.records)
	err := write(e.records)
	// Only a segment that has ended can be freed, so on a full disk the next one gets what this one has reserved.
	if errors.Is(err, ErrNoSpace) && slices.ContainsFunc(records, func(r Record) bool { return r.Roll }) && e.log.GiveBack() {
		err = write(e.records)
	}
	return err
}

// FirstIndex returns the index of the oldest record, or 0 if there is none.
func (e *Engine) FirstIndex() uint64 {
	if extent := e.log.Extent(); extent.First < extent.Next {
		return extent.First
	}
	return 0
}

// LastIndex returns the index of the newest record, or 0 if there is none, as after Install.
func (e *Engine) LastIndex() uint64 {
	if extent := e.log.Extent(); extent.First < extent.Next {
		return extent.Next - 1
	}
	return 0
}

// Header returns a record's header and the size of its data, or ErrNotFound. The last 4,096 records
// appended are answered from memory. The index just before the oldest record answers with Index and
// Term alone.
func (e *Engine) Header(index uint64) (h Header, size int, err error) {
	header, size, err := e.log.Header(index)
	return Header(header), size, export(err)
}

// Read appends a record's verified data to dst.
func (e *Engine) Read(index uint64, dst []byte) (Header, []byte, error) {
	h, dst, err := e.log.Read(index, dst)
	return Header(h), dst, export(err)
}

// View calls fn with a record's data and the position of data[0], and returns its error. Recent
// records are not copied. The data is verified, unless it is not even flushed yet.
//
// fn must not change data, keep it, or let another goroutine read it after fn returns. A Truncate
// that cuts the record waits for fn. Positions are the same on every replica.
func (e *Engine) View(index uint64, fn func(h Header, position int64, data []byte) error) error {
	return export(e.log.View(index, func(h commitlog.Header, position int64, data []byte) error {
		return fn(Header(h), position, data)
	}))
}

// Truncate durably removes the records from an index on. It refuses, with ErrInvalid, to remove one
// that a checkpoint covers.
func (e *Engine) Truncate(from uint64) error {
	if at := e.checkpointed.Load(); from <= at {
		return fmt.Errorf("%w: truncate from %d, but records through %d are applied", ErrInvalid, from, at)
	}
	err := e.log.Truncate(from)
	e.list.truncated(e.log.Extent().Next - 1)
	return export(err)
}

// Sync makes durable every record appended so far.
func (e *Engine) Sync() error { return e.log.Sync() }

// SetSyncFlush replaces Options.SyncFlush for the appends that follow. The first that flushes also makes
// durable all the records before it.
func (e *Engine) SetSyncFlush(on bool) { e.log.SetSyncFlush(on) }

// Repair rewrites in place the damaged record, and the damaged ones next to it, from the copies that
// fetch returns. Their data must stay valid until Repair returns. No lock is held during fetch.
// Nothing is written until all the copies are judged, and those of a run over 8 MiB are fetched twice for that.
// A copy that cannot be the stored record is refused with ErrInvalid. Where the header is gone too,
// only its size and the order of terms can show that.
func (e *Engine) Repair(d *DamageError, fetch func(index uint64) (Record, error)) error {
	return e.repair(d, fetch, nil)
}

func (e *Engine) repair(d *DamageError, fetch func(index uint64) (Record, error), follows func(index, termBefore uint64) bool) error {
	if d.Index == 0 {
		return d
	}
	err := e.log.Repair(d.Index, commitlog.Source{Follows: follows, Fetch: func(index uint64) (commitlog.Record, error) {
		r, err := fetch(index)
		r.Checksum = Checksum{} // a copy is judged by its bytes
		return r.internal(), err
	}})
	if err == nil {
		e.o.Logger.Warn("repaired the log", "file", d.File, "position", d.Position, "index", d.Index)
	}
	return export(err)
}

// Scrub verifies every flushed record, and then every local object, while
// the store serves, reading at most bytesPerSecond, or as
// fast as it can if that is 0. It yields each damaged run, which the loop may Repair at once, with a
// nil error. A damaged object is yielded too, and is missing from then on. Any other error, the context's
// too, ends it.
func (e *Engine) Scrub(ctx context.Context, bytesPerSecond int64) iter.Seq2[*DamageError, error] {
	return func(yield func(*DamageError, error) bool) {
		pace := func(bytes int) error {
			if bytesPerSecond > 0 {
				rest(ctx, time.Duration(bytes)*time.Second/time.Duration(bytesPerSecond))
			}
			return ctx.Err()
		}
		for progress, err := range e.log.Scrub(0) {
			if progress.Damage != nil && !yield(exportDamage(progress.Damage), nil) {
				return
			}
			if err == nil {
				err = pace(int(progress.Bytes))
			}
			if err != nil {
				yield(nil, err)
				return
			}
		}
		e.scrubObjects(ctx, pace, yield)
	}
}
