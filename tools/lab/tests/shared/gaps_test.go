package shared_test

import (
	"sync/atomic"
	"testing"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

func TestAGapThatWasReportedDoesNotComeAgainAfterARestart(t *testing.T) {
	// Each takes one message.
	for name, take := range map[string]func(bed, func(perigee.Gap)){
		"a member": func(b bed, onGap func(perigee.Gap)) {
			c := b.poller(perigee.ConsumerConfig{OnGap: onGap})
			b.poll(c, 1)
			b.Must(c.Commit(b.Ctx))
			b.Must(c.Close(b.Ctx))
		},
		"no member": func(b bed, onGap func(perigee.Gap)) {
			r := request(1, time.Minute)
			r.OnGap, r.Invisible = onGap, time.Hour
			fixture.Get(b.Client.Receive(b.Ctx, r))(b)
		},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, perigeetest.Config{}, 1)
			var gaps atomic.Int32
			onGap := func(perigee.Gap) { gaps.Add(1) }
			b.wantNothing()
			b.send(0, 3, 0)
			fixture.Get(b.Operator.Purge(b.Ctx, topic, fixture.Get(b.Operator.PlanPurge(b.Ctx, topic, time.Time{}))(t).Scope))(t)
			b.send(3, 4, 0)
			take(b, onGap)
			node := b.Leader("a")
			node.Stop()
			node.Start()
			b.send(4, 5, 0)
			if take(b, onGap); gaps.Load() != 1 {
				t.Errorf("the gap was told %d times", gaps.Load())
			}
		})
	}
}
