package sharing

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/errcode"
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
	leadership *leadership
	name       string
	group      consumers.Sharing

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

func newDispatcher(s *Service, r *leadership, name string) *dispatcher {
	d := &dispatcher{
		Service: s, leadership: r, name: name, group: s.Table.Sharing(name), wake: make(chan struct{}, 1), gate: reading.NewGate(),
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
	for d.leadership.ctx.Err() == nil {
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
		case <-d.leadership.ctx.Done():
		case <-timer.C:
			if idle && d.retire() {
				return
			}
		}
	}
}

// retire ends the dispatcher's place in its leadership, unless it has work.
func (d *dispatcher) retire() bool {
	if d.parking || d.scanning > 0 || d.group.Busy() || slices.ContainsFunc(d.feeds, (*feed).awaited) {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.inbox.empty() {
		return false
	}
	delete(d.leadership.dispatchers, d.name)
	return true
}

// stop follows retire or the end of the leadership, so nothing is posted any more.
func (d *dispatcher) stop() {
	_, err := d.Log.Leading()
	if err == nil {
		err = errcode.New(errcode.NotLeader, "the broker no longer leads in term %d", d.leadership.term)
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
