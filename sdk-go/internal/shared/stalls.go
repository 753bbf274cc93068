package shared

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/consumer"
)

// This file tells a consumer that has nothing to take from one whose reads fail or are slow.

const (
	atEndTick = 10 * time.Millisecond
	// atEndPatience is how long AtEnd waits for a membership, or for messages that are on their way.
	atEndPatience = 15 * time.Second
)

// noteFailures deals with what a receive could not read. If it has looked at every queue, the others are well again.
func (l *link) noteFailures(failures []*wire.QueueFailure, complete bool) {
	known := l.failures
	if complete && len(known) > 0 {
		l.failures = make(map[place]error)
	}
	for _, f := range failures {
		source, read := l.Source(f.TopicID, f.Queue, false)
		switch err, at := errcode.From(f.Failure), (place{topicID: f.TopicID, queue: f.Queue}); {
		case !read, errors.Is(err, errcode.TopicNotFound), errors.Is(err, errcode.TopicNotReady): // the heartbeat tells
		case errors.Is(err, errcode.GroupNotFound):
			l.JoinAgain()
		case !consumer.Passing(err):
			l.consumer.follower.Fail(err)
		default:
			if known[at] == nil {
				l.consumer.follower.Alerts().Warn("cannot read a queue; trying again", "topic", source.Topic, "queue", f.Queue, "error", err)
			}
			l.failures[at] = unreadable(source.Topic, f.Queue, err)
		}
	}
}

func unreadable(topic string, queue int32, err error) error {
	return fmt.Errorf("cannot read queue %d of topic %q: %w", queue, topic, err)
}

// Stalled returns why some queue cannot be read now, or nil.
func (c *Consumer) Stalled() error {
	c.mu.Lock()
	err := c.firstFailure()
	c.mu.Unlock()
	if err != nil {
		return err
	}
	return c.follower.Stalled()
}

func (c *Consumer) firstFailure() error {
	for _, l := range c.links {
		if len(l.failures) > 0 {
			return l.failures[slices.MinFunc(slices.Collect(maps.Keys(l.failures)), func(a, b place) int {
				return cmp.Or(cmp.Compare(a.topicID, b.topicID), cmp.Compare(a.queue, b.queue))
			})]
		}
	}
	return nil
}

// AtEnd reports whether there is no message for this consumer now. What other members hold does not count.
func (c *Consumer) AtEnd(ctx context.Context) (bool, error) {
	for began := now(); ; {
		more, waiting, err := c.look(ctx)
		switch {
		case err != nil || more:
			return false, err
		case !waiting:
			return true, nil
		case now()-began > atEndPatience:
			return false, errcode.New(errcode.Busy, "messages may be left to read, and none has come for %v; see `perigee cluster status`", atEndPatience)
		}
		if err := cmp.Or(c.Stalled(), sleep.For(ctx, atEndTick)); err != nil {
			return false, err
		}
	}
}

// look asks each broker group whether it has more for this consumer. waiting is set if that cannot be told yet.
func (c *Consumer) look(ctx context.Context) (more, waiting bool, err error) {
	if more, waiting, err = c.lookHere(); more || waiting || err != nil {
		return more, waiting, err
	}
	for _, l := range c.allLinks() {
		available, coming, err := l.look(ctx)
		if err != nil && !l.Dropped() {
			return false, false, fmt.Errorf("cannot read from broker group %s: %w", l.Group.Name, err)
		}
		more, waiting = more || available, waiting || coming
	}
	arrived, late, err := c.lookHere()
	if more || arrived {
		return true, false, nil
	}
	return false, waiting || late, err
}

func (c *Consumer) lookHere() (more, waiting bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queue.count > 0 || c.handler != nil && c.handler.running > 0 {
		return true, false, nil
	}
	now := now()
	waiting = c.follower.Following() || slices.ContainsFunc(c.links, func(l *link) bool { return !l.trusted(now) })
	return false, waiting, cmp.Or(c.follower.Halted(), c.firstFailure())
}

// look reports whether the broker group has messages to lease, or has leased some that have yet to arrive.
func (l *link) look(ctx context.Context) (available, coming bool, err error) {
	if err := l.flush(ctx); err != nil {
		return false, false, err
	}
	if available, err = l.probe(ctx); !available && err == nil {
		coming, err = l.awaitsReply(ctx)
	}
	// A receive whose read has failed meanwhile holds nothing any more.
	if !available && !coming && err == nil {
		available, err = l.probe(ctx)
	}
	if errors.Is(err, errcode.LeaseLost) {
		return false, true, nil
	}
	return available, coming, err
}

func (l *link) probe(ctx context.Context) (available bool, err error) {
	c := l.consumer
	c.mu.Lock()
	request := l.newReceive(0, 0).request
	c.mu.Unlock()
	if request.Busy = false; len(request.Topics) == 0 {
		return false, nil
	}
	reply, err := cluster.Call(ctx, l.Group, c.stub.Receive, &request)
	if err != nil {
		return false, err
	}
	l.announceGaps(reply.Gaps)
	c.mu.Lock()
	defer c.mu.Unlock()
	l.noteFailures(reply.Failures, false)
	return reply.Available, nil
}

// awaitsReply reports whether the broker has leased the member more than has arrived.
func (l *link) awaitsReply(ctx context.Context) (bool, error) {
	c := l.consumer
	group, err := cluster.Call(ctx, l.Group, c.groups.DescribeGroup, &wire.GroupRef{ClusterID: l.Member.ClusterID, Group: l.Member.Group})
	if err != nil {
		return false, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var held int64
	for _, r := range l.open {
		held += int64(r.unsettled)
	}
	return slices.ContainsFunc(group.Members, func(m *wire.GroupMember) bool { return m.Instance == l.Member.Instance && m.InFlight > held }), nil
}
