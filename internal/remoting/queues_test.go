package remoting

import (
	"slices"
	"testing"

	"github.com/perigeemq/perigee/proto/wire"
)

func TestAQueueKeepsItsNumberThroughAMove(t *testing.T) {
	old := []*wire.Slot{{Group: "a", Queue: 0}, {Group: "b", Queue: 1}, {Group: "a", Queue: 2}}
	topic := &wire.Topic{Layout: &wire.Layout{Slots: old}}
	before := QueuesOf(topic, "a")
	topic.Layout = &wire.Layout{Retired: old, Slots: []*wire.Slot{{Group: "a", Queue: 3}, {Group: "a", Queue: 4}}}
	after := QueuesOf(topic, "a")
	if !slices.Equal(before.IDs, []int32{0, 2}) || !slices.Equal(after.IDs, []int32{0, 2, 3, 4}) || after.Writable() != 4 {
		t.Fatalf("before the move %+v, and after it %+v", before, after)
	}
	for number, want := range []int{2, 3, 2, 3, 2} {
		if got, ok := after.Destination(number); !ok || got != want {
			t.Errorf("a send to %d goes to %d, and should go to %d", number, got, want)
		}
	}
	left := QueuesOf(topic, "b")
	if _, ok := left.Destination(0); ok || left.Writable() != 0 || len(left.IDs) != 1 {
		t.Errorf("the group that the topic has left has %+v", left)
	}
}
