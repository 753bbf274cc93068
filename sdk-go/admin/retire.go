package admin

import (
	"context"
	"slices"

	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// MarkRetired records that a broker group is retired, and returns how many topics still have a queue on it.
// From then on it gets no new queue, and cannot become the home. Nothing is moved: package workflow of
// admin-console does that. It is safe to repeat.
//
// In a cluster whose upgrade is not finalized this finalizes it, or fails with ErrUpgradeNeeded.
func (c *Client) MarkRetired(ctx context.Context, group string) (topics int, err error) {
	reply, err := c.setGroupState(ctx, wire.GroupState_Retired, group)
	if err != nil {
		return 0, err
	}
	return int(reply.Topics), nil
}

// CancelRetirement lets a retired broker group get new queues again. What has moved away stays moved.
func (c *Client) CancelRetirement(ctx context.Context, group string) error {
	_, err := c.setGroupState(ctx, wire.GroupState_Active, group)
	return err
}

func (c *Client) setGroupState(ctx context.Context, state wire.GroupState, groups ...string) (*wire.SetGroupStateResponse, error) {
	for _, group := range groups {
		if err := names.BrokerGroup.Check(group); err != nil {
			return nil, err
		}
	}
	reply, err := cluster.CallHome(ctx, c.cluster, c.cluster.Broker.SetGroupState, &wire.SetGroupStateRequest{Groups: groups, State: state})
	return reply, c.nameOutdated(ctx, err, feature.GroupIDs)
}

// Shipments returns the broker groups that have sent timers, transactions, retries or dead letters to a group, and wait
// for its answer. The group itself is among them while it waits for another's. Shipments also returns the broker groups
// of which no broker answered, retired ones included.
func (c *Client) Shipments(ctx context.Context, group string) (senders, silent []string, err error) {
	survey, err := c.cluster.Survey(ctx, false)
	if err != nil {
		return nil, nil, err
	}
	groups, to := survey.Cluster.Groups, wire.GroupAddress{ClusterID: survey.Cluster.ID, Group: group}
	statuses, _ := inParallel(groups, func(g *wire.BrokerGroup) (*wire.BrokerStatus, error) {
		return bestInformed(c.askReplicas(ctx, g.Name, g.Replicas, true)), nil
	})
	for i, g := range groups {
		if statuses[i] == nil {
			silent = append(silent, g.Name)
		} else if slices.ContainsFunc(statuses[i].ShippingTo, func(a *wire.GroupAddress) bool { return *a == to || g.Name == group }) {
			senders = append(senders, g.Name)
		}
	}
	for _, record := range survey.Cluster.Records {
		if !routing.Forgotten(record) && !slices.ContainsFunc(groups, func(g *wire.BrokerGroup) bool { return g.Name == record.Name }) {
			silent = append(silent, record.Name)
		}
	}
	return senders, silent, ctx.Err()
}
