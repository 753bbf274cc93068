package schedule

import (
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state"
	"github.com/perigeemq/perigee/broker/internal/state/archive"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/broker/internal/state/statetest"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

func TestTimersFireOnceInOrderAndNeverEarly(t *testing.T) {
	r := newRig(t)
	r.park(r.timer("c", 0, 2*time.Second), r.timer("a", 0, time.Second), r.timer("b", 0, time.Second), r.timer("d", 1, time.Second))
	for _, step := range []struct {
		after time.Duration
		want  string
	}{{999 * time.Millisecond, ""}, {time.Millisecond, "0:a 0:b 1:d"}, {0, "0:a 0:b 1:d"}, {day, "0:a 0:b 0:c 1:d"}, {day, "0:a 0:b 0:c 1:d"}} {
		r.fireAfter(step.after)
		r.expect(step.want)
	}
}

func TestATimerGoesByTheLayoutOfTheMoment(t *testing.T) {
	r := newRig(t)
	key := "k"
	for routing.Slot(key, 2) != 1 {
		key += "k"
	}
	keyed := r.timer("", -1, time.Second)
	keyed.Message = statetest.Batch(batch.Message{Key: key, Body: []byte("keyed")})
	r.park(r.timer("named", 0, time.Second), keyed)
	r.edit(fencing)
	before := len(r.log.Proposals)
	if r.fireAfter(time.Hour); len(r.log.Proposals) != before {
		t.Error("it proposed something while the layout was being fenced")
	}
	r.edit(movedTo("a"))
	r.fireAfter(0)
	r.expect("2:named 3:keyed")
}

func TestABacklogIsCutIntoCommands(t *testing.T) {
	for name, c := range map[string]struct{ timers, size, first int }{
		"by count": {fireCount + 5, 1, fireCount},
		"by size":  {5, commandBytes / 3, 3},
	} {
		r := newRig(t)
		parcels := make([]*wire.Parcel, c.timers)
		for i := range parcels {
			parcels[i] = r.timer(strings.Repeat("x", c.size), 0, 0)
		}
		r.park(parcels...)
		for _, want := range []int{c.first, c.timers} {
			r.fireAfter(0)
			if _, end := r.Topics.Named("t").Queue(0).Stored.Bounds(); int(end) != want {
				t.Errorf("%s: %d have fired, want %d", name, end, want)
			}
		}
	}
}

func TestATimerOutlastsWhatKeepsItFromFiring(t *testing.T) {
	for name, c := range map[string]struct {
		obstruct func(*rig) (term replication.Term)
		want     errcode.Code
	}{
		"the end of a term": {func(r *rig) replication.Term { r.log.Term++; return 1 }, errcode.NotLeader},
		"a full disk":       {func(r *rig) replication.Term { r.log.Disk.SetFreeSpace(1 << 20); r.newDisk(); return 1 }, errcode.DiskFull},
	} {
		r := newRig(t)
		r.park(r.timer("a", 0, 0))
		if err := r.fireDue(t.Context(), c.obstruct(r), r.outbox, r.waiting, nil, r.must); errcode.Of(err) != c.want {
			t.Errorf("%s: got %v", name, err)
		}
		r.expect("")
		r.log.Disk.SetFreeSpace(900 << 20) // within the reserve, which a timer may use
		r.newDisk()
		r.fireAfter(0)
		r.expect("0:a")
	}
}

func TestATimerOutlastsItsSegment(t *testing.T) {
	r := newRig(t)
	r.park(r.timer("a", 0, day))
	through := r.log.Store.LastIndex()
	r.log.Must(replication.Proposal{Command: command.Tick, Roll: true})
	rows := r.Store.Rows()
	step, err := r.log.Store.PlanStep(t.Context(), through, func(engine.QueueID) engine.Want { return engine.Want{Start: rows.First, Holds: rows.Holds} }, 0)
	r.must(err)
	r.log.Must(archive.Step(r.log.Term, step.Plan))
	if r.must(r.log.Store.Settle()); r.log.Store.FirstIndex() <= through {
		t.Fatal("the segment is still there")
	}
	r.fireAfter(day)
	r.expect("0:a")
}

func TestWhatIsGivenUpHasReallyWaited(t *testing.T) {
	const open = unattended + checkAfter + checkCountLimit*checkInterval
	transaction := func(r *rig) { r.park(half("h")) }
	letter := func(r *rig) {
		r.deliver(batch.Message{})
		r.must(r.HandBackOne(r.t.Context(), "g", wire.FailedMessage{TopicID: topicID, Dead: true}, 0))
	}
	for name, c := range map[string]struct {
		park   func(*rig)
		kind   parked.Kind
		lasts  time.Duration
		logged string
	}{
		"an open transaction": {transaction, parked.Half, open, "no producer settled"},
		"an unsettled one":    {transaction, parked.Abandoned, open + letterRetention, "unsettled transactions expired"},
		"a dead letter":       {letter, parked.DeadLetter, letterRetention, "dead letters expired"},
	} {
		for _, down := range []time.Duration{0, 100 * day} {
			r := newRig(t)
			c.park(r)
			r.log.Pass(down)
			r.startClock()
			for _, after := range []time.Duration{0, c.lasts - time.Millisecond, 0} {
				r.fireAfter(after)
			}
			var logged strings.Builder
			r.Logger = slog.New(slog.NewTextHandler(&logged, nil))
			kept := r.count(c.kind)
			if r.fireAfter(time.Millisecond); kept != 1 || r.count(c.kind) != 0 {
				t.Errorf("%s, after a shutdown of %v: %d were left just before its time, and %d at it", name, down, kept, r.count(c.kind))
			}
			if !strings.Contains(logged.String(), c.logged) {
				t.Errorf("%s: the operator is told %q", name, logged.String())
			}
		}
	}
}

func TestALossIsLoggedOnlyIfItHappened(t *testing.T) {
	r := newRig(t)
	var logged strings.Builder
	r.Logger = slog.New(slog.NewTextHandler(&logged, nil))
	r.park(half("h"))
	id := r.Store.Rows().First
	record, err := r.Store.ReadIf(id, func(*parked.Label) bool { return false })
	r.must(err)
	first, second := r.newPlan(), r.newPlan()
	for _, p := range []*plan{first, second} {
		r.must(p.add(parked.Abandon, id, &record, 0))
		r.must(p.commit(t.Context(), r.log.Term))
		r.logLosses(p)
	}
	if n := strings.Count(logged.String(), "no producer settled"); n != 1 {
		t.Errorf("one transaction was given up, and the operator is told %q", logged.String())
	}
}

func TestDelaysFromAClockThatWasAheadStartAgain(t *testing.T) {
	for name, c := range map[string]struct {
		ahead time.Duration
		want  string // after the delay
	}{
		"a timer may be for the time that it names": {100 * day, "0:m 0g:m"},
		"unless none may be so far ahead":           {400 * day, "0:m 0:timer 0g:m"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.deliver(batch.Message{Body: []byte("m")})
			r.log.Pass(c.ahead)
			r.park(r.timer("timer", 0, time.Hour))
			r.must(r.HandBackOne(t.Context(), "g", wire.FailedMessage{TopicID: topicID, DelayMs: time.Hour.Milliseconds()}, 0))
			wrong := r.log.Time
			r.log.Pass(-c.ahead)
			r.startClock()
			r.log.Must(command.New(state.StepTime, &records.TimeStep{Before: wrong, After: r.log.Time}))
			r.fireAfter(0)
			r.fireAfter(time.Hour - time.Millisecond)
			r.expect("0:m")
			r.fireAfter(time.Millisecond)
			r.expect(c.want)
			r.fireAfter(c.ahead)
			r.expect("0:m 0:timer 0g:m")
		})
	}
}
