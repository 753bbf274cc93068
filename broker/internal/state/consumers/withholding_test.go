package consumers

import (
	"errors"
	"slices"
	"testing"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/gen/readerwire"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// fixedTopic is a catalog of topic 1, as broker group a sees it.
type fixedTopic struct{ meta *wire.Topic }

func (fixedTopic) Group() string { return "a" }

func (c fixedTopic) Topic(int64) (*topics.Topic, error) {
	topic := &topics.Topic{Topic: c.meta}
	for _, slot := range slices.Concat(c.meta.Layout.Retired, c.meta.Layout.Slots) {
		if slot.Group == "a" {
			topic.Hosted = append(topic.Hosted, &topics.Queue{TopicID: 1, ID: slot.Queue})
		}
	}
	return topic, nil
}

// grownTwice has queue 0 here since epoch 1, queue 2 since epoch 2 and queue 3 since epoch 3. Queue 1 is on
// broker group b. An ordered member has joined.
func grownTwice(t *testing.T) (*bench, *wire.Topic) {
	topic := &wire.Topic{Name: "t", ID: 1, Version: 1, Layout: &wire.Layout{
		Epoch: 3,
		Slots: []*wire.Slot{
			{Group: "a", Queue: 0, FirstEpoch: 1}, {Group: "b", Queue: 1, FirstEpoch: 1},
			{Group: "a", Queue: 2, FirstEpoch: 2}, {Group: "a", Queue: 3, FirstEpoch: 3},
		},
		Fences: []*wire.Fence{{Epoch: 1, Group: "b", Queue: 1, Offset: 5}, {Epoch: 2, Group: "b", Queue: 1, Offset: 9}, {Epoch: 2, Group: "a", Queue: 2, Offset: 4}},
	}}
	b := newBench(t)
	b.table, b.replica = NewTable(fixedTopic{topic}, 1), NewTable(fixedTopic{topic}, 1)
	join := joinOf(1, "x", 0)
	join.Request.Ordered = true
	b.must(JoinGroup, join)
	return b, topic
}

// expectOpen asks for every queue, and checks which the member may then read.
func (b *bench) expectOpen(want ...int32) {
	b.Helper()
	var got []int32
	for queue := range int32(4) {
		b.must(GrantLeases, grantOf(1, queue))
	}
	for _, lease := range b.leases(1) {
		if !lease.Recalled {
			got = append(got, lease.Queue.Queue)
		}
	}
	if !slices.Equal(got, want) {
		b.Fatalf("queues %v are open, want %v", got, want)
	}
}

func (b *bench) earned(waiters Waiters, brokerGroup string, before int32, generation int64) *groupstate.Open {
	for _, w := range waiters {
		w.Note(brokerGroup, &readerwire.Drained{BeforeLayoutEpoch: before, Generation: generation})
	}
	flags, _, _ := waiters.Plan(100)
	return &groupstate.Open{Flags: flags}
}

func TestQueuesOpenEpochByEpoch(t *testing.T) {
	b, _ := grownTwice(t)
	var waiters Waiters
	for _, step := range []struct {
		brokerGroup string
		before      int32
		open        []int32
	}{{"b", 1, []int32{0}}, {"a", 2, []int32{0}}, {"b", 3, []int32{0, 2}}, {"a", 3, []int32{0, 2, 3}}} {
		waiters = b.table.AllWaiters(waiters)
		b.must(OpenQueues, b.earned(waiters, step.brokerGroup, step.before, 0))
		b.expectOpen(step.open...)
	}
	if left := b.table.AllWaiters(waiters); len(left) > 0 {
		t.Fatalf("%d still wait", len(left))
	}
}

func TestSeekVoidsFlagsAndWhatWasLearnedBeforeIt(t *testing.T) {
	b, _ := grownTwice(t)
	waiters := b.table.AllWaiters(nil)
	early := b.earned(waiters, "b", 2, 0)
	b.must(OpenQueues, early)
	b.expectOpen(0, 2)

	b.must(SeekGroup, &groupstate.Seek{Group: "g", TopicID: 1, Generation: 7, BrokerGroups: []string{"a", "b"}})
	b.must(OpenQueues, early)
	b.expectOpen(0)
	waiters = b.table.AllWaiters(waiters)
	b.must(OpenQueues, b.earned(waiters, "b", 2, 6))
	b.expectOpen(0)
	b.must(OpenQueues, b.earned(waiters, "b", 2, 7))
	b.expectOpen(0, 2)

	// A broker group that the seek did not go to is not waited for.
	b.must(SeekGroup, &groupstate.Seek{Group: "g", TopicID: 1, Generation: 8, BrokerGroups: []string{"a"}})
	b.must(OpenQueues, b.earned(b.table.AllWaiters(waiters), "b", 2, 0))
	b.expectOpen(0, 2)
}

func TestForcedRelease(t *testing.T) {
	b, _ := grownTwice(t)
	release := &wire.ReleaseGroupRequest{Group: &wire.GroupRef{Group: "g"}, TopicID: 1, Epoch: 4}
	if _, err := b.apply(ReleaseGroup, release); !errors.Is(err, errcode.TopicNotReady) {
		t.Fatalf("releasing a layout of the future gives %v", err)
	}
	release.Epoch = 3
	b.must(ReleaseGroup, release)
	b.expectOpen(0, 2, 3)
	b.must(SeekGroup, &groupstate.Seek{Group: "g", TopicID: 1})
	b.expectOpen(0)
}

func TestOriginWithholdsFromOrderedGroupsWithoutAFlag(t *testing.T) {
	b, topic := grownTwice(t)
	topic.Layout.Fences, topic.Origin = nil, &wire.TopicLink{Released: []string{"other"}}
	b.expectOpen()
	topic.Origin = &wire.TopicLink{Released: []string{"g"}}
	b.expectOpen(0, 2, 3)
	topic.Origin = &wire.TopicLink{Finished: true}
	b.expectOpen(0, 2, 3)
}

func TestUnorderedGroupNeverWaits(t *testing.T) {
	b, topic := grownTwice(t)
	topic.Origin = &wire.TopicLink{}
	b.must(LeaveGroup, &groupstate.Leave{Group: "g", Instance: 1})
	b.must(JoinGroup, joinOf(1, "x", 0))
	b.expectOpen(0, 2, 3)
}

func TestRetiredQueuesAreSharedApartAndForgotten(t *testing.T) {
	b, topic := grownTwice(t)
	slots := topic.Layout.Slots
	topic.Layout = &wire.Layout{Epoch: 3, Retired: slots[:2], Slots: slots[2:]}
	b.expectOpen(0, 2, 3)
	o, _ := b.table.Outlook(MemberKey{"g", 1}, Heartbeat{})
	if tv := o.View.Topics[0]; !slices.Equal(tv.Queues, []int32{2, 3}) || !slices.Equal(tv.Retired, []int32{0}) {
		t.Fatalf("the view is %v", tv)
	}
	topic.Layout.Retired = nil
	b.expectOpen(2, 3)
	b.must(JoinGroup, &groupstate.Join{Request: &wire.JoinGroupRequest{
		Member: memberRef(2), Name: "m2", Ordered: true, Topics: joinOf(2, "x", 0).Request.Topics,
	}})
	if n := b.table.groups["g"].offsetCount; n != 3 {
		t.Fatalf("the group counts as %d offsets, want 3", n)
	}
}
