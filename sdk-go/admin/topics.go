package admin

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// TopicSpec describes a topic to create.
type TopicSpec struct {
	// Name has at most 127 ASCII letters, digits and -_.%| and does not start with a dot.
	Name string
	// Queues is 8 by default.
	Queues int
	// Groups are the broker groups to spread the queues over, which must be registered and not retired. The default
	// is all such.
	Groups []string
	// Origin is for a migration: the topic on another cluster that this one is to succeed.
	Origin *Link
	// Retention other than the default needs feature version 2, as with SetRetention.
	Retention Retention
}

// Topic is a topic and its layout.
type Topic struct {
	Name string
	// Generation tells it from earlier and later topics of the same name.
	Generation int64
	Created    time.Time
	// LayoutEpoch rises when queues are added or moved.
	LayoutEpoch int
	// Queues are in the order of their hash slots.
	Queues []Queue
	// Retired are the queues that moves have closed. They are still read.
	Retired []Queue
	Fences  []Fence
	// Paused means that sends are refused.
	Paused bool
	// Change is the one under way, if any. History has the last eight that are over, oldest first.
	Change  *Change
	History []Change
	// Successor is set if the topic has migrated away, and Origin if it has migrated in.
	Successor, Origin *Link
	// Retention is the topic's own. Where it is zero, the default holds.
	Retention Retention
	// Pending is set only by SetRetention. It names the topic's broker groups that have not confirmed the change, and
	// go by the old retention until they next reach the home.
	Pending []string
}

// Hosts returns the broker groups that hold the topic's queues, retired ones included, by name.
func (t Topic) Hosts() (groups []string) {
	for _, q := range slices.Concat(t.Queues, t.Retired) {
		groups = append(groups, q.Group)
	}
	slices.Sort(groups)
	return slices.Compact(groups)
}

// Queue is one queue of a topic.
type Queue struct {
	ID int
	// Group is the broker group that holds it.
	Group string
	// FirstEpoch is the layout epoch in which it opened.
	FirstEpoch int
}

// TopicDescription is a topic and what its queues hold.
type TopicDescription struct {
	Topic
	// Ranges has an entry for each of Queues, in the same order, and RetiredRanges for each of Retired.
	Ranges, RetiredRanges []QueueRange
	// LastDirectSend is when a present leader last took a send from a producer whose order an expansion or a
	// move does not keep, as RocketMQ's are. It is zero if none has.
	LastDirectSend time.Time
}

// QueueRange is the offsets that a queue retains: from Start, up to but not including End.
type QueueRange struct {
	Queue
	Start, End int64
	// Young is set while the queue's very first message has been neither deleted nor archived.
	Young bool
	// Err is set, and the offsets are zero, if the queue's broker group did not answer.
	Err error
}

// CreateTopic creates a topic, or fails with perigee.ErrTopicExists. Other clients can use the topic once
// it returns.
func (c *Client) CreateTopic(ctx context.Context, spec TopicSpec) (Topic, error) {
	if err := names.Topic.Check(spec.Name); err != nil {
		return Topic{}, err
	}
	if spec.Queues < 0 || spec.Queues > math.MaxInt32 {
		return Topic{}, errcode.New(errcode.InvalidArgument, "a topic cannot have %d queues", spec.Queues)
	}
	if len(spec.Groups) > 0 {
		if _, err := c.placement(ctx, spec.Groups); err != nil {
			return Topic{}, err
		}
	}
	request := wire.CreateTopicRequest{Name: spec.Name, Queues: int32(spec.Queues), Groups: spec.Groups}
	if spec.Origin != nil {
		request.Origin = spec.Origin.wire()
	}
	if spec.Retention != (Retention{}) {
		request.Retention = spec.Retention.wire()
	}
	change, err := c.cluster.CreateTopic(ctx, request)
	if err != nil {
		return Topic{}, c.nameOutdated(ctx, err, feature.TopicRetention)
	}
	if change.Topic == nil {
		return Topic{}, errcode.New(errcode.Internal, "the home group did not say what it created")
	}
	return topicFrom(change.Topic), nil
}

// DeleteTopic deletes a topic with its messages and offsets, or fails with perigee.ErrTopicNotFound.
func (c *Client) DeleteTopic(ctx context.Context, name string) error {
	topic, err := c.Topic(ctx, name)
	if err != nil {
		return err
	}
	return c.DeleteGeneration(ctx, topic)
}

// Topics returns every topic, by name. It asks only the NameServers.
func (c *Client) Topics(ctx context.Context) ([]Topic, error) {
	survey, err := c.cluster.Survey(ctx, true)
	if err != nil {
		return nil, err
	}
	topics := make([]Topic, len(survey.Topics))
	for i, t := range survey.Topics {
		topics[i] = topicFrom(t)
	}
	slices.SortFunc(topics, func(a, b Topic) int { return cmp.Compare(a.Name, b.Name) })
	return topics, nil
}

// Topic returns one topic. It asks only the NameServers.
func (c *Client) Topic(ctx context.Context, name string) (Topic, error) {
	route, err := c.cluster.FreshTopic(ctx, name)
	if err != nil {
		return Topic{}, err
	}
	return topicFrom(route.Topic), nil
}

// DescribeTopic returns a topic and its queues' offsets. A broker group that is down is no error: its queues
// carry one.
func (c *Client) DescribeTopic(ctx context.Context, name string) (TopicDescription, error) {
	route, err := c.cluster.FreshTopic(ctx, name)
	if err != nil {
		return TopicDescription{}, err
	}
	topic := topicFrom(route.Topic)
	hosts := topic.Hosts()
	request := &wire.QueueRangesRequest{ClusterID: route.ClusterID, TopicID: route.Topic.ID}
	replies, errs := inParallel(hosts, func(host string) (*wire.QueueRangesResponse, error) {
		return cluster.CallWith(ctx, c.cluster.Group(host), describePolicy, c.cluster.Broker.QueueRanges, request)
	})
	ranges := make(map[int]*wire.QueueRange)
	var lastDirectSend int64
	for i, err := range errs {
		if errors.Is(err, errcode.TopicNotFound) {
			return TopicDescription{}, cluster.ErrNoSuchTopic(name)
		}
		if err == nil {
			lastDirectSend = max(lastDirectSend, replies[i].LastDirectSend)
			for _, r := range replies[i].Queues {
				ranges[int(r.Queue)] = r
			}
		}
	}
	rangesOf := func(queues []Queue) (all []QueueRange) {
		for _, q := range queues {
			out := QueueRange{Queue: q}
			if r := ranges[q.ID]; r != nil {
				out.Start, out.End, out.Young = r.Start, r.End, r.Young
			} else if out.Err = errs[slices.Index(hosts, q.Group)]; out.Err == nil {
				out.Err = errcode.New(errcode.TopicNotReady, "broker group %q does not have queue %d yet", q.Group, q.ID)
			}
			all = append(all, out)
		}
		return all
	}
	description := TopicDescription{Topic: topic, Ranges: rangesOf(topic.Queues), RetiredRanges: rangesOf(topic.Retired)}
	if lastDirectSend != 0 {
		description.LastDirectSend = time.UnixMilli(lastDirectSend)
	}
	return description, nil
}
