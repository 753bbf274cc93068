package consumer

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// A hand-back that got no answer may have parked its message. Only this consumer can find out, by repeating the very
// request. So it does that before it gives up the queue, whose next owner would fail the message a second time.

func (h *holding) keepUnsettled(t *task) {
	if h.unsettled == nil {
		h.unsettled = make(map[*wire.HandBackRequest]task)
	}
	h.unsettled[t.unsettled] = *t
}

// settleHandBacks repeats the unanswered hand-backs that no worker will take again. Once one stays unanswered, it gives
// up the rest. It takes half of the time that ctx has left at most, since a commit follows.
func (m *member) settleHandBacks(ctx context.Context) {
	c, d := m.consumer, m.consumer.dispatcher
	c.mu.Lock()
	defer c.mu.Unlock()
	var left []task
	for h := range m.holdings() {
		if len(h.unsettled) > 0 && h.endedAt == 0 && h.running == 0 && (h.recalledAt != 0 || d.pool.Draining()) {
			left = slices.AppendSeq(left, maps.Values(h.unsettled))
		}
	}
	if deadline, bounded := ctx.Deadline(); bounded && len(left) > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/2)
		defer cancel()
	}
	var (
		silence error
		doubted int
	)
	for _, t := range left {
		parked := false
		if silence == nil {
			c.mu.Unlock()
			reply, err := cluster.Call(ctx, m.group, c.cluster.Schedule.HandBack, t.unsettled)
			c.mu.Lock()
			if code := errcode.Of(err); code.Uncertain() || code.Retriable() {
				if ctx == m.life && ctx.Err() != nil {
					return // Close has interrupted the background's attempt, and makes its own
				}
				silence = err
			}
			parked = err == nil && len(reply.Failures) == 0
		}
		h := t.stream.holding
		if _, open := h.unsettled[t.unsettled]; open && parked {
			t.stream.finishTask(&t, c.config.Ordered)
		} else if open && silence != nil {
			doubted++
		}
		delete(h.unsettled, t.unsettled)
	}
	if doubted > 0 {
		err := fmt.Errorf("%d failed messages will be delivered again, and may also have been parked for a retry: %w", doubted, silence)
		c.alerts.Warn("giving up queues whose hand-backs got no answer", "error", err)
		if d.pool.Draining() {
			d.doubt = err
		}
	}
}
