package consumers

import (
	"cmp"
	"maps"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file says what one member of a shared group holds, and what its heartbeat is to be told.

// Holding is where a member stands.
type Holding struct {
	// Member is false if it has left, and Reads if it does not read the topic with the group's filter.
	Member, Reads bool
	Messages      int64
	// Alone says that its one message was a suspect.
	Alone bool
	// Members counts all of the group's.
	Members int
}

// Holding returns that of a member which asks for a topic.
func (s Sharing) Holding(instance, topicID int64) (holding Holding) {
	s.inspect(func(g *group) {
		m, sub := g.member(instance), g.subscription(topicID, "")
		holding = Holding{Member: m != nil, Reads: m != nil && sub != nil && g.reads(m, sub), Members: len(g.Members)}
		if h := g.holders[instance]; h != nil {
			holding.Messages, holding.Alone = h.held, h.alone > 0
		}
	})
	return holding
}

// Requests returns, in order, those by which a member got what it holds.
func (s Sharing) Requests(instance int64) (requests []int64) {
	s.inspect(func(g *group) {
		if h := g.holders[instance]; h != nil {
			requests = slices.Sorted(maps.Keys(h.grants))
		}
	})
	return requests
}

// Held returns what is still leased from a request, in order, and what of it is overruled. A holder of zero stands for
// any receiver that is no member.
func (s Sharing) Held(holder, request int64) (live, void []Leased) {
	s.inspect(func(g *group) {
		if h := g.holders[holder]; h != nil && h.grants[request] != nil {
			h.grants[request].each(leased, func(l *ledger, r *run) { live = append(live, l.leasedOf(r)) })
			h.grants[request].each(overruled, func(l *ledger, r *run) { void = append(void, l.leasedOf(r)) })
		}
	})
	return live, void
}

// each visits the runs of a grant that has a request.
func (gr *grant) each(p phase, visit func(*ledger, *run)) {
	for _, at := range gr.sortedPlaces() {
		for r := range at.ledger.in[p].within(at.first, at.end) {
			if r.grant == gr {
				visit(at.ledger, r)
			}
		}
	}
}

// Renewal is what the table has to say to the heartbeat of a shared group's member.
type Renewal struct {
	Kind
	// LeaseMs is how long the member may be silent.
	LeaseMs                int32
	Revision, TopicVersion int64
	Topics                 []*wire.SharedTopic
	Revoked                []*wire.Revoked
	// Changed is closed when the table may have more to say.
	Changed <-chan struct{}
}

// ErrNoMember returns the error for a call by one that is not a member of a group.
func ErrNoMember(group string) error {
	return errcode.New(errcode.LeaseLost, "the consumer is not a member of group %.130q", group)
}

// Renewal fails with LeaseLost unless the instance is a member's.
func (s Sharing) Renewal(instance int64) (n Renewal, err error) {
	s.inspect(func(g *group) {
		m := g.member(instance)
		if m == nil {
			return
		}
		n = Renewal{Kind: g.kind(), LeaseMs: m.LeaseMs, Revision: m.shown, TopicVersion: s.table.topicVersion(m), Changed: m.changed}
		for _, subscribed := range m.Topics {
			topic, err := s.table.catalog.Topic(subscribed.TopicID)
			sub := g.subscription(subscribed.TopicID, "")
			shown := &wire.SharedTopic{TopicID: subscribed.TopicID, Deleted: err != nil || sub == nil}
			if n.Topics = append(n.Topics, shown); !shown.Deleted {
				shown.Version, shown.Outdated = topic.Version, !g.reads(m, sub)
			}
		}
		for _, gr := range cmp.Or(g.holders[instance], &holder{}).grants {
			gr.each(overruled, func(l *ledger, r *run) {
				n.Revoked = append(n.Revoked, &wire.Revoked{
					TopicID: l.id.TopicID, Queue: l.id.Queue, Retry: l.id.Retry, First: r.first, End: r.end, Token: gr.token, Skipped: r.failure == skippedText,
				})
			})
		}
	})
	if n.Changed == nil {
		return n, ErrNoMember(s.name)
	}
	slices.SortFunc(n.Revoked, func(a, b *wire.Revoked) int {
		return cmp.Or(TrackID{a.TopicID, a.Queue, a.Retry}.Compare(TrackID{b.TopicID, b.Queue, b.Retry}), cmp.Compare(a.First, b.First))
	})
	return n, nil
}
