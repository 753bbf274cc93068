package schedule

import (
	"context"
	"time"

	"github.com/perigeemq/perigee/broker/internal/schedule/parked"
)

const (
	// fireCount bounds one command. Only one is in flight, so sends get their turn during any backlog.
	fireCount = 1 << 11
	// faultPause is how long until something that failed is tried again.
	faultPause = 250 * time.Millisecond
	// longestSleep bounds how long a step of the wall clock goes unnoticed.
	longestSleep = time.Second
)

// fire acts on whatever comes due, until ctx ends.
func (s *Service) fire(ctx context.Context, term uint64) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	var warnings throttle
	warn := func(err error) {
		if ctx.Err() == nil && warnings.allow() {
			s.Logger.Warn("parked messages that are due are held up", "error", err)
		}
	}
	for ctx.Err() == nil {
		wait, sooner := longestSleep, s.Store.Sooner()
		if err := s.fireDue(ctx, term, warn); err != nil {
			warn(err)
			wait, sooner = faultPause, nil
		} else if due, ok := s.Store.FirstDue(); ok {
			wait = min(wait, time.Until(time.UnixMilli(max(due, 0))))
		}
		timer.Reset(wait)
		select {
		case <-timer.C:
		case <-sooner:
		case <-ctx.Done():
		}
	}
}

// fireDue commits one command. A message that cannot be read or routed goes to warn, and waits alone.
func (s *Service) fireDue(ctx context.Context, term uint64, warn func(error)) error {
	now, p := time.Now().UnixMilli(), s.newPlan()
	var taken []uint64
	for visits := 0; visits < fireCount && !p.full(); visits++ {
		id, ok := s.Store.NextDue(now)
		if !ok {
			break
		}
		switch due, err := s.planDue(p, id, now); {
		case isSettled(err):
		case err != nil:
			warn(s.Reader.Explain(err))
			s.Store.PutBack(now+faultPause.Milliseconds(), id)
		case due > now:
			s.Store.PutBack(due, id)
		default:
			taken = append(taken, id)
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
func (s *Service) planDue(p *plan, id uint64, now int64) (due int64, err error) {
	r, err := s.Store.ReadIf(id, func(l *parked.Label) bool { return l.Kind == parked.Timer || l.Kind == parked.Retry })
	if err != nil {
		return 0, err
	}
	action, due := parked.Deliver, r.Due
	switch r.Kind {
	case parked.Half:
		action = parked.Abandon
	case parked.DeadLetter, parked.Abandoned:
		action, due = parked.Expire, r.Expires
	}
	if due > now {
		return due, nil
	}
	return due, p.add(action, id, &r, due)
}

// logLosses tells the operator of the transactions and dead letters that p gave up.
func (s *Service) logLosses(p *plan) {
	for _, done := range p.settlements {
		group, count := done.Set.Group, len(done.IDs)
		switch {
		case done.Action == parked.Abandon:
			s.Logger.Warn("no producer settled some transactions; see `perigee dlq list --transactions`", "producer_group", group, "count", count)
		case done.Action == parked.Expire && done.Set.Kind == parked.Abandoned:
			s.Logger.Warn("unsettled transactions expired", "producer_group", group, "count", count)
		case done.Action == parked.Expire:
			s.Logger.Info("dead letters expired", "consumer_group", group, "count", count)
		}
	}
}
