package admin

import (
	"context"
	"slices"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// Redeliver delivers a stored message once more to one consumer group that reads its topic. It arrives as a
// retry does: as attempt 2, outside its key's order, and whatever the group's filter says. A broadcast group
// has no retries, and is refused with perigee.ErrGroupConflict.
func (c *Client) Redeliver(ctx context.Context, group, topic string, id perigee.MessageID) error {
	route, ref, err := c.groupTopic(ctx, group, topic)
	if err != nil {
		return err
	}
	found, err := c.FindByID(ctx, topic, id)
	if err != nil {
		return err
	}
	if len(found.Messages) == 0 || route.HostOf(int32(found.Messages[0].Queue)) == nil {
		return errNotRetained(topic, id)
	}
	m := found.Messages[0]
	host := route.HostOf(int32(m.Queue))
	d, err := cluster.Call(ctx, host, c.cluster.Groups.DescribeGroup, ref)
	switch {
	case err != nil:
		return err
	case d.Broadcast:
		return errcode.New(errcode.GroupConflict, "%s is a broadcast group, which takes no single message again; seek it instead", group)
	case !slices.ContainsFunc(d.Subscriptions, func(s *wire.GroupSubscription) bool { return s.Topic == topic }):
		return errcode.New(errcode.GroupNotFound, "group %s does not read topic %q", group, topic)
	}
	reply, err := cluster.Call(ctx, host, c.cluster.Schedule.HandBack, &wire.HandBackRequest{
		ClusterID: route.ClusterID, Group: group, Token: chance.ID(), Operator: true,
		Messages: []*wire.FailedMessage{{TopicID: route.Topic.ID, Queue: int32(m.Queue), Offset: m.Offset, Epoch: int64(id.Epoch)}},
	})
	if err == nil && len(reply.Failures) > 0 {
		return errcode.From(reply.Failures[0].Failure)
	}
	return err
}
