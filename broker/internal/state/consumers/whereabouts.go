package consumers

import (
	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file says where single messages stand in a group.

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
	if k := keeperOfMessage(q, retry, offset); k != nil {
		return Whereabouts{Stage: InFlight, Member: g.member(k.Instance).Name, Kept: true}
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
