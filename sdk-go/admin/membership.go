package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// catchUpTimeout bounds one wait for a new replica to copy the log.
const catchUpTimeout = 24 * time.Hour

// AddReplica adds a running broker to a broker group, and returns once it has caught up and votes.
// An empty peerAddress means the one that the broker registered. It is safe to repeat.
func (c *Client) AddReplica(ctx context.Context, group, node, peerAddress string) error {
	listed, err := c.registered(ctx, group)
	if err = cmp.Or(names.Node.Check(node), err); err != nil {
		return err
	}
	if peerAddress == "" {
		replica, err := replicaOf(listed, node)
		if err != nil {
			return err
		}
		peerAddress = replica.PeerAddress
	}
	_, err = cluster.CallWith(ctx, c.cluster.Group(group), cluster.Policy{Hold: catchUpTimeout},
		c.cluster.Broker.AddReplica, &wire.ReplicaRequest{Node: node, PeerAddress: peerAddress})
	return err
}

// RemoveReplica takes a broker out of its group. The broker need not be running.
func (c *Client) RemoveReplica(ctx context.Context, group, node string) error {
	_, err := c.registered(ctx, group)
	if err = cmp.Or(names.Node.Check(node), err); err != nil {
		return err
	}
	_, err = cluster.Call(ctx, c.cluster.Group(group), c.cluster.Broker.RemoveReplica, &wire.ReplicaRequest{Node: node})
	return err
}

// TransferLeadership makes node the leader of its group. An empty node means the best follower.
func (c *Client) TransferLeadership(ctx context.Context, group, node string) error {
	if _, err := c.registered(ctx, group); err != nil {
		return err
	}
	// Without a node, a repeat would move the leadership on again.
	_, err := cluster.CallWith(ctx, c.cluster.Group(group), cluster.Policy{Once: node == ""},
		c.cluster.Broker.TransferLeadership, &wire.ReplicaRequest{Node: node})
	return err
}

// ForceRecover lets a replica vote although it may have lost the end of its log. It is for a group that
// waits for a replica which will never return. Acknowledged messages may be lost.
func (c *Client) ForceRecover(ctx context.Context, group, node string) error {
	listed, err := c.registered(ctx, group)
	if err != nil {
		return err
	}
	replica, err := replicaOf(listed, node)
	if err != nil {
		return err
	}
	// Its address may have passed to another broker, which must not get this call.
	if report := c.askReplicas(ctx, group, []*wire.Replica{replica}, true)[0]; report.Err != nil {
		return report.Err
	}
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	_, err = rpc.Call(ctx, replica.Address, c.cluster.Broker.ForceRecover, &wire.Empty{})
	return err
}

// registered returns what the NameServers know of a broker group, so that a mistyped name fails at once.
func (c *Client) registered(ctx context.Context, group string) (*wire.BrokerGroup, error) {
	if err := names.BrokerGroup.Check(group); err != nil {
		return nil, err
	}
	survey, err := c.cluster.Survey(ctx, false)
	if err != nil {
		return nil, err
	}
	groups := survey.Cluster.Groups
	if i := slices.IndexFunc(groups, func(g *wire.BrokerGroup) bool { return g.Name == group }); i >= 0 {
		return groups[i], nil
	}
	return nil, cluster.ErrUnregistered(group)
}

func replicaOf(group *wire.BrokerGroup, node string) (*wire.Replica, error) {
	if i := slices.IndexFunc(group.Replicas, func(r *wire.Replica) bool { return r.Node == node }); i >= 0 {
		return group.Replicas[i], nil
	}
	return nil, errcode.New(errcode.NoBroker, "no broker %q is registered in broker group %q; start it first", node, group.Name)
}
