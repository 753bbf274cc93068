package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// This file has the steps of a migration. Package workflow of admin-console takes them in the right order.

// Identity is what the NameServers say of their cluster.
type Identity struct {
	ID   int32
	Name string
	// NameServers are those that this client knows, and ReportedTo those that the brokers are configured with.
	NameServers, ReportedTo []string
	Home                    string
	// BrokerGroups are those that are registered, by name.
	BrokerGroups []string
	// Active are those of them that take new queues.
	Active []string
	// Recorded are the broker groups that the catalog counts on or has retired, running or not, and Retired the
	// latter. Both are empty until the cluster is at feature version 2.
	Recorded, Retired []string
	// Finalized means that the catalog is at feature version 2 or later.
	Finalized bool
}

// Identity asks only the NameServers.
func (c *Client) Identity(ctx context.Context) (Identity, error) {
	survey, err := c.cluster.Survey(ctx, false)
	if err != nil {
		return Identity{}, err
	}
	info := survey.Cluster
	identity := Identity{ID: info.ID, Name: info.Name, NameServers: c.cluster.NameServers(), ReportedTo: slices.Clone(info.NameServers), Home: info.Home}
	for _, g := range info.Groups {
		identity.BrokerGroups = append(identity.BrokerGroups, g.Name)
	}
	identity.Active, identity.Finalized = routing.Active(info), feature.Reported(info.CatalogFeatureVersion) > feature.Released
	for _, record := range info.Records {
		if !routing.Forgotten(record) {
			identity.Recorded = append(identity.Recorded, record.Name)
		}
		if routing.Retired(record) {
			identity.Retired = append(identity.Retired, record.Name)
		}
	}
	return identity, nil
}

// Linked returns a client of the cluster at the other end of a migration. It is closed with c, and its own
// Close does nothing.
func (c *Client) Linked(ctx context.Context, link Link) (*Client, error) {
	other, err := c.cluster.Linked(ctx, link.wire())
	if err != nil {
		return nil, err
	}
	return &Client{cluster: other, shared: true}, nil
}

// ClusterOf returns a client of the cluster that has a topic now: this one, or the last of those that it has finished
// migrating to. Like a consumer, a client that has seen the migration finds it after the old cluster is switched off.
// The result is closed with c, and its own Close does nothing.
func (c *Client) ClusterOf(ctx context.Context, topic string) (*Client, error) {
	route, err := c.cluster.Present(ctx, topic)
	if err != nil {
		return nil, err
	}
	return &Client{cluster: route.Cluster, shared: true}, nil
}

// ProposeMigration records that a topic is to migrate to a cluster, with queues queues there (by default as
// many as here). Clients notice nothing yet. Proposing the same again is no error.
func (c *Client) ProposeMigration(ctx context.Context, topic Topic, to Link, queues int) (Topic, error) {
	if int(int32(queues)) != queues {
		return Topic{}, errcode.New(errcode.InvalidArgument, "a topic cannot have %d queues", queues)
	}
	to.Generation = 0
	return callHome(ctx, c, c.cluster.Broker.ChangeLayout, &wire.ChangeLayoutRequest{
		Name: topic.Name, ID: topic.Generation, Kind: wire.ChangeKind_Migrate, Queues: int32(queues), Successor: to.wire(),
	})
}

// SealMigration carries out a proposed migration: it closes the topic's queues for good, and sends the
// clients to successor, a topic that was created with an Origin. It is safe to repeat.
func (c *Client) SealMigration(ctx context.Context, topic Topic, successor Link) (Topic, error) {
	if successor.Generation == 0 {
		return Topic{}, errcode.New(errcode.InvalidArgument, "the successor of topic %q has no generation; create it first", topic.Name)
	}
	return callHome(ctx, c, c.cluster.Broker.ChangeLayout, &wire.ChangeLayoutRequest{
		Name: topic.Name, ID: topic.Generation, Kind: wire.ChangeKind_Migrate, Successor: successor.wire(),
		Token: tokenOf(fmt.Sprint(successor.ClusterID, successor.Generation, successor.Epoch)),
	})
}

// MarkMigration adds other's Released, Abandoned, Discard and Finished to this cluster's end of a topic's migration
// with the cluster other.ClusterID. None can be taken back, and nothing checks what is left: package workflow does.
//
// In a cluster whose upgrade is not finalized, Discard finalizes it or fails with ErrUpgradeNeeded.
func (c *Client) MarkMigration(ctx context.Context, topic Topic, other Link) (Topic, error) {
	return callHome(ctx, c, c.cluster.Broker.MarkMigration, &wire.MarkMigrationRequest{
		Name: topic.Name, ID: topic.Generation, OtherClusterID: other.ClusterID, Released: other.Released, Finished: other.Finished,
		Abandoned: other.Abandoned, Discard: &other.Discard,
	})
}

// DeleteGeneration is DeleteTopic for that very topic, and never a later one of its name. One that is
// already gone is no error.
func (c *Client) DeleteGeneration(ctx context.Context, topic Topic) error {
	_, err := cluster.CallHome(ctx, c.cluster, c.cluster.Broker.DeleteTopic, &wire.DeleteTopicRequest{Name: topic.Name, ID: topic.Generation})
	if errors.Is(err, errcode.TopicNotFound) {
		return nil
	}
	return err
}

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
