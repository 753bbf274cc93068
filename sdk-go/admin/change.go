package admin

import (
	"context"
	"fmt"
	"hash/fnv"
	"math"
	"slices"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// ChangeSpec describes an expansion or a move.
type ChangeSpec struct {
	Topic string
	// Queues is how many take writes afterwards. For a move, the default is as many as now.
	Queues int
	// Groups are the broker groups for the new queues, which must be registered and not retired. The default is all such.
	// Each new queue goes to the one that has the fewest of the topic.
	Groups []string
	// FromEpoch, if set, is the topic's LayoutEpoch when the change was decided on. Equal specs then make one
	// change, however many callers pass them, and a layout that has changed otherwise is a conflict.
	FromEpoch int
	// DryRun only returns the plan.
	DryRun bool
}

// ChangePlan is what an expansion or a move does.
type ChangePlan struct {
	Kind  ChangeKind
	Topic string
	// FromEpoch is the layout's epoch before.
	FromEpoch int
	// Before and After are the queues that take writes, in the order of their hash slots.
	Before, After []Queue
	// KeysMoved is the expected share of keys that get another queue, from 0 to 1.
	KeysMoved float64
	// Readers are the topic's consumer groups. They are looked up only in a dry run.
	Readers []Reader
	// Incomplete is set if some broker group did not answer, so that Readers may lack something.
	Incomplete error
}

// ExpandTopic adds queues to a topic, and returns once they take writes. Keys stay in order.
//
// It fails with perigee.ErrChangeConflict while another change is under way, and with
// perigee.ErrChangeAborted if a broker group stays silent for 6 s. The home group takes a change to one of
// its ends without the caller.
func (c *Client) ExpandTopic(ctx context.Context, spec ChangeSpec) (ChangePlan, error) {
	return c.changeLayout(ctx, wire.ChangeKind_Expand, spec)
}

// MoveTopic is like ExpandTopic, but replaces every queue. The old ones are retired: they are still read.
func (c *Client) MoveTopic(ctx context.Context, spec ChangeSpec) (ChangePlan, error) {
	return c.changeLayout(ctx, wire.ChangeKind_Move, spec)
}

func (c *Client) changeLayout(ctx context.Context, kind wire.ChangeKind, spec ChangeSpec) (ChangePlan, error) {
	if spec.Queues < 0 || spec.Queues > math.MaxInt32 {
		return ChangePlan{}, errcode.New(errcode.InvalidArgument, "a topic cannot have %d queues", spec.Queues)
	}
	if spec.FromEpoch < 0 || spec.FromEpoch > math.MaxInt32 {
		return ChangePlan{}, errcode.New(errcode.InvalidArgument, "no layout has epoch %d", spec.FromEpoch)
	}
	route, err := c.cluster.FreshTopic(ctx, spec.Topic)
	if err != nil {
		return ChangePlan{}, err
	}
	groups, err := c.placement(ctx, spec.Groups)
	if err != nil {
		return ChangePlan{}, err
	}
	request := &wire.ChangeLayoutRequest{
		Name: spec.Topic, ID: route.Topic.ID, Kind: kind, Queues: int32(spec.Queues), Groups: groups,
		FromEpoch: int32(spec.FromEpoch), DryRun: spec.DryRun, Token: chance.ID(),
	}
	if spec.FromEpoch != 0 {
		request.Token = tokenOf(fmt.Sprint(kind, spec.FromEpoch, spec.Queues, groups))
	}
	reply, err := cluster.CallHome(ctx, c.cluster, c.cluster.Broker.ChangeLayout, request)
	if err != nil {
		return ChangePlan{}, err
	}
	plan := ChangePlan{Kind: changeKinds[kind], Topic: spec.Topic, KeysMoved: 1}
	before, after := route.Topic.Layout, reply.Topic.GetLayout().GetSlots()
	if spec.DryRun {
		before, after = reply.Topic.GetLayout(), reply.Topic.GetChange().GetSlots()
		plan.Readers, plan.Incomplete = c.Readers(ctx, spec.Topic)
	} else {
		c.cluster.Learn(reply.Topic)
	}
	plan.FromEpoch, plan.Before, plan.After = int(before.Epoch), queuesFrom(before.Slots), queuesFrom(after)
	if kind == wire.ChangeKind_Expand {
		plan.KeysMoved = 1 - float64(len(plan.Before))/float64(len(plan.After))
	}
	return plan, nil
}

// tokenOf returns the same token to everyone who asks for the same change.
func tokenOf(change string) int64 {
	h := fnv.New64a()
	h.Write([]byte(change))
	return int64(h.Sum64()>>1) | 1
}

// placement returns the broker groups named, or else all that are registered and not retired, in order.
func (c *Client) placement(ctx context.Context, named []string) ([]string, error) {
	survey, err := c.cluster.Survey(ctx, false)
	if err != nil {
		return nil, err
	}
	return cluster.Placement(survey.Cluster, slices.Compact(slices.Sorted(slices.Values(named))))
}

// AbortChange takes back a change that is not yet published. If there is none, it fails with
// perigee.ErrChangeConflict.
func (c *Client) AbortChange(ctx context.Context, topic string) (Topic, error) {
	return updateTopic(ctx, c, topic, c.cluster.Broker.AbortLayoutChange, func(id int64) *wire.TopicRef { return &wire.TopicRef{Name: topic, ID: id} })
}
