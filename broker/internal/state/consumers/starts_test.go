package consumers

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/gen/readerwire"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
)

// inheritanceOf returns the command that takes over a subscription to topic 1.
func inheritanceOf(t *testing.T, start *readerwire.Start) *groupstate.Enrol {
	a := Inheritance(1, start, start.Settings)
	a.Places = []*groupstate.FirstPlace{{TopicID: 1, Start: &wire.Place{Time: start.Time, One: start.One}}}
	enrol := new(groupstate.Enrol)
	if err := frame.Unmarshal(a.Proposal(1).Data, enrol); err != nil {
		t.Fatal(err)
	}
	return enrol
}

func TestAnInheritedSubscriptionIsToldOnAsItCameAndIsNeverReplaced(t *testing.T) {
	b := newBench(t)
	start := &readerwire.Start{
		Group: "g", Reader: "one", Filter: &wire.Filter{Tags: []string{"x"}}, Time: 7, One: &wire.QueueOffset{Queue: 9, Offset: 5},
		Settings: &readerwire.Settings{Ordered: true, Paused: true, Allocation: wire.Allocation_RoundRobin, FilterVersion: 2, User: new("ann")},
	}
	b.must(EnrolMember, inheritanceOf(t, start))
	b.must(EnrolMember, inheritanceOf(t, &readerwire.Start{Group: "g", Reader: "one", Time: 8, Settings: &readerwire.Settings{}}))
	if got := b.table.StartsIn(&readerwire.StartsRequest{TopicID: 1, Group: "g", Reader: "one"}, 0).Starts; len(got) != 1 || !reflect.DeepEqual(got[0], start) {
		t.Errorf("it is told on as %+v, want %+v", got, start)
	}
	if members, _ := b.table.Members("g", ""); len(members) > 0 {
		t.Errorf("it brought the members %q", members)
	}
}

func TestWithoutSettingsOnlyUnleasedGroupsAreInherited(t *testing.T) {
	for start, want := range map[*readerwire.Start]bool{
		{Group: "g"}: false, {Group: "g", Protocol: "other"}: true, {Group: "g", Protocol: "other", Reader: "one"}: false,
	} {
		if a := Inheritance(1, start, nil); a != nil != want {
			t.Errorf("%+v gives %+v", start, a)
		}
	}
}

func TestStartsComeInPagesWithEachOnce(t *testing.T) {
	b := newBench(t)
	var want, got []string
	for i := range 6 {
		start := &readerwire.Start{
			Group: fmt.Sprint("g", i/3), Reader: fmt.Sprint("m", i), Filter: &wire.Filter{SQL: strings.Repeat("x", startsPageBytes/2)},
			Settings: &readerwire.Settings{Unnamed: i == 4},
		}
		if b.must(EnrolMember, inheritanceOf(t, start)); !start.Settings.Unnamed {
			want = append(want, start.Reader)
		}
	}
	pages := 0
	for after, more := new(readerwire.Reader), true; more; pages++ {
		page := b.table.StartsIn(&readerwire.StartsRequest{TopicID: 1, After: after}, 0)
		for _, start := range page.Starts {
			got, after = append(got, start.Reader), &readerwire.Reader{Group: start.Group, Name: start.Reader}
		}
		more = page.More
	}
	if pages != 3 || !reflect.DeepEqual(got, want) {
		t.Errorf("%d pages have %q, want 3 with %q", pages, got, want)
	}
	if old := b.table.StartsIn(&readerwire.StartsRequest{TopicID: 1}, 0); len(old.Starts) > 0 {
		t.Errorf("a caller of the first release is told of %d leased groups", len(old.Starts))
	}
}

func TestAStartThatReadsYoungQueuesWholeIsToldOnByAnyKindOfGroup(t *testing.T) {
	for _, sharing := range []*groupstate.Sharing{nil, {}} {
		b, join := newBench(t), joinOf(1, "x", 0)
		join.Sharing, join.Places[0].Start.Time, join.Places[0].StartWhole = sharing, 7, new(true)
		b.must(JoinGroup, join)
		if start := b.table.StartsIn(&readerwire.StartsRequest{TopicID: 1, Group: "g"}, 0).Starts[0]; !start.GetWhole() || start.Time != 7 {
			t.Errorf("another broker group is told %+v", start)
		}
		if starts, _ := b.table.Starts(Client{Group: "g"}); *starts[0].Start != (wire.Place{}) {
			t.Errorf("a member is told %+v", starts[0].Start)
		}
	}
}
