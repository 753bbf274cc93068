package sharing

import (
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// A round takes no more chores once it has roundBytes of them. The others bound what the dispatcher adds, so that an
	// entry always fits.
	roundBytes    = 2 << 20
	roundTakes    = 1 << 13
	roundMessages = 1 << 15
	// idleLife is how long a dispatcher outlasts its work.
	idleLife = time.Minute
	// Looks for leases that are due lie sweepPause apart, or sweepRest times as long as the last took.
	sweepPause = 10 * time.Millisecond
	sweepRest  = 20
	// futilePause follows a round that came to nothing.
	futilePause = 5 * time.Millisecond
)

// chore is something for the log, whose caller waits for done.
type chore struct {
	settlements []*wire.Settlement
	steps       []*groupstate.Step
	told        []*wire.SharedGap
	// abandoned, if set, has receives whose replies nobody will read.
	abandoned *abandoned
	// unreadable has tracks that are to rest.
	unreadable []fault
	size       int

	done chan struct{}
	// stale has indexes of settlements, and void says that a step was.
	stale []int32
	void  bool
	err   error
}

// inbox is what has come for a dispatcher. Service.mu guards it.
type inbox struct {
	arrived, withdrawn []*receiver
	chores             []*chore
	scanned            []*scan
	// untold has gaps that were given to a receiver which had gone.
	untold []*wire.SharedGap
	// parked says that the goroutine which parks failed messages has ended.
	parked bool
}

func (in *inbox) empty() bool {
	return len(in.arrived)+len(in.withdrawn)+len(in.chores)+len(in.scanned) == 0 && !in.parked
}

// dispatcher does all that changes one group's leases, but for what members that leave and operators do. Its fields are
// for its own goroutine unless they say otherwise.
type dispatcher struct {
	*Service
	reign *reign
	name  string
	group consumers.Sharing

	// These are for any goroutine. messageBytes is about how large the messages that were last read are.
	inbox        inbox
	wake         chan struct{}
	grown        grown
	gate         reading.Gate
	messageBytes atomic.Int64

	kind             consumers.Kind
	changed, catalog <-chan struct{}
	chores           []*chore
	feeds            []*feed
	// queues is by the tag under which each is watched, and dirty has the tracks whose stock is out of date.
	queues []*queue
	dirty  []*track
	// waiting has, by holder and request, the receives that have one. impatient has those that are not to wait for new messages.
	waiting   map[int64]map[int64]*receiver
	impatient []*receiver
	drains    map[int64]*drain

	// No lease or delay is due before nextDue, by the log's time, and none is looked for before sweepAfter.
	nextDue    int64
	sweepAfter time.Time
	// alarm, unless zero, is when to plan a round although nothing has happened.
	alarm time.Time
	// leavers says that messages may wait to be parked, and parking that a goroutine is at it.
	leavers, parking bool
	scanning         int
	helpers          sync.WaitGroup
}

func newDispatcher(s *Service, r *reign, name string) *dispatcher {
	d := &dispatcher{
		Service: s, reign: r, name: name, group: s.Table.Sharing(name), wake: make(chan struct{}, 1), gate: reading.NewGate(),
		waiting: make(map[int64]map[int64]*receiver), drains: make(map[int64]*drain), sweepAfter: r.began.Add(termGrace),
	}
	d.grown.rouse = d.rouse
	return d
}

func (d *dispatcher) rouse() {
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

// tell is post for those who know their dispatcher. If it has ended, it has answered all that it had.
func (d *dispatcher) tell(put func(*inbox)) {
	d.mu.Lock()
	put(&d.inbox)
	d.mu.Unlock()
	d.rouse()
}

// wakeAt has a round planned at a time, or sooner.
func (d *dispatcher) wakeAt(at time.Time) {
	if d.alarm.IsZero() || at.Before(d.alarm) {
		d.alarm = at
	}
}

func (d *dispatcher) run() {
	defer d.stop()
	timer := time.NewTimer(idleLife)
	defer timer.Stop()
	for d.reign.ctx.Err() == nil {
		if err := d.collect(); err != nil {
			d.failAll(err)
			if d.retire() {
				return
			}
		} else if r := d.plan(); !r.empty() {
			d.commit(r)
			continue
		}
		idle := d.alarm.IsZero()
		if timer.Reset(idleLife); !idle {
			timer.Reset(time.Until(d.alarm))
		}
		select {
		case <-d.wake:
		case <-d.changed:
		case <-d.catalog:
		case <-d.reign.ctx.Done():
		case <-timer.C:
			if idle && d.retire() {
				return
			}
		}
	}
}

// retire ends the dispatcher's place in its reign, unless it has work.
func (d *dispatcher) retire() bool {
	if d.parking || d.scanning > 0 || d.group.Busy() || slices.ContainsFunc(d.feeds, (*feed).awaited) {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.inbox.empty() {
		return false
	}
	delete(d.reign.dispatchers, d.name)
	return true
}

// stop follows retire or the end of the reign, so nothing is posted any more.
func (d *dispatcher) stop() {
	_, err := d.Log.Leading()
	if err == nil {
		err = errcode.New(errcode.NotLeader, "the broker no longer leads in term %d", d.reign.term)
	}
	in := d.takeInbox()
	for _, w := range in.arrived {
		w.err = err
		d.answer(w)
	}
	d.chores = append(d.chores, in.chores...)
	d.failAll(err)
	d.helpers.Wait()
}

func (d *dispatcher) takeInbox() (in inbox) {
	d.mu.Lock()
	defer d.mu.Unlock()
	in, d.inbox = d.inbox, inbox{}
	return in
}

func (d *dispatcher) failAll(err error) {
	for _, f := range d.feeds {
		d.closeFeed(f, func(w *receiver) { w.err = err })
	}
	for _, c := range d.chores {
		c.err = err
		close(c.done)
	}
	d.feeds, d.queues, d.dirty, d.chores, d.impatient = nil, nil, nil, nil, nil
	d.changed, d.catalog, d.alarm = nil, nil, time.Time{}
}

// collect takes in what has happened since the last round. It fails if there is no such shared group any more.
func (d *dispatcher) collect() error {
	// The inbox comes first, so that a receive sees all that happened before it.
	in := d.takeInbox()
	d.chores, d.parking = append(d.chores, in.chores...), d.parking && !in.parked
	for _, done := range in.scanned {
		d.scanning--
		done.track.scanning, done.track.scanned = false, done
		d.mark(done.track)
	}
	_, catalog := d.Topics.Head()
	kind, changed, err := d.group.Watch()
	if d.kind = kind; err == nil && (changed != d.changed || catalog != d.catalog) {
		d.changed, d.catalog, d.nextDue, d.leavers = changed, catalog, 0, true
		d.feeds = slices.DeleteFunc(d.feeds, func(f *feed) bool { return !d.refresh(f) })
	}
	for _, gap := range in.untold {
		if f := d.findFeed(gap.TopicID); f != nil {
			delete(f.given, *gap)
		}
	}
	for _, w := range in.arrived {
		if w.err = err; err != nil {
			d.answer(w)
		} else {
			d.enlist(w)
		}
	}
	for _, w := range in.withdrawn {
		d.answer(w)
	}
	for _, tag := range d.grown.take() {
		if tag < len(d.queues) && d.queues[tag] != nil {
			q := d.queues[tag]
			q.feed.offer(&q.main)
			q.feed.offer(&q.lane)
		}
	}
	return err
}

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
		Share: groupstate.Share{Group: d.name, Term: int64(d.reign.term)}, now: time.Now(),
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
	proposal.Term = d.reign.term
	result, err := command.Propose[*consumers.Round](d.reign.ctx, d.Log, proposal)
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
		_ = sleep.For(d.reign.ctx, futilePause)
	}
}

// fail follows a round that was refused, or whose outcome is unknown. All that was worked out for it is forgotten.
func (d *dispatcher) fail(r *round, err error) {
	d.chores = append(r.chores, d.chores...)
	d.failAll(err)
	_ = sleep.For(d.reign.ctx, futilePause)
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
