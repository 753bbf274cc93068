package groups

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perigeemq/perigee/broker/internal/cluster/locate"
	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/gen/readerwire"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
)

// A consumer group may begin to read a topic before the topic comes to this broker group, or while this one is down. By
// the time its members get here, the broker group that knew may be down or retired. So a leader asks the other broker
// groups of each of its topics for their subscriptions, running or not: when its term begins, and when the topic changes.

const (
	// inheritPause spaces the questions to a broker group that does not answer.
	inheritPause = time.Second
	// inheritWidth is how many subscriptions are committed side by side.
	inheritWidth = 64
)

// listings has, for each topic, when each other broker group last told this leader of all its subscriptions. It is safe
// for concurrent use.
type listings struct {
	mu      sync.Mutex
	byTopic map[int64]map[string]listing
}

// listing is one such answer. It counts only while the topic has the layout epoch in which it was given.
type listing struct {
	layoutEpoch routing.LayoutEpoch
	// asked is by the log's clock, in Unix milliseconds.
	asked int64
	// whole is false if it was given below feature.InheritedGroups, when a broker of the first release may have given it.
	whole bool
}

func (l *listings) note(topicID int64, brokerGroup string, had listing) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byTopic == nil {
		l.byTopic = make(map[int64]map[string]listing)
	}
	if l.byTopic[topicID] == nil {
		l.byTopic[topicID] = make(map[string]listing)
	}
	l.byTopic[topicID][brokerGroup] = had
}

func (l *listings) of(topic *topics.Topic, brokerGroup string) listing {
	l.mu.Lock()
	defer l.mu.Unlock()
	if had := l.byTopic[topic.ID][brokerGroup]; had.layoutEpoch == topic.LayoutEpoch() {
		return had
	}
	return listing{}
}

// cover reports whether all of some broker groups have told of a topic since it got its present layout.
func (l *listings) cover(topic *topics.Topic, brokerGroups []string) bool {
	return !slices.ContainsFunc(brokerGroups, func(name string) bool { return !l.of(topic, name).whole })
}

// when returns the time of a broker group's listing, or zero if there is none or the clock has since been set back.
func (l *listings) when(topic *topics.Topic, brokerGroup string, now int64) int64 {
	if asked := l.of(topic, brokerGroup).asked; asked <= now {
		return asked
	}
	return 0
}

// forget drops what is known of some topics, or of all.
func (l *listings) forget(topicIDs []int64, all bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if all {
		l.byTopic = nil
	}
	for _, id := range topicIDs {
		delete(l.byTopic, id)
	}
}

// source is a broker group that has yet to be asked about some topics.
type source struct {
	name     string
	leader   locate.Leader
	topicIDs map[int64]bool
}

// keepInheriting takes over the subscriptions that this broker group lacks, for one term.
func (s *Service) keepInheriting(ctx context.Context) {
	defer s.listings.forget(nil, true)
	follower, sources := catalogFollower{catalog: s.Topics}, make(map[string]*source)
	for whole := false; ctx.Err() == nil; {
		if !whole && s.Log.Feature() >= feature.InheritedGroups {
			whole, follower.version = true, 0 // until now the log could take only some
		}
		topicIDs, all, changed := follower.changes()
		s.listings.forget(slices.DeleteFunc(slices.Clone(topicIDs), s.isLive), all)
		for _, id := range topicIDs {
			for _, name := range s.sourcesOf(id) {
				if sources[name] == nil {
					sources[name] = &source{name: name, topicIDs: make(map[int64]bool)}
				}
				sources[name].topicIDs[id] = true
			}
		}
		var calls sync.WaitGroup
		for _, from := range sources {
			calls.Go(func() { s.inheritFrom(ctx, from) })
		}
		calls.Wait()
		maps.DeleteFunc(sources, func(_ string, from *source) bool { return len(from.topicIDs) == 0 })
		var again <-chan time.Time
		if len(sources) > 0 || !whole {
			again = time.After(inheritPause)
		}
		select {
		case <-changed:
		case <-again:
		case <-ctx.Done():
		}
	}
}

func (s *Service) isLive(topicID int64) bool {
	_, err := s.Topics.Topic(topicID)
	return err == nil
}

// sourcesOf returns whom to ask about a topic, if it has queues here or is about to.
func (s *Service) sourcesOf(topicID int64) []string {
	topic, err := s.Topics.Topic(topicID)
	if err != nil {
		return nil
	}
	coming := topic.Change != nil && slices.ContainsFunc(topic.Change.Slots, func(slot *wire.Slot) bool { return slot.Group == s.Topics.Group() })
	if len(topic.Hosted) == 0 && !coming {
		return nil
	}
	return s.peers.othersOf(topic)
}

// inheritFrom goes through a source's topics until it does not answer, and leaves those that must be repeated.
func (s *Service) inheritFrom(ctx context.Context, from *source) {
	for _, id := range slices.Sorted(maps.Keys(from.topicIDs)) {
		topic, err := s.Topics.Topic(id)
		if err != nil || !slices.Contains(s.sourcesOf(id), from.name) {
			delete(from.topicIDs, id)
			continue
		}
		answered, refused := s.inheritTopic(ctx, topic, from.name, &from.leader)
		if !answered {
			return
		}
		if refused == nil {
			delete(from.topicIDs, id)
		}
	}
}

// inheritTopic takes over one broker group's subscriptions to a topic. It notes a listing if none is then missing here.
func (s *Service) inheritTopic(ctx context.Context, topic *topics.Topic, brokerGroup string, leader *locate.Leader) (answered bool, refused error) {
	had := listing{topic.LayoutEpoch(), s.Log.Now().UnixMilli(), s.Log.Feature() >= feature.InheritedGroups}
	var commits errgroup.Group
	commits.SetLimit(inheritWidth)
	answered, complete := true, true
	for after := new(readerwire.Reader); after != nil; {
		page, err := s.peers.askStarts(ctx, brokerGroup, leader, readerwire.StartsRequest{TopicID: topic.ID, After: after})
		if answered = err == nil; !answered {
			break
		}
		after = nil
		for _, start := range page.Starts {
			if page.More {
				after = &readerwire.Reader{Group: start.Group, Name: start.Reader}
			}
			if s.Table.Subscribed(consumers.Client{Group: start.Group, Name: start.Reader}, topic.ID) {
				if start.Settings != nil && s.Log.Feature() >= feature.SharedGroups {
					commits.Go(func() error { return s.adopt(ctx, start.Group, start.Settings.Stored) })
				}
				continue
			}
			complete = complete && s.inheritance(topic.ID, start) != nil
			commits.Go(func() error { return s.inheritOne(ctx, topic.ID, start, inherited(start)) })
		}
	}
	if refused = commits.Wait(); answered && refused == nil && complete {
		s.listings.note(topic.ID, brokerGroup, had)
	}
	return answered, refused
}

// inheritance is consumers.Inheritance, with as much as the log can hold.
func (s *Service) inheritance(topicID int64, start *readerwire.Start) *consumers.Admission {
	if s.Log.Feature() < feature.InheritedGroups {
		return consumers.Inheritance(topicID, start, nil)
	}
	return consumers.Inheritance(topicID, start, start.Settings)
}

// inheritOne makes another broker group's subscription here too, unless it exists, the log cannot hold it yet, or a
// group of another kind has its name.
func (s *Service) inheritOne(ctx context.Context, topicID int64, start *readerwire.Start, b beginning) error {
	a := s.inheritance(topicID, start)
	if a == nil || s.Table.Subscribed(a.Client, topicID) {
		return nil
	}
	place, err := s.place(a.Group, topicID, b)
	if err == nil {
		a.Places = []*groupstate.FirstPlace{place}
		_, err = s.admit(ctx, a)
	}
	if errors.Is(err, errcode.GroupConflict) {
		return nil
	}
	return err
}
