package admin

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// describePatience is how long DescribeTopic retries one broker group: enough for a failover.
const describePatience = 3 * time.Second

// TopicSpec describes a topic to create.
type TopicSpec struct {
	// Name has at most 127 ASCII letters, digits and -_.%| and does not start with a dot.
	Name string
	// Queues is 8 by default.
	Queues int
	// Groups are the broker groups to spread the queues over, which must be registered. The default is all.
	Groups []string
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
}

// Queue is one queue of a topic.
type Queue struct {
	ID int
	// Group is the broker group that holds it.
	Group string
}

// TopicDescription is a topic and what its queues hold.
type TopicDescription struct {
	Topic
	// Ranges has an entry for each of Queues, in the same order.
	Ranges []QueueRange
}

// QueueRange is the offsets that a queue retains: from Start, up to but not including End.
type QueueRange struct {
	Queue
	Start, End int64
	// Err is set, and the offsets are zero, if the queue's broker group did not answer.
	Err error
}

func topicFrom(t *wire.Topic) Topic {
	topic := Topic{Name: t.Name, Generation: t.ID, Created: time.UnixMilli(t.Created)}
	if t.Layout != nil {
		topic.LayoutEpoch = int(t.Layout.Epoch)
		for _, slot := range t.Layout.Slots {
			topic.Queues = append(topic.Queues, Queue{ID: int(slot.Queue), Group: slot.Group})
		}
	}
	return topic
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
	for _, group := range spec.Groups {
		if _, err := c.registered(ctx, group); err != nil {
			return Topic{}, err
		}
	}
	change, err := c.cluster.CreateTopic(ctx, wire.CreateTopicRequest{Name: spec.Name, Queues: int32(spec.Queues), Groups: spec.Groups})
	if err != nil {
		return Topic{}, err
	}
	if change.Topic == nil {
		return Topic{}, errcode.New(errcode.Internal, "the home group did not say what it created")
	}
	return topicFrom(change.Topic), nil
}

// DeleteTopic deletes a topic with its messages and offsets, or fails with perigee.ErrTopicNotFound.
func (c *Client) DeleteTopic(ctx context.Context, name string) error {
	route, err := c.cluster.FreshTopic(ctx, name)
	if err != nil {
		return err
	}
	_, err = cluster.CallHome(ctx, c.cluster, c.cluster.Broker.DeleteTopic, &wire.DeleteTopicRequest{Name: name, ID: route.Topic.ID})
	if errors.Is(err, errcode.TopicNotFound) {
		return nil // that generation is gone, perhaps through an attempt whose reply was lost
	}
	return err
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

// DescribeTopic returns a topic and its queues' offsets. A broker group that is down is no error: its queues
// carry one.
func (c *Client) DescribeTopic(ctx context.Context, name string) (TopicDescription, error) {
	route, err := c.cluster.FreshTopic(ctx, name)
	if err != nil {
		return TopicDescription{}, err
	}
	request := &wire.QueueRangesRequest{ClusterID: route.ClusterID, TopicID: route.Topic.ID}
	replies, errs := inParallel(route.Groups, func(g *cluster.Group) (*wire.QueueRangesResponse, error) {
		return cluster.CallWith(ctx, g, cluster.Policy{Patience: describePatience}, c.cluster.Broker.QueueRanges, request)
	})
	ranges := make(map[int32]*wire.QueueRange)
	for i, err := range errs {
		if errors.Is(err, errcode.TopicNotFound) {
			return TopicDescription{}, cluster.ErrNoSuchTopic(name)
		}
		if err == nil {
			for _, r := range replies[i].Queues {
				ranges[r.Queue] = r
			}
		}
	}
	description := TopicDescription{Topic: topicFrom(route.Topic), Ranges: make([]QueueRange, len(route.Slots))}
	for i, slot := range route.Slots {
		out := &description.Ranges[i]
		out.Queue = description.Queues[i]
		if r := ranges[slot.Queue]; r != nil {
			out.Start, out.End = r.Start, r.End
		} else if out.Err = errs[slices.Index(route.Groups, slot.Group)]; out.Err == nil {
			out.Err = errcode.New(errcode.TopicNotReady, "broker group %q does not have queue %d yet", slot.Group.Name, slot.Queue)
		}
	}
	return description, nil
}
