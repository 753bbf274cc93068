package cluster

import (
	"context"
	"maps"
	"slices"

	"github.com/perigeemq/perigee/proto/wire"
)

// Relatives returns c, and then every cluster that it has met through a migration.
func (c *Cluster) Relatives() []*Cluster {
	all := []*Cluster{c}
	for i := 0; i < len(all); i++ {
		all[i].mu.Lock()
		all = slices.AppendSeq(all, maps.Values(all[i].successors))
		all[i].mu.Unlock()
	}
	return all
}

// Explore reads c's whole catalog, and adds to its Relatives the clusters that topics have migrated to, or are
// still migrating from. It passes over those in known.
func (c *Cluster) Explore(ctx context.Context, known func(clusterID int32) bool) error {
	survey, err := c.Survey(ctx, true)
	if err != nil {
		return err
	}
	for _, topic := range survey.Topics {
		for _, link := range []*wire.TopicLink{topic.Successor, topic.Origin} {
			if link == nil || link == topic.Origin && link.Finished || known(link.ClusterID) {
				continue
			}
			if _, err := c.linked(link); err != nil {
				return err
			}
		}
	}
	return nil
}

// KnownID returns the cluster's id without a call, or zero.
func (c *Cluster) KnownID() int32 {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.info != nil {
		return c.info.ID
	}
	return c.pinned
}
