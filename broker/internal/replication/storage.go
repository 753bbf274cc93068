package replication

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/perigeemq/perigee/broker/internal/replication/raftlog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/storelib/engine"
)

// storage is a replica's own log, its hard state, and how much of the log has been applied.
type storage struct {
	*env
	// These two are set before opened.
	store     *engine.Engine
	hardState *hardState
	opened    atomic.Bool

	disk           diskHealth
	damage         chan *engine.DamageError // for the repairer
	appliedFeature atomic.Int32
	ahead          atomic.Uint64 // the last index that appendAhead was given

	mu       sync.Mutex
	progress raftlog.Progress // only the applier sets it
}

func (s *storage) applied() raftlog.Progress {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.progress
}

func (s *storage) setApplied(p raftlog.Progress) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.progress = p
}

// hasApplied reports whether the applier has reached an entry that is committed.
func (s *storage) hasApplied(e raftlog.EntryID) bool {
	at := s.applied()
	return at.Index >= e.Index && at.Term >= e.Term
}

// term returns the saved one, which is zero until the replica has bootstrapped.
func (s *storage) term() Term { return s.hardState.get().Term }

func (s *storage) lineage() int64 { return int64(s.hardState.get().Lineage) }

// baseIndex is the index just before the retained log, and lastIndex that of its last entry. A log is
// empty only at a base, and then both are the base's.
func (s *storage) baseIndex() Index {
	if first := Index(s.store.FirstIndex()); first > 0 {
		return first - 1
	}
	return s.applied().Index
}

func (s *storage) lastIndex() Index {
	if last := s.lastStored(); last > 0 {
		return last
	}
	return s.applied().Index
}

// lastStored is zero if the log is empty.
func (s *storage) lastStored() Index { return Index(s.store.LastIndex()) }

func (s *storage) header(index Index) (h engine.Header, size int, err error) {
	return s.store.Header(uint64(index))
}

func (s *storage) read(index Index) (engine.Header, []byte, error) {
	return s.store.Read(uint64(index), nil)
}

// termAt has any damage that it meets repaired in the background.
func (s *storage) termAt(index Index) (Term, error) {
	if index == 0 {
		return 0, nil
	}
	h, _, err := s.header(index)
	if damage, ok := errors.AsType[*engine.DamageError](err); ok {
		s.reportDamage(damage)
	}
	return Term(h.Term), err
}

// agrees reports whether a leader's entry can be the one that is committed here at that index.
func (s *storage) agrees(e raftlog.EntryID) (bool, error) {
	own, err := s.termAt(e.Index)
	if err == nil {
		return own == e.Term, nil
	}
	// Only the term at the base is left. Terms never fall, and a history that forked has a later one.
	if base := s.baseIndex(); e.Index < base {
		if own, err = s.termAt(base); err == nil {
			return e.Term <= own, nil
		}
	}
	return false, errcode.Wrap(errcode.Damaged, err)
}

func (s *storage) append(records []engine.Record) error { return s.add(records, s.store.Append) }

// appendAhead leaves the flush to the applier, which must call flushAhead before it applies each record.
func (s *storage) appendAhead(records []engine.Record) error {
	s.ahead.Store(records[len(records)-1].Index)
	return s.add(records, s.store.AppendAhead)
}

func (s *storage) flushAhead(index Index) error {
	if uint64(index) > s.ahead.Load() {
		return nil
	}
	return s.store.FlushThrough(uint64(index))
}

// add first saves the version that any raise among the records requires. Calls of it and of truncate never overlap.
func (s *storage) add(records []engine.Record, write func([]engine.Record) error) error {
	raises := false
	for i := range records {
		if !raftlog.IsRaise(records[i].Header) {
			continue
		}
		v, err := raftlog.DecodeRaise(records[i].Data)
		if err == nil {
			err = s.hardState.require(v)
		}
		if err != nil {
			return err
		}
		raises = true
	}
	err := write(records)
	if err != nil && raises {
		return errors.Join(err, s.reviewRequired())
	}
	return err
}

// truncate drops the log from an entry that was never applied.
func (s *storage) truncate(from Index) error {
	if err := s.store.Truncate(uint64(from)); err != nil {
		return err
	}
	return s.reviewRequired()
}

// maxDamageReports bounds the reports that wait. One that is dropped comes again with the next read.
const maxDamageReports = 64

func (s *storage) reportDamage(d *engine.DamageError) {
	select {
	case s.damage <- d:
	default:
	}
}

// noteFull records that the disk had no room for an entry with size bytes of data.
func (s *storage) noteFull(size int) {
	if !s.disk.lastRefusal.within(s.timing.patience) {
		s.log.Error("the disk is full: entries cannot be stored until there is room", "dir", s.config.Dir)
	}
	s.disk.refused(size)
}

func (s *storage) errDiskFull() error {
	return errcode.New(errcode.DiskFull, "the disk of broker %s is full", s.config.Node)
}

// diskHealth is what recent writes have shown about the disk.
type diskHealth struct {
	writing, applying moment // set while the library's main loop writes, and while an entry is applied
	lastRefusal       moment
	refusedSize       atomic.Int64
}

var errHung = errcode.New(errcode.Busy, "the replica's disk does not respond")

func (d *diskHealth) refused(size int) {
	d.refusedSize.Store(int64(size))
	d.lastRefusal.mark()
}

// full wears off by itself, because only another append can show that there is room again.
func (d *diskHealth) full(t timing) bool { return d.lastRefusal.within(t.election) }

// refuses reports whether an entry is no smaller than one that was just refused.
func (d *diskHealth) refuses(size int, t timing) bool {
	return d.full(t) && int64(size) >= d.refusedSize.Load()
}

func (d *diskHealth) busy() bool { return d.writing.isSet() || d.applying.isSet() }

// hung reports a write so slow that the other replicas should take this one for dead.
func (d *diskHealth) hung(t timing) bool {
	return d.writing.before(t.hung) || d.applying.before(t.hung)
}
