package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// Leftover counts the messages that a topic would leave behind on some broker groups, as their brokers judge them.
// Each counts once, in the first field that fits it.
type Leftover struct {
	// Unfinished are those that a consumer group has yet to finish, with its retries that are due.
	Unfinished int64
	// Unread lie before where every consumer group began, or the topic has no group.
	Unread int64
	// Forever are finished, but the topic keeps them for ever.
	Forever  int64
	Finished int64
	// Groups are the consumer groups that have some of Unfinished, by name.
	Groups []string
	// KeptForever is set if the topic's retention is Forever, or the brokers' default is.
	KeptForever bool
	// Unknown is set while a broker group that holds messages may not have heard of every consumer group.
	Unknown bool
}

// wanted reports whether an operator must agree before the messages are dropped.
func (l Leftover) wanted() bool { return l.Unfinished+l.Unread+l.Forever > 0 || l.Unknown }

func (l *Leftover) add(usage *wire.TopicUsage) {
	messages := func(a *wire.Amount) int64 { return cmp.Or(a, &wire.Amount{}).Messages }
	h := cmp.Or(usage.Holdings, &wire.Holdings{})
	l.Unfinished, l.Unread = l.Unfinished+messages(h.Unfinished), l.Unread+messages(h.Unread)
	l.Forever, l.Finished = l.Forever+messages(h.Forever), l.Finished+messages(h.Finished)
	l.KeptForever, l.Unknown = l.KeptForever || usage.Forever, l.Unknown || usage.Unknown && messages(usage.Stored) > 0
	for _, holder := range usage.Holders {
		l.Groups = append(l.Groups, holder.Group)
	}
	slices.Sort(l.Groups)
	l.Groups = slices.Compact(l.Groups)
}

// Leftover asks some of a topic's broker groups. After an error it has the share of those that answered. Brokers of
// the first release cannot answer, which is ErrUpgradeNeeded.
func (c *Client) Leftover(ctx context.Context, topic Topic, groups []string) (Leftover, error) {
	route, err := c.routeOf(ctx, topic)
	if err != nil {
		return Leftover{}, err
	}
	all, err := c.leftovers(ctx, groups, wire.DescribeStorageRequest{ClusterID: route.ClusterID, TopicIds: []int64{topic.Generation}, TopicVersion: route.Topic.Version})
	return all[topic.Generation], err
}

// Leftovers is Leftover for the whole cluster, by each topic's Generation. It fails if a broker group that holds
// queues, or takes new ones, does not answer.
func (c *Client) Leftovers(ctx context.Context) (map[int64]Leftover, error) {
	s, err := c.groupService(ctx)
	if err != nil {
		return nil, err
	}
	var groups []string
	for _, g := range s.hosts {
		groups = append(groups, g.Name)
	}
	return c.leftovers(ctx, groups, wire.DescribeStorageRequest{ClusterID: s.clusterID})
}

func (c *Client) leftovers(ctx context.Context, groups []string, request wire.DescribeStorageRequest) (map[int64]Leftover, error) {
	shares, errs := inParallel(groups, func(group string) ([]*wire.TopicUsage, error) {
		usages, _, err := c.describeStorage(ctx, group, describePolicy, request)
		if err != nil {
			err = fmt.Errorf("broker group %s: %w", group, err)
		}
		return usages, err
	})
	all := make(map[int64]Leftover)
	for _, usage := range slices.Concat(shares...) {
		left := all[usage.TopicID]
		left.add(usage)
		all[usage.TopicID] = left
	}
	// A group that is down must not pass for one that is merely old.
	silent := slices.DeleteFunc(slices.Clone(errs), func(err error) bool { return errors.Is(err, ErrUpgradeNeeded) })
	return all, cmp.Or(errors.Join(silent...), cmp.Or(errs...))
}

// routeOf returns the present route of that very topic.
func (c *Client) routeOf(ctx context.Context, topic Topic) (*cluster.Route, error) {
	route, err := c.cluster.FreshTopic(ctx, topic.Name)
	if err == nil && route.Topic.ID != topic.Generation {
		return nil, cluster.ErrDeleted(topic.Name)
	}
	return route, err
}
