package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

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
