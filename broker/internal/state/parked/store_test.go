package parked

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"slices"
	"testing"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/timeline"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

func (r *replica) wantTimers(want int64) {
	r.Helper()
	if got := r.Census().ByKind[Timer]; got != want {
		r.Fatalf("%d timers are pending, want %d", got, want)
	}
}

// reload goes through a checkpoint, as a restart does.
func (r *replica) reload() { r.must(r.machine.Restore(r.log.Store, r.machine.Snapshot())) }

func TestWritersAndTokensParkARepeatOnce(t *testing.T) {
	r, topic := foundReplica(t)
	timer := recordOf(Timer, topic, 0)
	request := schedulestate.Park{Writer: 7, Sequence: 2}
	first := r.parkAll(request, timer, timer)
	r.parkAll(schedulestate.Park{Tokens: []int64{1, 2}}, timer, timer)
	r.reload()
	r.log.Term++
	if again := r.parkAll(request, timer, timer); again.Term != first.Term || again.First != first.First {
		t.Fatalf("got %v and then %v", first, again)
	}
	if result := r.log.Commit(Park(&schedulestate.Park{Writer: 7, Sequence: 1}, []Record{timer})); !errors.Is(result.Refusal, errcode.OutOfSequence) {
		t.Fatalf("an overtaken request got %v", result)
	}
	third := r.parkAll(schedulestate.Park{Tokens: []int64{2, 3}}, timer, recordOf(Timer, topic, 33))
	r.wantTimers(5)
	if label, err := r.ReadLabel(uint64(third.First)); err != nil || label.Due != 33 {
		t.Fatalf("the record after a skipped one reads as %+v (%v)", label, err)
	}

	r.log.Time += writerMemory.Milliseconds() + 1
	r.parkAll(schedulestate.Park{})
	if r.LastParked(7, 2) != nil {
		t.Fatal("an idle writer is remembered for ever")
	}
}

func TestDecisionsAreRememberedForTheirTimeAndNoMore(t *testing.T) {
	r, topic := foundReplica(t)
	commit := func() *wire.ParkedID {
		parked := r.parkAll(schedulestate.Park{}, recordOf(Half, topic, 0))
		r.log.Commit(Settle([]Settlement{{Action: Deliver, Set: Set{Half, "", topic}, IDs: []uint64{uint64(parked.First)}, LayoutEpoch: 1, Batch: batchOf(nil)}}))
		return &wire.ParkedID{Epoch: parked.Term, Number: parked.First}
	}
	var ids []*wire.ParkedID
	for step := range 20 {
		ids = append(ids, commit())
		r.reload()
		if step >= 4 && r.Fate(ids[step-4]) != Delivered || step >= 9 && r.Fate(ids[step-9]) != Gone {
			t.Fatalf("at step %d, a decision is forgotten within its time or kept for more than twice that", step)
		}
		r.log.Time += decisionMemory.Milliseconds() / 4
	}
}

func TestAnOldTimerKeepsItsTermThroughManyTerms(t *testing.T) {
	r, topic := foundReplica(t)
	r.parkAll(schedulestate.Park{}, recordOf(Timer, topic, 0))
	for range 2 * recentTerms {
		r.log.Term++
		parked := r.parkAll(schedulestate.Park{}, recordOf(Timer, topic, 0))
		r.log.Commit(Settle([]Settlement{{Action: Expire, Set: Set{Timer, "", topic}, IDs: []uint64{uint64(parked.First)}}}))
	}
	if fate := r.Fate(&wire.ParkedID{Epoch: 1}); fate != Pending || len(r.issued) > recentTerms+2 {
		t.Fatalf("the fate is %v, with %d issued remembered", fate, len(r.issued))
	}
}

func TestManyTimersMakeASmallCheckpointAndAreReadBackFromTheArchive(t *testing.T) {
	const timers = 8 * timeline.RunLength
	r, topic := foundReplica(t)
	r.parkAll(schedulestate.Park{}, slices.Repeat([]Record{recordOf(Timer, topic, 5)}, timers)...)
	for last := r.log.Store.LastIndex(); r.log.Store.FirstIndex() <= last; {
		r.archiveOldest(func() {})
	}
	if size := len(r.Snapshot()); size > timers/4 {
		t.Fatalf("the checkpoint of %d timers has %d bytes", timers, size)
	}
	r.reload()
	if !r.fillTimeline() || r.timeline.Held() != timers {
		t.Fatalf("%d of %d timers were read back", r.timeline.Held(), timers)
	}

	cancelled, _ := r.Page(Set{Kind: Timer}, 1, timers)
	r.log.Commit(Settle([]Settlement{{Action: Withdraw, Set: Set{Timer, "", topic}, IDs: cancelled}}))
	r.Sweep(t.Context())
	if held, left := r.timeline.Held(), r.takeAll(); held > timers/2+1 || !slices.Equal(left, []uint64{0}) {
		t.Fatalf("after the cancellations the timeline holds %d entries, and yields %v", held, left)
	}
}

func TestDropRetriesLeavesDeadLettersAndOtherGroups(t *testing.T) {
	r, topic := foundReplica(t)
	records := []Record{recordOf(Retry, topic, 0), recordOf(DeadLetter, topic, 0), recordOf(Retry, topic, 0)}
	records[0].Group, records[1].Group, records[2].Group = "g", "g", "h"
	r.parkAll(schedulestate.Park{}, records...)
	r.DropRetries("g")
	if left := r.takeAll(); !slices.Equal(left, []uint64{1, 2}) {
		t.Fatalf("left are %v", left)
	}
}

var sampleRecord = Record{
	Label{Kind: DeadLetter, TopicID: 2, Queue: 3, Group: "g", Time: 4, Due: 5, Expires: 6, Attempts: 7, Error: "no"}, []byte{0xAA, 0xBB},
}

func TestRecordLayout(t *testing.T) {
	const golden = "0103" + "01" + "0200" + "02000000" + "03000000" + "07000000" +
		"0200000000000000" + "0400000000000000" + "0500000000000000" + "0600000000000000" + "67" + "6e6f" + "83e1402c" + "aabb"
	if got := hex.EncodeToString(sampleRecord.appendTo(nil)); got != golden {
		t.Fatalf("got  %s\nwant %s", got, golden)
	}
}

func FuzzRecords(f *testing.F) {
	f.Add(sampleRecord.appendTo(sampleRecord.appendTo(nil)))
	f.Fuzz(func(t *testing.T, data []byte) {
		records, err := parseRecords(data)
		if err != nil {
			return
		}
		var encoded []byte
		for i := range records {
			encoded = records[i].appendTo(encoded)
		}
		if again, err := parseRecords(encoded); err != nil || len(encoded) != len(data) || !reflect.DeepEqual(again, records) {
			t.Fatalf("%+v came back as %+v (%v)", records, again, err)
		}
	})
}

// FuzzCommands checks that a malformed command is an error rather than a panic, and that whatever state the
// others leave survives a checkpoint.
func FuzzCommands(f *testing.F) {
	const topic = 2
	timer := recordOf(Timer, topic, 0)
	for _, p := range []replication.Proposal{
		Park(&schedulestate.Park{Writer: 1, Tokens: []int64{1}}, []Record{timer}),
		Settle([]Settlement{{Action: Deliver, Set: timer.Set(), IDs: []uint64{0}, LayoutEpoch: 1, Batch: timer.Message}}),
		recordsProposal(commandCopy, &schedulestate.Copy{End: 1, Ids: []int64{0}}, []Record{timer}),
	} {
		f.Add(p.Command-commandPark, p.Data)
	}
	f.Fuzz(func(t *testing.T, number uint8, data []byte) {
		r, _ := foundReplica(t)
		r.parkAll(schedulestate.Park{}, timer, timer)
		if _, err := r.log.Propose(t.Context(), replication.Proposal{Command: commandPark + number%3, Data: data}); err != nil {
			return
		}
		before, census := r.Snapshot(), r.Census()
		if r.reload(); !bytes.Equal(r.Snapshot(), before) || r.Census() != census {
			t.Fatal("the state changed in a checkpoint")
		}
	})
}
