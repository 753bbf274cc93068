package admin

import (
	"context"
	"slices"

	"github.com/perigeemq/perigee/proto/wire"
)

// When a migration is finished, Perigee's own consumers no longer read the old cluster. What a group has left there
// is therefore no lag. Consumers of other protocols do not follow a migration, so this does not concern them.

func hasLeft(topic *wire.Topic) bool { return topic.Successor != nil && topic.Successor.Finished }

// markMigrated takes what finished migrations have left behind out of a group's lag.
func (c *Client) markMigrated(ctx context.Context, d *GroupDescription) {
	if d.Protocol != "" {
		return
	}
	var unattended []string
	for _, q := range d.Queues {
		if q.Owner == "" && q.Hold != "" && q.Lag+q.RetryLag > 0 {
			unattended = append(unattended, q.Topic)
		}
	}
	unattended = slices.Compact(unattended)
	// A topic that cannot be looked up keeps the figures that its brokers gave.
	left, _ := inParallel(unattended, func(topic string) (bool, error) {
		route, err := c.cluster.FreshTopic(ctx, topic)
		return err == nil && hasLeft(route.Topic), err
	})
	for i := range d.Queues {
		q := &d.Queues[i]
		if at, found := slices.BinarySearch(unattended, q.Topic); found && left[at] {
			q.Lag, q.RetryLag, q.Age, q.Hold = 0, 0, 0, HoldMigrated
			q.Failing, q.FailingCount, q.AllFailing = nil, 0, nil
		}
	}
}

// leftBehind returns those of a trace's groups that have not finished the message, and will not come back for it.
func (c *Client) leftBehind(ctx context.Context, topic *wire.Topic, groups []*wire.GroupTrace) (map[*wire.GroupTrace]bool, error) {
	left := make(map[*wire.GroupTrace]bool)
	for _, g := range groups {
		if hasLeft(topic) && (g.Stage == wire.Stage_Waiting || g.Stage == wire.Stage_Retrying) {
			left[g] = true
		}
	}
	if len(left) == 0 {
		return left, nil
	}
	_, _, readers, err := c.listReaders(ctx, topic.Name)
	if len(readers) == 0 {
		return nil, err
	}
	foreign := make(map[string]bool)
	for _, r := range readers {
		foreign[r.Name] = r.Protocol != ""
	}
	for g := range left {
		left[g] = !foreign[g.Group]
	}
	return left, nil
}
