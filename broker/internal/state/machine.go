// Package state is the broker's state machine: it gives each committed command to the part that owns it,
// and joins the parts' snapshots into one.
//
// Every replica must reach the same state. So nothing in or under this package reads a clock or draws a random
// number: the leader does that, and puts the outcome in a command.
package state

import (
	"errors"
	"fmt"

	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/storelib/engine"
)

// Machine implements replication.Machine. Its zero value has no parts.
type Machine struct {
	parts  []placed
	owners [256]command.Part
	// Time sees the time of every entry. It is also a part, which the caller adds for command.Time.
	Time Time
}

type placed struct {
	id uint8
	command.Part
}

// Add gives part its commands. Parts are restored in the order added.
func (m *Machine) Add(commands command.Range, part command.Part) {
	m.parts = append(m.parts, placed{commands.First, part})
	if rewinder, ok := part.(Rewinder); ok {
		m.Time.rewinders = append(m.Time.rewinders, rewinder)
	}
	for number := commands.First; number <= min(commands.Last, part.LastCommand()); number++ {
		m.owners[number] = part
	}
}

func (m *Machine) Knows(number uint8) bool { return m.owners[number] != nil }

func (m *Machine) Apply(e replication.Entry) (command.Result, error) {
	part := m.owners[e.Command]
	if part == nil {
		return command.Result{}, command.Unknown(e)
	}
	e.Time = m.Time.advance(e.Time)
	reply, err := part.Apply(e)
	if refusal, ok := errors.AsType[*errcode.Error](err); ok {
		return command.Result{Refusal: refusal}, nil
	}
	return command.Result{Reply: reply}, err
}

func (m *Machine) Snapshot() []byte {
	state := records.MachineState{Time: m.Time.Last()}
	for _, part := range m.parts {
		if snapshot := part.Snapshot(); len(snapshot) > 0 {
			state.Parts = append(state.Parts, &records.PartState{Part: int16(part.id), State: snapshot})
		}
	}
	return frame.Marshal(&state)
}

func (m *Machine) Restore(store *engine.Engine, snapshot []byte) error {
	var state records.MachineState
	if err := command.ReadSnapshot(snapshot, &state); err != nil {
		return fmt.Errorf("read the checkpoint: %w", err)
	}
	var snapshots [256][]byte
	for _, part := range state.Parts {
		if m.owners[uint8(part.Part)] == nil {
			return fmt.Errorf("the checkpoint has a part (%d) that this release lacks: %w", part.Part, engine.ErrNewerFormat)
		}
		snapshots[uint8(part.Part)] = part.State
	}
	m.Time.last.Store(state.Time)
	for _, part := range m.parts {
		if err := part.Restore(store, snapshots[part.id]); err != nil {
			return fmt.Errorf("restore part %d of the checkpoint: %w", part.id, err)
		}
	}
	return nil
}
