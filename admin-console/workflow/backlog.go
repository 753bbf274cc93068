package workflow

import (
	"cmp"
	"context"
	"errors"
	"slices"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// leftBehind returns what each consumer group has not finished in a topic's queues on some broker groups,
// retries included. With an error, no group is Done that was not released.
func (r *Runner) leftBehind(ctx context.Context, topic admin.Topic, hosts []string) ([]GroupStatus, error) {
	d, err := r.client.DescribeTopic(ctx, topic.Name)
	if err != nil {
		return nil, err
	}
	ranges := slices.DeleteFunc(slices.Concat(d.Ranges, d.RetiredRanges), func(q admin.QueueRange) bool { return !slices.Contains(hosts, q.Group) })
	for _, q := range ranges {
		err = cmp.Or(err, q.Err)
	}
	groups, listing := r.readersOf(ctx, topic.Name)
	err = cmp.Or(err, listing)
	var all []GroupStatus
	for _, group := range groups {
		g := GroupStatus{Name: group.Name, Ordered: group.Ordered, Members: len(group.Members), Remaining: unfinished(group, topic.Name, ranges)}
		g.Done = err == nil && g.Remaining == 0 || topic.Successor != nil && slices.Contains(topic.Successor.Released, g.Name)
		all = append(all, g)
	}
	return all, err
}

// unfinished counts what a group has left in some queues. A reader without an offset for one has read none of it.
func unfinished(group admin.GroupDescription, topic string, ranges []admin.QueueRange) (n int64) {
	lags := make(map[string]map[int]int64) // by reader and queue
	for _, f := range group.Filters {
		if f.Topic == topic {
			lags[f.Reader] = make(map[int]int64)
		}
	}
	for _, q := range group.Queues {
		if lag := lags[q.Reader]; q.Topic == topic && lag != nil {
			lag[q.Queue] = q.Lag + q.RetryLag
		}
	}
	for _, lag := range lags {
		for _, q := range ranges {
			if left, known := lag[q.ID]; known {
				n += left
			} else {
				n += q.End - q.Start
			}
		}
	}
	return n
}

// readersOf describes the consumer groups that have offsets for a topic.
func (r *Runner) readersOf(ctx context.Context, topic string) ([]admin.GroupDescription, error) {
	list, err := r.client.Groups(ctx)
	err = cmp.Or(err, list.Incomplete)
	var all []admin.GroupDescription
	for _, g := range list.Groups {
		if !slices.Contains(g.Topics, topic) {
			continue
		}
		d, failure := r.client.DescribeGroup(ctx, g.Name)
		if failure == nil {
			all = append(all, d)
		}
		if !errors.Is(failure, perigee.ErrGroupNotFound) {
			err = cmp.Or(err, failure, d.Incomplete)
		}
	}
	return all, err
}

// beforeFences returns what each consumer group has not finished before a topic's fences.
func (r *Runner) beforeFences(ctx context.Context, topic admin.Topic) ([]GroupStatus, error) {
	ends := make(map[int]int64)
	for _, f := range topic.Fences {
		ends[f.Queue] = max(ends[f.Queue], f.Offset)
	}
	groups, err := r.readersOf(ctx, topic.Name)
	var all []GroupStatus
	for _, group := range groups {
		g := GroupStatus{Name: group.Name, Ordered: group.Ordered, Members: len(group.Members)}
		for _, q := range group.Queues {
			if q.Topic == topic.Name {
				g.Remaining += max(ends[q.Queue]-max(q.Offset, q.Start), 0)
			}
		}
		g.Done = err == nil && g.Remaining == 0
		all = append(all, g)
	}
	return all, err
}

// parked counts a topic's parked messages on some broker groups. The brokers carry them over by themselves,
// except transactions, which have to be decided.
func (r *Runner) parked(ctx context.Context, topic admin.Topic, hosts []string) (n int64, err error) {
	counts, err := r.client.CountParked(ctx, topic, hosts)
	for _, count := range counts {
		n += count.Total()
	}
	return n, err
}

func (r *Runner) releaseWithin(context.Context, admin.Topic, string) error {
	return errors.New("the brokers cannot release a group within a cluster")
}
