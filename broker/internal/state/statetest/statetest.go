// Package statetest runs a state machine for tests, on a real store in memory. The test stands in for Raft: it sets
// the term and the time, and whatever it proposes is committed at once.
package statetest

import (
	"bytes"
	"context"
	"sync"
	"testing"
	"time"

	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/storelib/engine"
	"github.com/perigeemq/perigee/storelib/storetest"
)

// Start is the time of a new log, in Unix milliseconds: the beginning of 2030.
const Start = 1_893_456_000_000

// SegmentSize is what a segment holds.
const SegmentSize = 64 << 10

// Machine is what a Log drives.
type Machine = replication.Machine[command.Result]

// Log is the log of one replica. Propose is safe for concurrent use. Change a field only while no other goroutine runs.
type Log struct {
	// Term, Time and Version go into each entry. They begin as 1, Start and the highest.
	Term    replication.Term
	Time    int64
	Version feature.Version
	// Proposals are all that were committed, oldest first.
	Proposals []replication.Proposal

	Disk  *storetest.Disk
	Store *engine.Engine
	// Remote is the store's from the next Restart on.
	Remote engine.Remote

	t       testing.TB
	machine Machine
	peer    *Log // that it joined
	mu      sync.Mutex
	entries []replication.Entry // all of them, whatever was trimmed
}

// Open returns an empty log.
func Open(t testing.TB, m Machine) *Log {
	t.Helper()
	l := &Log{Term: 1, Time: Start, Version: feature.Highest, Disk: storetest.NewDisk(), t: t, machine: m}
	l.open()
	return l
}

func (l *Log) must(err error) {
	l.t.Helper()
	if err != nil {
		l.t.Fatal(err)
	}
}

func (l *Log) open() {
	l.t.Helper()
	store, err := engine.Open("/data", engine.Options{FS: l.Disk.FS(), SegmentSize: SegmentSize, Remote: l.Remote})
	l.must(err)
	l.t.Cleanup(func() { _ = store.Close() }) // the test may have broken the disk
	l.Store = store
	l.must(l.machine.Restore(store, store.Recovered().State))
}

// Leading returns Term.
func (l *Log) Leading() (term replication.Term, err error) { return l.Term, nil }

// Depose begins the next term, also while proposals are being made.
func (l *Log) Depose() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.Term++
}

// Now returns Time.
func (l *Log) Now() time.Time { return time.UnixMilli(l.Time) }

// Feature returns Version.
func (l *Log) Feature() feature.Version { return l.Version }

// Changed returns a channel that is never closed.
func (*Log) Changed() <-chan struct{} { return nil }

// Damaged fails the test.
func (l *Log) Damaged(damage *engine.DamageError) { l.t.Error(damage) }

// Pass lets time pass.
func (l *Log) Pass(d time.Duration) { l.Time += d.Milliseconds() }

// Read makes the log a clock.Source, whose two clocks both follow Time.
func (l *Log) Read() (wall time.Time, elapsed time.Duration) {
	return l.Now(), time.Duration(l.Time-Start) * time.Millisecond
}

// Refresh is part of clock.Source.
func (*Log) Refresh() {}

// Propose commits and applies a command. An error from the machine, which would stop a broker, is returned.
func (l *Log) Propose(_ context.Context, p replication.Proposal) (command.Result, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p.Term != 0 && p.Term != l.Term {
		return command.Result{}, errcode.New(errcode.NotLeader, "term %d has ended", p.Term)
	}
	p.Data = bytes.Clone(p.Data)
	l.Proposals = append(l.Proposals, p)
	l.entries = append(l.entries, replication.Entry{
		Index: replication.Index(len(l.entries) + 1), Term: l.Term, Time: l.Time, Command: p.Command, Feature: l.Version, Data: p.Data,
	})
	return l.apply(l.entries[len(l.entries)-1])
}

// Commit is Propose for a command that the machine must not fail on. It may be refused.
func (l *Log) Commit(p replication.Proposal) command.Result {
	l.t.Helper()
	result, err := l.Propose(l.t.Context(), p)
	l.must(err)
	return result
}

// Must is Commit for a command that must not be refused either.
func (l *Log) Must(p replication.Proposal) command.Result {
	l.t.Helper()
	result := l.Commit(p)
	l.must(result.Refusal)
	return result
}

func (l *Log) apply(e replication.Entry) (result command.Result, err error) {
	if e.Feature >= feature.Archive {
		if err := l.Store.RaiseFormat(engine.Format2); err != nil {
			return result, err
		}
	}
	header := engine.Header{Index: uint64(e.Index), Term: uint64(e.Term), Time: e.Time, Command: e.Command, Roll: l.Proposals[e.Index-1].Roll}
	if err := l.Store.Append([]engine.Record{{Header: header, Data: e.Data}}); err != nil {
		return result, err
	}
	if e.Index > 1 && l.Store.StartsSegment(uint64(e.Index)) {
		if err := l.checkpoint(uint64(e.Index - 1)); err != nil {
			return result, err
		}
	}
	err = l.Store.View(uint64(e.Index), func(_ engine.Header, position int64, data []byte) error {
		e.Position, e.Data = position, data
		result, err = l.machine.Apply(e)
		return err
	})
	return result, err
}

func (l *Log) checkpoint(index uint64) error {
	return <-l.Store.Checkpoint(index, uint64(l.entries[index-1].Term), l.machine.Snapshot())
}

// Restart takes a checkpoint, opens the store again and restores the machine from it.
func (l *Log) Restart() {
	l.t.Helper()
	l.must(l.checkpoint(uint64(len(l.entries))))
	l.must(l.Store.Close())
	l.open()
}

// Join returns a new replica, in the next term, that has got only the oldest checkpoint. CatchUp gives it the rest.
func (l *Log) Join(m Machine) *Log {
	l.t.Helper()
	next := Open(l.t, m)
	next.Term, next.Time, next.Version, next.Proposals, next.entries = l.Term+1, l.Time, l.Version, l.Proposals, l.entries
	if next.peer = l; l.Store.FirstIndex() > 1 {
		_, _, base, err := l.Store.Base()
		l.must(err)
		recovery, err := next.Store.Install(base)
		l.must(err)
		l.must(m.Restore(next.Store, recovery.State))
	}
	return next
}

// CatchUp applies the entries that the replica lacks, and then fetches the objects that it lacks.
func (l *Log) CatchUp() {
	l.t.Helper()
	for _, e := range l.entries[l.Store.Recovered().Index:] {
		_, err := l.apply(e)
		l.must(err)
	}
	l.must(l.Store.Settle())
	for _, o := range l.Store.MissingObjects() {
		content := make([]byte, o.Size)
		if n, err := l.peer.Store.ReadObject(o.ID, content, 0); n < len(content) {
			l.must(err)
		}
		l.must(l.Store.PutObject(o.ID, bytes.NewReader(content)))
	}
}

// Batch encodes messages.
func Batch(messages ...batch.Message) []byte {
	var b batch.Builder
	b.Reset(nil, Start)
	for i := range messages {
		b.Add(&messages[i])
	}
	return b.Finish(batch.None)
}
