package shared

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/safeguard"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/consumer"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
)

// longestHold is how long a broker holds a heartbeat, if a fifth of a lease is longer.
const longestHold = 5 * time.Second

// link is the consumer's membership on one broker group, and all that it holds there.
type link struct {
	consumer.Link
	consumer *Consumer

	// last is the last heartbeat's reply, and topics are those of it whose messages the member gets.
	last   wire.RenewResponse
	topics []int64
	// trustedUntil is when the member stops its work, which is before a broker can give the messages to another.
	trustedUntil time.Duration
	// prodded is set from when a heartbeat is broken off until one is answered. overdue is set if prod has been called
	// since the last heartbeat was sent.
	prodded, overdue bool
	// policy is the handler's, under what is stored for the group.
	policy handling.Policy

	// receivers[1] asks only while the first cannot keep up.
	receivers [2]receiver
	// requests counts the receives, and open has those that are in flight or have messages that are not settled.
	requests int64
	open     map[int64]*receive
	supply   supply
	// askedAt orders the links, so that they take turns.
	askedAt int64
	// failures has the queues that the broker cannot read, and why.
	failures map[place]error

	intake consumer.Intake
	outbox outbox
}

// place is a queue, or the group's lane beside it.
type place struct {
	topicID int64
	queue   int32
	retry   bool
}

func (c *Consumer) serve(k consumer.Link) *link {
	l := &link{Link: k, consumer: c, open: make(map[int64]*receive), failures: make(map[place]error)}
	l.outbox.soon, l.outbox.sending = make(chan struct{}, 1), make(chan struct{}, 1)
	// A receive that waits at the only broker group has all the room, which there are now more to share.
	c.breakReceives()
	c.links = append(slices.Clip(c.links), l)
	for i := range l.receivers {
		r := &l.receivers[i]
		r.orders = make(chan *receive, 1)
		c.follower.Go(func() { l.keepReceiving(r, i == 0) })
	}
	c.follower.Go(func() {
		l.keepSettling()
		if l.Dropped() {
			l.drop()
		}
	})
	return l
}

// drop forgets a broker group that has no queue of the topics any more.
func (l *link) drop() {
	c := l.consumer
	c.mu.Lock()
	defer c.mu.Unlock()
	c.links = slices.DeleteFunc(slices.Clone(c.links), func(other *link) bool { return other == l })
	l.lose()
	for _, r := range l.open {
		c.unreserve(r)
		l.closeReceive(r)
	}
	c.plan(now())
}

func (l *link) trusted(now time.Duration) bool { return now < l.trustedUntil }

// renew makes one heartbeat.
func (l *link) renew(ctx context.Context) error {
	c := l.consumer
	c.mu.Lock()
	request := &wire.RenewRequest{
		Member: l.Member, Revision: l.last.Revision, TopicVersion: l.last.TopicVersion, TermMs: l.last.TermMs,
		NextRequest: l.requests + 1, Holding: slices.Sorted(maps.Keys(l.open)),
	}
	l.overdue = false
	hold := min(max(time.Second, time.Duration(l.last.TermMs)*time.Millisecond/5), longestHold)
	if l.prodded {
		request.Revision = 0 // to be answered at once
	}
	c.mu.Unlock()
	sent := now()
	reply, err := cluster.Try(ctx, l.Group, cluster.Policy{Hold: hold, Timeout: 2 * time.Second}, c.stub.Renew, request)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case l.Life.Err() != nil:
	case err == nil:
		l.adopt(reply, sent)
	case errors.Is(err, errcode.LeaseLost):
		c.follower.Alerts().Warn("the consumer was silent for too long and lost its messages; joining again", "broker_group", l.Group.Name)
		l.lose()
	}
	return err
}

// adopt takes in the reply to a heartbeat that was sent at the given time.
func (l *link) adopt(reply *wire.RenewResponse, sent time.Duration) {
	c := l.consumer
	// The tenth that is left covers the drift of clocks, and gives a cancelled handler time to stop.
	// The next heartbeat lets the broker shorten the lease to the term.
	until := func(ms int32) time.Duration { return sent + time.Duration(ms)*time.Millisecond/10*9 }
	l.trustedUntil = min(max(l.trustedUntil, until(reply.LeaseMs)), until(reply.TermMs))
	if safeguard.LeaseExpiry.Off() {
		l.trustedUntil += time.Hour
	}
	l.last, l.prodded = *reply, l.overdue
	var topics []int64
	for _, news := range reply.Topics {
		if l.Hear(news) {
			topics = append(topics, news.TopicID)
		} else if news.Deleted {
			l.revokeWhere(handling.ErrLeaseLost, func(cl *claim) bool { return cl.lot.topicID == news.TopicID })
		}
	}
	if !slices.Equal(topics, l.topics) {
		l.topics, l.supply = topics, unknown
		clear(l.failures)
		l.breakReceives()
	}
	if c.handler != nil {
		settings := reply.GetSettings()
		if l.policy = c.handler.Policy; settings != nil {
			l.policy = l.policy.Under(settings.MaxRetries, settings.RetryDelaysMs)
		}
	}
	if reply.Paused {
		c.giveBackQueued(func(lot *lot) bool { return lot.link == l })
	}
	l.intake.Sweep()
	l.applyRevoked()
	c.plan(now())
}

// prod sends a heartbeat at once. That lists the receives that the member has, so the broker gives back the messages of
// a reply that was lost. The heartbeat in flight is broken off only if the one before it was answered. Otherwise a run of
// lost replies could keep the member from ever renewing its leases.
func (l *link) prod() {
	if l.overdue = true; !l.prodded {
		l.prodded = true
		l.BreakHeartbeat()
	}
}

// lose ends the work on all that the member had here.
func (l *link) lose() {
	l.trustedUntil, l.last = 0, wire.RenewResponse{}
	l.breakReceives()
	l.revokeWhere(handling.ErrLeaseLost, func(cl *claim) bool {
		cl.stale = cl.stale || cl.state == taken
		return true
	})
}

// applyRevoked ends the work on what an operator has taken from the member.
func (l *link) applyRevoked() {
	if len(l.last.Revoked) == 0 {
		return
	}
	type lease struct {
		place
		token int64
	}
	revoked := make(map[lease][]*wire.Revoked)
	for _, r := range l.last.Revoked {
		key := lease{place{r.TopicID, r.Queue, r.Retry}, r.Token}
		revoked[key] = append(revoked[key], r)
	}
	for _, skipped := range []bool{true, false} {
		cause := handling.ErrLeaseLost
		if skipped {
			cause = handling.ErrSkipped
		}
		l.revokeWhere(cause, func(cl *claim) bool {
			return slices.ContainsFunc(revoked[lease{cl.lot.place, cl.token}], func(r *wire.Revoked) bool {
				return r.Skipped == skipped && r.First <= cl.offset && cl.offset < r.End
			})
		})
	}
}

// revokeWhere gives back the messages that match and that no handler has, and cancels the calls that have the others.
func (l *link) revokeWhere(cause error, matches func(*claim) bool) {
	c := l.consumer
	for _, request := range slices.Sorted(maps.Keys(l.open)) {
		for _, lot := range l.open[request].lots {
			for i := range lot.claims {
				switch cl := &lot.claims[i]; {
				case cl.state > taken || !matches(cl):
				case cl.state == queued:
					c.queue.count--
					cl.mark(givenBack)
				case c.handler == nil:
					cl.mark(givenBack)
				default:
					cl.revoked = true
				}
			}
		}
	}
	c.giveBackQueued(func(lot *lot) bool {
		return !slices.ContainsFunc(lot.claims[lot.next:], func(cl claim) bool { return cl.state == queued })
	})
	if c.handler != nil {
		c.handler.stopRevoked(cause)
	}
}
