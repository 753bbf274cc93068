package admin

import (
	"context"
	"fmt"
	"strings"

	"github.com/perigeemq/perigee/proto/wire"
)

// PauseTopic makes sends to a topic fail with perigee.ErrTopicPaused. Reading goes on. It also reaches the cluster
// that the topic has migrated to, where the sends go.
func (c *Client) PauseTopic(ctx context.Context, topic string) error {
	return c.setTopicPaused(ctx, topic, true)
}

// ResumeTopic undoes PauseTopic.
func (c *Client) ResumeTopic(ctx context.Context, topic string) error {
	return c.setTopicPaused(ctx, topic, false)
}

func (c *Client) setTopicPaused(ctx context.Context, topic string, paused bool) error {
	t, err := updateTopic(ctx, c, topic, c.cluster.Broker.PauseTopic, func(id int64) *wire.PauseTopicRequest {
		return &wire.PauseTopicRequest{Name: topic, ID: id, Paused: paused}
	})
	for err == nil && t.Successor != nil {
		next := *t.Successor
		if c, err = c.Linked(ctx, next); err == nil {
			t, err = callHome(ctx, c, c.cluster.Broker.PauseTopic, &wire.PauseTopicRequest{Name: topic, ID: next.Generation, Paused: paused})
		}
		if err != nil {
			return fmt.Errorf("topic %s takes its sends on the cluster at %s, which has not confirmed the change: %w", topic, strings.Join(next.NameServers, ","), err)
		}
	}
	return err
}
