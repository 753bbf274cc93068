package schedule

import (
	"context"
	"errors"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/perigeemq/perigee/broker/internal/core/logtime"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/internal/clock"
	"github.com/perigeemq/perigee/proto/sleep"
)

const (
	// fireCount bounds one command. Only one is in flight, so sends get their turn during any backlog.
	fireCount = 1 << 11
	// faultPause is how long until something that failed is tried again.
	faultPause = 250 * time.Millisecond
	// longestSleep bounds how long a step of the log's time goes unnoticed.
	longestSleep = time.Second
)

// held is the ids that are due and cannot be routed yet, by topic. They wait outside the timeline, so that
// they cost other topics nothing.
type held map[int64]*roaring64.Bitmap

func (h held) add(topicID int64, id uint64) {
	if h[topicID] == nil {
		h[topicID] = roaring64.New()
	}
	h[topicID].Add(id)
}

// releaseHeld puts back the ids of the topics that can be routed again.
func (s *Service) releaseHeld(h held, warn func(error)) {
	for topicID, ids := range h {
		_, err := s.locate(topicID)
		if _, still := errors.AsType[*unroutable](err); !still {
			s.putBack(ids)
			delete(h, topicID)
		} else if unlessPassing(err) != nil {
			warn(err)
		}
	}
}

// fire acts on whatever comes due, until ctx ends.
func (s *Service) fire(ctx context.Context, term replication.Term, d *dispatcher) {
	waiting := make(held)
	defer func() {
		for _, ids := range waiting {
			s.putBack(ids)
		}
	}()
	timer := time.NewTimer(0)
	defer timer.Stop()
	var warnings throttle
	warn := func(err error) {
		if ctx.Err() == nil && warnings.allow() {
			s.Logger.Warn("parked messages that are due are held up", "error", err)
		}
	}
	var future futureScan
	for !s.Time.Sure() && ctx.Err() == nil {
		_ = sleep.For(ctx, layoutPause)
	}
	for ctx.Err() == nil {
		s.releaseHeld(waiting, warn)
		wait, sooner := longestSleep, s.Store.Sooner()
		if s.scanFuture(&future) {
			wait = 0
		}
		if err := s.fireDue(ctx, term, d, waiting, future.due, warn); err != nil {
			warn(err)
			wait, sooner = faultPause, nil
		} else if due, ok := s.Store.FirstDue(); ok {
			wait = min(wait, time.UnixMilli(max(due, 0)).Sub(s.Log.Now()))
		}
		if len(waiting) > 0 && sooner != nil {
			wait = min(wait, layoutPause)
		}
		timer.Reset(wait)
		select {
		case <-timer.C:
		case <-sooner:
		case <-ctx.Done():
		}
	}
}

// fireDue commits one command. A message that cannot be read goes to warn, and waits alone.
func (s *Service) fireDue(ctx context.Context, term replication.Term, d *dispatcher, waiting held, sooner map[uint64]int64, warn func(error)) error {
	ages, p := s.Time.Ages(), s.newPlan()
	now := ages.Now
	var taken []uint64
	planned := roaring64.New()
	for visits := 0; visits < fireCount && !p.full(); visits++ {
		id, ok := s.Store.NextDue(now)
		if !ok {
			break
		}
		if planned.Contains(id) {
			continue // scanFuture added it to the timeline again
		}
		set, due, err := s.planDue(p, id, ages, sooner)
		away, leaves := errors.AsType[*elsewhere](err)
		_, waits := errors.AsType[*unroutable](err)
		switch {
		case isSettled(err):
		case leaves:
			d.offer(&away.to, job{set, fired}, id)
		case waits:
			waiting.add(set.TopicID, id)
		case errors.Is(err, parked.ErrClaimed):
			s.Store.PutBack(now+faultPause.Milliseconds(), id)
		case err != nil:
			warn(s.Reader.Explain(err))
			s.Store.PutBack(now+faultPause.Milliseconds(), id)
		case due > now:
			s.Store.PutBack(due, id)
		default:
			taken = append(taken, id)
			planned.Add(id)
		}
	}
	// Still pending afterwards are those whose batch a cancellation spoiled, and abandoned transactions.
	defer s.Store.PutBack(0, taken...)
	if err := p.commit(ctx, term); err != nil {
		return err
	}
	s.logLosses(p)
	return nil
}

// planDue adds to p what is to be done with id, unless the time that it returns is after now.
func (s *Service) planDue(p *plan, id uint64, ages logtime.Ages, sooner map[uint64]int64) (set parked.Set, due int64, err error) {
	r, err := s.Store.ReadIf(id, func(l *parked.Label) bool { return l.Kind == parked.Timer || l.Kind == parked.Retry })
	if err != nil {
		return set, 0, err
	}
	action, due := parked.Deliver, r.Due
	switch r.Kind {
	case parked.Half:
		action = parked.Abandon
	case parked.DeadLetter, parked.Abandoned:
		action, due = parked.Expire, r.Expires
	}
	if at, ok := sooner[id]; ok {
		due = at
	}
	if action != parked.Deliver && due <= ages.Now {
		// What is given up must really have waited so long.
		age := clock.Between(r.Time, due)
		if left := r.Time - ages.Cutoff(age); left > 0 {
			due = ages.Now + min(left, max(age.Milliseconds(), 1))
		}
	}
	if due > ages.Now {
		return r.Set(), due, nil
	}
	return r.Set(), due, p.add(action, id, &r, due)
}

// logLosses tells the operator of the transactions and dead letters that p gave up.
func (s *Service) logLosses(p *plan) {
	for i, done := range p.settlements {
		group, count := done.Set.Group, len(done.IDs)
		switch {
		case !p.applied[i]: // something else settled one of them first
		case done.Action == parked.Abandon:
			s.Logger.Warn("no producer settled some transactions; see `perigee dlq list --transactions`", "producer_group", group, "count", count)
		case done.Action == parked.Expire && done.Set.Kind == parked.Abandoned:
			s.Logger.Warn("unsettled transactions expired", "producer_group", group, "count", count)
		case done.Action == parked.Expire:
			s.Logger.Info("dead letters expired", "consumer_group", group, "count", count)
		}
	}
}
