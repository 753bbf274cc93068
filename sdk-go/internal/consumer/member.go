package consumer

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

// lastWord bounds the calls that a consumer makes as a courtesy when it closes.
const lastWord = 2 * time.Second

// member is a consumer's membership of its group on one broker group.
type member struct {
	*link
	ref    wire.MemberRef
	joined bool

	// revision and topicVersion are those of the last view, and mine is this member's share by it.
	revision, topicVersion int64
	mine                   map[wire.QueueRef]bool
	outdated               map[int64]bool
	held                   map[wire.QueueRef]*holding
	// trustedUntil is when the member stops delivering, which is before a broker can revoke its leases.
	trustedUntil time.Duration

	// committing holds a token during a commit, and sequence numbers them.
	committing chan struct{}
	sequence   int64
	commitSoon chan struct{}
}

func newMember(l *link) *member {
	return &member{
		link:       l,
		ref:        wire.MemberRef{ClusterID: l.clusterID, Group: l.consumer.config.Group, Instance: l.consumer.instance},
		outdated:   make(map[int64]bool),
		held:       make(map[wire.QueueRef]*holding),
		committing: make(chan struct{}, 1),
		commitSoon: make(chan struct{}, 1),
	}
}

// reader names the offsets that this consumer uses within its group.
func (c *Consumer) reader() string {
	if c.config.Broadcast {
		return c.config.Name
	}
	return ""
}

// joinAll joins on every broker group that answers. The others are joined when they return.
func (c *Consumer) joinAll(ctx context.Context) error {
	reached, err := reach(ctx, c.links, func(ctx context.Context, l *link) error {
		reply, err := cluster.Call(ctx, l.group, c.groups.GetGroupStarts, &wire.GroupStartsRequest{
			Group: &wire.GroupRef{ClusterID: l.clusterID, Group: c.config.Group}, Reader: c.reader(),
		})
		if err == nil {
			c.learnStarts(reply.Topics)
		}
		return err
	})
	if err != nil {
		return err
	}
	starts := make(map[*topic]*wire.Place)
	for _, t := range c.topics {
		if starts[t] = t.start; t.start == nil {
			route, err := c.routeOf(t)
			if err != nil {
				return err
			}
			if starts[t], err = position.Resolve(ctx, c.cluster, route, t.From); err != nil {
				return err
			}
		}
	}
	reached, err = reach(ctx, reached, func(ctx context.Context, l *link) error { return l.member.join(ctx, starts) })
	for _, l := range c.links {
		if err == nil && !slices.Contains(reached, l) {
			c.alerts.Warn("a broker group is not reachable; its queues will be read when it returns", "broker_group", l.group.Name)
		}
	}
	return err
}

// learnStarts keeps for each topic the earliest start that a broker group has stored.
func (c *Consumer) learnStarts(stored []*wire.TopicStart) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range stored {
		if t := c.topicByID(s.TopicID); t != nil && s.Start != nil && (t.start == nil || s.Start.Time < t.start.Time) {
			t.start = s.Start
		}
	}
}

func (c *Consumer) topicByID(id int64) *topic {
	if i := slices.IndexFunc(c.topics, func(t *topic) bool { return t.id == id && !t.deleted }); i >= 0 {
		return c.topics[i]
	}
	return nil
}

// join makes the consumer a member. Without starts, it passes on those that other broker groups stored.
func (m *member) join(ctx context.Context, starts map[*topic]*wire.Place) error {
	c := m.consumer
	request := &wire.JoinGroupRequest{
		Member: &m.ref, Name: c.config.Name, Unnamed: c.config.Unnamed,
		Ordered: c.config.Ordered, Broadcast: c.config.Broadcast, Allocation: c.config.Allocation,
	}
	c.mu.Lock()
	for _, t := range c.topics {
		start := t.start
		if starts != nil {
			start = starts[t]
		}
		if !t.deleted {
			request.Topics = append(request.Topics, &wire.MemberTopic{TopicID: t.id, Filter: t.Filter, FilterVersion: t.FilterVersion, Start: start})
		}
	}
	c.mu.Unlock()
	reply, err := cluster.Call(ctx, m.group, c.groups.JoinGroup, request)
	if err != nil {
		return err
	}
	for _, change := range reply.Changes {
		c.alerts.Warn("this consumer changed its group's settings", "broker_group", m.group.Name, "change", change)
	}
	c.learnStarts(reply.Topics)
	m.joined = true
	return nil
}

// leave gives up the memberships, so that the queues move at once. If it fails, they move a lease later.
func (c *Consumer) leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, lastWord)
	defer cancel()
	_ = c.eachMember(func(m *member) error {
		if !m.joined {
			return nil
		}
		_, err := cluster.Call(ctx, m.group, c.groups.LeaveGroup, &m.ref)
		return err
	})
}

// keepInSync keeps one heartbeat in flight.
func (m *member) keepInSync() {
	c := m.consumer
	pace := pacer{link: m.link, what: "heartbeat"}
	hold := time.Second // until a broker has said
	for c.life.Err() == nil {
		if !m.joined {
			pace.after(m.join(c.life, nil))
			continue
		}
		c.mu.Lock()
		request := &wire.SyncGroupRequest{Member: &m.ref, Revision: m.revision, TopicVersion: m.topicVersion, Want: m.wanted()}
		c.mu.Unlock()
		sent := now()
		reply, err := cluster.Try(c.life, m.group, cluster.Policy{Hold: hold, Timeout: 2 * time.Second}, c.groups.SyncGroup, request)

		c.mu.Lock()
		switch {
		case err == nil:
			lease := time.Duration(reply.LeaseMs) * time.Millisecond
			hold = max(hold, lease/5)
			if reply.View != nil {
				m.adopt(reply.View, sent)
			}
			// The tenth that is left covers the drift of clocks, and gives a cancelled handler time to stop.
			m.trustedUntil = max(m.trustedUntil, sent+lease-lease/10)
			for _, s := range m.streams {
				c.offer(s)
			}
		case errors.Is(err, errcode.LeaseLost):
			c.alerts.Warn("the consumer was silent for too long and lost its queues; joining again", "broker_group", m.group.Name)
			for _, h := range m.held {
				h.end()
			}
			m.joined, m.mine, err = false, nil, nil
		}
		c.mu.Unlock()
		pace.after(err)
	}
}

func (m *member) wanted() (want []*wire.QueueRef) {
	for queue := range m.mine {
		if m.held[queue] == nil {
			want = append(want, &queue)
		}
	}
	return want
}

// adopt brings the holdings into line with the view that answered a heartbeat sent at the given time.
func (m *member) adopt(view *wire.GroupView, sent time.Duration) {
	c := m.consumer
	if m.topicVersion != 0 && m.topicVersion != view.TopicVersion {
		c.cluster.Invalidate() // a topic may have grown onto a broker group that this member has not joined
	}
	m.revision, m.topicVersion = view.Revision, view.TopicVersion
	m.mine = make(map[wire.QueueRef]bool)
	for _, tv := range view.Topics {
		t := c.topicByID(tv.TopicID)
		switch {
		case t == nil:
			continue
		case tv.Deleted:
			c.dropTopic(t)
		case tv.Me < 0 && !m.outdated[t.id]:
			c.alerts.Warn("the group has moved to a filter of a higher version; this consumer gets no queues of the topic", "topic", t.name)
		}
		m.outdated[t.id] = tv.Me < 0
		for _, queue := range allocate(view.Allocation, tv) {
			m.mine[wire.QueueRef{TopicID: t.id, Queue: queue}] = true
		}
	}

	leases := make(map[wire.QueueRef]*wire.Lease, len(view.Leases))
	for _, lease := range view.Leases {
		leases[*lease.Queue] = lease
	}
	for queue, h := range m.held {
		if lease := leases[queue]; lease == nil || lease.Token != h.token {
			if h.releasing {
				h.stored = h.version() // a member in good standing loses a lease only by its own release
			}
			h.end()
		} else if h.endedAt != 0 && h.endedAt < sent {
			// The lease outlived its end, as when the broker group lost its tail. It is taken up afresh.
			h.end()
		}
	}
	for queue, lease := range leases {
		h := m.held[queue]
		if t := c.topicByID(queue.TopicID); h == nil && t != nil {
			h = m.hold(t, lease)
		}
		if h != nil && h.token == lease.Token {
			h.update(lease, m.mine[queue])
		}
	}
}
