package producer

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// A broker refuses the batches of a topic that is over a quota, and says when to try again. The producer keeps them,
// and passes the delay on to the application: by a smaller buffer for that topic alone, and never by a failure.

const (
	// slowedFor is how long after the last refusal a topic counts as slowed.
	slowedFor = 3 * time.Second
	// longestTurn is how long a queue waits for the topic's others, and so how late it sees that a quota is lifted.
	longestTurn = 400 * time.Millisecond
	// A slowed topic's batches hold slowedBatch of its rate, so that it flows evenly and a refusal wastes little, and
	// its part of the buffer holds slowedBuffer. The least ones are in bytes.
	slowedBatch, leastSlowedBatch   = time.Second / 32, 4 << 10
	slowedBuffer, leastSlowedBuffer = 2 * time.Second, 16 << 10
)

// slowdown is what a producer knows of the quotas on one topic. All the topic's layouts share it.
type slowdown struct {
	// buffered is the topic's part of Producer.buffered.
	buffered int
	// heard is when a broker last refused it. The time before that does not count against DeliveryTimeout.
	heard time.Time
	// spells counts the times that it has become slowed.
	spells int
	// nextTurn is when the quota will have let through the batches of all its resting queues.
	nextTurn time.Time

	// These are zero while it is not slowed. Its senders wait while buffered is at limit, which is on its way to target.
	batchBytes, limit, target int
}

func (s *slowdown) active() bool { return s.limit > 0 }

func (s *slowdown) full() bool { return s.active() && s.buffered >= s.limit }

// batchLimit returns the size at which a batch of the topic is full.
func (s *slowdown) batchLimit(config *Config) int {
	if s.active() {
		return s.batchBytes
	}
	return config.BatchBytes
}

// since returns when the DeliveryTimeout of a batch starts.
func (s *slowdown) since(b *pending) time.Time {
	if s.heard.After(b.began) {
		return s.heard
	}
	return b.began
}

// hear notes that the topic is limited to a rate.
func (s *slowdown) hear(rate int64, config *Config, now time.Time) {
	worth := func(d time.Duration, least, most int) int {
		return int(min(max(float64(rate)*d.Seconds(), float64(least)), float64(most)))
	}
	if !s.active() {
		s.spells, s.limit = s.spells+1, s.buffered
	}
	s.heard, s.batchBytes = now, worth(slowedBatch, leastSlowedBatch, config.BatchBytes)
	s.target = worth(slowedBuffer, leastSlowedBuffer, config.BufferBytes/2)
	s.limit = max(min(s.limit, s.buffered), s.target)
}

// stored gives the topic's senders half of the room that a batch leaves, until it is down to its target. With none,
// they would stand still for as long as a full buffer takes.
func (s *slowdown) stored(b *pending) {
	if s.active() {
		s.limit = max(s.limit-b.charged/2, s.target)
	}
}

// turn returns when a refused batch is to be sent again. The topic's queues take turns at the quota's rate: if they
// all came back together, nearly all would be refused again.
func (s *slowdown) turn(size int, refusal *errcode.Error, now time.Time) time.Time {
	at := now.Add(max(min(refusal.RetryAfter, slowedFor/2), min(s.nextTurn.Sub(now), longestTurn)))
	s.nextTurn = at.Add(time.Duration(min(size, s.batchBytes)) * time.Second / time.Duration(max(refusal.Rate, 1)))
	return at
}

// noteRefusal has q rest if err, which is a batch's own result, is that of a quota.
func (p *Producer) noteRefusal(q *queue, b *pending, err error) {
	if refusal, ok := errors.AsType[*errcode.Error](err); ok && refusal.RetryAfter > 0 {
		now, slow := time.Now(), q.topic.slow
		if slow.hear(refusal.Rate, &p.config, now); !now.Before(q.restUntil) {
			q.restUntil = slow.turn(b.size(), refusal, now)
		}
		q.resting, q.singly = true, true
	}
}

// inspectSlowed does one tick's work for t.
func (p *Producer) inspectSlowed(t *topic, now time.Time) {
	if s := t.slow; s.active() && now.Sub(s.heard) >= slowedFor {
		s.batchBytes, s.limit, s.target = 0, 0, 0
		p.wakeSenders()
	}
}

// recut makes small batches of the large ones that q had when its topic became slowed.
func (p *Producer) recut(q *queue) {
	t := q.topic
	if !t.slow.active() || q.recutIn == t.slow.spells || q.frontIsFixed() || !t.moving.IsZero() {
		return
	}
	q.recutIn = t.slow.spells
	for b := q.front; b != nil; b = b.next {
		if b.count() > 1 && b.size() > 2*t.slow.batchBytes {
			p.redistribute(t, q.cutAfter(nil), q)
			return
		}
	}
}

// awaitQuota returns nil when a message for a slowed topic should look for room again. It lets go of the lock meanwhile.
func (p *Producer) awaitQuota(ctx context.Context, t *topic) error {
	if p.anyRoom == nil {
		p.anyRoom = make(room)
	}
	announced := p.anyRoom
	p.launchAll()
	p.mu.Unlock()
	defer p.mu.Lock()
	select {
	case <-announced:
		return nil
	case <-ctx.Done():
		return t.explainSlowed(ctx.Err())
	}
}

func (t *topic) explainSlowed(ended error) error {
	return cluster.WithCause(fmt.Errorf("sends to topic %q are limited by a quota; see `perigee quota list`", t.name), ended)
}
