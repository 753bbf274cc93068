package message

import (
	"errors"
	"reflect"
	"testing"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/msgid"
	"github.com/perigeemq/perigee/proto/wire"
)

func store(messages ...batch.Message) *wire.StoredBatch {
	var b batch.Builder
	b.Reset(nil, 1000)
	for i := range messages {
		b.Add(&messages[i])
	}
	return &wire.StoredBatch{Offset: 10, Ordinal: 100, Epoch: 3, Time: 2000, Data: b.Finish(batch.None)}
}

func TestAppendHonoursPicksAndTakesOutSystemHeaders(t *testing.T) {
	stored := store(
		batch.Message{Key: "before the cursor"},
		batch.Message{Key: "k", Tag: "t", LookupKeys: []string{"l"}, Time: 5, Body: []byte("b"), Headers: []batch.Header{
			{Name: "perigee.attempt", Value: "3"}, {Name: "mine", Value: "v"}, {Name: "perigee.other", Value: "x"},
		}},
	)
	stored.Picks = []int32{1, 4}
	var system []string
	source := Source{Topic: "orders", Queue: 2, ClusterID: 7, GroupHash: 8, OnSystemHeader: func(_ *Received, name, _ string) { system = append(system, name) }}
	got, err := source.Append(nil, stored, 12)
	want := []Received{{
		Message: Message{Topic: "orders", Key: "k", LookupKeys: []string{"l"}, Tag: "t", Headers: []batch.Header{{Name: "mine", Value: "v"}}, Time: time.UnixMilli(5), Body: []byte("b")},
		Receipt: Receipt{ID: msgid.ID{Cluster: 7, Group: 8, Epoch: 3, Ordinal: 104}, Queue: 2, Offset: 14, StoredAt: time.UnixMilli(2000)},
		Attempt: 3,
	}}
	if err != nil || !reflect.DeepEqual(got, want) || len(system) != 2 {
		t.Fatalf("got %+v, %v, system headers %v", got, err, system)
	}
}

func TestAppendRefusesDamage(t *testing.T) {
	flipped, miscounted := store(batch.Message{Body: []byte("body")}), store(batch.Message{})
	flipped.Data[25] ^= 1
	miscounted.Picks = []int32{0, 1}
	for _, stored := range []*wire.StoredBatch{flipped, miscounted} {
		if got, err := new(Source).Append(nil, stored, 0); len(got) > 0 || !errors.Is(err, errcode.MalformedBatch) {
			t.Errorf("got %v, %v", got, err)
		}
	}
}

func TestAppendDoesNotAllocateForEachMessage(t *testing.T) {
	messages := make([]batch.Message, 1000)
	for i := range messages {
		messages[i] = batch.Message{Key: "k", Tag: "t", LookupKeys: []string{"l"}, Headers: []batch.Header{{Name: "h"}}, Body: []byte("b")}
	}
	stored, dst := store(messages...), make([]Received, 0, len(messages))
	if allocations := testing.AllocsPerRun(10, func() { dst, _ = new(Source).Append(dst[:0], stored, 0) }); allocations > 4 || len(dst) != len(messages) {
		t.Errorf("%v allocations for %d messages", allocations, len(dst))
	}
}
