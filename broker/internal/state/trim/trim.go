// Package trim is the part of the state machine that deletes the oldest segments of the log. The leader decides how
// far (see package janitor), and every replica acts on the logged decision.
package trim

import (
	"sync/atomic"

	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/storelib/engine"
)

// commandTrim carries records.Trim. The other command of command.Housekeeping is command.Tick.
const commandTrim uint8 = 2

// Proposal returns the command that deletes the segments which end at or before an index. It has effect only in the
// term in which it was decided, since a later leader's log may hold other entries.
//
// It is synced, so that whatever was copied out of those segments is on disk before they go.
func Proposal(through replication.Index, term replication.Term) replication.Proposal {
	p := command.New(commandTrim, &records.Trim{Through: int64(through), Term: int64(term)})
	p.Sync, p.Term = true, term
	return p
}

// Trimmer implements command.Part. Its zero value has trimmed nothing.
type Trimmer struct {
	store   *engine.Engine
	through atomic.Uint64
}

// Through returns the highest index that a command has given up, or zero. Any goroutine may call it.
func (t *Trimmer) Through() uint64 { return t.through.Load() }

func (t *Trimmer) Apply(e replication.Entry) (frame.Struct, error) {
	switch e.Command {
	case command.Tick:
		return nil, nil
	case commandTrim:
		decided, err := command.Decode[records.Trim](e)
		if err != nil {
			return nil, err
		}
		if replication.Term(decided.Term) != e.Term {
			return nil, errcode.New(errcode.NotLeader, "the trim was decided in an earlier term")
		}
		t.trim(max(t.Through(), uint64(decided.Through)))
		return nil, nil
	}
	return nil, command.Unknown(e)
}

func (*Trimmer) LastCommand() uint8 { return commandTrim }

func (t *Trimmer) trim(through uint64) {
	t.through.Store(through)
	if through > 0 {
		t.store.Trim(through)
	}
}

func (t *Trimmer) Snapshot() []byte {
	return frame.Marshal(&records.Trim{Through: int64(t.Through())})
}

func (t *Trimmer) Restore(store *engine.Engine, snapshot []byte) error {
	var last records.Trim
	if err := command.ReadSnapshot(snapshot, &last); err != nil {
		return err
	}
	t.store = store
	t.trim(uint64(last.Through)) // the broker may have stopped before the files were gone
	return nil
}
