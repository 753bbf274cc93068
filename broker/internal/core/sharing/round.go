package sharing

import (
	"math"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/sleep"
)

// This file plans one round, commits it, and acts on its result.

// round is a command that is being put together.
type round struct {
	groupstate.Share
	now    time.Time
	chores []*chore
	// askers has the receiver of each ask, and tracks the track of each step, or nil if the step is a chore's or a sweep's.
	askers []*receiver
	tracks []*track
	// given says, by instance, whether what a member gets in this round is a suspect.
	given map[int64]bool
	// deciders has the receivers, among those that are no members, which get a deciding attempt.
	deciders []int64
	// These count what is left of roundTakes, and of roundMessages for scans and for unblocking.
	takes, scans, unblocks int
}

func (r *round) empty() bool { return len(r.chores)+len(r.Steps)+len(r.Asks) == 0 }

func (r *round) addStep(step *groupstate.Step, t *track) {
	r.Steps, r.tracks = append(r.Steps, step), append(r.tracks, t)
}

func (d *dispatcher) plan() *round {
	r := &round{
		Share: groupstate.Share{Group: d.name, Term: int64(d.leadership.term)}, now: time.Now(),
		takes: roundTakes, scans: roundMessages, unblocks: roundMessages,
	}
	d.alarm = time.Time{}
	d.takeChores(r)
	d.sweep(r)
	if d.leavers && !d.parking {
		d.leavers, d.parking = false, true
		d.helpers.Go(d.park)
	}
	d.restock()
	for _, f := range d.feeds {
		d.loadGaps(f, r.now)
	}
	d.dealSuspects(r)
	for _, f := range d.feeds {
		d.deal(r, f)
	}
	if len(d.feeds) > 1 { // so that a receiver of several topics does not always fill up from the first
		d.feeds = append(d.feeds[1:], d.feeds[0])
	}
	d.dismiss()
	return r
}

// takeChores puts their settlements and steps first in a round.
func (d *dispatcher) takeChores(r *round) {
	size, n := 0, 0
	for ; n < len(d.chores) && size < roundBytes; n++ {
		c := d.chores[n]
		if c.abandoned != nil {
			c.settlements = d.abandon(c.abandoned)
		}
		for _, f := range c.unreadable {
			if t := d.trackOf(f.TrackID); t != nil {
				t.rest(r.now, f.err)
			}
		}
		if len(c.settlements)+len(c.steps)+len(c.told) == 0 {
			close(c.done)
			continue
		}
		r.chores, r.Settlements, r.Told = append(r.chores, c), append(r.Settlements, c.settlements...), append(r.Told, c.told...)
		for _, step := range c.steps {
			r.addStep(step, nil)
		}
		size += max(c.size, settlementBytes*len(c.settlements))
	}
	d.chores = slices.Delete(d.chores, 0, n)
}

// sweep adds the steps that end the leases and delays which are due.
func (d *dispatcher) sweep(r *round) {
	now := d.Log.Now().UnixMilli()
	if d.nextDue <= now && !r.now.Before(d.sweepAfter) {
		var steps []*groupstate.Step
		steps, d.nextDue = d.group.Due(now, roundMessages)
		for _, step := range steps {
			r.addStep(step, nil)
		}
		d.sweepAfter = r.now.Add(max(sweepPause, sweepRest*time.Since(r.now)))
	}
	if d.nextDue != math.MaxInt64 {
		// The log's time may step, so it is not trusted for long.
		wait := time.Duration(min(max(d.nextDue-now, 0), time.Second.Milliseconds())) * time.Millisecond
		d.wakeAt(r.now.Add(max(wait, d.sweepAfter.Sub(r.now))))
	}
}

func (d *dispatcher) commit(r *round) {
	proposal := command.New(consumers.ShareMessages, &r.Share)
	proposal.Term = d.leadership.term
	result, err := command.Propose[*consumers.Round](d.leadership.ctx, d.Log, proposal)
	if err != nil {
		d.fail(r, err)
		return
	}
	d.nextDue, d.leavers = min(d.nextDue, result.Earliest), d.leavers || result.Leaving
	d.follow(r, result)
	answerChores(r.chores, result)
	fruitful := len(r.chores) > 0 || len(result.Void) < len(r.Steps)
	for i, w := range r.askers {
		if w.ask, w.leased = nil, result.Granted[i]; len(w.leased) > 0 {
			fruitful = true
			d.answer(w)
		}
	}
	if !fruitful {
		_ = sleep.For(d.leadership.ctx, futilePause)
	}
}

// fail follows a round that was refused, or whose outcome is unknown. All that was worked out for it is forgotten.
func (d *dispatcher) fail(r *round, err error) {
	d.chores = append(r.chores, d.chores...)
	d.failAll(err)
	_ = sleep.For(d.leadership.ctx, futilePause)
}

// follow brings the tracks up to date with a round.
func (d *dispatcher) follow(r *round, result *consumers.Round) {
	for i, step := range r.Steps {
		_, void := slices.BinarySearch(result.Void, i)
		switch t := r.tracks[i]; {
		case step.Kind == groupstate.StepKind_Skip:
			if t = d.trackOf(consumers.TrackID{TopicID: step.TopicID, Queue: step.Queue, Retry: step.Retry}); t != nil && !void {
				t.forgetKeys() // the message's holder may yet be at work on it
			}
		case t == nil:
		case !void && step.Kind == groupstate.StepKind_Drop && t.keys != nil:
			t.keys.drop(step.End, d.group.Open(t.id))
			d.mark(t)
		case void, step.Kind == groupstate.StepKind_Drop:
			t.forgetKeys()
			d.mark(t)
		}
	}
	for _, f := range d.feeds {
		d.loadGaps(f, r.now)
	}
	for _, done := range result.Finished {
		if t := d.trackOf(done.TrackID); t != nil && t.keys != nil {
			t.keys.finish(done.First, done.End)
		}
	}
	for _, id := range result.Touched {
		if t := d.trackOf(id); t != nil {
			d.mark(t)
		}
	}
}

func answerChores(chores []*chore, result *consumers.Round) {
	stale, void := result.Stale, result.Void
	settlements, steps := 0, 0
	for _, c := range chores {
		for ; len(stale) > 0 && stale[0] < settlements+len(c.settlements); stale = stale[1:] {
			c.stale = append(c.stale, int32(stale[0]-settlements))
		}
		for ; len(void) > 0 && void[0] < steps+len(c.steps); void = void[1:] {
			c.void = true
		}
		settlements, steps = settlements+len(c.settlements), steps+len(c.steps)
		close(c.done)
	}
}
