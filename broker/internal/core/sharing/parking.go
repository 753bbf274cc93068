package sharing

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
)

// A failed message leaves its queue in three steps. A round ends its lease, the leader parks it as a retry or a dead letter,
// and another round finishes it. It is unfinished until then, so a new leader goes on from any point, and parks it once.

const (
	// parkAtOnce is how many retries, and how many dead letters, are parked together.
	parkAtOnce = 512
	// parkPause follows a refusal.
	parkPause = time.Second
)

// park runs beside the rounds until no message is left to be parked.
func (d *dispatcher) park() {
	defer d.tell(func(in *inbox) { in.parked = true })
	ctx, warned := d.leadership.ctx, false
	for ctx.Err() == nil {
		leavers := d.group.Leavers(parkAtOnce)
		if len(leavers) == 0 {
			return
		}
		parked, err := d.parkSome(leavers)
		if err == nil || parked || ctx.Err() != nil {
			continue
		}
		if !warned {
			warned = true
			d.Logger.Warn("a shared group's failed messages cannot be made retries or dead letters yet", "consumer_group", d.name, "error", err)
		}
		_ = sleep.For(ctx, parkPause)
	}
}

// parkSome reports whether it has finished any. The error is why it has not finished all.
func (d *dispatcher) parkSome(leavers []consumers.Leaver) (parked bool, err error) {
	now, messages := d.Log.Now().UnixMilli(), make([]*wire.FailedMessage, len(leavers))
	for i, l := range leavers {
		messages[i] = &wire.FailedMessage{
			TopicID: l.TopicID, Queue: l.Queue, Offset: l.Offset, Attempt: l.Attempts, Error: l.Error, Dead: l.Due == 0, DelayMs: max(l.Due-now, 0),
		}
		if l.Retry {
			messages[i].Lane = d.name
		}
	}
	refusals, err := d.HandBack(d.leadership.ctx, d.name, messages, func(i int) int64 { return d.tokenOf(&leavers[i]) })
	if err != nil {
		return false, err
	}
	var (
		c    chore
		step *groupstate.Step
		last consumers.TrackID
	)
	for i, l := range leavers {
		deleted := false
		if len(refusals) > 0 && refusals[0].Item == i {
			refusal := refusals[0].Err
			refusals = refusals[1:]
			_, missing := d.Topics.Queue(l.TopicID, l.Queue)
			if deleted = missing != nil || errors.Is(refusal, errcode.MessageNotFound); !deleted {
				err = refusal
				continue
			}
		}
		if step == nil || l.TrackID != last {
			step, last = consumers.NewStep(groupstate.StepKind_Parked, l.TrackID, l.Placed), l.TrackID
			c.steps = append(c.steps, step)
		}
		step.Ranges = consumers.AppendRange(step.Ranges, l.Offset, l.Offset+1)
		switch n := len(step.Gaps); {
		case !deleted:
		case n > 0 && step.Gaps[n-1].End == l.Offset:
			step.Gaps[n-1].End++
		default:
			step.Gaps = append(step.Gaps, consumers.Stretch{TrackID: l.TrackID, First: l.Offset, End: l.Offset + 1}.Gap(wire.SharedGapCause_Expired))
		}
	}
	if step == nil {
		return false, err
	}
	if err := d.do(d.leadership.ctx, d.name, &c); err != nil {
		return false, err
	}
	return true, err
}

// tokenOf is the same on every leader. A message leaves at most once between two seeks.
func (d *dispatcher) tokenOf(l *consumers.Leaver) int64 {
	data := []byte(d.name)
	for _, n := range []int64{l.TopicID, int64(l.Queue), l.Placed, l.Offset} {
		data = binary.BigEndian.AppendUint64(data, uint64(n))
	}
	if l.Retry {
		data = append(data, 1)
	}
	return int64(xxhash.Sum64(data) | 1)
}
