package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// AdoptGroup subscribes a consumer group of another cluster to a topic here, from the earliest message, with
// the settings and filters that it has there. A subscription that exists is left as it is, and a group that is
// new here is paused if it is paused there.
//
// It fails with perigee.ErrGroupConflict if a group of that name exists here and is of another kind.
func (c *Client) AdoptGroup(ctx context.Context, topic string, group GroupDescription) error {
	return c.adopt(ctx, topic, group, nil)
}

// CarryGroup has target, the cluster that a topic migrates to, adopt a consumer group of this one. A group that began
// at a time after the seal, or at the latest message then, begins there at that time too.
func (c *Client) CarryGroup(ctx context.Context, topic Topic, group GroupDescription, target *Client) error {
	if topic.Successor == nil {
		return target.AdoptGroup(ctx, topic.Name, group)
	}
	route, ref, err := c.groupTopic(ctx, group.Name, topic.Name)
	if err != nil {
		return err
	}
	starts, sealed := make(map[string]int64), closedAt(topic).UnixMilli()
	for _, f := range group.Filters {
		if f.Topic != topic.Name {
			continue
		}
		replies, err := gather(route.Hosts(), func(g *cluster.Group) (*wire.GroupStarts, error) {
			return cluster.CallWith(ctx, g, describePolicy, c.cluster.Groups.GetGroupStarts, &wire.GroupStartsRequest{Group: ref, Reader: f.Reader})
		})
		var times []int64
		for _, reply := range replies {
			for _, s := range reply.Topics {
				if s.TopicID == topic.Generation && s.Start != nil {
					times = append(times, s.Start.Time)
				}
			}
		}
		// If in doubt it begins at the earliest, since a message too many is better than a loss.
		if err == nil && len(times) > 0 && slices.Min(times) > sealed {
			starts[f.Reader] = slices.Min(times)
		}
	}
	return target.adopt(ctx, topic.Name, group, starts)
}

// adopt is AdoptGroup. starts has, by reader, the time at which those begin that do not begin at the earliest message.
func (c *Client) adopt(ctx context.Context, topic string, group GroupDescription, starts map[string]int64) error {
	route, ref, err := c.groupTopic(ctx, group.Name, topic)
	if err != nil {
		return err
	}
	// Broker groups learn of subscriptions from each other, so all are asked before any is changed.
	hosts := route.Hosts()
	before, failures := inParallel(hosts, func(g *cluster.Group) (*wire.GroupDescription, error) {
		return cluster.Call(ctx, g, c.cluster.Groups.DescribeGroup, &wire.GroupRef{ClusterID: ref.ClusterID, Group: ref.Group, TopicID: &route.Topic.ID})
	})
	_, errs := inParallel(hosts, func(g *cluster.Group) (none struct{}, _ error) {
		i := slices.Index(hosts, g)
		here, err := before[i], failures[i]
		isNew := errors.Is(err, errcode.GroupNotFound)
		if isNew {
			here = &wire.GroupDescription{Ordered: group.Ordered, Broadcast: group.Broadcast, Allocation: wire.Allocation(group.Allocation)}
		} else if err != nil {
			return none, err
		}
		if here.Ordered != group.Ordered || here.Broadcast != group.Broadcast {
			return none, errcode.New(errcode.GroupConflict, "the new cluster has a consumer group %s that differs in being ordered or broadcast; delete one of the two", group.Name)
		}
		subscribed := make(map[string]bool) // by reader
		for _, s := range here.Subscriptions {
			if s.Topic == topic {
				subscribed[s.Reader] = true
			}
		}
		for _, f := range group.Filters {
			// A broadcast member of another protocol keeps its own offsets, and does not follow a migration.
			if f.Topic != topic || f.Reader != "" && group.Protocol != "" || subscribed[f.Reader] {
				continue
			}
			// A member that comes and goes without asking for a queue leaves just the subscription behind.
			member := &wire.MemberRef{ClusterID: ref.ClusterID, Group: group.Name, Instance: chance.ID()}
			join := &wire.JoinGroupRequest{
				Member: member, Name: cmp.Or(f.Reader, fmt.Sprintf("migration-%x", member.Instance)), OffsetsUser: &f.User,
				Ordered: here.Ordered, Broadcast: here.Broadcast, Allocation: here.Allocation,
				Topics: []*wire.MemberTopic{{TopicID: route.Topic.ID, Filter: &wire.Filter{Tags: f.Tags, SQL: f.Where}, FilterVersion: int32(f.Version), Start: &wire.Place{Time: starts[f.Reader]}}},
			}
			if group.Shared { // which can be subscribed without a member
				member.Instance, join.Name, join.OffsetsUser = 0, "", nil
				_, err = cluster.Call(ctx, g, c.cluster.Shared.JoinShared, &wire.JoinSharedRequest{Join: join})
			} else if _, err = cluster.Call(ctx, g, c.cluster.Groups.JoinGroup, join); err == nil {
				_, err = cluster.Call(ctx, g, c.cluster.Groups.LeaveGroup, member)
			}
			if err != nil {
				return none, err
			}
			subscribed[f.Reader] = true
		}
		if group.stored != nil && here.Settings == nil && len(subscribed) > 0 {
			// A conflict means that it has got settings meanwhile.
			_, err := cluster.Call(ctx, g, c.cluster.Shared.SetGroup, &wire.SetGroupRequest{Group: ref, Settings: group.stored})
			if err != nil && !errors.Is(err, errcode.ChangeConflict) {
				return none, err
			}
		}
		if isNew && group.Paused && len(subscribed) > 0 {
			_, err = cluster.Call(ctx, g, c.cluster.Groups.PauseGroup, &wire.PauseGroupRequest{Group: ref, Paused: true})
			return none, err
		}
		return none, nil
	})
	return cmp.Or(errs...)
}
