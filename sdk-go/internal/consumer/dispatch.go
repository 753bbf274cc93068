package consumer

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
)

// dispatcher feeds a pool of workers with the streams' tasks, and records what becomes of them.
type dispatcher struct {
	handling.Config
	pool     *handling.Pool[task]
	consumer *Consumer
	// doubt is the error that Close returns if a hand-back has stayed unanswered.
	doubt error
	// solitude is set while one suspect is the only message that the handler may get.
	solitude *solitude
	// busy has every stream with an unfinished task.
	busy []*stream
	// calls counts those that have been taken.
	calls uint64
}

type call = handling.Call[task]

// Handle starts a consumer that passes each message to a handler.
func Handle(ctx context.Context, cl *cluster.Cluster, config Config, handler handling.Config) (*Consumer, error) {
	c := newConsumer(cl, config)
	d := &dispatcher{Config: handler, consumer: c}
	d.pool = handling.NewPool(ctx, handler, &c.mu, d, c.alerts)
	d.pool.OnTick = func(now time.Duration) {
		d.reviewSolitude(now)
		d.relieve(now)
	}
	c.dispatcher = d
	if err := c.start(ctx); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	d.pool.Start()
	return c, nil
}

// Take implements handling.Source. The streams take turns.
func (d *dispatcher) Take(call *call, now time.Duration) {
	c, announce := d.consumer, false
	for len(call.Work) < d.BatchSize && call.Failure == nil && d.solitude == nil && c.ready.first != nil {
		s := c.ready.pop()
		if !s.mayDeliver(now) {
			continue
		}
		t, ok, err := s.nextTask(d.Ordered)
		if err != nil {
			c.fail(err)
		}
		if !s.tasks.listed {
			s.tasks.listed, d.busy = true, append(d.busy, s)
		}
		if !ok {
			continue
		}
		if !d.place(call, &t) {
			s.tasks.due = slices.Insert(s.tasks.due, 0, t)
			c.ready.pushFirst(s)
			break
		}
		if announce = announce || s.search != nil; s.hasTask() {
			c.ready.push(s)
		}
	}
	if d.Ordered && len(call.Work) < d.BatchSize && call.Failure == nil && d.solitude == nil {
		d.addFollowers(call)
	}
	if c.ready.first != nil && d.solitude == nil {
		d.pool.Wake()
	}
	if announce && len(call.Work) > 0 && call.Failure == nil {
		d.announceCall(call)
	}
}

// place puts a task whose turn has come in the call, or wherever else it belongs. It returns false, having done nothing,
// if the task needs a call of its own.
func (d *dispatcher) place(call *call, t *task) bool {
	s := t.stream
	found := s.suspectAt(t.batch.chunk, t.offset)
	switch others := t.isOthers(); {
	case s.isSkipped(t.batch.chunk, t.offset), others && !t.within(s.others.kept):
		s.finishTask(t, d.Ordered)
		signal(s.link.member.commitSoon)
	case others:
		s.tasks.setAside(*t, d.Ordered)
	case t.unsettled == nil && found == nil:
		d.add(call, *t)
	case len(call.Work) > 0:
		return false
	case t.unsettled != nil:
		call.Failure = errors.New(t.unsettled.Messages[0].Error)
		d.add(call, *t)
	default:
		d.takeSuspect(call, *t, found)
	}
	return true
}

func (d *dispatcher) add(call *call, t task) {
	if len(call.Work) == 0 {
		d.calls++
	}
	// A call finishes all its messages only if failures go back to the broker, instead of being retried in place.
	q := &t.stream.tasks
	if t.rides = q.lastCall == d.calls && q.lastEnd == t.span.first && !d.Ordered && !d.consumer.config.Broadcast; t.rides {
		q.riding++
	}
	q.lastCall, q.lastEnd = d.calls, t.span.end
	call.Add(t.message, t)
	t.stream.holding.running++
}

// Settle implements handling.Source. The worker takes a task next, so it need not wake another.
func (d *dispatcher) Settle(call *call, outcome handling.Outcome) {
	if len(call.Work) == 1 {
		d.settle(&call.Work[0], outcome)
	} else {
		d.settleBatch(call, outcome)
	}
}

// settle records the outcome of one task, and reports whether that finishes it.
func (d *dispatcher) settle(t *task, outcome handling.Outcome) (finished bool) {
	s := t.stream
	if t.unsettled != nil {
		delete(s.holding.unsettled, t.unsettled)
	}
	interrupted, err := outcome.Of(t.message)
	if s.search != nil {
		s.withdraw(t.offset, !interrupted)
	}
	if finished = err == nil || d.failed(t, err, interrupted); finished {
		s.finishTask(t, d.Ordered)
		if err != nil && s.search != nil {
			signal(s.link.member.commitSoon) // the next death would repeat the hand-back
		}
	} else if t.unsettled != nil {
		s.holding.keepUnsettled(t)
	}
	d.returned(t)
	return finished
}

// returned notes that no worker has t any more.
func (d *dispatcher) returned(t *task) {
	s := t.stream
	if t.settled = true; t.rides && !s.stopped {
		s.tasks.riding--
	}
	if s.search != nil {
		s.withdraw(t.offset, false)
		s.reviewSearch()
	}
	s.holding.callReturned()
	if t.solitude != nil {
		d.endSolitude(t.solitude)
	}
	if s.question != nil && s.question.Offset == t.offset {
		s.link.member.interruptSync() // the next heartbeat has the answer
	}
	if s.hasTask() {
		d.consumer.ready.push(s)
	}
}

// Holds implements handling.Source.
func (d *dispatcher) Holds(call *call, now time.Duration) bool {
	return !slices.ContainsFunc(call.Work, func(t task) bool {
		return t.stream.holding.endedAt != 0 || now >= t.stream.link.member.trustedUntil
	})
}

// running yields the tasks of s that a worker has, each with its call.
func (d *dispatcher) running(s *stream) iter.Seq2[*call, *task] {
	return func(yield func(*call, *task) bool) {
		for call := range d.pool.Calls() {
			for i := range call.Work {
				if t := &call.Work[i]; t.stream == s && !t.settled && !yield(call, t) {
					return
				}
			}
		}
	}
}
