package sharing

import (
	"container/list"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file has the topics that a dispatcher serves, and the receives that wait for them. Each receive sleeps on a channel
// of its own, so one message wakes one of them.

// failuresKept bounds the failures that wait for a receiver of one topic.
const failuresKept = 1 << 12

// receiver is a Receive in a dispatcher's hands, until done is closed.
type receiver struct {
	*Receive
	// identity is a hash of its Receiver.
	identity int64
	// impatient says that it is not to wait for new messages.
	impatient bool
	// gone is set by its own goroutine, once nobody will read the answer.
	gone atomic.Bool

	// room is how many messages it can take, and places where it stands in line.
	room   int64
	places []placeInLine
	// ask is its part of the round that is being planned, and asked how many messages that is for.
	ask   *groupstate.Ask
	asked int64

	done     chan struct{}
	answered bool
	Notices
	kind   consumers.Kind
	leased []consumers.Leased
	err    error
}

// probes reports whether w only wants to know that there are messages.
func (w *receiver) probes() bool { return w.Messages == 0 }

type placeInLine struct {
	feed    *feed
	queue   int32
	element *list.Element
}

// line is the receivers that wait for one queue of a topic, or for any, in the order in which they came.
type line struct {
	takers, probes list.List
	// demand is the room of all.
	demand int64
}

func (l *line) listOf(w *receiver) *list.List {
	if w.probes() {
		return &l.probes
	}
	return &l.takers
}

// each visits the takers and then the probes, for as long as visit wants more. Visit may answer the one that it has.
func (l *line) each(visit func(*receiver) (more bool)) {
	if l != nil && eachOf(&l.takers, visit) {
		eachOf(&l.probes, visit)
	}
}

func eachOf(receivers *list.List, visit func(*receiver) bool) (all bool) {
	for e := receivers.Front(); e != nil; {
		w, _ := e.Value.(*receiver)
		if e = e.Next(); !visit(w) {
			return false
		}
	}
	return true
}

// feed is a group's reading of one topic.
type feed struct {
	topic        *topics.Topic
	subscription consumers.Subscription
	selector     *filter.Filter
	queues       map[int32]*queue
	// lines is by queue, or AnyQueue. None is empty.
	lines map[int32]*line
	// due has the tracks that may have messages to give, in the order of their turns, and suspected those with suspects.
	due, suspected []*track
	// working says that the last round left something to be looked at, which may yield messages.
	working bool
	// promised counts the probes that have lately been told of messages, and promisedUntil is when they are given up on.
	promised      int64
	promisedUntil time.Time
	// untold is for the next receiver that is answered.
	untold Notices
	// given has the gaps that a receiver has been given, and until when it may confirm them.
	given map[wire.SharedGap]time.Time
	// gapRoom is how many more gaps the round that is being planned may make.
	gapRoom int
	// Until faultUntil, a probe that does not wait is told of lastFault, since a track that rests looks empty.
	lastFault  fault
	faultUntil time.Time
}

func (f *feed) awaited() bool { return len(f.lines) > 0 }

// offer has a track looked at in its turn.
func (f *feed) offer(t *track) {
	if !t.due && !t.gone {
		t.due, f.due = true, append(f.due, t)
	}
}

// queue is a hosted queue of a feed.
type queue struct {
	feed       *feed
	stored     *topics.Queue
	tag        int
	main, lane track
}

// grown is a topics.Watcher that notes its tags.
type grown struct {
	rouse func()

	mu     sync.Mutex
	tags   []int
	listed []bool
}

func (g *grown) Grew(tag int) {
	g.mu.Lock()
	if tag >= len(g.listed) {
		g.listed = append(g.listed, make([]bool, tag+1-len(g.listed))...)
	}
	fresh := !g.listed[tag]
	if fresh {
		g.listed[tag], g.tags = true, append(g.tags, tag)
	}
	g.mu.Unlock()
	if fresh {
		g.rouse()
	}
}

func (g *grown) take() (tags []int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, tag := range g.tags {
		g.listed[tag] = false
	}
	tags, g.tags = g.tags, nil
	return tags
}

func (d *dispatcher) findFeed(topicID int64) *feed {
	if i := slices.IndexFunc(d.feeds, func(f *feed) bool { return f.topic.ID == topicID }); i >= 0 {
		return d.feeds[i]
	}
	return nil
}

func (d *dispatcher) trackOf(id consumers.TrackID) *track {
	f := d.findFeed(id.TopicID)
	switch {
	case f == nil || f.queues[id.Queue] == nil:
		return nil
	case id.Retry:
		return &f.queues[id.Queue].lane
	}
	return &f.queues[id.Queue].main
}

// feedOf starts a feed if need be.
func (d *dispatcher) feedOf(topicID int64) (*feed, error) {
	if f := d.findFeed(topicID); f != nil {
		return f, nil
	}
	f := &feed{queues: make(map[int32]*queue), lines: make(map[int32]*line)}
	if err := d.load(f, topicID); err != nil {
		return nil, err
	}
	d.feeds = append(d.feeds, f)
	return f, nil
}

// refresh brings a feed up to date with the catalog and the group. If its topic is no longer read, it reports false.
func (d *dispatcher) refresh(f *feed) bool {
	err := d.load(f, f.topic.ID)
	if err != nil {
		d.closeFeed(f, func(w *receiver) { w.addFailure(f.topic.ID, AnyQueue, err) })
	}
	return err == nil
}

func (d *dispatcher) load(f *feed, topicID int64) error {
	topic, err := d.Topics.Topic(topicID)
	if err != nil {
		return err
	}
	subscription, err := d.group.Subscription(topicID)
	if err == nil && subscription.Filter != f.subscription.Filter {
		f.selector, err = filter.Compile(subscription.Filter)
	}
	if err != nil {
		return err
	}
	f.topic, f.subscription = topic, subscription
	for id, q := range f.queues {
		if topic.Queue(id) != q.stored {
			d.unwatch(q)
		}
	}
	for _, stored := range topic.Hosted {
		q := f.queues[stored.ID]
		if q == nil {
			q = d.watch(f, stored)
		}
		d.mark(&q.main)
		d.mark(&q.lane)
	}
	return nil
}

func (d *dispatcher) watch(f *feed, stored *topics.Queue) *queue {
	q := &queue{feed: f, stored: stored, tag: len(d.queues)}
	q.main = track{queue: q, id: consumers.TrackID{TopicID: stored.TopicID, Queue: stored.ID}}
	q.lane = track{queue: q, id: consumers.TrackID{TopicID: stored.TopicID, Queue: stored.ID, Retry: true}}
	f.queues[stored.ID], d.queues = q, append(d.queues, q)
	stored.AddWatcher(&d.grown, q.tag)
	return q
}

func (d *dispatcher) unwatch(q *queue) {
	q.stored.RemoveWatcher(&d.grown)
	q.main.gone, q.lane.gone, d.queues[q.tag] = true, true, nil
	delete(q.feed.queues, q.stored.ID)
}

// closeFeed answers all that wait for it, once explain has told each why.
func (d *dispatcher) closeFeed(f *feed, explain func(*receiver)) {
	for _, id := range slices.Sorted(maps.Keys(f.lines)) {
		f.lines[id].each(func(w *receiver) bool {
			explain(w)
			d.answer(w)
			return true
		})
	}
	for _, q := range f.queues {
		d.unwatch(q)
	}
}

// enlist puts a receiver in line, unless its answer is known.
func (d *dispatcher) enlist(w *receiver) {
	if holder := w.Client.Instance; w.Request != 0 {
		if earlier := d.waiting[holder][w.Request]; earlier != nil {
			d.answer(earlier)
		}
		if live, void := d.group.Held(holder, w.Request); len(live)+len(void) > 0 {
			w.leased = slices.DeleteFunc(live, func(l consumers.Leased) bool {
				return !slices.ContainsFunc(w.Sources, func(s Source) bool { return s.TopicID == l.TopicID })
			})
			d.answer(w)
			return
		}
		if d.waiting[holder] == nil {
			d.waiting[holder] = make(map[int64]*receiver)
		}
		d.waiting[holder][w.Request] = w
	}
	w.room = max(int64(w.Messages), 1)
	if size := d.messageBytes.Load(); size > 0 {
		w.room = min(w.room, max(int64(w.pageBytes())/size, 1))
	}
	for _, source := range w.Sources {
		f, err := d.feedOf(source.TopicID)
		if err == nil && source.Queue != AnyQueue && f.queues[source.Queue] == nil {
			_, err = d.Topics.Queue(source.TopicID, source.Queue)
			if err == nil {
				err = errcode.New(errcode.TopicNotReady, "queue %d has only just come to this broker group; try again", source.Queue)
			}
		}
		if err != nil {
			w.addFailure(source.TopicID, source.Queue, err)
			continue
		}
		if w.impatient && w.probes() && time.Now().Before(f.faultUntil) {
			w.addFailure(source.TopicID, f.lastFault.Queue, f.lastFault.err)
		}
		l := f.lines[source.Queue]
		if l == nil {
			l = new(line)
			f.lines[source.Queue] = l
		}
		l.demand += w.room
		w.places = append(w.places, placeInLine{f, source.Queue, l.listOf(w).PushBack(w)})
	}
	if len(w.places) == 0 {
		w.err = errcode.From(w.Failures[0].Failure)
		d.answer(w)
	} else if w.impatient || len(w.Failures) > 0 {
		d.impatient = append(d.impatient, w)
	}
}

// answer ends a receiver's wait, unless that is done.
func (d *dispatcher) answer(w *receiver) {
	if w.answered {
		return
	}
	for _, at := range w.places {
		f := at.feed
		l := f.lines[at.queue]
		l.listOf(w).Remove(at.element)
		if l.demand -= w.room; l.demand == 0 {
			delete(f.lines, at.queue)
		}
		if w.err == nil && !w.gone.Load() {
			d.notify(f, w)
		}
	}
	if own := d.waiting[w.Client.Instance]; own[w.Request] == w {
		if delete(own, w.Request); len(own) == 0 {
			delete(d.waiting, w.Client.Instance)
		}
	}
	w.answered, w.kind = true, d.kind
	close(w.done)
}

// dismiss answers those who get nothing in this round, if there is something to tell them or they are not to wait.
func (d *dispatcher) dismiss() {
	for _, f := range d.feeds {
		if len(f.untold.Gaps)+len(f.untold.Failures) == 0 {
			continue
		}
		for _, id := range slices.Sorted(maps.Keys(f.lines)) {
			f.lines[id].each(func(w *receiver) bool {
				if w.ask == nil {
					d.answer(w)
				}
				return false
			})
			break
		}
	}
	d.impatient = slices.DeleteFunc(d.impatient, func(w *receiver) bool {
		if w.ask == nil && !slices.ContainsFunc(w.places, func(at placeInLine) bool { return at.feed.working }) {
			d.answer(w)
		}
		return w.answered
	})
}
