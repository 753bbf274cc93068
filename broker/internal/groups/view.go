package groups

import (
	"time"

	"github.com/perigeemq/perigee/broker/internal/groupstate"
	"github.com/perigeemq/perigee/proto/wire"
)

// viewSpans bounds the finished spans in one view, so that it fits a frame. What is left out is repeated.
const viewSpans = 1 << 16

// outlook is what the table has to say to a heartbeat.
type outlook struct {
	lease time.Duration
	// view is nil if the member has the current one. Then free is what it wants and may have.
	view *wire.GroupView
	free []*wire.QueueRef
	// changed is closed when the table may have more to say.
	changed <-chan struct{}
}

func (t *Table) outlook(req *wire.SyncGroupRequest) (outlook, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	g, m, err := t.member(req.Member.Group, req.Member.Instance)
	if err != nil {
		return outlook{}, err
	}
	o := outlook{lease: time.Duration(m.LeaseMs) * time.Millisecond, changed: g.changed}
	revision, topicVersion := max(g.Revision, m.Revision), t.topicVersion(m)
	if revision != req.Revision || topicVersion != req.TopicVersion {
		o.view = t.view(g, m)
		o.view.Revision, o.view.TopicVersion = revision, topicVersion
		return o, nil
	}
	for _, ref := range req.Want {
		if _, q := t.grantable(g, m, ref); q != nil {
			o.free = append(o.free, ref)
		}
	}
	return o, nil
}

// topicVersion rises when one of a member's topics is changed or deleted.
func (t *Table) topicVersion(m *groupstate.Member) (sum int64) {
	const deleted = 1 << 40
	for _, subscribed := range m.Topics {
		if topic, err := t.catalog.Topic(subscribed.TopicID); err == nil {
			sum += topic.Version
		} else {
			sum += deleted
		}
	}
	return sum
}

func (t *Table) view(g *group, m *groupstate.Member) *wire.GroupView {
	view := &wire.GroupView{Allocation: g.Allocation}
	room := viewSpans
	fit := func(p *wire.Progress) *wire.Progress {
		if room -= len(p.Done); room < 0 {
			return &wire.Progress{Offset: p.Offset, Epoch: p.Epoch}
		}
		return p
	}
	for _, subscribed := range m.Topics {
		tv := &wire.TopicView{TopicID: subscribed.TopicID, Me: -1}
		view.Topics = append(view.Topics, tv)
		topic, err := t.catalog.Topic(subscribed.TopicID)
		s := g.subscription(subscribed.TopicID, g.reader(m.Name))
		if tv.Deleted = err != nil || s == nil; tv.Deleted {
			continue
		}
		gate := g.gate(topic, s)
		tv.Version = topic.Version
		tv.Queues, tv.Stagger = gate.share(topic.Layout.Slots, t.catalog.Group())
		tv.Retired, tv.RetiredStagger = gate.share(topic.Layout.Retired, t.catalog.Group())
		for i, reader := range g.readers(s) {
			if tv.Members = append(tv.Members, reader.Name); reader == m {
				tv.Me = int32(i)
			}
		}
		for _, q := range s.Queues {
			if q.Owner == m.Instance && topic.Queue(q.Queue) != nil {
				view.Leases = append(view.Leases, &wire.Lease{
					Queue: &wire.QueueRef{TopicID: s.TopicID, Queue: q.Queue}, Token: q.Token,
					Progress: fit(q.Main.Progress), Retries: fit(q.Retries.Progress), Skipped: q.Main.Skipped, SkippedRetries: q.Retries.Skipped,
					Recalled: q.Overruled || tv.Me < 0 || gate.withheld(q.Queue) != wire.Hold_None, Overruled: q.Overruled,
				})
			}
		}
	}
	return view
}

// share returns those of slots that the members allocate on a broker group. Queues that wait for a drain are
// left out, so that every member works on the drain.
//
// The stagger makes a broker group's allocation go on where those before it stopped, which keeps the whole
// even. Starting from the id spreads topics with few queues over all the members.
func (g gate) share(slots []*wire.Slot, brokerGroup string) (queues []int32, stagger int64) {
	stagger = g.topic.ID
	for _, slot := range slots {
		switch {
		case g.draining(slot):
		case slot.Group == brokerGroup:
			queues = append(queues, slot.Queue)
		case slot.Group < brokerGroup:
			stagger++
		}
	}
	return queues, stagger
}
