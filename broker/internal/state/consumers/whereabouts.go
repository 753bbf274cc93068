package consumers

import (
	"cmp"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file says where single messages stand in a group.

// failingShown is how many failing messages a description lists for each queue.
const failingShown = 16

// Stage is how far a message has come in a group.
type Stage uint8

const (
	// Waiting messages have yet to be delivered, or to be delivered again.
	Waiting Stage = iota + 1
	// InFlight ones are leased. In a group that is not shared, all that is known is that a member has their queue.
	InFlight
	// Finished ones were handled, have become retries or dead letters, or lie before where a seek has put the group.
	Finished
	// PassedOver ones do not pass the group's filter.
	PassedOver
	// Skipped ones were given up by an operator, and Dropped ones deleted before the group came to them.
	Skipped
	Dropped
	// BeforeStart ones lie before where the group began.
	BeforeStart
	// Forgotten ones are Finished or Skipped.
	Forgotten
	// Refiltered ones were finished or passed over, perhaps by a filter that the group no longer has.
	Refiltered
	// SoughtTwice ones may have been handled before one seek brought them back and another moved the group past them.
	SoughtTwice
)

// Whereabouts is where one message stands in a group.
type Whereabouts struct {
	Stage Stage
	// Member has it in flight. It is empty for a receiver that is no member.
	Member string
	// Kept says that Member has released its queue, and still works on it.
	Kept bool
	// Until is when a lease or a delay ends, by the log's time, if it has an end.
	Until int64
	// Attempts counts deliveries, and Error is why the last one failed, as far as those are known.
	Attempts int32
	Error    string
	// Hold is why a waiting message's queue is not being delivered. Blocked says that it waits for an earlier one of its key.
	Hold    wire.Hold
	Blocked bool
}

// Placing is what the table knows of a message. Its stage is never PassedOver or BeforeStart, since it takes the store to
// tell those: a message that does not pass Filter is the one, and a finished one before the standing's Began the other.
type Placing struct {
	Whereabouts
	// Filter is nil for a lane.
	Filter   *wire.Filter
	Standing Standing
}

// Place returns that of a message for a group, or in a broadcast group for the member named reader.
func (t *Table) Place(name, reader string, id TrackID, offset int64) (p Placing, err error) {
	topic, err := t.catalog.Topic(id.TopicID)
	if err != nil {
		return p, err
	}
	stored := topic.Queue(id.Queue)
	if stored == nil {
		return p, errcode.New(errcode.StaleLayout, "broker group %s does not have queue %d of topic %s", t.catalog.Group(), id.Queue, topic.Name)
	}
	err = t.inspect(name, func(g *group) error {
		s := g.subscription(id.TopicID, reader)
		if s == nil {
			return errcode.New(errcode.GroupNotFound, "group %s has not read topic %s on broker group %s", name, topic.Name, t.catalog.Group())
		}
		q := queueOf(s, id.Queue)
		if p.Whereabouts = g.whereabouts(s, q, id.Retry, offset); p.Stage == Waiting {
			p.Hold = g.hold(g.withholding(topic, s), q, g.attended(s))
		}
		if !id.Retry && p.Stage == Finished {
			if p.Stage = finishedOrPassed(q, offset); p.Stage != Skipped && p.Stage != SoughtTwice && offset < q.GetRefiltered() {
				p.Stage = Refiltered
			}
		}
		if !id.Retry {
			p.Filter, p.Standing = s.Filter, t.standing(s, stored, q.Main.Progress)
			if p.Stage == InFlight {
				p.Filter = g.filterOf(q.Owner, s)
			}
		}
		return nil
	})
	return p, err
}

func (g *group) whereabouts(s *groupstate.Subscription, q *groupstate.Queue, retry bool, offset int64) Whereabouts {
	track := trackOf(q, retry)
	p, passed := track.Progress, track.Progress.Offset
	if l := g.ledgers[track]; l != nil {
		for ph := range overruled {
			if r := l.in[ph].after(offset); r != nil && r.first <= offset {
				return g.whereaboutsOf(ph, r)
			}
		}
		passed = l.frontier
	}
	switch gone := q.Dropped; {
	case covers(track.Skipped, offset):
		return Whereabouts{Stage: Skipped}
	case !retry && gone != nil && gone.First <= offset && offset < gone.End && !covers(p.Done, offset):
		return Whereabouts{Stage: Dropped}
	case offset < passed || covers(p.Done, offset):
		return Whereabouts{Stage: Finished}
	}
	if m := g.keeperOf(q, retry, offset); m != nil {
		return Whereabouts{Stage: InFlight, Member: m.Name, Kept: true}
	}
	w := Whereabouts{Stage: Waiting}
	if m := g.member(g.ownerOf(s, q)); m != nil && !q.Overruled && !g.Paused {
		w.Stage, w.Member = InFlight, m.Name
	}
	if p.Failing != nil && p.Failing.Offset == offset {
		w.Attempts, w.Error = p.Failing.Attempts, p.Failing.Error
	}
	return w
}

func (g *group) whereaboutsOf(p phase, r *run) Whereabouts {
	w := Whereabouts{Stage: Waiting, Until: r.due, Attempts: r.attempts, Error: r.failure, Blocked: p == blocked}
	if p == leased {
		if w.Stage = InFlight; g.member(r.grant.holder) != nil {
			w.Member = g.member(r.grant.holder).Name
		}
	}
	return w
}

// failingMessage is one that has failed or expired, and is still unfinished.
type failingMessage struct {
	wire.Failing
	retry bool
}

// failingIn returns those of a queue and its lane that have had the most attempts, and how many there are.
func (g *group) failingIn(q *groupstate.Queue) (worst []failingMessage, count int64) {
	for _, retry := range []bool{false, true} {
		l := g.ledgers[trackOf(q, retry)]
		if l == nil || l.failing == l.in[leaving].messages {
			continue
		}
		count += l.failing - l.in[leaving].messages
		for _, p := range []phase{ready, suspect, delayed, leased} {
			for r := range l.in[p].all() {
				f := failingMessage{wire.Failing{Offset: r.first, Attempts: r.attempts, Error: r.failure}, retry}
				if p == leased { // that attempt has not failed yet
					f.Attempts--
				}
				for ; r.failure != "" && f.Offset < r.end; f.Offset++ {
					at, _ := slices.BinarySearchFunc(worst, f, func(a, b failingMessage) int {
						return cmp.Or(cmp.Compare(b.Attempts, a.Attempts), cmp.Compare(a.Offset, b.Offset))
					})
					if at == failingShown {
						break
					}
					worst = slices.Insert(worst, at, f)[:min(len(worst)+1, failingShown)]
				}
			}
		}
	}
	return worst, count
}

// inFlight counts the leased messages of a queue and its lane.
func (g *group) inFlight(q *groupstate.Queue) (messages int64) {
	for _, track := range []*groupstate.Track{q.Main, q.Retries} {
		if l := g.ledgers[track]; l != nil {
			messages += l.in[leased].messages
		}
	}
	return messages
}

// describeShared adds to a queue's description what a shared group has there.
func (g *group) describeShared(into *wire.GroupQueue, q *groupstate.Queue) {
	worst, count := g.failingIn(q)
	into.InFlight, into.FailingCount = g.inFlight(q), count
	for i := range worst {
		into.AllFailing = append(into.AllFailing, &worst[i].Failing)
	}
	if len(worst) == 0 {
		return
	}
	if into.Failing = into.AllFailing[0]; g.Ordered && (into.Hold == wire.Hold_None || into.Hold == wire.Hold_NoMember) {
		into.Hold = wire.Hold_Failing
	}
}

// SkipStep returns the step that makes a dead letter of the message that a target stands for.
func (s Sharing) SkipStep(target SkipTarget) (step *groupstate.Step, err error) {
	s.table.mu.RLock()
	defer s.table.mu.RUnlock()
	g, sub, err := s.table.skippable(s.name, target.Queue.TopicID, target.Reader)
	if err != nil {
		return nil, err
	}
	id, q := TrackID{TopicID: sub.TopicID, Queue: target.Queue.Queue}, queueOf(sub, target.Queue.Queue)
	// A failing message that a description shows may be a retry.
	worst, _ := g.failingIn(q)
	i := slices.IndexFunc(worst, func(f failingMessage) bool { return f.Offset == orElse(target.Offset, f.Offset) })
	offset := orElse(target.Offset, 0)
	switch {
	case i >= 0:
		offset, id.Retry = worst[i].Offset, worst[i].retry
	case target.Offset == nil:
		return nil, errcode.New(errcode.MessageNotFound, "no message is failing in queue %d of topic %s for group %s; to skip one all the same, give its offset",
			q.Queue, s.table.TopicName(sub.TopicID), g.Name)
	case target.OnlyFailing:
		return nil, target.errOvertaken(offset)
	case g.whereabouts(sub, q, false, offset).Stage == Finished:
		return nil, errFinished(g, offset, q.Queue)
	}
	step = NewStep(groupstate.StepKind_Skip, id, g.placed(sub, q, id.Retry))
	step.First = offset
	return step, nil
}
