package sharing

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file keeps the topics and queues that a dispatcher serves in step with the catalog and the group.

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

// failuresKept bounds the failures that wait for a receiver of one topic.
const failuresKept = 1 << 12
