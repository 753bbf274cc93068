package consumers

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
)

// The tests of shared groups use queue 0 of group g. Members have the instances from 1, and leases of others last 100 ms.
var queue0 = TrackID{TopicID: 1}

type shop struct {
	*bench
	requests int64
}

func sharedJoin(instance int64, ordered bool) *groupstate.Join {
	join := joinOf(instance, "x", 0)
	if join.Request.Ordered, join.Sharing = ordered, new(groupstate.Sharing); instance == 0 {
		join.Request.Name = ""
	}
	return join
}

// newShop returns a group with two members and one retry.
func newShop(t *testing.T, ordered bool) *shop {
	s := &shop{bench: newBench(t)}
	s.entry.Feature = feature.Highest
	s.must(ConfigureGroup, &groupstate.Configure{Group: "g", Settings: &wire.GroupSettings{MaxRetries: new(int32(1))}})
	s.must(JoinGroup, sharedJoin(1, ordered))
	s.must(JoinGroup, sharedJoin(2, ordered))
	return s
}

func (s *shop) stock() Stock {
	topic, _ := s.catalog.Topic(1)
	stock, _ := s.table.Sharing("g").Stock(topic, queue0)
	return stock
}

func (s *shop) round(share groupstate.Share) *Round {
	s.Helper()
	share.Group, share.Term = "g", int64(s.entry.Term)
	round, _ := s.must(ShareMessages, &share).(*Round)
	return round
}

func (s *shop) step(kind groupstate.StepKind, first, end int64, ranges ...int64) *Round {
	s.Helper()
	step := NewStep(kind, queue0, s.stock().Placed)
	step.First, step.End, step.Ranges = first, end, ranges
	return s.round(groupstate.Share{Steps: []*groupstate.Step{step}})
}

func (s *shop) admit(first, end int64) { s.step(groupstate.StepKind_Admit, first, end, first, end) }

// pass lets time go by, and ends what is due.
func (s *shop) pass(ms int64) {
	s.entry.Time += ms
	steps, _ := s.table.Sharing("g").Due(s.entry.Time, 1000)
	s.round(groupstate.Share{Steps: steps})
}

func (s *shop) askFor(holder int64, take groupstate.Take) []Leased {
	s.Helper()
	s.requests++
	take.TopicID = 1
	ask := &groupstate.Ask{Holder: holder, Request: s.requests, InvisibleMs: 100, MaxRetries: -1, Takes: []*groupstate.Take{&take}}
	return s.round(groupstate.Share{Asks: []*groupstate.Ask{ask}}).Granted[0]
}

// take and takeAlone return the token.
func (s *shop) take(holder int64, count int32) int64 {
	s.askFor(holder, groupstate.Take{Count: count})
	return stampOf(s.entry)
}

func (s *shop) takeAlone(holder, offset int64) int64 {
	s.askFor(holder, groupstate.Take{Alone: &offset})
	return stampOf(s.entry)
}

// settle reports whether the settlement was stale. Its delay is 50 ms.
func (s *shop) settle(outcome wire.Outcome, token, first, end int64) bool {
	s.Helper()
	settlement := &wire.Settlement{TopicID: 1, First: first, End: end, Token: token, Outcome: outcome, DelayMs: new(int64(50))}
	return len(s.round(groupstate.Share{Settlements: []*wire.Settlement{settlement}}).Stale) > 0
}

func (s *shop) expect(stale bool, outcome wire.Outcome, token, first, end int64) {
	s.Helper()
	if s.settle(outcome, token, first, end) != stale {
		s.Errorf("%v of [%d, %d): stale is not %v", outcome, first, end, stale)
	}
}

func (s *shop) leave(instance int64, silent bool) {
	leave := &groupstate.Leave{Group: "g", Instance: instance}
	if silent {
		leave.Term = int64(s.entry.Term)
	}
	s.must(LeaveGroup, leave)
}

func (s *shop) seek(offset int64) {
	s.must(SeekGroup, &groupstate.Seek{Group: "g", TopicID: 1, Queues: []*groupstate.QueuePlace{{Offset: offset}}})
}

// picture has a word for each of the first messages: "." if it is finished, "-" if it is untouched, and otherwise the
// first letter of its phase (D for a dead letter to be, R for a retry) and its attempts.
func (s *shop) picture(messages int64) string {
	g := s.table.groups["g"]
	track := queueOf(g.subscription(1, ""), 0).Main
	p, l := g.progress(track), g.ledgers[track]
	var words []string
	for offset := range messages {
		word := "-"
		if offset < p.Offset || covers(p.Done, offset) {
			word = "."
		}
		for ph := range overruled {
			if l != nil && l.in[ph].overlaps(offset, offset+1) {
				r := l.in[ph].after(offset)
				if word == "." && offset < l.frontier {
					s.Errorf("offset %d is open, and its progress has it finished", offset)
				}
				if word = fmt.Sprint("rbsdlR"[ph:ph+1], r.attempts); ph == leaving && r.due == 0 {
					word = "D" + word[1:]
				}
			}
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

const (
	finish    = wire.Outcome_Finished
	fail      = wire.Outcome_Failed
	givenBack = wire.Outcome_GivenBack
	extend    = wire.Outcome_Extended
)

func TestSharedRounds(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name    string
		ordered bool
		// do begins with the messages [0, 4) taken in.
		do   func(s *shop)
		want string
	}{
		{"any part of a range is settled, and again", false, func(s *shop) {
			token := s.take(1, 3)
			s.expect(false, finish, token, 1, 2)
			s.expect(false, finish, token, 1, 3)
		}, "l1 . . r0 -"},
		{"what is given back is not counted", false, func(s *shop) {
			token := s.take(1, 2)
			s.expect(false, givenBack, token, 0, 1)
			s.expect(false, givenBack, token, 0, 1)
			s.expect(true, finish, token, 0, 2)
		}, "r0 . r0 r0 -"},
		{"a token is good only for its own messages", false, func(s *shop) {
			token := s.take(1, 1)
			s.take(2, 1)
			s.expect(true, finish, token, 1, 2)
			s.expect(true, finish, token, 4, 5)
		}, "l1 l1 r0 r0 -"},
		{"a failure is unfinished until it is parked", false, func(s *shop) {
			token := s.take(1, 3)
			s.settle(fail, token, 0, 2)
			s.settle(wire.Outcome_Dead, token, 2, 3)
			s.step(groupstate.StepKind_Parked, 0, 0, 1, 2)
		}, "R1 . D1 r0 -"},
		{"a lease lasts as long as its member, or until its time", false, func(s *shop) {
			s.take(1, 1)
			token := s.take(0, 2)
			s.pass(60)
			s.expect(false, extend, token, 2, 3)
			s.pass(40)
			s.expect(true, extend, token, 1, 2)
		}, "l1 s1 l1 r0 -"},
		{"a member that leaves gives back, and one that falls silent does not", false, func(s *shop) {
			s.take(1, 1)
			s.take(2, 1)
			s.leave(1, false)
			s.leave(2, true)
			s.take(1, 1)
		}, "r0 s1 r0 r0 -"},
		{"a suspect goes only to a member that holds nothing, which then gets no more", false, func(s *shop) {
			s.take(0, 2)
			s.take(1, 1)
			s.pass(100)
			s.takeAlone(1, 0)
			s.takeAlone(2, 1)
			s.takeAlone(2, 0)
			s.take(2, 1)
		}, "s1 l2 l1 r0 -"},
		{"only an attempt that was alone makes a dead letter", false, func(s *shop) {
			s.must(ConfigureGroup, &groupstate.Configure{Group: "g", Settings: &wire.GroupSettings{MaxRetries: new(int32(0))}})
			s.take(0, 3)
			s.pass(100)
			s.takeAlone(0, 0)
			s.settle(givenBack, s.takeAlone(0, 1), 1, 2)
			s.pass(100)
		}, "D2 s1 s1 r0 -"},
		{"a late settlement is stale even if another has finished the message", false, func(s *shop) {
			late := s.take(0, 1)
			s.pass(100)
			s.settle(finish, s.takeAlone(1, 0), 0, 1)
			s.expect(true, finish, late, 0, 1)
		}, ". r0 r0 r0 -"},
		{"after a seek, a member's messages wait until it lets go", false, func(s *shop) {
			held, void := s.take(1, 2), s.take(0, 1)
			s.seek(0)
			s.admit(0, 4)
			s.expect(true, finish, void, 2, 3)
			s.expect(true, extend, held, 0, 1)
			s.expect(true, finish, held, 1, 2)
		}, "b0 r0 r0 r0 -"},
		{"what was planned before a seek is void", false, func(s *shop) {
			step := NewStep(groupstate.StepKind_Admit, queue0, s.stock().Placed)
			s.seek(4)
			step.First, step.End = 4, 5
			s.round(groupstate.Share{Steps: []*groupstate.Step{step}})
		}, ". . . . -"},
		{"a paused group leases nothing", false, func(s *shop) {
			s.must(PauseGroup, &wire.PauseGroupRequest{Group: &wire.GroupRef{Group: "g"}, Paused: true})
			s.take(1, 1)
		}, "r0 r0 r0 r0 -"},
		{"what is deleted is given up, unless it is leased", false, func(s *shop) {
			s.take(1, 1)
			s.step(groupstate.StepKind_Drop, 0, 5)
			if got := s.table.Sharing("g").Untold(1); len(got) != 1 || got[0].First != 1 || got[0].End != 5 {
				s.Errorf("the gap is %v", got)
			}
		}, "l1 . . . ."},
		{"a message is skipped wherever it stands", false, func(s *shop) {
			token := s.take(1, 1)
			for _, offset := range []int64{0, 2, 4} {
				s.step(groupstate.StepKind_Skip, offset, 0)
			}
			s.expect(true, finish, token, 0, 1)
		}, "D1 r0 D0 r0 D0"},
		{"progress from a lost tail is void", false, func(s *shop) {
			s.must(SeekGroup, &groupstate.Seek{Group: "g", TopicID: 1, Queues: []*groupstate.QueuePlace{{Offset: 4, Term: 1}}})
			s.admit(4, 5)
			s.step(groupstate.StepKind_Rewind, 2, 0)
			s.admit(2, 3)
		}, ". . r0 - -"},
		{"a clock that is set back lengthens no lease", false, func(s *shop) {
			s.entry.Time = 1e9
			s.take(0, 1)
			s.entry.Time = 1
			s.table.Rewind(1)
			s.pass(100)
		}, "s1 r0 r0 r0 -"},
		{"an ordered group retries in place", true, func(s *shop) {
			s.step(groupstate.StepKind_Unblock, 0, 0, 0, 2)
			s.settle(fail, s.take(1, 4), 0, 2)
			s.pass(50)
			s.settle(fail, s.take(1, 1), 0, 1)
		}, "D2 r1 b0 b0 -"},
		{"an ordered group's leader hears of what was finished out of turn", true, func(s *shop) {
			s.step(groupstate.StepKind_Skip, 1, 0)
			s.step(groupstate.StepKind_Parked, 0, 0, 1, 2)
			if got := s.step(groupstate.StepKind_Unblock, 0, 0, 0, 3).Finished; !slices.Equal(got, []Stretch{{queue0, 1, 2}}) {
				s.Errorf("it heard of %v", got)
			}
		}, "r0 . r0 b0 -"},
		{"a group that stops being shared keeps what it has finished", false, func(s *shop) {
			s.settle(finish, s.take(1, 3), 1, 3)
			s.leave(1, false)
			s.leave(2, false)
			s.must(ConfigureGroup, &groupstate.Configure{Group: "g", Settings: &wire.GroupSettings{Shared: new(false)}})
		}, "- . . - -"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := newShop(t, c.ordered)
			s.admit(0, 4)
			if c.do(s); s.picture(5) != c.want {
				t.Errorf("the messages are %q, want %q", s.picture(5), c.want)
			}
		})
	}
}

func TestWhoMayJoinAGroupOfWhichKind(t *testing.T) {
	t.Parallel()
	type command struct {
		number uint8
		data   frame.Struct
	}
	set := func(s wire.GroupSettings) command {
		return command{ConfigureGroup, &groupstate.Configure{Group: "g", Settings: &s}}
	}
	broadcasting := joinOf(3, "x", 0)
	broadcasting.Request.Broadcast = true
	var (
		leased, broadcast = command{JoinGroup, joinOf(1, "x", 0)}, command{JoinGroup, broadcasting}
		member, stranger  = command{JoinGroup, sharedJoin(1, false)}, command{JoinGroup, sharedJoin(0, false)}
		ordered, left     = command{JoinGroup, sharedJoin(2, true)}, command{LeaveGroup, &groupstate.Leave{Group: "g", Instance: 1}}
		foreign           = command{EnrolMember, &groupstate.Enrol{Group: "g", Protocol: "other", Name: "f", Instance: 9, Sharing: &groupstate.Sharing{}}}
	)
	for name, c := range map[string]struct {
		commands []command
		want     errcode.Code
	}{
		"a leased member and a stopped shared group": {[]command{member, left, leased}, errcode.GroupConflict},
		"a leased member and a group stored so":      {[]command{set(wire.GroupSettings{Shared: new(true)}), leased}, errcode.GroupConflict},
		"a leased member against the stored order":   {[]command{set(wire.GroupSettings{Ordered: new(true)}), leased}, errcode.GroupConflict},
		"a broadcast member after settings":          {[]command{set(wire.GroupSettings{}), broadcast}, 0},
		"a stranger after settings":                  {[]command{set(wire.GroupSettings{}), stranger}, 0},
		"a stranger and a stopped leased group":      {[]command{leased, left, stranger}, errcode.GroupConflict},
		"a member and a stopped leased group":        {[]command{leased, left, member}, 0},
		"a member and a running leased group":        {[]command{leased, ordered}, errcode.GroupConflict},
		"a member and a group stored as not shared":  {[]command{set(wire.GroupSettings{Shared: new(false)}), member}, errcode.GroupConflict},
		"members that differ in order":               {[]command{member, ordered}, errcode.GroupConflict},
		"the same under a stored order":              {[]command{set(wire.GroupSettings{Ordered: new(true)}), member, ordered}, 0},
		"members of two protocols":                   {[]command{ordered, foreign}, 0},
		"a broadcast group made shared":              {[]command{broadcast, set(wire.GroupSettings{Shared: new(true)})}, errcode.GroupConflict},
		"settings that are repeated":                 {[]command{set(wire.GroupSettings{Version: 2}), set(wire.GroupSettings{Version: 2})}, 0},
		"settings that were overtaken":               {[]command{set(wire.GroupSettings{Version: 2}), set(wire.GroupSettings{Version: 1})}, errcode.ChangeConflict},
		"a queue lease in a shared group":            {[]command{member, {GrantLeases, grantOf(1, 0)}}, errcode.LeaseLost},
		"a round of another term":                    {[]command{member, {ShareMessages, &groupstate.Share{Group: "g", Term: 7}}}, errcode.NotLeader},
	} {
		b, last := newBench(t), c.commands[len(c.commands)-1]
		for _, before := range c.commands[:len(c.commands)-1] {
			b.must(before.number, before.data)
		}
		if _, err := b.apply(last.number, last.data); errcode.Of(err) != c.want {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestOrderedGroupsThatHaveStoppedLeaveRoom(t *testing.T) {
	t.Parallel()
	s := newShop(t, true)
	s.catalog.queues = 40
	topic, _ := s.catalog.Topic(1)
	var rooms []int64
	for queue := range s.catalog.queues {
		id := TrackID{TopicID: 1, Queue: queue}
		stock, _ := s.table.Sharing("g").Stock(topic, id)
		step := NewStep(groupstate.StepKind_Admit, id, stock.Placed)
		step.End, step.Ranges, rooms = stock.Room, []int64{0, stock.Room}, append(rooms, stock.Room)
		s.round(groupstate.Share{Steps: []*groupstate.Step{step}})
	}
	if rooms[0] < 1_000_000 || slices.Min(rooms) != orderedFloor || maxOpen-s.table.openMessages < 1_000_000 {
		t.Errorf("the queues had room for %v, and have left %d", rooms, maxOpen-s.table.openMessages)
	}
}

// BenchmarkSingleLeases has each message leased by a receive of its own, until all are in flight, and then finished.
func BenchmarkSingleLeases(b *testing.B) {
	table, e := NewTable(&oneTopic{queues: 1}, 1), replication.Entry{Term: 1, Time: 1}
	apply := func(number uint8, data frame.Struct) {
		e.Index, e.Command, e.Data = e.Index+1, number, frame.Marshal(data)
		if _, err := table.Apply(e); err != nil {
			b.Fatal(err)
		}
	}
	apply(JoinGroup, sharedJoin(0, false))
	const width = 100
	rounds := int64(min(b.N, 1_000_000)+width-1) / width
	for round := range rounds {
		step := NewStep(groupstate.StepKind_Admit, queue0, 1<<40+1)
		step.First, step.End, step.Ranges = round*width, (round+1)*width, []int64{round * width, (round + 1) * width}
		share := &groupstate.Share{Group: "g", Term: 1, Steps: []*groupstate.Step{step}}
		for i := range int64(width) {
			share.Asks = append(share.Asks, &groupstate.Ask{Request: step.First + i + 1, InvisibleMs: 100, Takes: []*groupstate.Take{{TopicID: 1, Count: 1}}})
		}
		apply(ShareMessages, share)
	}
	reportHeap(b)
	b.ReportMetric(float64(len(table.Snapshot())>>20), "checkpoint-MiB")
	for i := range int64(width) {
		share := &groupstate.Share{Group: "g", Term: 1}
		for round := range rounds {
			share.Settlements = append(share.Settlements, &wire.Settlement{TopicID: 1, First: round*width + i, End: round*width + i + 1, Token: 1<<40 + 2 + round, Outcome: finish})
		}
		apply(ShareMessages, share)
	}
	if table.openMessages != 0 {
		b.Fatalf("%d messages are left", table.openMessages)
	}
}

func reportHeap(b *testing.B) {
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	b.ReportMetric(float64(memory.HeapAlloc>>20), "heap-MiB")
}
