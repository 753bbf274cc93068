package admin

import (
	"context"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// updateTopic has the home group change the present generation of a topic.
func updateTopic[Request any](ctx context.Context, c *Client, name string, method rpc.Method[Request, *wire.TopicChange], request func(id int64) Request) (Topic, error) {
	route, err := c.cluster.FreshTopic(ctx, name)
	if err != nil {
		return Topic{}, err
	}
	return callHome(ctx, c, method, request(route.Topic.ID))
}

// callHome has the home group change a topic, and caches the route that results.
func callHome[Request any](ctx context.Context, c *Client, method rpc.Method[Request, *wire.TopicChange], request Request) (Topic, error) {
	reply, err := cluster.CallHome(ctx, c.cluster, method, request)
	if err != nil {
		return Topic{}, err
	}
	return c.learn(reply.Topic)
}

// learn takes in the topic of a reply from the home group.
func (c *Client) learn(topic *wire.Topic) (Topic, error) {
	if topic == nil {
		return Topic{}, errcode.New(errcode.Internal, "the home group did not say what became of the topic")
	}
	c.cluster.Learn(topic)
	return topicFrom(topic), nil
}

// MoveHome hands the home role to a broker group, and returns once that has it. It is safe to repeat.
func (c *Client) MoveHome(ctx context.Context, group string) error {
	if _, err := c.registered(ctx, group); err != nil {
		return err
	}
	if _, err := cluster.CallHome(ctx, c.cluster, c.cluster.Broker.MoveHome, &wire.MoveHomeRequest{Group: group}); err != nil {
		return err
	}
	return c.cluster.Refresh(ctx)
}
