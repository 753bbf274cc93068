package retention

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// usagePageBytes is about how much one page of Describe holds.
	usagePageBytes = 1 << 20
	// freshListing is how old what is known of other broker groups may be for a caller that is about to drop queues.
	freshListing = time.Second
)

// topicAt returns a topic, once this broker group has some version of it.
func (k *Keeper) topicAt(topicID, version int64) (*topics.Topic, error) {
	topic, err := k.Topics.Topic(topicID)
	if err == nil && topic.Version < version {
		return nil, errcode.New(errcode.TopicNotReady, "broker group %s has not yet heard of the last change of topic %s", k.Topics.Group(), topic.Name)
	}
	return topic, err
}

// checkSettings refuses a call that would go by a retention which may not be the group's.
func (k *Keeper) checkSettings() error {
	if !k.Settings.Known() {
		return errcode.New(errcode.Busy, "the replicas of broker group %s have not yet compared their settings", k.Topics.Group())
	}
	return nil
}

// Describe says what the broker group stores now, and why. Only a leader calls it.
func (k *Keeper) Describe(ctx context.Context, req *wire.DescribeStorageRequest) (*wire.StorageUsage, error) {
	asked, err := k.topicsOf(req)
	if err = cmp.Or(err, k.checkSettings()); err != nil {
		return nil, err
	}
	settings := k.Settings.Values()
	usage := &wire.StorageUsage{
		Host: k.Topics.Group(), Node: k.Node, Capped: k.capped(), Restored: k.Table.Restored(),
		Defaults: &wire.Retention{Forever: settings.Retention == units.Forever, MaxBytes: settings.RetentionBytes},
	}
	if !usage.Defaults.Forever {
		usage.Defaults.AgeMs = settings.Retention.Milliseconds()
	}
	if k.Disk != nil {
		usage.Disk = k.Disk()
	}
	usage.Archive = k.ArchiveUsage()
	size := 0
	for _, topic := range asked {
		if usage.More = size >= usagePageBytes; usage.More {
			break
		}
		u := k.holdingsOf(ctx, topic, k.viewsOf(topic, k.Policy(topic)), likely, req.TopicVersion != 0)
		usage.Topics, size = append(usage.Topics, u), size+u.BLength()
	}
	return usage, ctx.Err()
}

// ArchiveUsage returns this replica's figures of the archive.
func (k *Keeper) ArchiveUsage() *wire.ArchiveUsage {
	usage := new(wire.ArchiveUsage)
	for _, fill := range k.Archive {
		fill(usage)
	}
	return usage
}

// topicsOf returns the hosted topics that a request is about, by id.
func (k *Keeper) topicsOf(req *wire.DescribeStorageRequest) (asked []*topics.Topic, err error) {
	if req.TopicVersion != 0 && len(req.TopicIds) != 1 {
		return nil, errcode.New(errcode.InvalidArgument, "a topic's version goes with one topic, not %d", len(req.TopicIds))
	}
	if len(req.TopicIds) == 0 {
		asked = k.Topics.Live()
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(req.TopicIds))) {
		topic, err := k.topicAt(id, req.TopicVersion)
		if err == nil {
			asked = append(asked, topic)
		} else if len(req.TopicIds) == 1 || !errors.Is(err, errcode.TopicNotFound) {
			return nil, err
		}
	}
	slices.SortFunc(asked, func(a, b *topics.Topic) int { return cmp.Compare(a.ID, b.ID) })
	return slices.DeleteFunc(asked, func(t *topics.Topic) bool { return len(t.Hosted) == 0 || t.ID <= req.AfterTopicID }), nil
}

func newHoldings() *wire.Holdings {
	return &wire.Holdings{Unfinished: new(wire.Amount), Unread: new(wire.Amount), Forever: new(wire.Amount), Finished: new(wire.Amount)}
}

// holdingsOf returns the usage of some of a topic's views, with all its fields. If ask is set, it first asks the
// topic's other broker groups for their subscriptions.
func (k *Keeper) holdingsOf(ctx context.Context, topic *topics.Topic, views []*view, offset offsetOf, ask bool) *wire.TopicUsage {
	var since int64
	if ask {
		since = k.Time.Ages().Now - freshListing.Milliseconds()
	}
	learned, _ := k.learn(ctx, topic, since)
	unfinished := make(map[*view]int64)
	u := k.usageOf(topic, views, offset, func(h hold, messages int64) {
		v := h.view
		if v.Began > v.Start {
			v.Began = min(v.Began, h.Began())
		}
		v.Unfinished, unfinished[v] = min(v.Unfinished, h.first), unfinished[v]+messages
	})
	u.Holdings, u.Retired, u.Unknown = newHoldings(), newHoldings(), u.Unknown || learned == 0
	for _, v := range views {
		if v.divide(u.Holdings, unfinished[v]); topic.Retired(v.q.ID) {
			v.divide(u.Retired, unfinished[v])
		}
	}
	return u
}

// divide adds the view's messages to holdings. At most unfinished of them are: a group may have finished some beyond
// its committed offset.
func (v *view) divide(into *wire.Holdings, unfinished int64) {
	finished := into.Finished
	if v.Forever && !v.Lane {
		finished = into.Forever
	}
	for s := range v.Stretches() {
		switch messages := int64(s.End - s.First); s.Reason {
		case Unfinished:
			left := min(messages, unfinished)
			v.count(into.Unfinished, left)
			v.count(finished, messages-left)
			unfinished -= left
		case Unread:
			v.count(into.Unread, messages)
		default:
			v.count(finished, messages)
		}
	}
}
