package reshape_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/admin-console/workflow"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

// counts has the messages that are left behind, by reason.
type counts map[workflow.Reason]int64

func (b *bed) expectLeft(left []workflow.Left, want counts) {
	b.Helper()
	got := make(counts)
	for _, l := range left {
		if l.Reason != workflow.ReasonUnknown { // that passes within moments of a change
			got[l.Reason] = l.Messages
		}
		if l.Holds != strings.Contains(l.Next, "--discard") {
			b.Errorf("%+v must name --discard just if it holds the change up", l)
		}
	}
	if !maps.Equal(got, want) {
		b.Fatalf("left behind are %+v, want %v", left, want)
	}
}

// expectHeld resumes a migration, which must not finish.
func (m *migration) expectHeld(want counts) {
	m.Helper()
	status := fixture.Get(m.runner.Resume(m.Ctx, "t"))(m)
	h := fixture.Get(m.runner.Handover(m.Ctx))(m)
	if m.expectLeft(status.Left, want); status.Phase != workflow.PhaseDraining || !strings.HasPrefix(h.Next, "Keep the old cluster running") {
		m.Fatalf("the migration is at %+v, and the cluster at %+v", status, h)
	}
}

// there returns the bed as a client of the new cluster sees it, with what has been sent so far.
func (m *migration) there() *bed {
	there := &bed{Cluster: m.target}
	there.sent.Store(m.sent.Load())
	return there
}

func from(config perigee.ConsumerConfig, start perigee.Position) perigee.ConsumerConfig {
	config.Subscriptions = []perigee.Subscription{{Topic: "t", From: start}}
	return config
}

func broadcasting(group, name string) perigee.ConsumerConfig {
	config := ordered(group)
	config.Broadcast, config.Name = true, name
	return config
}

// instant returns a time that lies between what has been stored and what will be.
func (b *bed) instant() time.Time {
	at := time.Now().Add(time.Millisecond).Truncate(time.Millisecond)
	b.Until("the clock has moved on", func() bool { return time.Since(at) > time.Millisecond })
	return at
}

// No process drives the migration while they read.
func TestWhoeverStartsAfterAMigrationReadsWhatNoGroupHad(t *testing.T) {
	b := newBed(t, perigeetest.Config{Groups: 2}, 4)
	b.Must(b.trySend(400, ""))
	middle := perigee.AtTime(b.instant())
	b.Must(b.trySend(600, ""))
	m := b.migrate(b.Operator, 3)
	b.Must(b.trySend(10, ""))
	m.expectHeld(counts{workflow.ReasonUnread: 1000})
	b.expectInOrder("a reader without a group", b.poll(ordered(""), brake{}), 0)
	m.expectHeld(counts{workflow.ReasonUnread: 1000})

	for address, at := range map[string]*bed{"old": b, "new": m.there()} {
		handled, unorderedCalls, broadcast := new(record), new(record), new(record)
		at.handle(ordered("handler-"+address), handled, brake{})
		at.handle(unordered("calls-"+address), unorderedCalls, brake{})
		at.handle(broadcasting("everyone-"+address, "one"), broadcast, brake{})
		timed := at.poll(from(ordered("timed-"+address), middle), brake{})
		for who, r := range map[string]*record{
			"an ordered handler": handled, "a broadcast member": broadcast,
			"an ordered polling group": at.poll(ordered("polling-"+address), brake{}),
			"a group's only member":    at.poll(unordered("only-"+address), brake{}),
			"a reader without a group": at.poll(ordered(""), brake{}),
		} {
			b.expectInOrder(fmt.Sprintf("%s with the %s address", who, address), r, 0)
		}
		b.expectAll("an unordered handler", unorderedCalls, 0)
		b.expectInOrder("a group that starts at a time", timed, 400)
	}
	m.finish()
	b.expectLeft(fixture.Get(m.runner.Status(b.Ctx, "t"))(t).Left, counts{workflow.ReasonFinished: 1000})
}

func TestLateBroadcastMemberKeepsOrderAndHoldsTheMigrationUp(t *testing.T) {
	b := newBed(t, perigeetest.Config{}, 2)
	b.send()
	m := b.migrate(b.Operator, 2)
	b.send()
	first, late, slow := new(record), new(record), newBrake()
	b.handle(broadcasting("everyone", "first"), first, brake{})
	b.expectInOrder("the first member", first, 0) // so the group has its done flag
	b.handle(broadcasting("everyone", "late"), late, slow)
	m.expectHeld(counts{workflow.ReasonUnfinished: keys})
	b.expectAll("a reader that starts later still", b.poll(unordered(""), brake{}), 0)
	slow.release()
	b.expectInOrder("the late member", late, 0)
	m.finish()
}

func TestGroupThatStartsFromTheLatestDuringAMigrationStartsSoOnBothClusters(t *testing.T) {
	b := newBed(t, perigeetest.Config{}, 2)
	b.send()
	m := b.migrate(b.Operator, 2)
	b.send()
	b.instant()
	m.target.StopGroup("a") // the member cannot follow, so the workflow carries its group
	m.target.StopGroup("b")
	latest := from(ordered("g"), perigee.Latest())
	b.Must(b.consumer(latest).Close(b.Ctx))
	m.target.StartGroup("a")
	m.target.StartGroup("b")
	m.target.WaitReady()
	m.expectHeld(counts{workflow.ReasonUnread: keys})
	b.send()
	b.expectInOrder("the group", b.poll(latest, brake{}), 2*keys)
}

func TestChainOfMigrationsLeavesNothingUnread(t *testing.T) {
	b := newBed(t, perigeetest.Config{}, 2)
	b.send()
	first := b.migrate(b.Operator, 2)
	b.send()
	third := fixture.Start(t, perigeetest.Config{})
	second := &migration{b, workflow.New(first.target.Operator), third}
	request := workflow.Request{Kind: admin.ChangeMigrate, Topic: "t", NameServers: []string{third.NameServer()}}
	fixture.WantError(t, fixture.ErrOf(second.runner.Start(b.Ctx, request)), perigee.ErrChangeConflict)
	fixture.Get(first.runner.Discard(b.Ctx, "t"))(t)
	first.finish()

	b.expectLeft(fixture.Get(second.runner.Plan(b.Ctx, request))(t).Left, counts{workflow.ReasonUnread: keys})
	fixture.Get(second.runner.Start(b.Ctx, request))(t)
	b.send()
	second.expectHeld(counts{workflow.ReasonUnread: keys})
	for i, at := range []*bed{b, first.there(), second.there()} {
		var gaps gapLog
		b.expectInOrder(fmt.Sprint("a group with the address of cluster ", i), at.poll(gaps.watch(ordered(fmt.Sprint("g", i))), brake{}), keys)
		b.expectMissed("the group", &gaps, keys)
	}
	second.finish()
}

// expectMissed waits until the gaps add up to a number of messages.
func (b *bed) expectMissed(who string, l *gapLog, want int64) {
	b.Helper()
	total := func() (n int64) {
		for _, gap := range l.all() {
			n += gap.End - gap.First
		}
		return n
	}
	if b.Until(who+" is told of the gap", func() bool { return total() >= want }); total() != want {
		b.Fatalf("%s was told of %+v, want %d messages", who, l.all(), want)
	}
}

// retire takes the steps of a retirement of broker group b until one condition holds.
func (b *bed) retire(discard bool, until func(workflow.Retirement) bool) (r workflow.Retirement) {
	b.Helper()
	b.Until("the retirement has come far enough", func() bool {
		r = fixture.Get(workflow.New(b.Operator).Retire(b.Ctx, workflow.RetireRequest{Group: "b", Discard: discard}))(b)
		return until(r)
	})
	return r
}

func retired(r workflow.Retirement) bool { return r.Done }

// expectRetirementHeld fails unless the brokers know what b holds, and that keeps it running.
func (b *bed) expectRetirementHeld(want counts) {
	b.Helper()
	r := b.retire(false, func(r workflow.Retirement) bool {
		return len(r.Topics) == 0 || !slices.ContainsFunc(r.Topics[0].Left, func(l workflow.Left) bool { return l.Reason == workflow.ReasonUnknown })
	})
	if r.Done || len(r.Topics) != 1 || !strings.HasPrefix(r.Next, "Keep broker group b running") {
		b.Fatalf("the retirement is at %+v", r)
	}
	b.expectLeft(r.Topics[0].Left, want)
}

func TestMessagesBeforeEveryGroupsStartHoldARetirementUp(t *testing.T) {
	b := newBed(t, perigeetest.Config{Groups: 2}, 4, "b")
	b.Must(b.trySend(1000, ""))
	latest := b.poll(from(ordered("latest"), perigee.Latest()), brake{})
	b.Must(b.trySend(10, ""))
	b.expectInOrder("the group", latest, 1000)
	b.untilCommitted("latest")
	want := counts{workflow.ReasonUnread: 1000, workflow.ReasonFinished: 10}
	b.expectLeft(fixture.Get(workflow.New(b.Operator).Retirement(b.Ctx, "b"))(t).Topics[0].Left, want)
	b.expectRetirementHeld(want)

	b.send()
	b.expectInOrder("a group from the earliest", b.poll(ordered("earliest"), brake{}), 0)
	b.retire(false, retired)
	var gaps gapLog
	b.expectInOrder("a later group", b.poll(gaps.watch(ordered("later")), brake{}), 1010)
	b.expectMissed("a group for which nothing was given up", &gaps, 0)
}

func TestBrokerChecksAgainWhenQueuesAreDropped(t *testing.T) {
	b := newBed(t, perigeetest.Config{Groups: 2}, 2, "b")
	b.send()
	c := b.consumer(unordered("g"))
	b.take(c, keys)
	b.Must(c.Commit(b.Ctx))
	b.Must(c.Close(b.Ctx))
	fixture.WantWords(t, fixture.ErrOf(b.Operator.DropQueues(b.Ctx, b.Topic("t"), "b")), "move it first")
	b.Move("t", 2, "a")
	b.Until("nothing is wanted", func() bool {
		left := fixture.Get(b.Operator.Leftover(b.Ctx, b.Topic("t"), []string{"b"}))(t)
		return left.Unfinished+left.Unread+left.Forever == 0 && !left.Unknown
	})

	late := b.consumer(unordered("late"))
	fixture.WantError(t, fixture.ErrOf(b.Operator.DropQueues(b.Ctx, b.Topic("t"), "b")), perigee.ErrChangeConflict)
	b.expectInOrder("the group that joined after the count", b.take(late, keys), 0)
	b.Must(late.Commit(b.Ctx))
	if hosts := fixture.Get(b.Operator.DropQueues(b.Ctx, b.Topic("t"), "b"))(t).Hosts(); !slices.Equal(hosts, []string{"a"}) {
		t.Errorf("the topic is on %v", hosts)
	}
}

func TestRetirementWaitsForABrokerGroupThatDoesNotAnswer(t *testing.T) {
	b := newBed(t, perigeetest.Config{Groups: 3}, 1, "a")
	b.retire(false, retired)
	b.StopGroup("c")
	if r := fixture.Get(workflow.New(b.Operator).Retirement(b.Ctx, "b"))(t); r.Done || !strings.Contains(r.Next, "c does not answer") {
		t.Fatalf("the retirement is at %+v", r)
	}
	b.StartGroup("c")
	b.retire(false, retired)
}
