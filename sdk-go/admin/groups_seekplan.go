package admin

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// SeekPlan is what a seek is held to.
type SeekPlan struct {
	// Generation is the topic's.
	Generation int64
	Moves      []OffsetMove
}

// PlanSeek is a dry run of SeekGroup, whose result can be a spec's Planned.
func (c *Client) PlanSeek(ctx context.Context, spec SeekSpec) (SeekPlan, error) {
	topic, err := c.Topic(ctx, spec.Topic)
	if err != nil {
		return SeekPlan{}, err
	}
	spec.DryRun, spec.Planned = true, &SeekPlan{Generation: topic.Generation}
	moves, err := c.SeekGroup(ctx, spec)
	return SeekPlan{topic.Generation, moves}, err
}

// SkippedByQueue returns how many messages the plan passes over in each queue, for all members together.
func (p SeekPlan) SkippedByQueue() map[int]int64 {
	skipped := make(map[int]int64)
	for _, m := range p.Moves {
		skipped[m.Queue] += m.Skipped()
	}
	return skipped
}

// checkPlanned refuses moves that pass over more than was shown. They may deliver more again, since a running group
// goes on finishing messages while the operator reads the plan.
func checkPlanned(spec SeekSpec, moves []OffsetMove) error {
	if spec.Planned == nil {
		return nil
	}
	shown, now := spec.Planned.SkippedByQueue(), SeekPlan{Moves: moves}.SkippedByQueue()
	for _, m := range moves {
		if now[m.Queue] > shown[m.Queue] {
			return errcode.New(errcode.ChangeConflict, "nothing was moved: group %s has changed since the preview, and would pass over %d of queue %d's messages, not %d; preview the seek again",
				spec.Group, now[m.Queue], m.Queue, shown[m.Queue])
		}
	}
	return nil
}

// skipLimits has each broker group repeat checkPlanned as it applies the seek.
func skipLimits(spec SeekSpec) (limits []*wire.SkipLimit) {
	if spec.Planned == nil {
		return nil
	}
	shown := spec.Planned.SkippedByQueue()
	for _, queue := range slices.Sorted(maps.Keys(shown)) {
		limits = append(limits, &wire.SkipLimit{Queue: int32(queue), Messages: shown[queue]})
	}
	return limits
}

// checkFollowed refuses a seek that no consumer would follow. Those of other protocols read the cluster that they are given.
func (c *Client) checkFollowed(ctx context.Context, spec SeekSpec, topic *wire.Topic) error {
	if !hasLeft(topic) {
		return nil
	}
	if d, err := c.DescribeGroup(ctx, spec.Group); err == nil && d.Protocol != "" {
		return nil
	}
	return errcode.New(errcode.ChangeConflict, "nothing was moved: topic %s has migrated to the cluster at %s, and no consumer reads what it has left here; seek group %s there",
		spec.Topic, strings.Join(topic.Successor.NameServers, ","), spec.Group)
}

// keepProgress raises the bounds that a running group has passed since the preview, so that a seek to the end does not
// take it back. In a broadcast group that is as far as the slowest member has come.
func keepProgress(bounds []*wire.QueueOffset, moves []OffsetMove) {
	reached := make(map[int]int64)
	for _, m := range moves {
		if least, seen := reached[m.Queue]; !seen || m.Before < least {
			reached[m.Queue] = m.Before
		}
	}
	for _, b := range bounds {
		b.Offset = max(b.Offset, reached[int(b.Queue)])
	}
}
