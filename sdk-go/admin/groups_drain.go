package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// Drain is what a consumer group has left of a topic from before its last expansion or move.
type Drain struct {
	Group string
	// Ordered groups get the new queues only once they are Done. The others never wait.
	Ordered bool
	// Members counts those that are running and read the topic.
	Members int
	// Remaining counts the retained messages before the fences that it has yet to finish. In a broadcast
	// group it is the sum over the members.
	Remaining int64
	// Done means that it has committed up to every fence, or is Forced. If retention took what it had left,
	// Remaining is zero, and a member has yet to run and be told of the gap.
	Done bool
	// Forced means that ReleaseGroup has opened the new queues to it.
	Forced bool
}

// DrainList is the consumer groups of a topic.
type DrainList struct {
	// Groups are in order of name.
	Groups []Drain
	// Incomplete is set if some broker group did not answer. Then more may be left, and no group is Done.
	Incomplete error
}

// Drains returns what each consumer group of a topic has left before its fences. It is no error if some
// broker groups are down.
func (c *Client) Drains(ctx context.Context, topic string) (DrainList, error) {
	route, err := c.cluster.FreshTopic(ctx, topic)
	if err != nil {
		return DrainList{}, err
	}
	request := &wire.DescribeDrainRequest{ClusterID: route.ClusterID, TopicID: route.Topic.ID, Epoch: route.Topic.Layout.Epoch}
	shares, err := gather(route.Hosts(), func(g *cluster.Group) (*wire.DescribeDrainResponse, error) {
		return cluster.CallWith(ctx, g, describePolicy, c.cluster.Groups.DescribeDrain, request)
	})
	if len(shares) == 0 {
		return DrainList{}, err
	}
	return DrainList{Groups: mergeDrains(shares, err == nil), Incomplete: err}, nil
}

func mergeDrains(shares []*wire.DescribeDrainResponse, complete bool) []Drain {
	type reader struct{ group, name string }
	readers := make(map[reader][]*wire.Drain) // by share; nil where it is not listed
	for i, share := range shares {
		for _, d := range share.Readers {
			key := reader{d.Group, d.Reader}
			if readers[key] == nil {
				readers[key] = make([]*wire.Drain, len(shares))
			}
			readers[key][i] = d
		}
	}
	groups := make(map[string]Drain)
	for key, parts := range readers {
		g, known := groups[key.group]
		if !known {
			g = Drain{Group: key.group, Done: complete, Forced: complete}
		}
		members, drained, forced := 0, true, true
		for i, part := range parts {
			part = cmp.Or(part, shares[i].Absent, &wire.Drain{})
			g.Ordered, g.Remaining = g.Ordered || part.Ordered, g.Remaining+part.Remaining
			members, drained, forced = max(members, int(part.Members)), drained && part.Drained, forced && part.Forced
		}
		g.Members, g.Done, g.Forced = g.Members+members, g.Done && (drained || forced), g.Forced && forced
		groups[key.group] = g
	}
	return slices.SortedFunc(maps.Values(groups), func(a, b Drain) int { return cmp.Compare(a.Group, b.Group) })
}

// ReleaseGroup opens a topic's present queues to an ordered group, whatever it has left in the older ones.
// It still gets all that, but the messages of a key may come out of order. A seek takes the release back.
// This does not release a group from a migration: MarkMigration does.
func (c *Client) ReleaseGroup(ctx context.Context, group, topic string) error {
	route, ref, err := c.groupTopic(ctx, group, topic)
	if err != nil {
		return err
	}
	request := &wire.ReleaseGroupRequest{Group: ref, TopicID: route.Topic.ID, Epoch: route.Topic.Layout.Epoch}
	release := func() error {
		_, errs := inParallel(route.Hosts(), func(g *cluster.Group) (*wire.Empty, error) {
			return cluster.Call(ctx, g, c.cluster.Groups.ReleaseGroup, request)
		})
		return cmp.Or(errs...)
	}
	if err = release(); errors.Is(err, errcode.GroupNotFound) {
		if err = c.SpreadGroup(ctx, group, topic); err == nil {
			err = release()
		}
	}
	return err
}

// SpreadGroup subscribes a consumer group to a topic that it reads on the broker groups that the topic has
// gained while no member was running, from the start of their queues. Brokers of feature version 2 do that by
// themselves within moments, and the call then only makes sure of it.
func (c *Client) SpreadGroup(ctx context.Context, group, topic string) error {
	route, _, err := c.groupTopic(ctx, group, topic)
	if err != nil {
		return err
	}
	s, err := c.groupService(ctx)
	if err != nil {
		return err
	}
	d, err := s.describe(ctx, group, &route.Topic.ID)
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(d.Filters, func(f GroupFilter) bool { return f.Topic == topic }) {
		return cmp.Or(d.Incomplete, errNotRead(group, topic))
	}
	if err := c.AdoptGroup(ctx, topic, d); err != nil {
		return fmt.Errorf("subscribe group %s on the topic's new broker groups: %w", group, err)
	}
	return nil
}
