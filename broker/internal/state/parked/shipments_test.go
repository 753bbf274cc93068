package parked

import (
	"bytes"
	"errors"
	"testing"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
)

// fromCheckpoint returns a replica that knows r's past only from a checkpoint.
func (r *replica) fromCheckpoint() *replica {
	r.Helper()
	r.archiveOldest(func() {})
	next := r.successor()
	if !bytes.Equal(next.Snapshot(), r.Snapshot()) {
		r.Fatal("the replicas differ")
	}
	return next
}

func TestShipmentClaimsItsMessages(t *testing.T) {
	r, topicID := foundReplica(t)
	set, to := Set{Kind: Timer, TopicID: topicID}, &schedulestate.Target{ClusterID: 1, Group: "b", TopicID: topicID}
	r.parkAll(schedulestate.Park{}, recordOf(Timer, topicID, 0), recordOf(Timer, topicID, 0))
	id := r.PublicID(0)
	r.log.Commit(Dispatch(7, to, set, []uint64{0}, true))
	r.log.Commit(Dispatch(8, to, set, []uint64{1}, true))
	r.log.Commit(Dispatch(8, &schedulestate.Target{ClusterID: 1, Group: "c"}, set, []uint64{0}, true))

	r = r.fromCheckpoint()
	r.log.Commit(Settle([]Settlement{{Action: Withdraw, Set: set, IDs: []uint64{0}}}))
	shipments := r.Shipments()
	if len(shipments) != 1 || r.Fate(id) != Pending || !r.Claimed(0) || r.Claimed(1) {
		t.Fatalf("%d shipments, and fate %v; want the first alone, with its timer pending", len(shipments), r.Fate(id))
	}
	r.log.Commit(Conclude(shipments[0], false))
	r.log.Commit(Dispatch(9, to, set, []uint64{0}, true))
	r.log.Commit(Conclude(shipments[0], true)) // a late repeat, which is not about the new shipment
	again := r.Shipments()[0]
	if again.Sender != 7 || r.Fate(id) != Pending {
		t.Fatalf("sender %d, and fate %v", again.Sender, r.Fate(id))
	}
	r.log.Commit(Conclude(again, true))
	if r = r.fromCheckpoint(); r.Fate(id) != Unknown || r.Census().ByKind[Timer] != 1 {
		t.Fatalf("a timer that was carried away has fate %v", r.Fate(id))
	}
}

func TestShipmentIsAnsweredOnce(t *testing.T) {
	r, topicID := foundReplica(t)
	set := Set{Kind: Timer, TopicID: topicID}
	deliver := func(term, index int64, layoutEpoch routing.LayoutEpoch) error {
		result := r.log.Commit(AcceptDeliveries(Receipt{Sender: 7, Term: term, Index: index}, set, layoutEpoch, []Delivery{{0, batchOf([]byte("body"))}}))
		if receipt, ok := result.Reply.(*Receipt); ok && receipt.Refusal != 0 {
			return errcode.Code(receipt.Refusal)
		}
		return result.Refusal
	}
	for i, step := range []struct {
		term, index int64
		layoutEpoch routing.LayoutEpoch
		want        error
		stored      uint64
	}{
		{1, 10, 1, nil, 1},
		{1, 10, 2, nil, 1},
		{1, 11, 2, errcode.StaleLayout, 1},
		{1, 11, 1, errcode.StaleLayout, 1},
		{1, 10, 1, errcode.OutOfSequence, 1},
		{2, 5, 1, nil, 2}, // the sender has lost its tail
	} {
		err := deliver(step.term, step.index, step.layoutEpoch)
		q, _ := r.topics.Queue(topicID, 0)
		if _, end := q.Stored.Bounds(); !errors.Is(err, step.want) || end != step.stored {
			t.Fatalf("step %d: %v and %d messages; want %v and %d", i, err, end, step.want, step.stored)
		}
		r = r.fromCheckpoint()
	}
}

func TestCarriedTimersKeepTheirFirstIDs(t *testing.T) {
	r, topicID := foundReplica(t)
	set := Set{Kind: Timer, TopicID: topicID}
	var (
		origins []Origin
		records []Record
	)
	for _, id := range []wire.ParkedID{{Epoch: 1, Number: 5}, {Epoch: 1, Number: 9}, {Epoch: 1, Number: 2}, {Epoch: 3, Number: 9}} {
		origins, records = append(origins, Origin{wire.Issuer{ClusterID: 2, Group: 3}, id}), append(records, recordOf(Timer, topicID, 0))
	}
	r.parkAll(schedulestate.Park{}, recordOf(Timer, topicID, 0))
	r.log.Commit(AcceptRecords(Receipt{Sender: 7}, set, 1, records, origins))
	r = r.fromCheckpoint()
	hourLater := func() {
		r.log.Time += decisionMemory.Milliseconds()
		r.log.Commit(Settle(nil))
	}
	for range 3 {
		hourLater()
	}
	for i, origin := range origins {
		if id := r.Adopted(origin); id == nil || id.Number != int64(i+1) || r.Fate(id) != Pending || r.OriginOf(uint64(i+1), wire.Issuer{}) != origin {
			t.Fatalf("timer %d is found as %v", i, id)
		}
	}
	r.log.Commit(Settle([]Settlement{{Action: Withdraw, Set: set, IDs: []uint64{1, 2, 3, 4}}}))
	if hourLater(); r.Adopted(origins[0]) == nil {
		t.Fatal("a cancellation is forgotten within the hour")
	}
	if hourLater(); len(r.forwarding.aliases) > 0 {
		t.Fatal("the ids of settled timers are kept")
	}
}
