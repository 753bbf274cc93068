package workflow

import (
	"cmp"
	"context"
	"slices"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

// leftBehind returns what each consumer group has not finished in a topic's queues on some broker groups,
// retries included. With an error, only a group that has a done flag is Done.
func (r *Runner) leftBehind(ctx context.Context, p parting, topic admin.Topic, hosts []string) ([]GroupStatus, error) {
	d, err := r.client.DescribeTopic(ctx, topic.Name)
	if err != nil {
		return nil, err
	}
	ranges := slices.DeleteFunc(slices.Concat(d.Ranges, d.RetiredRanges), func(q admin.QueueRange) bool { return !slices.Contains(hosts, q.Group) })
	for _, q := range ranges {
		err = cmp.Or(err, q.Err)
	}
	groups, listing := r.client.DescribeReaders(ctx, topic.Name)
	err = cmp.Or(err, listing)
	var all []GroupStatus
	released := releasedIn(topic)
	for _, group := range groups {
		left, drained := unfinished(group, topic.Name, ranges)
		g := GroupStatus{Name: group.Name, Ordered: group.Ordered, Paused: group.Paused, Members: len(group.Members), Remaining: left}
		// A group that has earned its flag may have been sought back since, or gained a broadcast member.
		g.Done = err == nil && drained || err != nil && released[g.Name] || p.gaveUp(g.Name)
		all = append(all, g)
	}
	return all, err
}

// releasedIn returns the consumer groups that have a done flag in a topic's migration away.
func releasedIn(topic admin.Topic) map[string]bool {
	if topic.Successor == nil {
		return nil
	}
	return setOf(topic.Successor.Released)
}

func setOf(names []string) map[string]bool {
	set := make(map[string]bool, len(names))
	for _, name := range names {
		set[name] = true
	}
	return set
}

// unfinished counts what a group has left in some queues. A reader without an offset for a queue has read none of it.
// A queue is drained only by a commit, even if retention has emptied it, because the group must be told of that gap.
func unfinished(group admin.GroupDescription, topic string, ranges []admin.QueueRange) (n int64, drained bool) {
	readers := make(map[string]map[int]admin.GroupQueue) // by name and queue
	for _, f := range group.Filters {
		if f.Topic == topic {
			readers[f.Reader] = make(map[int]admin.GroupQueue)
		}
	}
	for _, q := range group.Queues {
		if queues := readers[q.Reader]; q.Topic == topic && queues != nil {
			queues[q.Queue] = q
		}
	}
	drained = true
	for _, queues := range readers {
		for _, r := range ranges {
			q, known := queues[r.ID]
			if !known {
				q.Lag = r.End - r.Start
			}
			n, drained = n+q.Lag+q.RetryLag, drained && q.Offset >= r.End
		}
	}
	return n, drained && n == 0
}

// beforeFences returns what each consumer group has not finished before a topic's fences.
func (r *Runner) beforeFences(ctx context.Context, topic admin.Topic) ([]GroupStatus, error) {
	drains, err := r.client.Drains(ctx, topic.Name)
	var all []GroupStatus
	for _, d := range drains.Groups {
		all = append(all, GroupStatus{Name: d.Group, Ordered: d.Ordered, Members: d.Members, Remaining: d.Remaining, Done: d.Done})
	}
	if err = cmp.Or(err, drains.Incomplete); err != nil || len(waiting(all)) == 0 {
		return all, err
	}
	readers, err := r.client.Readers(ctx, topic.Name)
	for i := range all {
		at, found := slices.BinarySearchFunc(readers, all[i].Name, func(g admin.Reader, name string) int { return cmp.Compare(g.Group, name) })
		all[i].Paused = found && readers[at].Paused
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
