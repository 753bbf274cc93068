package consumers

import (
	"errors"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

// forgettable returns the group and the subscriptions that a request names, unless a member uses one of them.
func (t *Table) forgettable(req *wire.ForgetSubscriptionRequest) (*group, []*groupstate.Subscription, error) {
	g, err := t.group(req.Group.Group)
	if err != nil {
		return nil, nil, err
	}
	subscriptions, err := t.subscriptions(g, req.TopicID, req.Reader)
	if errors.Is(err, errcode.GroupNotFound) && req.Reader == "" {
		err = errcode.New(errcode.GroupNotFound, "group %s has no offsets for topic %s; see `perigee group describe %[1]s`", names.Quote(g.Name), t.TopicName(req.TopicID))
	}
	if err != nil {
		return nil, nil, err
	}
	for _, m := range g.Members {
		if g.member(m.Instance).filters[req.TopicID] != nil && (req.Reader == "" || m.Name == req.Reader) {
			return nil, nil, errcode.New(errcode.GroupConflict, "member %s of group %s is running and reads topic %s; stop it first", m.Name, g.Name, t.TopicName(req.TopicID))
		}
	}
	return g, subscriptions, nil
}

// PreviewForget returns how many messages and due retries a ForgetSubscription would leave unfinished, or why it would
// be refused.
func (t *Table) PreviewForget(req *wire.ForgetSubscriptionRequest) (unfinished int64, err error) {
	t.mu.RLock()
	_, subscriptions, err := t.forgettable(req)
	t.mu.RUnlock()
	if err != nil {
		return 0, err
	}
	topic, err := t.catalog.Topic(req.TopicID)
	if err != nil {
		return 0, err
	}
	for _, s := range subscriptions {
		for queues := range slices.Chunk(topic.Hosted, backlogStep) {
			unfinished += t.backlogOf(req.Group.Group, s.Reader, queues)
		}
	}
	return unfinished, nil
}

func (t *Table) forget(e replication.Entry, req *wire.ForgetSubscriptionRequest) (frame.Struct, error) {
	g, subscriptions, err := t.forgettable(req)
	if t.ends.note(e, &groupstate.End{Group: req.Group.Group, TopicID: req.TopicID, Reader: req.Reader}, err); err != nil {
		return nil, err
	}
	g.dropSubscriptions(func(s *groupstate.Subscription) bool {
		return s.TopicID == req.TopicID && (req.Reader == "" || s.Reader == req.Reader)
	})
	for _, s := range subscriptions {
		g.unclaim(s.Reader)
	}
	if len(g.subscriptionsTo(req.TopicID)) == 0 {
		g.Locks = slices.DeleteFunc(g.Locks, func(l *groupstate.Lock) bool { return l.TopicID == req.TopicID })
		if t.OnForget != nil {
			t.OnForget(g.Name, req.TopicID)
		}
	}
	g.Revision = stampOf(e)
	g.wake()
	return nil, nil
}
