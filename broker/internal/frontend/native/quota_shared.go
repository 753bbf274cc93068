package native

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/sharing"
	"github.com/perigeemq/perigee/broker/internal/frontend/quota"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// LimitShared returns a service that keeps receives to their quotas. They wait before anything is leased, so no lease
// runs meanwhile.
func LimitShared(inner wire.Shared, limiter *quota.Limiter) wire.Shared {
	return &limitedShared{inner, limiter}
}

type limitedShared struct {
	wire.Shared
	limiter *quota.Limiter
}

func (s *limitedShared) Receive(ctx context.Context, req *wire.ReceiveRequest) (*wire.ReceiveResponse, error) {
	if req.Member == nil {
		return nil, errNoGroup
	}
	c := callerOf(ctx, req.Member.Instance)
	var awaited int64
	var over bool
	if s.limiter.Active() && len(req.Topics) > 0 {
		var err error
		if awaited, over, err = s.narrow(ctx, c, req); err != nil {
			return nil, err
		}
	}
	response, err := s.Shared.Receive(ctx, req)
	if awaited != 0 && (err != nil || !slices.ContainsFunc(response.Deliveries, func(d *wire.Delivery) bool { return d.TopicID == awaited })) {
		s.limiter.Consumed(c, s.limiter.Topic(awaited), 0)
	}
	if err != nil {
		return nil, err
	}
	response.Available = response.Available && !over
	for _, d := range response.Deliveries {
		bytes := 0
		for _, b := range d.Batches {
			bytes += len(b.Data)
		}
		s.limiter.Consumed(c, s.limiter.Topic(d.TopicID), bytes)
	}
	return response, nil
}

// narrow cuts a request down to what its quotas allow now. If that is nothing it waits, and returns for which
// topic, or that the wait is over.
func (s *limitedShared) narrow(ctx context.Context, c quota.Client, req *wire.ReceiveRequest) (awaited int64, over bool, _ error) {
	lower := func(room int) { req.MaxBytes = min(cmp.Or(req.MaxBytes, sharing.DefaultBytes), int32(room)) }
	var soonest *wire.ReceiveTopic
	var after time.Duration
	req.Topics = slices.DeleteFunc(req.Topics, func(t *wire.ReceiveTopic) bool {
		room, err := s.limiter.Read(c, s.limiter.Topic(t.TopicID))
		if err == nil {
			lower(room)
		} else if wait := errcode.RetryAfter(err); soonest == nil || wait < after {
			soonest, after = t, wait
		}
		return err != nil
	})
	if soonest == nil {
		return 0, false, nil
	}
	if len(req.Topics) > 0 { // the others go on, and the receiver is back in time for this one
		req.WaitMs = min(req.WaitMs, int32(after.Milliseconds())+1)
		return 0, false, nil
	}
	began, wait := time.Now(), min(milliseconds(req.WaitMs), maxWait)
	room, err := awaitRead(ctx, s.limiter, c, s.limiter.Topic(soonest.TopicID), cmp.Or(max(wait, 0), quotaPatience))
	req.Topics, req.WaitMs = append(req.Topics, soonest), int32(max(wait-time.Since(began), 0).Milliseconds())
	switch {
	case err == nil:
		lower(room)
		return soonest.TopicID, false, nil
	case wait <= 0 || req.WaitMs > 0:
		return 0, false, err
	}
	req.MaxMessages = 0 // its wait is over, and it ends as a long poll does that finds nothing
	return 0, true, nil
}
