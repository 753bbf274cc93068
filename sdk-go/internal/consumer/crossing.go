package consumer

import (
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// This file takes an ordered group from the old cluster of a migration to the new one. A migration may wait for days
// for a group to begin, so the group does not count on an operator's process to write its done flag.

// drainPause is the longest between two looks at how far a member has come on the old cluster.
const drainPause = 250 * time.Millisecond

// awaitOwnDrain returns once a member of an ordered broadcast group may join the new cluster. The group's one done
// flag may have been earned before this member began.
func (c *Consumer) awaitOwnDrain(t *topic, next *cluster.Route) {
	for pause := minChase; c.life.Err() == nil; pause = min(2*pause, drainPause) {
		c.mu.Lock()
		old, passed, deleted := t.route, c.pastLastFences(t), t.deleted
		failing := c.failing(t, 0)
		c.mu.Unlock()
		if failing {
			next.Cluster.Invalidate() // only the new cluster may be left to say that the migration is over
		}
		if fresh := next.Cluster.Cached(t.name); fresh != nil {
			next = fresh
		}
		if deleted || old.Finished(next) || slices.Contains(old.Topic.Successor.GetAbandoned(), c.config.Group) ||
			passed && c.drained(old, func(reader string) bool { return reader == c.reader() }) {
			return
		}
		c.await(nil, pause)
	}
}

// writeDoneFlag writes the group's done flag on the new cluster once the group has drained t. It leaves that to the
// operator's workflow if the new cluster refuses.
func (c *Consumer) writeDoneFlag(t *topic) {
	for pause := minChase; c.life.Err() == nil; {
		c.mu.Lock()
		old, next, passed, deleted := t.route, t.next.route, c.pastLastFences(t), t.deleted || t.next.deleted
		c.mu.Unlock()
		origin := next.Topic.Origin
		if deleted || origin == nil || origin.Finished || slices.Contains(origin.Released, c.config.Group) {
			return
		}
		if passed && c.drained(old, func(string) bool { return true }) {
			_, err := cluster.CallHome(c.life, next.Cluster, next.Cluster.Broker.MarkMigration, &wire.MarkMigrationRequest{
				Name: t.name, ID: next.Topic.ID, OtherClusterID: old.ClusterID, Released: []string{c.config.Group},
			})
			if err == nil || !Passing(err) && errcode.Of(err) != errcode.NotHome {
				return
			}
		}
		if pause = min(2*pause, maxChase); !passed {
			pause = min(pause, drainPause) // that look costs no call
		}
		c.await(nil, pause)
	}
}

// pastLastFences reports whether this member holds queues of t, and has finished each up to its last fence.
func (c *Consumer) pastLastFences(t *topic) bool {
	streams := c.streamsOf(t)
	for queue, s := range streams {
		if fences := t.fences[queue]; len(fences) > 0 && s.ledger.offset < slices.Max(fences) {
			return false
		}
	}
	return len(streams) > 0 || c.sharer != nil // for which only the brokers can tell
}

// drained asks the brokers whether some readers of the group have committed up to every fence of a topic.
func (c *Consumer) drained(route *cluster.Route, counts func(reader string) bool) bool {
	committed := map[string]map[int32]int64{c.reader(): {}} // by reader and queue
	for _, g := range route.Hosts() {
		ref := &wire.GroupRef{ClusterID: route.ClusterID, Group: c.config.Group, TopicID: &route.Topic.ID}
		d, err := cluster.Try(c.life, g, cluster.Policy{}, c.cluster.Groups.DescribeGroup, ref)
		if err != nil {
			return false
		}
		for _, s := range d.Subscriptions {
			if s.Topic != route.Topic.Name || !counts(s.Reader) {
				continue
			}
			if committed[s.Reader] == nil {
				committed[s.Reader] = make(map[int32]int64)
			}
			for _, q := range s.Queues {
				committed[s.Reader][q.Queue] = q.Offset
			}
		}
	}
	for _, offsets := range committed {
		if slices.ContainsFunc(route.Topic.Layout.Fences, func(f *wire.Fence) bool { return offsets[f.Queue] < f.Offset }) {
			return false
		}
	}
	return true
}
