package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

// SeekSpec says where to move a consumer group in one topic.
type SeekSpec struct {
	Group, Topic string
	To           perigee.Position
	// Reader names the one member of a broadcast group to move. The default is all.
	Reader string
	// DryRun only reports what would move.
	DryRun bool
	// Planned, if set, is what a dry run returned. No queue then moves to beyond its After, so a message that has arrived
	// since is not passed over. If the topic has been made anew, or the group has been moved back so that more would be
	// passed over, the error matches perigee.ErrChangeConflict.
	Planned *SeekPlan
}

// OffsetMove is what a seek does to one queue.
type OffsetMove struct {
	Queue int
	// Reader is, in a broadcast group, the name of the member that this concerns.
	Reader        string
	Before, After int64
	// A group may have finished messages beyond Before, as a shared one does behind a slow job. FinishedAhead counts
	// those from After on, and FinishedPassed the others.
	FinishedAhead, FinishedPassed int64
}

// Replayed returns how many finished messages are delivered again.
func (m OffsetMove) Replayed() int64 { return max(m.Before-m.After, 0) + m.FinishedAhead }

// Skipped returns how many unfinished messages are passed over.
func (m OffsetMove) Skipped() int64 { return max(m.After-m.Before, 0) - m.FinishedPassed }

// SeekGroup moves a consumer group's offsets, whether or not it is running. Members finish the calls that
// they have begun, and go on from the new offsets. Retries that are under way still arrive.
//
// An offset that is no longer retained stands for the first one that is.
//
// Nothing moves unless every broker group concerned answers. If one fails after that, the error says so,
// and the seek is to be repeated. An ordered group reads in order from the new offsets, across every
// expansion and move. A topic that has finished migrating away is refused with perigee.ErrChangeConflict.
func (c *Client) SeekGroup(ctx context.Context, spec SeekSpec) ([]OffsetMove, error) {
	route, ref, err := c.groupTopic(ctx, spec.Group, spec.Topic)
	if err != nil {
		return nil, err
	}
	planned := cmp.Or(spec.Planned, &SeekPlan{Generation: route.Topic.ID})
	if planned.Generation != route.Topic.ID {
		return nil, errMadeAnew(spec.Topic, route.Topic.ID, planned.Generation)
	}
	if err := c.checkFollowed(ctx, spec, route.Topic); err != nil {
		return nil, err
	}
	place, err := position.Resolve(ctx, c.cluster, route, spec.To)
	if err != nil {
		return nil, err
	}
	request := &wire.SeekGroupRequest{Group: ref, TopicID: route.Topic.ID, To: place, Reader: spec.Reader, DryRun: true}
	for _, m := range planned.Moves {
		request.Bounds = append(request.Bounds, &wire.QueueOffset{Queue: int32(m.Queue), Offset: m.After})
	}
	hosts, stub := position.Address(route, request), c.cluster.Groups
	seek := func() ([]*wire.SeekGroupResponse, error) {
		replies, errs := inParallel(hosts, func(g *cluster.Group) (*wire.SeekGroupResponse, error) {
			reply, err := cluster.Call(ctx, g, stub.SeekGroup, request)
			if errors.Is(err, errcode.GroupNotFound) && spec.DryRun && route.Topic.Layout.Epoch > 1 {
				return nil, nil
			}
			return reply, err
		})
		if replies = slices.DeleteFunc(replies, func(r *wire.SeekGroupResponse) bool { return r == nil }); len(replies) == 0 {
			errs = append(errs, errNotRead(spec.Group, spec.Topic))
		}
		return replies, cmp.Or(errs...)
	}
	replies, err := seek()
	if errors.Is(err, errcode.GroupNotFound) && !spec.DryRun && route.Topic.Layout.Epoch > 1 {
		if err = c.SpreadGroup(ctx, spec.Group, spec.Topic); err == nil {
			replies, err = seek()
		}
	}
	if err != nil {
		return nil, err
	}
	if !spec.DryRun {
		if err := checkPlanned(spec, movesOf(replies)); err != nil {
			return nil, err
		}
		if spec.To == perigee.Latest() {
			keepProgress(request.Bounds, movesOf(replies))
		}
		request.DryRun, request.SkipLimits = false, skipLimits(spec)
		if err := position.Number(ctx, stub, hosts, request); err != nil {
			return nil, err
		}
		if replies, err = seek(); errors.Is(err, errcode.ChangeConflict) && len(hosts) == 1 {
			return nil, fmt.Errorf("nothing was moved: %w", err)
		} else if err != nil {
			return nil, fmt.Errorf("some queues may have moved, so repeat the seek: %w", err)
		}
	}
	return movesOf(replies), nil
}

func movesOf(replies []*wire.SeekGroupResponse) (moves []OffsetMove) {
	for _, reply := range replies {
		for _, m := range reply.Moves {
			moves = append(moves, OffsetMove{
				Queue: int(m.Queue), Reader: m.Reader, Before: m.Before, After: m.After,
				FinishedAhead: m.GetFinishedAhead(), FinishedPassed: m.GetFinishedPassed(),
			})
		}
	}
	slices.SortFunc(moves, func(a, b OffsetMove) int {
		return cmp.Or(cmp.Compare(a.Reader, b.Reader), cmp.Compare(a.Queue, b.Queue))
	})
	return moves
}
