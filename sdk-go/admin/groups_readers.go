package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
)

// Reader is a consumer group that reads a topic.
type Reader struct {
	Group string
	// Ordered groups must drain the old queues, which now hold Lag messages for them, before they get the
	// new ones. The others never wait.
	Ordered bool
	Members int
	Lag     int64
	// Paused groups drain nothing until they are resumed.
	Paused bool
}

// Readers returns the consumer groups that have offsets for a topic, by name. With an error it still
// returns what the broker groups that answered know.
func (c *Client) Readers(ctx context.Context, topic string) ([]Reader, error) {
	s, topicID, list, err := c.listReaders(ctx, topic)
	var readers []Reader
	for _, g := range list {
		reader := Reader{Group: g.Name, Ordered: g.Ordered, Members: g.Members, Lag: g.Lag, Paused: g.Paused}
		if len(g.Topics) > 1 && err == nil {
			d, failure := s.describe(ctx, g.Name, &topicID)
			if errors.Is(failure, errcode.GroupNotFound) {
				continue
			}
			err, reader.Lag = cmp.Or(failure, d.Incomplete), 0
			for _, q := range d.Queues {
				if q.Topic == topic {
					reader.Lag += q.Lag + q.RetryLag
				}
			}
		}
		readers = append(readers, reader)
	}
	return readers, err
}

// DescribeReaders is DescribeGroup for each consumer group that has offsets for a topic, by name. A description may
// leave out the group's other topics. With an error it still returns what the broker groups that answered know.
func (c *Client) DescribeReaders(ctx context.Context, topic string) ([]GroupDescription, error) {
	s, topicID, list, err := c.listReaders(ctx, topic)
	var all []GroupDescription
	for _, g := range list {
		d, failure := s.describe(ctx, g.Name, &topicID)
		if failure == nil {
			all = append(all, d)
		}
		if !errors.Is(failure, errcode.GroupNotFound) {
			err = cmp.Or(err, failure, d.Incomplete)
		}
	}
	return all, err
}

// listReaders returns the consumer groups that have offsets for a topic, as far as they are known despite an error.
func (c *Client) listReaders(ctx context.Context, topic string) (s *groupService, topicID int64, readers []Group, err error) {
	route, err := c.cluster.FreshTopic(ctx, topic)
	if errors.Is(err, errcode.TopicNotFound) {
		return nil, 0, nil, nil
	}
	if err == nil {
		s, err = c.groupService(ctx)
	}
	if err != nil {
		return nil, 0, nil, err
	}
	list, err := s.list(ctx, route.Topic.ID)
	readers = slices.DeleteFunc(list.Groups, func(g Group) bool { return !slices.Contains(g.Topics, topic) })
	return s, route.Topic.ID, readers, cmp.Or(err, list.Incomplete)
}
