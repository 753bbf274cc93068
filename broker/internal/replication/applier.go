package replication

import (
	"errors"
	"fmt"
	"time"

	"github.com/perigeemq/perigee/broker/internal/replication/raftadapter"
	"github.com/perigeemq/perigee/broker/internal/replication/raftlog"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/storelib/engine"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// checkpointBytes is how much may be applied before a checkpoint is due, whatever the time.
const checkpointBytes = 256 << 20

// stateMachine is a Machine without the type of its results.
type stateMachine struct {
	apply    func(Entry) error
	knows    func(command uint8) bool
	snapshot func() []byte
	restore  func(*engine.Engine, []byte) error
}

// applier feeds committed records to the Machine and takes checkpoints.
type applier struct {
	*env
	storage  *storage
	views    *views
	repairer *repairer
	machine  stateMachine

	mu         vfs.Mutex        // held for every call of the Machine but Knows
	at         raftlog.Progress // other parts read the copy in storage
	savedIndex Index            // of the last checkpoint begun
	savedAt    time.Time
	unsaved    int64        // bytes applied since then
	saving     <-chan error // the result of that checkpoint, until it has been taken
}

func (a *applier) advance(to raftlog.Progress) {
	a.at = to
	a.storage.setApplied(to)
}

// restore resets the Machine to a checkpoint.
func (a *applier) restore(from engine.Recovery) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	at, state, err := raftlog.DecodeCheckpoint(from)
	if err == nil {
		err = a.storage.setFeature(at.Feature)
	}
	if err == nil {
		err = a.machine.restore(a.storage.store, state)
	}
	if err != nil {
		return fmt.Errorf("restore the checkpoint at entry %d: %w", from.Index, err)
	}
	a.advance(at)
	a.savedIndex, a.savedAt, a.unsaved, a.saving = at.Index, time.Now(), 0, nil
	return nil
}

// applyThrough applies every record up to last, unless rf is silenced first.
func (a *applier) applyThrough(rf *raftadapter.Raft, last Index) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.applyLocked(rf, last)
}

// applyInline applies a leader's entries after prev through last on the goroutine that has just learned who has them,
// if they are committed and the applier is free. If it reports false, the library reports them in its own time.
//
// That way takes two hand-offs between goroutines. They suit bulk, which keeps all three busy, but for a lone
// message each costs more than the work.
func (a *applier) applyInline(l *leadership, prev, last Index) bool {
	if !l.committedAfter(a.storage.applied(), prev, last) || !a.mu.TryLock() {
		return false
	}
	defer a.mu.Unlock()
	a.applyLocked(l.raft, last)
	return true
}

func (a *applier) applyLocked(rf *raftadapter.Raft, last Index) {
	defer a.storage.disk.applying.clear()
	for a.at.Index < last && !rf.Silenced() {
		a.storage.disk.applying.mark()
		index := a.at.Index + 1
		if a.storage.store.StartsSegment(uint64(index)) {
			a.checkpoint()
		}
		for a.at.Index < index && !rf.Silenced() {
			if err := a.applyOne(rf, index); err != nil {
				a.fail(fmt.Errorf("apply entry %d: %w", index, err))
			}
		}
	}
	a.checkpointIfDueLocked()
}

// applyOne leaves the progress as it was if the record had to be repaired first.
func (a *applier) applyOne(rf *raftadapter.Raft, index Index) error {
	if err := a.storage.flushAhead(index); err != nil {
		return err
	}
	read := false
	err := a.storage.store.View(uint64(index), func(h engine.Header, position int64, data []byte) error {
		read = true
		return a.applyRecord(h, position, data)
	})
	if damage, ok := errors.AsType[*engine.DamageError](err); ok && !read {
		a.repairer.repairOrWait(rf, damage)
		return nil
	}
	return err
}

func (a *applier) applyRecord(h engine.Header, position int64, data []byte) (err error) {
	at, kind := a.at, raftlog.KindOf(h)
	at.EntryID = raftlog.IDOf(h)
	switch {
	case kind == raftlog.KindMembers:
		at.Members, err = raftlog.DecodeMembers(data)
		at.MembersIndex = at.Index
	case kind == raftlog.KindCommand && h.Command <= MaxCommand:
		err = a.machine.apply(newEntry(h, at.Feature, position, data))
	case kind == raftlog.KindCommand:
		if at.Feature, err = ownCommand(h.Command, data, at.Feature, a.config.Highest); err == nil && at.Feature != a.at.Feature {
			err = a.storage.setFeature(at.Feature)
			a.log.Info("the feature version was raised; no replica can be put back to a release below it", "version", at.Feature)
			a.views.refresh()
		}
	}
	if err != nil {
		return err
	}
	a.unsaved += int64(len(data))
	a.advance(at)
	// A leader serves from its first command on, which in a new group is the raise.
	if l := a.views.leadershipIn(at.Term); l != nil && kind != raftlog.KindNoop {
		l.applied(at.Index)
	}
	return nil
}

func newEntry(h engine.Header, v feature.Version, position int64, data []byte) Entry {
	return Entry{Index: Index(h.Index), Term: Term(h.Term), Time: h.Time, Command: h.Command, Feature: v, Position: position, Data: data}
}

// checkpoint captures the state, and leaves the engine to write it.
func (a *applier) checkpoint() {
	a.saving = saveCheckpoint(a.storage.store, a.at, a.machine.snapshot())
	a.savedIndex, a.savedAt, a.unsaved = a.at.Index, time.Now(), 0
}

func saveCheckpoint(store *engine.Engine, at raftlog.Progress, snapshot []byte) (done <-chan error) {
	return store.Checkpoint(uint64(at.Index), uint64(at.Term), raftlog.EncodeCheckpoint(at, snapshot))
}

// checkpointIfDue is for an idle log. A busy applier checks after each run of entries.
func (a *applier) checkpointIfDue() {
	if a.mu.TryLock() {
		defer a.mu.Unlock()
		a.checkpointIfDueLocked()
	}
}

func (a *applier) checkpointIfDueLocked() {
	if a.saving != nil {
		select {
		case err := <-a.saving:
			a.saving = nil
			if err != nil {
				a.log.Warn("a checkpoint failed, so a restart would replay more of the log", "error", err)
				a.savedIndex = 0
			}
		default:
			return
		}
	}
	due := a.unsaved >= checkpointBytes || time.Since(a.savedAt) >= a.config.CheckpointInterval
	if due && a.at.Index != a.savedIndex && a.alive.Err() == nil {
		a.checkpoint()
	}
}

func (a *applier) finalCheckpoint() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.at.Index != a.savedIndex {
		a.checkpoint()
	}
	if a.saving == nil {
		return nil
	}
	// Without room for a checkpoint the next start replays more, and loses nothing.
	if err := <-a.saving; err != nil && !errors.Is(err, engine.ErrNoSpace) {
		return fmt.Errorf("take the last checkpoint: %w", err)
	}
	return nil
}
