package consumer

import (
	"context"
	"errors"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

// Seek moves the consumer, or its whole group, to a position in one of its topics. While that is migrating,
// it moves on both clusters, or for one message on the newest that has it.
func (c *Consumer) Seek(ctx context.Context, name string, to position.Position) error {
	c.mu.Lock()
	topics, err := slices.DeleteFunc(slices.Clone(c.topics), func(t *topic) bool { return t.name != name }), c.err
	subscribed := len(topics) > 0
	topics = slices.DeleteFunc(topics, func(t *topic) bool { return t.deleted })
	c.mu.Unlock()
	switch {
	case !subscribed:
		return errcode.New(errcode.InvalidArgument, "the consumer does not subscribe to topic %.130q", name)
	case err != nil:
		return err
	case len(topics) == 0:
		return cluster.ErrDeleted(name)
	case to.InOneQueue():
		for _, t := range slices.Backward(topics) {
			if err = c.seek(ctx, t, to); !errors.Is(err, errcode.MessageNotFound) {
				break
			}
		}
		return err
	}
	for _, t := range topics {
		if err := c.seek(ctx, t, to); err != nil {
			return err
		}
	}
	return nil
}

func (c *Consumer) seek(ctx context.Context, t *topic, to position.Position) error {
	if c.config.Group == "" {
		return c.place(ctx, t, to)
	}
	route, err := c.routeOf(t)
	if err != nil {
		return err
	}
	place, err := position.Resolve(ctx, t.cluster, route, to)
	if err != nil {
		return err
	}
	request := &wire.SeekGroupRequest{Group: &wire.GroupRef{ClusterID: route.ClusterID, Group: c.config.Group}, TopicID: t.id, To: place, Reader: c.reader()}
	hosts := position.Address(route, request)
	if err := position.Number(ctx, c.cluster.Groups, hosts, request); err != nil {
		return err
	}
	for _, g := range hosts {
		moved := c.holdings(g, func(q wire.QueueRef) bool {
			return q.TopicID == t.id && (place.One == nil || q.Queue == place.One.Queue)
		})
		if _, err := cluster.Call(ctx, g, c.cluster.Groups.SeekGroup, request); err != nil {
			return err
		}
		// The next view says the same, but the next Poll must not have to wait for it.
		c.mu.Lock()
		for _, h := range moved {
			h.overrule()
		}
		c.mu.Unlock()
	}
	return nil
}

func (c *Consumer) holdings(g *cluster.Group, match func(wire.QueueRef) bool) (matches []*holding) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if l := c.linkTo(g); l != nil {
		for queue, h := range l.member.held {
			if match(queue) {
				matches = append(matches, h)
			}
		}
	}
	return matches
}
