package state

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/storelib/engine"
)

// StepTime is the command of command.Time. It carries a records.TimeStep. A step forward is remembered as a lapse,
// and a step back sets the log's time back.
const StepTime uint8 = 3

const (
	// ShortestLapse is the least step forward that is worth remembering.
	ShortestLapse = time.Minute
	// maxTimeSteps bounds the lapses, and the ceilings. Beyond it the shortest lapse, or the oldest ceiling, is forgotten.
	maxTimeSteps = 64
)

// Rewinder is a Part that keeps times of entries.
type Rewinder interface {
	// Rewind lowers to now those that are later.
	Rewind(now int64)
}

// Time is the log's time, in Unix milliseconds. It follows the entries' times forward, and goes back only by
// StepTime. Any goroutine may call Last, Before, Lapses and Furthest.
type Time struct {
	store     *engine.Engine
	rewinders []Rewinder

	last  atomic.Int64
	pause atomic.Pointer[records.TimeStep]  // the latest ShortestLapse or more between two commands; not replicated
	steps atomic.Pointer[records.TimeState] // replaced, never changed; nil until there is a step
}

func (t *Time) advance(to int64) int64 {
	last := t.last.Load()
	if to <= last {
		return last
	}
	if last != 0 && to-last >= ShortestLapse.Milliseconds() {
		t.pause.Store(&records.TimeStep{Before: last, After: to})
	}
	t.last.Store(to)
	return to
}

// Last returns the time of the last command, or zero.
func (t *Time) Last() int64 { return t.last.Load() }

// Before returns the log's time as it was before a recent moment, such as the broker's start. That is Last, unless
// the moment falls in the latest long pause between two commands or just after it. Then it is the pause's beginning,
// so that the first commands after a shutdown do not hide how long that was.
func (t *Time) Before(moment int64) int64 {
	last := t.last.Load() // first, since advance writes it second
	if pause := t.pause.Load(); pause != nil && pause.Before < moment && moment <= pause.After+ShortestLapse.Milliseconds() {
		return pause.Before
	}
	return last
}

func (t *Time) state() records.TimeState {
	if steps := t.steps.Load(); steps != nil {
		return *steps
	}
	return records.TimeState{}
}

// Lapses returns the spans of the log's time that no replica saw pass, oldest first.
func (t *Time) Lapses() Lapses { return t.state().Lapses }

// Furthest returns the latest time that the log has ever had.
func (t *Time) Furthest() int64 { return max(t.state().Furthest, t.Last()) }

func (t *Time) Apply(e replication.Entry) (frame.Struct, error) {
	step, err := command.Decode[records.TimeStep](e)
	if err != nil {
		return nil, err
	}
	steps := t.state()
	if step.After >= step.Before {
		steps.Lapses = Lapses(steps.Lapses).With(*step)
		t.steps.Store(&steps)
		return nil, nil
	}
	// A ceiling makes the messages that are stored by now count as no later than now, so that times never fall within a queue.
	now := min(step.After, e.Time)
	steps.Lapses, steps.Furthest = Lapses(steps.Lapses).Until(now), t.Furthest()
	steps.Ceilings = slices.DeleteFunc(slices.Clone(steps.Ceilings), func(c *records.TimeCeiling) bool { return c.Time >= now })
	steps.Ceilings = append(steps.Ceilings, &records.TimeCeiling{End: int64(t.store.NextOrdinal()), Time: now})
	steps.Ceilings = steps.Ceilings[max(len(steps.Ceilings)-maxTimeSteps, 0):]
	t.adopt(&steps)
	t.last.Store(now)
	for _, part := range t.rewinders {
		part.Rewind(now)
	}
	return nil, nil
}

func (t *Time) adopt(steps *records.TimeState) {
	t.steps.Store(steps)
	t.pause.Store(nil)
	var ceilings []engine.Ceiling
	for _, c := range steps.GetCeilings() {
		ceilings = append(ceilings, engine.Ceiling{End: uint64(c.End), Time: c.Time})
	}
	t.store.SetCeilings(ceilings)
}

func (*Time) LastCommand() uint8 { return StepTime }

func (t *Time) Snapshot() []byte {
	steps := t.state()
	if len(steps.Lapses)+len(steps.Ceilings) == 0 {
		return nil
	}
	return frame.Marshal(&steps)
}

func (t *Time) Restore(store *engine.Engine, snapshot []byte) error {
	var steps records.TimeState
	if err := command.ReadSnapshot(snapshot, &steps); err != nil {
		return err
	}
	t.store = store
	t.adopt(&steps)
	return nil
}

// Lapses are steps forward that do not overlap, oldest first. Their methods change nothing in place.
type Lapses []*records.TimeStep

// With adds as much of a lapse as lies after the others.
func (g Lapses) With(lapse records.TimeStep) Lapses {
	if len(g) > 0 {
		lapse.Before = max(lapse.Before, g[len(g)-1].After)
	}
	if lapse.After-lapse.Before < ShortestLapse.Milliseconds() {
		return g
	}
	if g = append(slices.Clone(g), &lapse); len(g) <= maxTimeSteps {
		return g
	}
	// Forget the shortest, but not the newest. The long ones matter most, since a wrong clock may have made them.
	shortest := 0
	for i, old := range g[:maxTimeSteps] {
		if old.After-old.Before < g[shortest].After-g[shortest].Before {
			shortest = i
		}
	}
	return slices.Delete(g, shortest, shortest+1)
}

// Until returns the parts of the lapses that lie before a time.
func (g Lapses) Until(now int64) (kept Lapses) {
	for _, lapse := range g {
		kept = kept.With(records.TimeStep{Before: lapse.Before, After: min(lapse.After, now)})
	}
	return kept
}

// Ago returns the time that lies age before now, when the lapses are not counted.
func (g Lapses) Ago(now int64, age time.Duration) int64 {
	then := now - age.Milliseconds()
	for _, lapse := range slices.Backward(g) {
		if then < lapse.After {
			then -= lapse.After - lapse.Before
		}
	}
	return then
}
