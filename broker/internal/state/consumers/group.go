package consumers

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/proto/wire"
)

type group struct {
	*groupstate.Group
	table *Table
	sharing
	// changed is closed and replaced when a lease ends, and when what is withheld or sought may have changed.
	changed chan struct{}

	// These are derived from the stored state; see roster.go.
	members          map[int64]*member
	audiences        map[*groupstate.Subscription]*audience
	offsetCount      int
	mayHaveAbandoned bool
	// lastCommit is the stamp of the last command that stored progress, if that was since the last checkpoint was read.
	lastCommit stamp
	// claims has, by name, the users of broadcast offsets that have no stored one, as far as this broker knows them.
	claims map[string]string
	// replays is for traces; see replays.go.
	replays map[*groupstate.Subscription]*replays
}

func (g *group) wake() {
	close(g.changed)
	g.changed = make(chan struct{})
}

// announce gives every member a new view.
func (g *group) announce(at stamp) {
	g.Revision = at
	g.wake()
	for _, m := range g.members {
		g.refresh(m)
	}
}

// announceTo gives the readers of one subscription a new view.
func (g *group) announceTo(s *groupstate.Subscription, at stamp) {
	g.Revision = at
	g.wake()
	g.refresh(g.readers(s)...)
}

// reader returns whose offsets a member of that name uses. A broadcast group is as many groups as it has
// names, so two runs of one name share its queues, and never both own one.
func (g *group) reader(name string) string {
	if g.Broadcast {
		return name
	}
	return ""
}

func (g *group) findSubscription(topicID int64, reader string) (int, bool) {
	return slices.BinarySearchFunc(g.Subscriptions, topicID, func(s *groupstate.Subscription, id int64) int {
		return cmp.Or(cmp.Compare(s.TopicID, id), strings.Compare(s.Reader, reader))
	})
}

func (g *group) subscription(topicID int64, reader string) *groupstate.Subscription {
	if i, ok := g.findSubscription(topicID, reader); ok {
		return g.Subscriptions[i]
	}
	return nil
}

// reads reports whether m may own queues of s: only a member with the stored filter may, since any other
// would commit past messages that the group wants.
func (g *group) reads(m *member, s *groupstate.Subscription) bool {
	filter := m.filters[s.TopicID]
	return filter != nil && !m.GetClosing() && g.reader(m.Name) == s.Reader && sameFilter(filter, s.Filter)
}

func compareQueues(a, b wire.QueueRef) int {
	return cmp.Or(cmp.Compare(a.TopicID, b.TopicID), cmp.Compare(a.Queue, b.Queue))
}

func findQueue(s *groupstate.Subscription, id int32) (int, bool) {
	return slices.BinarySearchFunc(s.Queues, id, func(q *groupstate.Queue, id int32) int { return cmp.Compare(q.Queue, id) })
}

// queueOf returns a queue's state. That of a queue which the topic gained later is at its start, and is
// not stored until keepQueue.
func queueOf(s *groupstate.Subscription, id int32) *groupstate.Queue {
	if i, ok := findQueue(s, id); ok {
		return s.Queues[i]
	}
	return newQueue(&groupstate.QueuePlace{Queue: id})
}

func newQueue(at *groupstate.QueuePlace) *groupstate.Queue {
	return &groupstate.Queue{
		Queue:    at.Queue,
		Unplaced: at.Unplaced,
		Main:     &groupstate.Track{Progress: &wire.Progress{Offset: at.Offset, Epoch: at.Term}},
		Retries:  &groupstate.Track{Progress: &wire.Progress{Offset: at.RetriesOffset, Epoch: at.RetriesTerm}},
	}
}

// sameFilter compares filters that Canonical has made.
func sameFilter(a, b *wire.Filter) bool { return a.SQL == b.SQL && slices.Equal(a.Tags, b.Tags) }

// Selects reports whether a filter, which may be nil, can pass over a message.
func Selects(f *wire.Filter) bool { return f != nil && (len(f.Tags) > 0 || f.SQL != "") }

// Canonical returns a filter, which may be nil, in the form that is stored.
func Canonical(f *wire.Filter) *wire.Filter {
	if f == nil {
		return &wire.Filter{}
	}
	return &wire.Filter{Tags: slices.Compact(slices.Sorted(slices.Values(f.Tags))), SQL: strings.TrimSpace(f.SQL)}
}

func filterText(f *wire.Filter) string {
	var parts []string
	if len(f.Tags) > 0 {
		parts = append(parts, fmt.Sprintf("tags %.200q", strings.Join(f.Tags, ",")))
	}
	if f.SQL != "" {
		parts = append(parts, fmt.Sprintf("where %.200q", f.SQL))
	}
	return cmp.Or(strings.Join(parts, " and "), "no filter")
}
