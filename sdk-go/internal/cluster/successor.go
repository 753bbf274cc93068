package cluster

import (
	"context"
	"fmt"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// Successor returns the cluster that a topic has migrated to, once its NameServers have answered. There is
// one for each cluster id. It is closed with c, and works on when c's servers are gone.
//
// The topic has the same name there, and is the successor only if its id is topic.Successor.TopicID.
func (c *Cluster) Successor(ctx context.Context, topic *wire.Topic) (*Cluster, error) {
	if topic.Successor == nil {
		return nil, errcode.New(errcode.InvalidArgument, "topic %q has not migrated to another cluster", topic.Name)
	}
	next, err := c.Linked(ctx, topic.Successor)
	if err != nil {
		return nil, fmt.Errorf("topic %q has migrated to the cluster at %s: %w", topic.Name, strings.Join(topic.Successor.NameServers, ","), err)
	}
	return next, nil
}

// Linked is Successor for either end of a migration.
func (c *Cluster) Linked(ctx context.Context, link *wire.TopicLink) (*Cluster, error) {
	next, err := c.linked(link)
	if err != nil {
		return nil, err
	}
	if _, err := next.Info(ctx); err != nil {
		return nil, err
	}
	return next, nil
}

func (c *Cluster) linked(link *wire.TopicLink) (*Cluster, error) {
	c.mu.Lock()
	next := c.successors[link.ClusterID]
	c.mu.Unlock()
	if next != nil {
		next.addNameServers(link.NameServers)
		return next, nil
	}
	next, err := newCluster(Config{NameServers: link.NameServers, Logger: c.Logger})
	if err != nil {
		return nil, err
	}
	next.parent, next.pinned = c, link.ClusterID
	next.start()

	c.mu.Lock()
	first := c.successors[link.ClusterID]
	if first == nil && c.spawn(func() { <-c.life.Done(); next.Close() }) {
		if c.successors == nil {
			c.successors = make(map[int32]*Cluster)
		}
		first, c.successors[link.ClusterID] = next, next
	}
	c.mu.Unlock()
	if first != next {
		next.Close()
	}
	if first == nil {
		return nil, ErrClosed
	}
	return first, nil
}

// addNameServers is for a later migration to the same cluster, which may name other addresses.
func (c *Cluster) addNameServers(addresses []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.learnNameServers(addresses)
}
