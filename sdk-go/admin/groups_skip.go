package admin

import (
	"context"
	"math"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// SkipSpec names a message that holds up a consumer group.
type SkipSpec struct {
	Group, Topic string
	Queue        int
	// Offset is the message's. If it is nil, the one that DescribeGroup shows as Failing is meant.
	Offset *int64
	// OnlyFailing skips the message at Offset only while it is failing. Set it with an offset that DescribeGroup showed: if
	// somebody else has skipped that message meanwhile, the error then matches perigee.ErrAlreadyDecided.
	OnlyFailing bool
	// Reader names the member of a broadcast group that is held up.
	Reader string
}

// Skipped is the message that Skip took out of a group's way.
type Skipped struct {
	Offset int64
	// Retry is set if it was a retry or a resent dead letter. Those have offsets of their own.
	Retry bool
	// Expired is set if retention had deleted it, so that no dead letter could be made.
	Expired bool
}

// Skip makes a message a dead letter of a consumer group, which then goes on as if it had been handled.
// If Skip succeeds, the message is not delivered from then on. It waits up to 9 s for the queue's owner.
//
// With these errors no dead letter was made: perigee.ErrMessageNotFound if no message is failing, or the one
// named is committed; perigee.ErrGroupConflict if a member has been given the message, or does not let go of it.
// An error that also matches perigee.ErrOutcomeUnknown is the exception: an earlier attempt may have made one.
func (c *Client) Skip(ctx context.Context, spec SkipSpec) (Skipped, error) {
	route, ref, err := c.groupTopic(ctx, spec.Group, spec.Topic)
	if err != nil {
		return Skipped{}, err
	}
	if spec.Queue < 0 || spec.Queue > math.MaxInt32 || route.HostOf(int32(spec.Queue)) == nil {
		return Skipped{}, errcode.New(errcode.InvalidArgument, "topic %q has no queue %d; see `perigee topic describe %s`", spec.Topic, spec.Queue, names.Quote(spec.Topic))
	}
	// Without an offset, a repeat could take the next message that fails.
	policy := cluster.Policy{Once: spec.Offset == nil, Partial: true}
	reply, err := cluster.CallWith(ctx, route.HostOf(int32(spec.Queue)), policy, c.cluster.Groups.SkipMessage, &wire.SkipMessageRequest{
		Group: ref, Queue: &wire.QueueRef{TopicID: route.Topic.ID, Queue: int32(spec.Queue)}, Reader: spec.Reader, Offset: spec.Offset,
		OnlyFailing: &spec.OnlyFailing,
	})
	if err != nil {
		return Skipped{}, err
	}
	return Skipped{Offset: reply.Offset, Retry: reply.Retry, Expired: reply.Expired}, nil
}
