package consumer

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
)

const (
	// handBackPatience is how long a worker tries to hand a message back. After that the message is retried
	// in place, and no later than maxLocalDelay, because it holds back the queue's offset.
	handBackPatience = 3 * time.Second
	maxLocalDelay    = 5 * time.Second
)

// policy returns the consumer's own under the group's stored settings.
func (m *member) policy(own handling.Policy) handling.Policy {
	if m.settings == nil {
		return own
	}
	return own.Under(m.settings.MaxRetries, m.settings.RetryDelaysMs)
}

// counted is the task's attempt as the retry policy counts it.
func (t *task) counted() int { return max(t.attempt-t.excused, 1) }

// failed deals with a task whose call failed, and reports whether that finishes it. It lets go of the
// consumer's lock while it calls the broker.
func (d *dispatcher) failed(t *task, cause error, interrupted bool) (finished bool) {
	c, s := d.consumer, t.stream
	switch {
	case s.holding.endedAt != 0 || s.topic.deleted:
		return false
	case interrupted:
		if !s.stopped {
			s.tasks.due = append(s.tasks.due, t.again())
		}
		return false
	case s.isSkipped(t.batch.chunk, t.offset):
		return true
	}
	verdict := s.link.member.policy(d.Policy).Judge(t.counted(), cause)
	failure := wire.Failing{Offset: t.offset, Attempts: int32(min(t.attempt, math.MaxInt32)), Error: verdict.Error}
	dead, delay := verdict.Dead, verdict.Delay
	if t.unsettled != nil {
		dead = t.unsettled.Messages[0].Dead
	}
	// A lane has no order, and every member of a broadcast group would read it.
	if inPlace := c.config.Ordered || c.config.Broadcast; dead || !inPlace {
		c.mu.Unlock()
		err := d.handBack(t, &failure, delay, dead)
		gone := dead && errors.Is(err, errcode.MessageNotFound)
		if gone {
			c.reportGap(s, &wire.Gap{Cause: wire.GapCause_Expired, First: t.offset, End: t.offset + 1})
		}
		c.mu.Lock()
		if err == nil || gone {
			return true
		}
		c.cluster.Logger.Warn("cannot hand a failed message back; retrying it in place", "topic", s.topic.name, "queue", s.source.Queue, "error", err)
		delay = min(delay, maxLocalDelay)
	}
	if !s.stopped {
		d.retryInPlace(t.again(), failure, delay)
	}
	return false
}

// handBack has the broker deliver the message again after delay, or make it a dead letter.
func (d *dispatcher) handBack(t *task, failure *wire.Failing, delay time.Duration, dead bool) error {
	c, s := d.consumer, t.stream
	request := cmp.Or(t.unsettled, &wire.HandBackRequest{
		ClusterID: s.link.clusterID, Group: c.config.Group, Token: chance.ID(),
		Messages: []*wire.FailedMessage{{
			TopicID: s.topic.id, Queue: s.cursor.Queue, Lane: s.cursor.Lane, Offset: t.offset, Epoch: t.batch.stored.Epoch,
			Attempt: int32(min(t.counted(), math.MaxInt32)), Error: failure.Error, DelayMs: delay.Milliseconds(), Dead: dead,
		}},
	})
	err := s.link.handBack(c.life, request)
	if code := errcode.Of(err); code == errcode.OutcomeUnknown {
		t.unsettled = request
	} else if !code.Retriable() {
		t.unsettled = nil
	}
	return err
}

func (l *link) handBack(ctx context.Context, request *wire.HandBackRequest) error {
	reply, err := cluster.CallWith(ctx, l.group, cluster.Policy{Timeout: handBackPatience, Patience: handBackPatience}, l.cluster.Schedule.HandBack, request)
	if err == nil && len(reply.Failures) > 0 {
		return errcode.From(reply.Failures[0].Failure)
	}
	return err
}

func (d *dispatcher) retryInPlace(t task, failure wire.Failing, delay time.Duration) {
	c, s := d.consumer, t.stream
	again := *t.message // the handler may have kept the pointer
	if t.unsettled == nil {
		t.attempt++
	}
	t.message, again.Attempt = &again, t.attempt
	r := &retry{task: t, failure: failure}
	if s.tasks.failing == nil {
		s.tasks.failing = make(map[int64]*retry)
	}
	if s.tasks.failing[t.offset] == nil && len(s.tasks.failing) == 0 {
		signal(s.link.member.commitSoon) // so that an operator sees at once what holds the queue
	}
	s.tasks.failing[t.offset] = r
	s.ledger.version++
	r.timer = time.AfterFunc(delay, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !s.stopped && r.timer != nil {
			r.timer = nil
			s.tasks.due = append(s.tasks.due, r.task)
			c.offer(s)
		}
	})
}
