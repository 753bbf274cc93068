package admin

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// This file drops a topic's old queues, and records for later readers what was given up with them.

// maxBacklogEntries bounds the readers, and their ranges, that one discard names. Any other is told of all of it.
const maxBacklogEntries = 1024

// DropQueues drops from a topic's layout the retired queues on one broker group, which must have no open one. Unless
// all that they hold is finished and nothing is parked beside them, it fails with perigee.ErrChangeConflict. The broker
// group checks that and empties the queues in one step, so a consumer group that has just joined or sought loses nothing.
func (c *Client) DropQueues(ctx context.Context, topic Topic, group string) (Topic, error) {
	if err := names.BrokerGroup.Check(group); err != nil {
		return Topic{}, err
	}
	route, err := c.routeOf(ctx, topic)
	if err != nil {
		return Topic{}, err
	}
	switch topic = topicFrom(route.Topic); {
	case !slices.Contains(topic.Hosts(), group):
		return topic, nil
	case slices.ContainsFunc(topic.Queues, func(q Queue) bool { return q.Group == group }):
		return Topic{}, errcode.New(errcode.ChangeConflict, "topic %s has open queues on broker group %s; move it first", topic.Name, group)
	}
	purge := &wire.PurgeRequest{ClusterID: route.ClusterID, TopicID: topic.Generation, OnlyFinished: true, TopicVersion: route.Topic.Version}
	if _, err := cluster.Call(ctx, c.cluster.Group(group), c.cluster.Storage.Purge, purge); err != nil {
		return Topic{}, err
	}
	// Nothing more can fail and be parked now. A parked retry may yet enter a lane, so the lanes are counted last.
	parked, err := c.CountParked(ctx, topic, []string{group})
	if err != nil {
		return Topic{}, err
	}
	left, err := c.Leftover(ctx, topic, []string{group})
	if err != nil {
		return Topic{}, err
	}
	if parked[0].Total() > 0 || left.wanted() {
		return Topic{}, errcode.New(errcode.ChangeConflict, "broker group %s still has timers, transactions, retries or dead letters of topic %s", group, topic.Name)
	}
	return callHome(ctx, c, c.cluster.Broker.ForgetQueues, &wire.ForgetQueuesRequest{Name: topic.Name, ID: topic.Generation, Group: group})
}

// ForgetQueues drops from a topic's layout the retired queues on one broker group, whatever they hold. If that is
// wanted, or the broker group does not say, whoever reads the topic afterwards is told of the gap.
func (c *Client) ForgetQueues(ctx context.Context, topic Topic, group string) (Topic, error) {
	if err := names.BrokerGroup.Check(group); err != nil {
		return Topic{}, err
	}
	request := &wire.ForgetQueuesRequest{Name: topic.Name, ID: topic.Generation, Group: group}
	if left, err := c.Leftover(ctx, topic, []string{group}); err != nil || left.wanted() {
		d, err := c.DescribeTopic(ctx, topic.Name)
		if err != nil {
			return Topic{}, err
		}
		lost := slices.DeleteFunc(d.RetiredRanges, func(q QueueRange) bool { return q.Group != group })
		if request.Discarded, err = c.discardOf(ctx, d.Topic, lost, d.Ranges); err != nil {
			return Topic{}, err
		}
	}
	return callHome(ctx, c, c.cluster.Broker.ForgetQueues, request)
}

// FinishAtLoss marks a migration finished on target, the new cluster, although the topic leaves wanted messages
// behind here. Whoever reads it there afterwards is told of the gap. MarkMigration then finishes this end.
func (c *Client) FinishAtLoss(ctx context.Context, topic Topic, target *Client) error {
	if topic.Successor == nil {
		return errcode.New(errcode.ChangeConflict, "topic %s has not migrated away", topic.Name)
	}
	route, err := c.routeOf(ctx, topic)
	if err != nil {
		return err
	}
	here, err := c.DescribeTopic(ctx, topic.Name)
	if err != nil {
		return err
	}
	there, err := target.DescribeTopic(ctx, topic.Name)
	if err != nil {
		return err
	}
	request := &wire.MarkMigrationRequest{Name: topic.Name, ID: topic.Successor.Generation, OtherClusterID: route.ClusterID, Finished: true}
	if request.Discarded, err = c.discardOf(ctx, here.Topic, slices.Concat(here.RetiredRanges, here.Ranges), there.Ranges); err != nil {
		return err
	}
	_, err = callHome(ctx, target, target.cluster.Broker.MarkMigration, request)
	return err
}

// discardOf describes the loss of some closed queues of a topic, placed at the end of one of the open ones. It is nil
// if they hold nothing.
func (c *Client) discardOf(ctx context.Context, topic Topic, lost, open []QueueRange) (*wire.Discard, error) {
	fences := make(map[int]int64)
	for _, f := range topic.Fences {
		fences[f.Queue] = max(fences[f.Queue], f.Offset)
	}
	d := &wire.Discard{Before: closedAt(topic).UnixMilli()}
	for _, q := range lost {
		if end := max(q.End, fences[q.ID]); q.Start < end { // a broker group that is down has only its fences
			d.Ranges = append(d.Ranges, &wire.DiscardedRange{Queue: int32(q.ID), First: q.Start, End: end})
		}
	}
	if len(d.Ranges) == 0 {
		return nil, nil
	}
	if err := placeAtEnd(d, open); err != nil {
		return nil, err
	}
	groups, _ := c.DescribeReaders(ctx, topic.Name) // a group that is missing is told of all the ranges
	d.Backlogs = backlogsOf(topic.Name, groups, d.Ranges)
	return d, ctx.Err()
}

// placeAtEnd ties a discard to the end of an open queue: the first whose broker group has answered.
func placeAtEnd(d *wire.Discard, open []QueueRange) error {
	i := slices.IndexFunc(open, func(q QueueRange) bool { return q.Err == nil })
	if i < 0 {
		return open[0].Err
	}
	d.Queue, d.Offset = int32(open[i].ID), open[i].End
	return nil
}

// lossOfOrigin describes the loss of the cluster that a topic is migrating from. A group with a done flag has lost nothing.
func (c *Client) lossOfOrigin(ctx context.Context, topic Topic) (*wire.Discard, error) {
	here, err := c.DescribeTopic(ctx, topic.Name)
	if err != nil {
		return nil, err
	}
	d := &wire.Discard{Before: topic.Created.UnixMilli(), Ranges: []*wire.DiscardedRange{{Queue: routing.LostCluster}}}
	if placeAtEnd(d, here.Ranges) != nil { // their ends are unknown, so the start of one has to do
		d.Queue = int32(here.Ranges[0].ID)
	}
	for _, group := range topic.Origin.Released {
		d.Backlogs = append(d.Backlogs, &wire.DiscardedBacklog{Group: group})
	}
	d.Backlogs = fitted(d.Backlogs)
	return d, nil
}

// CarryDiscards gives target, the cluster that a topic has migrated to, the record of what was given up of the topic
// earlier, for the readers that have not been told here. It is safe to repeat.
func (c *Client) CarryDiscards(ctx context.Context, topic Topic, target *Client) error {
	route, err := c.routeOf(ctx, topic)
	if err != nil || len(route.Topic.Discards) == 0 {
		return err
	}
	if route.Topic.Successor == nil {
		return errcode.New(errcode.ChangeConflict, "topic %s has not migrated away", topic.Name)
	}
	here, err := c.DescribeTopic(ctx, topic.Name)
	if err != nil {
		return err
	}
	there, err := target.DescribeTopic(ctx, topic.Name)
	if err != nil {
		return err
	}
	groups, _ := c.DescribeReaders(ctx, topic.Name) // a group that is missing is told again
	for _, d := range route.Topic.Discards {
		carried, owed := leftToTell(topic.Name, d, groups)
		expired := func(q QueueRange) bool { return q.ID == int(d.Queue) && q.Start > d.Offset }
		if !owed && slices.ContainsFunc(slices.Concat(here.Ranges, here.RetiredRanges), expired) {
			continue // no new reader would be told here either
		}
		if err := placeAtEnd(carried, there.Ranges); err != nil {
			return err
		}
		request := &wire.MarkMigrationRequest{Name: topic.Name, ID: route.Topic.Successor.TopicID, OtherClusterID: route.ClusterID, Discarded: carried}
		if _, err := callHome(ctx, target, target.cluster.Broker.MarkMigration, request); err != nil {
			return err
		}
	}
	return nil
}

// leftToTell returns a copy of d for another cluster, without a place. The readers that have been told of d have an empty
// backlog in it. owed is set if some reader has not been told yet.
func leftToTell(topic string, d *wire.Discard, groups []GroupDescription) (rest *wire.Discard, owed bool) {
	rest = &wire.Discard{Before: d.Before, Ranges: d.Ranges}
	told := make(map[[2]string]bool) // by group and reader
	for _, g := range groups {
		for _, q := range g.Queues {
			switch {
			case q.Topic != topic || q.Queue != int(d.Queue) || g.Protocol != "":
			case q.Offset > d.Offset || q.toldDiscard >= d.Number:
				told[[2]string{g.Name, q.Reader}] = true
				rest.Backlogs = append(rest.Backlogs, &wire.DiscardedBacklog{Group: g.Name, Reader: q.Reader})
			default:
				owed = true
			}
		}
	}
	for _, b := range d.Backlogs {
		if !told[[2]string{b.Group, b.Reader}] {
			rest.Backlogs = append(rest.Backlogs, b)
		}
	}
	rest.Backlogs = fitted(rest.Backlogs)
	return rest, owed
}

// closedAt returns when queues of a topic were last closed.
func closedAt(topic Topic) time.Time {
	for _, change := range slices.Backward(topic.History) {
		if change.Step == StepPublished && change.Kind != ChangeExpand {
			return change.Ended
		}
	}
	return time.Now() // the history no longer has the move
}

// backlogsOf returns what each reader has left of some ranges, as far as there is room.
func backlogsOf(topic string, groups []GroupDescription, ranges []*wire.DiscardedRange) (all []*wire.DiscardedBacklog) {
	for _, g := range groups {
		offsets := make(map[string]map[int]int64) // by reader and queue
		for _, q := range g.Queues {
			if q.Topic != topic || g.Protocol != "" && q.Reader != "" { // such a member cannot be told
				continue
			}
			if offsets[q.Reader] == nil {
				offsets[q.Reader] = make(map[int]int64)
			}
			offsets[q.Reader][q.Queue] = q.Offset
		}
		for reader, committed := range offsets {
			backlog := &wire.DiscardedBacklog{Group: g.Name, Reader: reader}
			for _, r := range ranges {
				first, known := committed[int(r.Queue)]
				if !known {
					first = r.First
				}
				if first < r.End {
					backlog.Ranges = append(backlog.Ranges, &wire.DiscardedRange{Queue: r.Queue, First: first, End: r.End})
				}
			}
			all = append(all, backlog)
		}
	}
	return fitted(all)
}

// fitted returns as many backlogs as one discard has room for, the shortest first.
func fitted(all []*wire.DiscardedBacklog) []*wire.DiscardedBacklog {
	slices.SortFunc(all, func(a, b *wire.DiscardedBacklog) int {
		return cmp.Or(cmp.Compare(len(a.Ranges), len(b.Ranges)), cmp.Compare(a.Group, b.Group), cmp.Compare(a.Reader, b.Reader))
	})
	room := maxBacklogEntries
	for i, backlog := range all {
		if room -= 1 + len(backlog.Ranges); room < 0 {
			return all[:i]
		}
	}
	return all
}
