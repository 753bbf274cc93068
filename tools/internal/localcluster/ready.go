package localcluster

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	brokerstub "github.com/perigeemq/perigee/proto/wire/broker"
	nameserverstub "github.com/perigeemq/perigee/proto/wire/nameserver"
)

const pollInterval = 5 * time.Millisecond

// prober asks the cluster's servers about their state.
type prober struct {
	nameServer nameserverstub.Client
	broker     brokerstub.Client
}

// waitFor calls check until it finds no fault. It fails with the last fault when ctx ends.
func (c *Cluster) waitFor(ctx context.Context, check func(prober) error) error {
	pool := rpc.NewPool(rpc.ClientConfig{})
	defer pool.Close()
	p := prober{nameserverstub.MustNewClient("nameserver", pool.Options()...), brokerstub.MustNewClient("broker", pool.Options()...)}
	var fault error
	for {
		err := check(p)
		if err == nil {
			return nil
		}
		if fault == nil || ctx.Err() == nil {
			fault = err
		}
		select {
		case <-time.After(pollInterval):
		case err := <-c.failed:
			return err
		case <-ctx.Done():
			return fmt.Errorf("the cluster is not ready (%w): %w", ctx.Err(), fault)
		}
	}
}

// WaitReady waits until every group has a leader, and the NameServer knows them, every running broker and
// the newest catalog.
func (c *Cluster) WaitReady(ctx context.Context) error {
	return c.waitFor(ctx, func(p prober) error {
		route, err := rpc.Call(ctx, c.address, p.nameServer.Route, &wire.RouteRequest{})
		if err != nil {
			return err
		}
		for _, node := range c.nodes {
			if err := c.checkNode(ctx, p, node, route.Cluster); err != nil {
				return err
			}
		}
		return nil
	})
}

func (c *Cluster) checkNode(ctx context.Context, p prober, node *Node, published *wire.Cluster) error {
	at := slices.IndexFunc(published.Groups, func(g *wire.BrokerGroup) bool { return g.Name == node.Group() })
	if at < 0 || published.Groups[at].Leader == "" {
		return fmt.Errorf("group %s has no leader", node.Group())
	}
	group := published.Groups[at]
	if node.isRunning() && !slices.ContainsFunc(group.Replicas, func(r *wire.Replica) bool { return r.Node == node.Name() }) {
		return fmt.Errorf("broker %s/%s has not registered", node.Group(), node.Name())
	}
	if group.Leader != node.Name() {
		return nil
	}
	status, err := p.leading(ctx, node)
	if err != nil {
		return err
	}
	if status.CatalogVersion != published.CatalogVersion {
		return fmt.Errorf("group %s has version %d of the catalog, and the NameServer %d", node.Group(), status.CatalogVersion, published.CatalogVersion)
	}
	// A test that stops the leader next must leave a majority that can elect another.
	for _, peer := range c.Nodes(node.Group()) {
		if peer == node || !peer.isRunning() {
			continue
		}
		status, err := rpc.Call(ctx, peer.Addr(), p.broker.Status, &wire.Empty{})
		if err != nil {
			return err
		}
		if status.Leader != node.Name() || status.Role == "recovering" {
			return fmt.Errorf("broker %s/%s is %s, and does not follow %s yet", peer.Group(), peer.Name(), status.Role, node.Name())
		}
	}
	return nil
}

// leading returns the status of a node that leads and serves. A full disk is no reason to wait.
func (p prober) leading(ctx context.Context, node *Node) (*wire.BrokerStatus, error) {
	status, err := rpc.Call(ctx, node.Addr(), p.broker.Status, &wire.Empty{})
	if err == nil && status.Refusal != nil && (status.Role != "leader" || status.Refusal.Code != wire.Code_DiskFull) {
		err = errcode.From(status.Refusal)
	}
	return status, node.describe(err)
}

// Leader waits until a broker leads the group and serves, and returns it.
func (c *Cluster) Leader(ctx context.Context, group string) (leader *Node, err error) {
	nodes := c.Nodes(group)
	if group == "" || len(nodes) == 0 {
		return nil, fmt.Errorf("the cluster has no group %q; groups are named a, b, c and so on", group)
	}
	err = c.waitFor(ctx, func(p prober) error {
		for _, node := range nodes {
			if _, err := p.leading(ctx, node); err == nil {
				leader = node
				return nil
			}
		}
		return fmt.Errorf("group %s has no leader", group)
	})
	return leader, err
}

// WaitTopic waits until the NameServer has the route of a topic.
func (c *Cluster) WaitTopic(ctx context.Context, topic string) error {
	return c.waitFor(ctx, func(p prober) error {
		route, err := rpc.Call(ctx, c.address, p.nameServer.Route, &wire.RouteRequest{Topics: []string{topic}})
		if err == nil && len(route.Topics) == 0 {
			err = fmt.Errorf("the NameServer has not heard of topic %q", topic)
		}
		return err
	})
}
