package consumer

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/allocation"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/safeguard"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

const (
	// LastWord bounds a call that a consumer makes while it closes, and whose failure costs only a repeat or a wait.
	LastWord = 2 * time.Second
	// rejoinPatience is how long a member tries to add a topic between two heartbeats.
	rejoinPatience = 250 * time.Millisecond
)

// member is a consumer's membership of its group on one broker group.
type member struct {
	*link
	ref    wire.MemberRef
	joined bool
	// outgrown is set when the consumer has a topic that the membership lacks. interruptSync then breaks
	// off the heartbeat in flight.
	outgrown      bool
	interruptSync context.CancelFunc
	// heartbeat takes the place of SyncGroup in a shared group.
	heartbeat func(context.Context) error

	// left is closed once the membership is given up. predecessor, if not nil, is that of an earlier link to the
	// broker group, whose leaving would end this membership too.
	left        chan struct{}
	predecessor <-chan struct{}

	// revision and topicVersion are those of the last view, and mine is this member's share by it.
	revision, topicVersion int64
	mine                   map[wire.QueueRef]bool
	outdated               map[int64]bool
	held                   map[wire.QueueRef]*holding
	keeping                map[keptID]*holding
	// keeps is set if the broker lets a release keep messages, and settings are the group's stored ones, or nil.
	keeps    bool
	settings *wire.GroupSettings
	// enquiries are what the last heartbeat was asked, and the next answers.
	enquiries []*wire.Enquiry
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
		ref:        wire.MemberRef{ClusterID: l.clusterID, Group: l.consumer.config.Group, Instance: l.consumer.instances[l.cluster]},
		left:       make(chan struct{}),
		outdated:   make(map[int64]bool),
		held:       make(map[wire.QueueRef]*holding),
		keeping:    make(map[keptID]*holding),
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

// reads reports whether t is a live topic of the link's cluster.
func (l *link) reads(t *topic) bool { return t.cluster == l.cluster && !t.deleted }

func (l *link) topicByID(id int64) *topic {
	topics := l.consumer.topics
	if i := slices.IndexFunc(topics, func(t *topic) bool { return t.id == id && l.reads(t) }); i >= 0 {
		return topics[i]
	}
	return nil
}

// keepInSync keeps one heartbeat in flight.
func (m *member) keepInSync() {
	c := m.consumer
	pace := pacer{link: m.link, what: "heartbeat", reads: true}
	hold := time.Second // until a broker has said
	defer close(m.left)
	if m.predecessor != nil {
		<-m.predecessor
	}
	// A broker group may be slow to hear of a new topic. Heartbeats then go on between the attempts to add it.
	for heartbeatDue := false; m.life.Err() == nil; {
		ctx, cancel := context.WithCancel(m.life)
		c.mu.Lock()
		request := &wire.SyncGroupRequest{Member: &m.ref, Revision: m.revision, TopicVersion: m.topicVersion, Want: m.wanted(), SkipAnswers: m.skipAnswers()}
		if request.Sightings = m.sightings(); c.dispatcher != nil {
			request.KnowsKept, request.Closing = new(true), new(c.parting)
		}
		outgrown := m.outgrown
		m.interruptSync = cancel
		c.mu.Unlock()
		if !m.joined || outgrown && !heartbeatDue {
			cancel()
			err := m.join(m.life, nil)
			if errors.Is(err, errcode.GroupConflict) && c.standsBy() {
				c.await(nil, rejoinPatience) // the members with the group's filter have yet to get here
				err = errcode.Wrap(errcode.Busy, err)
			}
			heartbeatDue = err != nil
			pace.after(err)
			continue
		}
		if heartbeatDue = false; m.heartbeat != nil {
			pace.after(m.beat(ctx))
			cancel()
			continue
		}
		sent := now()
		reply, err := cluster.Try(ctx, m.group, cluster.Policy{Hold: hold, Timeout: 2 * time.Second}, c.cluster.Groups.SyncGroup, request)
		interrupted := ctx.Err() != nil
		if cancel(); interrupted {
			continue
		}

		c.mu.Lock()
		switch {
		case m.life.Err() != nil:
		case err == nil:
			lease := time.Duration(reply.LeaseMs) * time.Millisecond
			hold, m.enquiries = max(hold, lease/5), reply.Enquiries
			if m.keeps = reply.GetKeeps(); reply.View != nil {
				m.adopt(reply.View, sent)
			}
			// The tenth that is left covers the drift of clocks, and gives a cancelled handler time to stop.
			m.trustedUntil = max(m.trustedUntil, sent+lease-lease/10)
			if safeguard.LeaseExpiry.Off() {
				m.trustedUntil += time.Hour
			}
			for _, s := range m.streams {
				c.offer(s)
			}
			if c.endWithholding(); reply.View != nil {
				signal(c.review) // to look again at the streams that stay withheld
			}
		case errors.Is(err, errcode.LeaseLost):
			c.alerts.Warn("the consumer was silent for too long and lost its queues; joining again", "broker_group", m.group.Name)
			for h := range m.holdings() {
				h.end()
			}
			m.joined, m.mine, err = false, nil, nil
		}
		c.mu.Unlock()
		pace.after(err)
	}
	if c.life.Err() == nil {
		_ = m.leave(c.life) // only the link has ended
	}
}

// standsBy reports whether some broker group has said that the consumer's filter is outdated.
func (c *Consumer) standsBy() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(c.links, func(l *link) bool {
		return slices.ContainsFunc(c.topics, func(t *topic) bool { return l.reads(t) && l.member.outdated[t.id] })
	})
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
	m.revision, m.topicVersion, m.settings = view.Revision, view.TopicVersion, view.Settings
	m.mine = make(map[wire.QueueRef]bool)
	for _, tv := range view.Topics {
		t := m.topicByID(tv.TopicID)
		switch {
		case t == nil:
			continue
		case tv.Deleted:
			c.dropTopic(t)
		case c.parting && m.keeps:
			continue
		case tv.Me < 0 && !m.outdated[t.id]:
			c.alerts.Warn("the group has moved to a filter of a higher version; this consumer gets no queues of the topic", "topic", t.name)
		}
		c.hear(t, tv.Version)
		m.outdated[t.id] = tv.Me < 0
		for _, queue := range allocation.Share(view.Allocation, tv) {
			m.mine[wire.QueueRef{TopicID: t.id, Queue: queue}] = true
		}
	}

	m.adoptKept(view.Kept, sent)
	leases := make(map[wire.QueueRef]*wire.Lease, len(view.Leases))
	for _, lease := range view.Leases {
		leases[*lease.Queue] = lease
	}
	for queue, h := range m.held {
		if lease := leases[queue]; lease == nil || lease.Token != h.token {
			if h.releasing {
				h.stored = h.version() // a member in good standing loses a lease only by its own release
			}
			if lease == nil {
				h.vanish()
			} else {
				h.end()
			}
		} else if h.endedAt != 0 && h.endedAt < sent {
			// The lease outlived its end, as when the broker group lost its tail. It is taken up afresh.
			h.end()
		}
	}
	for queue, lease := range leases {
		h := m.held[queue]
		if t := m.topicByID(queue.TopicID); h == nil && t != nil && !m.runsUnkept(queue) {
			h = m.hold(t, lease)
		}
		if h != nil && h.token == lease.Token {
			h.update(lease, m.mine[queue])
		}
	}
}
