package leasing

import (
	"testing"
	"time"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

func (b *bed) purge() {
	b.Helper()
	fixture.Get(b.Operator.Purge(b.Ctx, "t", fixture.Get(b.Operator.PlanPurge(b.Ctx, "t", time.Time{}))(b).Scope))(b)
}

func (b *bed) confirm(gaps []*wire.SharedGap) {
	b.Helper()
	fixture.Get(call(b.Ctx, b, b.shared.Settle, &wire.SettleRequest{Group: b.ref, Told: gaps}))(b)
}

func TestAGapOutlastsFailoversUntilItIsConfirmed(t *testing.T) {
	t.Parallel()
	b := newBed(t, perigeetest.Config{Replicas: 3}, 1)
	w := b.stranger()
	failOver := func() {
		leader := b.Leader("a")
		leader.Stop()
		b.Leader("a")
		leader.Start()
	}
	b.send(0, 3)
	b.purge()
	want := wire.SharedGap{TopicID: b.topicID, Cause: wire.SharedGapCause_Expired, End: 3}
	for range 2 { // the first reply stands for one that was lost with its leader
		if gaps := w.ask(w.request(1, 30_000)).Gaps; len(gaps) != 1 || *gaps[0] != want {
			t.Fatalf("the gaps are %+v", gaps)
		}
		failOver()
	}
	b.confirm([]*wire.SharedGap{&want})
	failOver()
	b.send(3, 4)
	if reply := w.ask(w.request(1, 30_000)); len(reply.Gaps) > 0 || len(reply.Deliveries) != 1 {
		t.Fatalf("after the confirmation came %+v", reply)
	}
}

func TestEveryQueueOfAWideTopicHasItsGapTold(t *testing.T) {
	t.Parallel()
	const queues, messages = 5000, 15_000
	b := newBed(t, perigeetest.Config{}, queues)
	w := b.stranger()
	b.send(0, messages, keyed(messages))
	b.purge()
	missed := make(map[int32]int64)
	for total := int64(0); total < messages; {
		gaps := w.ask(w.request(1, 30_000)).Gaps
		if len(gaps) == 0 {
			t.Fatalf("only %d messages in %d queues were told of", total, len(missed))
		}
		for _, gap := range gaps {
			total, missed[gap.Queue] = total+gap.End-missed[gap.Queue], gap.End
		}
		b.confirm(gaps)
	}
}
