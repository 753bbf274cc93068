package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
)

// A migration leaves a consumer group on two clusters. This file takes a change of the whole group to the other one.

// fewTopics is how many topics are looked up one by one. For more, the list of all is cheaper.
const fewTopics = 16

// otherCluster is one that a migration has linked with this one.
type otherCluster struct {
	Link
	// needed means that the group's consumers may read there. Any other may have been switched off, or lack the group.
	needed bool
}

// groupAction changes a consumer group on one cluster, and reports whether any of it was changed.
type groupAction func(context.Context, *Client) (reached bool, err error)

// onOtherClusters acts on each cluster that the group's topics lead to, also by way of another.
func (c *Client) onOtherClusters(ctx context.Context, group string, act groupAction) (reached bool, err error) {
	info, err := c.cluster.Info(ctx)
	if err != nil {
		return false, err
	}
	return c.actBeyond(ctx, group, act, []int32{info.ID})
}

// actBeyond acts on the clusters that are linked with this one and are not in seen, and then on those beyond them.
func (c *Client) actBeyond(ctx context.Context, group string, act groupAction, seen []int32) (reached bool, err error) {
	others, err := c.otherClustersOf(ctx, group)
	others = slices.DeleteFunc(others, func(o otherCluster) bool { return slices.Contains(seen, o.ClusterID) })
	seen = slices.Clone(seen)
	for _, o := range others {
		seen = append(seen, o.ClusterID)
	}
	all, errs := inParallel(others, func(o otherCluster) (bool, error) {
		reached, err := c.actOn(ctx, o, group, act, seen)
		if err == nil || !o.needed && !reached {
			return reached, nil
		}
		return reached, fmt.Errorf("the cluster at %s: %w", strings.Join(o.NameServers, ","), err)
	})
	return slices.Contains(all, true), errors.Join(append(errs, err)...)
}

func (c *Client) actOn(ctx context.Context, o otherCluster, group string, act groupAction, seen []int32) (reached bool, err error) {
	other, err := c.visit(ctx, o)
	if err != nil {
		return false, err
	}
	defer other.Close()
	if reached, err = act(ctx, other); errors.Is(err, errcode.GroupNotFound) {
		err = nil
	}
	further, failure := other.actBeyond(ctx, group, act, seen)
	return reached || further, errors.Join(err, failure)
}

// visit returns a client of another cluster. If the group does not need that one, the wait for it is short, and the
// connection is not kept.
func (c *Client) visit(ctx context.Context, o otherCluster) (*Client, error) {
	if o.needed {
		return c.Linked(ctx, o.Link)
	}
	ctx, cancel := context.WithTimeout(ctx, describePolicy.Patience)
	defer cancel()
	other, err := c.cluster.Visit(ctx, o.wire())
	return &Client{cluster: other}, err
}

// otherClustersOf returns the clusters that a group's topics migrate to or from. A group that began after a migration
// reads nothing here. For such a group it returns the clusters that any topic has migrated to.
func (c *Client) otherClustersOf(ctx context.Context, group string) (others []otherCluster, _ error) {
	d, err := c.DescribeGroup(ctx, group)
	read, unsure := d.Topics(), d.Incomplete != nil || err != nil && !errors.Is(err, errcode.GroupNotFound)
	topics, err := c.lookUpTopics(ctx, read, unsure || len(read) == 0)
	note := func(link *Link, needed bool) {
		if i := slices.IndexFunc(others, func(o otherCluster) bool { return o.ClusterID == link.ClusterID }); i >= 0 {
			others[i].needed = others[i].needed || needed
		} else {
			others = append(others, otherCluster{*link, needed})
		}
	}
	for _, t := range topics {
		_, reads := slices.BinarySearch(read, t.Name)
		if next := cmp.Or(t.Successor, cmp.Or(t.Change, &Change{}).To); next != nil {
			note(next, reads)
		}
		if t.Origin != nil && reads {
			note(t.Origin, !t.Origin.Finished)
		}
	}
	return others, err
}

// lookUpTopics returns those that are named, which are sorted, or else all. It leaves out what the user may not see.
func (c *Client) lookUpTopics(ctx context.Context, named []string, all bool) (topics []Topic, err error) {
	if all || len(named) > fewTopics {
		if topics, err = c.Topics(ctx); !errors.Is(err, errcode.Forbidden) {
			return slices.DeleteFunc(topics, func(t Topic) bool {
				_, found := slices.BinarySearch(named, t.Name)
				return !found && !all
			}), err
		}
	}
	for _, name := range named {
		switch topic, err := c.Topic(ctx, name); {
		case err == nil:
			topics = append(topics, topic)
		case !errors.Is(err, errcode.TopicNotFound) && !errors.Is(err, errcode.Forbidden):
			return topics, err
		}
	}
	return topics, nil
}

// Topics returns those that the group has offsets for, by name.
func (d *GroupDescription) Topics() (topics []string) {
	for _, f := range d.Filters {
		topics = append(topics, f.Topic)
	}
	return slices.Compact(topics)
}
