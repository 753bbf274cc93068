package native

import (
	"context"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/sharing"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
)

// Shared implements wire.Shared.
type Shared struct{ *Groups }

var _ wire.Shared = (*Shared)(nil)

// receiver is member for a client that may be none.
func (s *Shared) receiver(ctx context.Context, ref *wire.MemberRef) (c consumers.Client, err error) {
	if ref == nil {
		return c, errNoGroup
	}
	c, err = s.client(ctx, &wire.GroupRef{ClusterID: ref.ClusterID, Group: ref.Group})
	c.Instance, c.Shared = ref.Instance, true
	return c, err
}

func milliseconds(ms int32) time.Duration { return time.Duration(ms) * time.Millisecond }

func (s *Shared) JoinShared(ctx context.Context, req *wire.JoinSharedRequest) (*wire.JoinGroupResponse, error) {
	if req.Join == nil {
		return nil, errNoGroup
	}
	c, err := s.receiver(ctx, req.Join.Member)
	if err == nil && req.InvisibleMs != 0 {
		err = consumers.CheckInvisible(milliseconds(req.InvisibleMs))
	}
	if err == nil && (c.Instance == 0) != (req.Join.Name == "") {
		err = errcode.New(errcode.InvalidArgument, "a member has both an instance and a name, and any other receiver has neither")
	}
	if err != nil {
		return nil, err
	}
	joining := joiningOf(c, req.Join)
	if req.InvisibleMs != 0 {
		joining.Silence = max(milliseconds(req.InvisibleMs), consumers.ShortestMemberLease)
	}
	joined, err := s.Groups.Groups.Join(ctx, joining)
	return &wire.JoinGroupResponse{Topics: joined.Starts, Changes: joined.Changes}, err
}

var answers = sync.Pool{New: func() any { return new(sharing.Received) }}

// Receive returns a response that is valid until rpc.AfterReply.
func (s *Shared) Receive(ctx context.Context, req *wire.ReceiveRequest) (*wire.ReceiveResponse, error) {
	c, err := s.receiver(ctx, req.Member)
	if err != nil {
		return nil, err
	}
	call := &sharing.Receive{
		Client: c, Messages: int(req.MaxMessages), Bytes: int(req.MaxBytes), Wait: min(milliseconds(req.WaitMs), maxWait), Invisible: milliseconds(req.InvisibleMs),
		Request: req.Request, MaxRetries: req.MaxRetries, Busy: req.Busy, Receiver: req.Receiver,
		Awaited: rpc.Awaited, Holding: rpc.StandAside, Reserve: rpc.Reserve,
	}
	for _, t := range req.Topics {
		source := sharing.Source{TopicID: t.TopicID, Queue: sharing.AnyQueue, Filter: t.Filter}
		if t.Queue != nil {
			source.Queue = *t.Queue
		}
		call.Sources = append(call.Sources, source)
	}
	got, _ := answers.Get().(*sharing.Received)
	rpc.AfterReply(ctx, func() {
		got.Reset()
		answers.Put(got)
	})
	if err := s.Sharing.Receive(ctx, call, got); err != nil {
		return nil, err
	}
	response := &wire.ReceiveResponse{
		InvisibleMs: int32(got.Invisible.Milliseconds()), Alone: got.Alone, DrainMs: int32((got.Drain + time.Millisecond - 1).Milliseconds()),
		Available: got.Available, Gaps: got.Gaps, Failures: got.Failures, Ordered: got.Kind.Ordered,
	}
	for i := range got.Deliveries {
		response.Deliveries = append(response.Deliveries, deliveryOf(&got.Deliveries[i]))
	}
	return response, nil
}

func deliveryOf(d *sharing.Delivery) *wire.Delivery {
	ranges, batches := make([]wire.LeasedRange, len(d.Ranges)), make([]wire.StoredBatch, len(d.Batches))
	out := &wire.Delivery{
		TopicID: d.Track.TopicID, Queue: d.Track.Queue, Retry: d.Track.Retry, End: d.End,
		Ranges: make([]*wire.LeasedRange, len(ranges)), Batches: make([]*wire.StoredBatch, len(batches)),
	}
	for i, l := range d.Ranges {
		ranges[i], out.Ranges[i] = wire.LeasedRange{First: l.First, End: l.End, Token: l.Token, Attempt: l.Attempt}, &ranges[i]
	}
	for i := range d.Batches {
		batches[i], out.Batches[i] = storedBatch(&d.Batches[i]), &batches[i]
	}
	return out
}

func (s *Shared) Settle(ctx context.Context, req *wire.SettleRequest) (*wire.SettleResponse, error) {
	c, err := s.client(ctx, req.Group)
	if err == nil && len(req.Abandoned) > 0 {
		err = s.Sharing.Abandon(ctx, c.Group, req.Abandoned)
	}
	if err == nil {
		err = s.Sharing.Confirm(ctx, c.Group, req.Told)
	}
	if err != nil {
		return nil, err
	}
	stale, err := s.Sharing.Settle(ctx, c.Group, req.Settlements)
	return &wire.SettleResponse{Stale: stale}, err
}

func (s *Shared) Renew(ctx context.Context, req *wire.RenewRequest) (*wire.RenewResponse, error) {
	c, err := s.member(ctx, req.Member)
	if err == nil {
		err = rpc.StandAside(ctx)
	}
	if err != nil {
		return nil, err
	}
	c.Shared = true
	return s.Sharing.Renew(ctx, c, sharing.Heartbeat{
		Revision: req.Revision, TopicVersion: req.TopicVersion, TermMs: req.TermMs, NextRequest: req.NextRequest, Holding: req.Holding,
	})
}

func (s *Shared) SetGroup(ctx context.Context, req *wire.SetGroupRequest) (*wire.Empty, error) {
	c, err := s.client(ctx, req.Group)
	if err != nil {
		return nil, err
	}
	return &wire.Empty{}, s.Groups.Groups.Configure(ctx, c.Group, req.Settings, req.DryRun)
}
