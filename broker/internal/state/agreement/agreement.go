// Package agreement is the part of the state machine that remembers the settings which a majority of a group's voters
// last had. Package agreed decides what they are.
package agreement

import (
	"slices"
	"sync/atomic"

	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/storelib/engine"
)

// commandAgree is the command of command.Settings. It carries records.Settings.
const commandAgree uint8 = 4

// Proposal returns the command that replaces some settings, and leaves the others.
func Proposal(changed []*records.Setting) replication.Proposal {
	return command.New(commandAgree, &records.Settings{Settings: changed})
}

// Table implements command.Part. Its zero value is empty.
type Table struct {
	all atomic.Pointer[[]*records.Setting] // replaced, never changed
}

// All returns the settings, which must not be changed. They may include some that this release lacks. Any goroutine
// may call it.
func (t *Table) All() []*records.Setting {
	if all := t.all.Load(); all != nil {
		return *all
	}
	return nil
}

func (t *Table) Apply(e replication.Entry) (frame.Struct, error) {
	changed, err := command.Decode[records.Settings](e)
	if err != nil {
		return nil, err
	}
	kept := slices.DeleteFunc(slices.Clone(t.All()), func(old *records.Setting) bool {
		return slices.ContainsFunc(changed.Settings, func(c *records.Setting) bool { return c.Key == old.Key })
	})
	t.all.Store(new(append(kept, changed.Settings...)))
	return nil, nil
}

func (*Table) LastCommand() uint8 { return commandAgree }

func (t *Table) Snapshot() []byte {
	if all := t.All(); len(all) > 0 {
		return frame.Marshal(&records.Settings{Settings: all})
	}
	return nil
}

func (t *Table) Restore(_ *engine.Engine, snapshot []byte) error {
	var state records.Settings
	if err := command.ReadSnapshot(snapshot, &state); err != nil {
		return err
	}
	t.all.Store(&state.Settings)
	return nil
}
