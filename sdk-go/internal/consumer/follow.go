package consumer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// This file keeps a consumer's topics and links in line with the routes: through expansions, moves,
// migrations and deletions.

const (
	// While the routes are behind what a broker has said, they are refreshed at pauses between these two.
	minChase = 10 * time.Millisecond
	maxChase = time.Second
	// switchedOff is how long the old cluster of a finished migration may fail before a consumer without a
	// group gives up what it has not read there.
	switchedOff = 5 * time.Second
)

// firstRoute returns the route at which a subscription begins. While a topic is migrating into a cluster, that is on
// the one that it comes from, which has the earlier messages and leads back here.
func (c *Consumer) firstRoute(ctx context.Context, sub Subscription) (*cluster.Route, error) {
	route, err := c.cluster.Present(ctx, sub.Topic)
	// A consumer that is placed in one queue reads only that, on the cluster that it was given.
	if err != nil || c.config.Group == "" && sub.From.InOneQueue() {
		return route, err
	}
	earlier, err := route.Predecessor(ctx)
	switch {
	case err == nil:
		return cmp.Or(earlier, route), nil
	case c.config.Group == "" && c.config.Withholds || ctx.Err() != nil:
		return nil, fmt.Errorf("%w; to read only what was sent since, in any order, set AnyOrder (--any-order)", err)
	}
	c.alerts.Warn("cannot reach the cluster that a topic is migrating from; this consumer leaves out the earlier messages, which are there",
		"topic", sub.Topic, "error", err)
	return route, nil
}

// followRoutes runs reconcile whenever there may be something to do, and notices a client that is closed.
func (c *Consumer) followRoutes() {
	for pause := minChase; ; {
		changed := c.cluster.Changed()
		c.mu.Lock()
		gaps, again := c.reconcile()
		c.reportDiscards()
		c.mu.Unlock()
		for _, gap := range gaps {
			c.announceGap(gap)
		}
		var tick <-chan time.Time
		if again {
			tick = time.After(pause)
		}
		select {
		case <-tick:
			pause = min(2*pause, maxChase)
		case <-changed:
		case <-c.review:
			pause = minChase
		case <-c.life.Done():
			return
		case <-c.cluster.Done():
			c.mu.Lock()
			c.fail(cluster.ErrClosed)
			c.mu.Unlock()
			return
		}
	}
}

// hear notes the version that a broker has of a topic. The NameServers may get it a moment later.
func (c *Consumer) hear(t *topic, version int64) {
	if version > t.heard {
		t.heard = version
		signal(c.review)
	}
}

// reconcile returns the messages that it gave up, and whether it must run again although no route changes.
func (c *Consumer) reconcile() (gaps []Gap, again bool) {
	for _, t := range c.topics {
		if t.deleted || c.err != nil {
			continue
		}
		route, err := t.currentRoute()
		if err != nil {
			gaps = append(gaps, c.unread(t, t.heard, nil, func(int32) bool { return t.route.Topic.Successor != nil })...)
			c.dropTopic(t)
			continue
		}
		if route != t.route {
			gaps = append(gaps, c.unread(t, route.Topic.Version, route.Topic.Layout.Dropped, func(queue int32) bool { return route.HostOf(queue) == nil })...)
		}
		c.adopt(t, route)
		c.settleVanished(t)
		if route.Topic.Version < t.heard {
			t.cluster.Invalidate()
			again = true
		}
	}
	for _, t := range c.topics {
		if t.deleted || t.next == nil || t.next.route == nil {
			continue
		}
		over := t.route.Finished(t.next.route)
		switch {
		case c.config.Group != "":
		case !over:
			if again = true; c.failing(t, 0) {
				t.next.cluster.Invalidate() // only the new cluster may be left to say so
			}
		default:
			// The migration did not wait for this consumer, so it reads on for as long as it can.
			over = c.drainedBefore(t) == t.layoutEpoch() || c.failing(t, switchedOff)
			again = again || !over
		}
		if over {
			gaps = append(gaps, c.unread(t, t.heard, nil, func(int32) bool { return true })...)
			c.dropTopic(t)
		}
	}
	if c.err == nil {
		c.dropLinks()
		c.endWithholding()
	}
	// A member's patience runs out with time alone.
	return gaps, again || c.config.Group != "" && slices.ContainsFunc(c.topics, func(t *topic) bool { return t.withheld && !t.deleted })
}

// failing reports whether the pulls from one of t's broker groups have failed for some time.
func (c *Consumer) failing(t *topic, span time.Duration) bool {
	return slices.ContainsFunc(t.route.Hosts(), func(g *cluster.Group) bool {
		l := c.linkTo(g)
		return l != nil && l.failingSince != 0 && now()-l.failingSince >= span
	})
}

// adopt begins to read what is new in a topic's route.
func (c *Consumer) adopt(t *topic, route *cluster.Route) {
	if route != t.route {
		t.setRoute(route)
		c.discardsDue = true
		for _, l := range c.links {
			if l.member != nil && c.config.Ordered {
				signal(l.member.commitSoon) // what is finished may reach a new fence
			}
		}
	}
	for _, l := range c.addLinks(route) {
		l.run()
	}
	if c.config.Group == "" {
		c.readNewQueues(t)
	}
	// A consumer that was placed in one queue stays with that.
	if route.Topic.Successor != nil && t.next == nil && t.start != nil {
		t.next = &topic{name: t.name, Subscription: t.Subscription, previous: t}
		c.workers.Go(func() { c.followSuccessor(t, route) })
	}
}

// followSuccessor subscribes on the cluster that a topic has migrated to, once that answers.
func (c *Consumer) followSuccessor(t *topic, old *cluster.Route) {
	route, err := old.Next(c.life)
	for pause, warned := minChase, false; err != nil && !errors.Is(err, errcode.TopicNotFound); pause = min(2*pause, maxChase) {
		if c.await(nil, pause); c.life.Err() != nil {
			return
		}
		if pause == maxChase && !warned {
			warned = true
			c.alerts.Warn("cannot follow a topic to its new cluster; still trying", "topic", t.name, "error", err)
		}
		route, err = old.Next(c.life)
	}
	if err == nil && c.config.Group != "" && c.config.Ordered && c.config.Broadcast {
		c.awaitOwnDrain(t, route)
	}
	successor, unknown := old.Cluster.Successor(c.life, old.Topic)
	if unknown != nil {
		successor = old.Cluster // which has no topic under the successor's cluster id
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	next := t.next
	if c.err != nil {
		return
	} else if err != nil {
		next.cluster, next.clusterID, next.id = successor, old.Topic.Successor.ClusterID, old.Topic.Successor.TopicID
		c.dropTopic(next)
		return
	}
	next.setRoute(route)
	// The successor is read from its start, unless the reader's own start lies after the switch.
	next.start = &wire.Place{}
	if t.start.Time > sealTime(old.Topic) {
		next.start.Time = t.start.Time
	}
	c.addTopic(next)
	if c.config.Group == "" {
		c.placeSuccessor(next)
	} else if c.config.Ordered {
		c.workers.Go(func() { c.writeDoneFlag(t) })
	}
	c.cluster.Logger.Info("following a topic to its new cluster", "topic", t.name, "nameservers", old.Topic.Successor.NameServers)
}

// addLinks returns the links that route made necessary.
func (c *Consumer) addLinks(route *cluster.Route) []*link {
	known := len(c.links)
	for _, g := range route.Hosts() {
		if c.linkTo(g) != nil {
			continue
		}
		l := &link{consumer: c, cluster: route.Cluster, group: g, clusterID: route.ClusterID, wake: make(chan struct{}, 1)}
		l.life, l.end = context.WithCancel(c.life)
		if c.config.Group != "" {
			// Two chains of migrations may end at one cluster. Each then needs a membership of its own.
			if c.instances[l.cluster] == 0 {
				c.instances[l.cluster] = chance.ID()
			}
			l.member = newMember(l)
			l.member.predecessor = c.leaving[g]
			delete(c.leaving, g)
		}
		c.links = append(c.links, l)
	}
	return c.links[known:]
}

// dropLinks ends the links that no topic needs any more, whose brokers may be about to be switched off.
func (c *Consumer) dropLinks() {
	needed := make(map[*cluster.Group]bool)
	for _, t := range c.topics {
		if !t.deleted {
			for _, g := range t.route.Hosts() {
				needed[g] = true
			}
		}
	}
	c.links = slices.DeleteFunc(slices.Clone(c.links), func(l *link) bool {
		if needed[l.group] {
			return false
		}
		l.end()
		for _, s := range l.streams {
			s.stop()
		}
		if l.member != nil {
			if l.running {
				c.leaving[l.group] = l.member.left
			}
			for h := range l.member.holdings() {
				h.end()
			}
		}
		return true
	})
}
