package consumers

import (
	"cmp"
	"iter"
	"math"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file says which messages the groups hold against retention.

// holds reports whether what s has not finished is to be kept. A broadcast member whose name was made up cannot come
// back for it, so its offsets hold only while it runs.
func (g *group) holds(s *groupstate.Subscription) bool {
	return !s.Unnamed || len(g.named(s.Reader)) > 0
}

// Subscriber is a subscription to one topic: a group's, or that of one member of a broadcast group.
type Subscriber struct {
	Group, Reader string
	// Members is how many of those who use its offsets run.
	Members int
	// Holds says that what it has not finished is to be kept.
	Holds   bool
	Dropped []*wire.DroppedTotal
}

// Subscribers returns those of a topic, in order.
func (t *Table) Subscribers(topicID int64) (all []*Subscriber) {
	t.mu.RLock()
	for g := range t.byTopic[topicID] {
		for _, s := range g.subscriptionsTo(topicID) {
			if g.departed(s) {
				continue
			}
			all = append(all, &Subscriber{Group: g.Name, Reader: s.Reader, Members: len(g.readers(s)), Holds: g.holds(s), Dropped: s.Dropped})
		}
	}
	t.mu.RUnlock()
	slices.SortFunc(all, func(a, b *Subscriber) int {
		return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Reader, b.Reader))
	})
	return all
}

// Fingerprint returns a number that changes whenever what the groups hold of a topic may have. It means nothing on
// another broker.
func (t *Table) Fingerprint(topicID int64) (sum uint64) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for g := range t.byTopic[topicID] {
		sum += uint64(max(g.Revision, g.lastCommit))
	}
	return sum
}

// Standing is how far a subscriber has come in one queue, or in its group's lane.
type Standing struct {
	Queue    *topics.Queue
	progress *wire.Progress
	// Where it began is known by offset, or else by time.
	began uint64
	since int64
}

// Standings yields a subscriber's in some queues of its topic, and in the lanes beside them. It is no snapshot, and
// holds no lock while it yields.
func (t *Table) Standings(who *Subscriber, queues []*topics.Queue) iter.Seq[Standing] {
	return func(yield func(Standing) bool) {
		var standings []Standing
		for some := range slices.Chunk(queues, backlogStep) {
			standings = t.appendStandings(standings[:0], who, some)
			for _, standing := range standings {
				if !yield(standing) {
					return
				}
			}
		}
	}
}

func (t *Table) appendStandings(standings []Standing, who *Subscriber, queues []*topics.Queue) []Standing {
	t.mu.RLock()
	defer t.mu.RUnlock()
	g := t.groups[who.Group]
	if g == nil {
		return standings
	}
	s := g.subscription(queues[0].TopicID, who.Reader)
	if s == nil {
		return standings
	}
	for _, stored := range queues {
		q := queueOf(s, stored.ID)
		if standings = append(standings, t.standing(s, stored, g.progress(q.Main))); stored.Lane(g.Name) != nil {
			standings = append(standings, Standing{Queue: stored.Lane(g.Name), progress: g.progress(q.Retries)})
		}
	}
	return standings
}

// standing returns that of a subscription in a queue.
func (t *Table) standing(s *groupstate.Subscription, stored *topics.Queue, progress *wire.Progress) Standing {
	q, main := queueOf(s, stored.ID), Standing{Queue: stored, progress: progress}
	switch one := s.Start.One; {
	case q.Began != nil:
		main.began = uint64(*q.Began)
	case t.choseUnseen(s, q):
		main.began = main.Offset()
	case one != nil && one.Queue == q.Queue:
		main.began = uint64(one.Offset)
	default:
		main.since = s.Start.Time
	}
	return main
}

// Offset returns the committed one. It touches no file.
func (s Standing) Offset() uint64 { return uint64(s.progress.Offset) }

// Surviving returns the committed offset, or where that will rewind to after a lost tail.
func (s Standing) Surviving() (uint64, error) {
	return s.Queue.Survived(s.Offset(), replication.Term(s.progress.Epoch))
}

// Likely is Surviving for figures. If the store cannot readily say, it is the committed offset.
func (s Standing) Likely() uint64 { return uint64(likely(s.Queue, s.progress)) }

// Unfinished counts those of the offsets [first, end) that are not finished, of a first that is not below Surviving.
func (s Standing) Unfinished(first, end uint64) int64 {
	return unfinishedIn(s.progress, int64(first), int64(end))
}

// Began returns the lowest offset at which the subscriber has been placed. It has not read what lies before. If the
// store cannot say, the answer is the committed offset, which is no lower.
func (s Standing) Began() uint64 {
	if s.since == 0 {
		return s.began
	}
	if start, _ := s.Queue.Stored.Bounds(); s.Offset() <= start {
		return start
	}
	offset, err := s.Queue.Stored.OffsetAt(s.since)
	if err != nil {
		return s.Offset()
	}
	return min(offset, s.Offset())
}

// eachHold calls fn for each subscription that holds messages of a queue or lane, in no order.
func (t *Table) eachHold(stored *topics.Queue, fn func(*group, *groupstate.Subscription, *groupstate.Queue, *groupstate.Track)) {
	visit := func(g *group) {
		for _, s := range g.subscriptionsTo(stored.TopicID) {
			if q := queueOf(s, stored.ID); g.holds(s) && stored.LaneName() == "" {
				fn(g, s, q, q.Main)
			} else if g.holds(s) {
				fn(g, s, q, q.Retries)
			}
		}
	}
	if stored.LaneName() == "" {
		for g := range t.byTopic[stored.TopicID] {
			visit(g)
		}
	} else if g := t.groups[stored.LaneName()]; g != nil {
		visit(g)
	}
}

// FirstUnfinished returns the lowest offset of a queue or lane that some group has not committed, or the highest
// offset if no group holds any. It is the same on every replica, so Apply may ask.
func (t *Table) FirstUnfinished(stored *topics.Queue) uint64 {
	t.mu.RLock()
	defer t.mu.RUnlock()
	first := uint64(math.MaxUint64)
	t.eachHold(stored, func(_ *group, _ *groupstate.Subscription, _ *groupstate.Queue, track *groupstate.Track) {
		first = min(first, uint64(track.Progress.Offset))
	})
	return first
}

// choseUnseen reports whether a client may have chosen where a group began in a queue, at a time when the log did not
// hold that. Nothing before the committed offset is then known to have been read.
func (t *Table) choseUnseen(s *groupstate.Subscription, q *groupstate.Queue) bool {
	if q.Began != nil || !s.StartOpen {
		return false
	}
	topic, err := t.catalog.Topic(s.TopicID)
	if err != nil {
		return true
	}
	slot := SlotOf(topic.Layout, q.Queue)
	return slot == nil || slot.FirstEpoch <= s.StartLayoutEpoch // a younger queue is read from its start
}

// lowerBegan notes that a group is about to be placed at an offset. If it is not stored where the group began, that is
// from now on the lowest offset that it is known to have had.
func (t *Table) lowerBegan(e replication.Entry, s *groupstate.Subscription, q *groupstate.Queue, offset int64) {
	committed := q.Main.Progress.Offset
	switch {
	case q.Began != nil:
		q.Began = new(min(*q.Began, offset))
	case e.Feature < feature.TopicRetention:
	case q.Unplaced:
		q.Began = &offset
	case t.choseUnseen(s, q), offset < committed && (s.Start.Time > 0 || s.Start.One != nil):
		q.Began = new(min(committed, offset))
	}
}
