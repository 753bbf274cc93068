// Package retention is the part of the state machine that moves the starts of queues and lanes. Nothing before a start
// can be read, and the janitor may free its space.
//
// The leader decides each move (see core/retention), and it is checked again here, so that a seek, a join or a change
// of the topic that came first wins. The starts themselves are in package topics, and this part keeps them in checkpoints.
package retention

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/perigeemq/perigee/broker/internal/gen/retentionstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/storelib/engine"
)

// The commands of command.Retention, all from feature.TopicRetention. Each carries the struct of its name.
const (
	Expire uint8 = 120 + iota
	Measure
	Purge
	restored
)

// RestoredAt returns the command which says that the group was restored from a backup at a time, in Unix milliseconds.
// Nothing then expires by age until a whole retention has passed.
func RestoredAt(now int64) replication.Proposal {
	return command.New(restored, &retentionstate.Restored{Time: now})
}

// Table implements command.Part. It is added after the parts that it is made from.
type Table struct {
	topics    *topics.Table
	consumers *consumers.Table
	parked    *parked.Store
	restored  atomic.Int64
}

func New(topics *topics.Table, consumers *consumers.Table, parked *parked.Store) *Table {
	return &Table{topics: topics, consumers: consumers, parked: parked}
}

// Restored returns when the group was last restored from a backup, or zero. Any goroutine may call it.
func (t *Table) Restored() int64 { return t.restored.Load() }

func (t *Table) Apply(e replication.Entry) (frame.Struct, error) {
	switch e.Command {
	case Expire:
		return command.Run(e, t.expire)
	case Measure:
		return command.Run(e, t.measure)
	case Purge:
		return command.Run(e, t.purge)
	case restored:
		return command.Run(e, func(_ replication.Entry, r *retentionstate.Restored) (frame.Struct, error) {
			t.restored.Store(r.Time)
			return nil, nil
		})
	}
	return nil, command.Unknown(e)
}

func (*Table) LastCommand() uint8 { return restored }

func (t *Table) Snapshot() []byte {
	state := retentionstate.State{Restored: t.Restored()}
	for _, topic := range t.topics.Live() {
		tallies := &retentionstate.TopicTallies{TopicID: topic.ID}
		for q := range topic.QueuesAndLanes() {
			if tally := q.Tally(); tally.Listed() {
				tallies.Queues = append(tallies.Queues, &retentionstate.QueueTally{
					Queue: q.ID, Lane: q.LaneName(), Start: int64(tally.Start), Written: tally.Written, Removed: tally.Removed, Unmeasured: tally.Unmeasured,
				})
			}
		}
		if len(tallies.Queues) > 0 {
			state.Topics = append(state.Topics, tallies)
		}
	}
	if len(state.Topics) == 0 && state.Restored == 0 {
		return nil
	}
	slices.SortFunc(state.Topics, func(a, b *retentionstate.TopicTallies) int { return cmp.Compare(a.TopicID, b.TopicID) })
	return frame.Marshal(&state)
}

func (t *Table) Restore(_ *engine.Engine, snapshot []byte) error {
	var state retentionstate.State
	if err := command.ReadSnapshot(snapshot, &state); err != nil {
		return err
	}
	t.restored.Store(state.Restored)
	for _, tallies := range state.Topics {
		topic, err := t.topics.Topic(tallies.TopicID)
		if err != nil {
			return err
		}
		for _, stored := range tallies.Queues {
			if q := topic.QueueOrLane(stored.Queue, stored.Lane); q != nil {
				t.topics.SetTally(q, topics.Tally{Start: uint64(stored.Start), Written: stored.Written, Removed: stored.Removed, Unmeasured: stored.Unmeasured})
			}
		}
	}
	return nil
}
