package replication

import (
	"errors"
	"fmt"

	"github.com/perigeemq/perigee/broker/internal/replication/raftadapter"
	"github.com/perigeemq/perigee/broker/internal/replication/raftlog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/storelib/engine"
)

// appender is the storage as one Raft sees it. It implements raftadapter.Log.
type appender struct {
	*env
	storage  *storage
	views    *views
	repairer *repairer
	applier  *applier

	raft    *raftadapter.Raft
	records []engine.Record // belongs to AppendOwn
	// syncsAlone is set while the replica flushes every entry and is the only member.
	syncsAlone bool
}

func (a *appender) BaseIndex() Index                                { return a.storage.baseIndex() }
func (a *appender) LastIndex() Index                                { return a.storage.lastIndex() }
func (a *appender) Read(index Index) (engine.Header, []byte, error) { return a.storage.read(index) }
func (a *appender) Agrees(e raftlog.EntryID) (bool, error)          { return a.storage.agrees(e) }
func (a *appender) Repair(d *engine.DamageError) bool               { return a.repairer.repairOrWait(a.raft, d) }

func (a *appender) Header(index Index) (engine.Header, error) {
	h, _, err := a.storage.header(index)
	return h, err
}

// UseMembers sets the engine's flush mode. It goes by the latest membership in the log, as commitment does.
// A membership entry is itself flushed, and with it all that came before, so nothing is left in one page cache
// when a group shrinks to one voter.
func (a *appender) UseMembers(m raftlog.Members) {
	syncs := a.config.syncsUnder(m)
	a.syncsAlone = syncs && len(m) == 1
	a.storage.store.SetSyncFlush(syncs)
}

func (a *appender) AppendReceived(records []engine.Record) error {
	a.storage.disk.writing.mark()
	defer a.storage.disk.writing.clear()
	err := a.storage.append(records)
	if errors.Is(err, engine.ErrNoSpace) {
		a.storage.noteFull(0)
	}
	return err
}

// AppendOwn gets the blanks of all waiting proposals at once, so they share a flush.
func (a *appender) AppendOwn(entries []raftadapter.OwnEntry) (applied bool, err error) {
	a.storage.disk.writing.mark()
	defer func() {
		a.storage.disk.writing.clear()
		clear(a.records) // the data belongs to proposers
		a.records = a.records[:0]
	}()
	l, size := a.views.leadershipIn(entries[0].Term), 0
	for _, e := range entries {
		record := engine.Record{Header: e.Header(e.Kind, a.timeOf(e))}
		switch {
		case e.Kind == raftlog.KindMembers:
			record.Data, record.Sync = e.Members.Encode(), true
			if l != nil {
				l.membersIndex.Store(uint64(e.Index))
			}
		case e.Kind == raftlog.KindCommand && l == nil:
			record.Command = raftlog.CommandVoid
		case e.Kind == raftlog.KindCommand:
			p := l.proposals.fill(e.Index)
			record.Command, record.Data, record.Sync, record.Roll = p.Command, p.Data, p.Sync, p.Roll
			record.Checksum, size = p.Checksum, size+len(p.Data)
		}
		a.records = append(a.records, record)
	}
	// An entry of the only member is seen by nobody until it is applied, so the applier can flush it while the next ones
	// are written. A small one that finds the applier idle is quicker without that hand-off.
	prev, small := entries[0].Index-1, size <= raftadapter.SmallAppend
	ahead := a.syncsAlone && (!small || a.storage.applied().Index < prev)
	if ahead {
		err = a.storage.appendAhead(a.records)
	} else {
		err = a.storage.append(a.records)
	}
	switch {
	case l == nil:
		return false, err
	case err == nil:
		// This applies them only if the leader is its own majority.
		return small && !ahead && a.applier.applyInline(l, prev, entries[len(entries)-1].Index), nil
	case a.refusal(err) != nil:
		return false, a.appendSingly(l)
	default:
		return false, err
	}
}

// appendSingly stores the records one by one, with a void entry for each command that the engine turns down.
// A proposal that does not fit must not cost the leadership, nor fail the small ones beside it.
func (a *appender) appendSingly(l *leadership) error {
	for i := range a.records {
		record := &a.records[i]
		err := a.storage.append(a.records[i : i+1])
		if why := a.refusal(err); why != nil && raftlog.KindOf(record.Header) == raftlog.KindCommand {
			if errors.Is(err, engine.ErrNoSpace) {
				a.storage.noteFull(len(record.Data))
			}
			l.proposals.refuse(Index(record.Index), why)
			record.Command, record.Data, record.Sync, record.Roll = raftlog.CommandVoid, nil, false, false
			err = a.storage.append(a.records[i : i+1])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// refusal is the proposer's error if the engine turned a record down and can carry on.
func (a *appender) refusal(err error) error {
	switch {
	case errors.Is(err, engine.ErrNoSpace):
		return a.storage.errDiskFull()
	case errors.Is(err, engine.ErrInvalid):
		return errcode.New(errcode.TooLarge, "broker %s cannot store the entry: %v", a.config.Node, err)
	}
	return nil
}

// timeOf returns the time for an entry of this replica's own. The one that opens a term precedes
// Config.BeforeLeading, and with it any check of the clock, so it repeats the time of the entry before it.
func (a *appender) timeOf(e raftadapter.OwnEntry) int64 {
	if e.Kind == raftlog.KindNoop {
		if before, _, err := a.storage.header(e.Index - 1); err == nil && before.Time > 0 {
			return before.Time
		}
	}
	return a.config.Now().UnixMilli()
}

func (a *appender) Truncate(from Index) error {
	if from <= a.storage.applied().Index {
		return fmt.Errorf("entry %d has been applied", from) // Raft.Append rules this out
	}
	return a.storage.truncate(from)
}
