package consumers

import (
	"maps"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file answers what a leader asks in order to plan the rounds of a shared group.

// Sharing is one shared group of a table. Its methods take the table's lock, and answer as for an empty group once
// there is no shared one of that name.
type Sharing struct {
	table *Table
	name  string
}

// Sharing returns that of a name.
func (t *Table) Sharing(name string) Sharing { return Sharing{t, name} }

// Busy returns the names of the shared groups that have leases, delays or messages to be parked.
func (t *Table) Busy() (names []string) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	for name, g := range t.groups {
		if g.busy() {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

func (g *group) busy() bool {
	for _, l := range g.ledgers {
		if l.in[leased].messages+l.in[delayed].messages+l.in[leaving].messages+l.in[overruled].messages > 0 {
			return true
		}
	}
	return false
}

func (s Sharing) inspect(fn func(*group)) {
	s.table.mu.RLock()
	defer s.table.mu.RUnlock()
	if g := s.table.groups[s.name]; g != nil && g.GetShared() {
		fn(g)
	}
}

// Busy reports whether Table.Busy would name the group.
func (s Sharing) Busy() (busy bool) {
	s.inspect(func(g *group) { busy = g.busy() })
	return busy
}

// Watch returns the group's kind, and a channel that is closed when anything but a round may have changed what it can
// be given. It fails unless the group is a shared one.
func (s Sharing) Watch() (kind Kind, changed <-chan struct{}, err error) {
	s.table.mu.RLock()
	defer s.table.mu.RUnlock()
	g, err := s.table.sharedGroup(s.name)
	if err != nil {
		return kind, nil, err
	}
	return g.kind(), g.changed, nil
}

// Subscription is how a shared group reads a topic.
type Subscription struct {
	// Filter is replaced, and never changed.
	Filter *wire.Filter
	// Began is the time from which it reads.
	Began int64
}

// Subscription fails unless the group reads the topic.
func (s Sharing) Subscription(topicID int64) (found Subscription, err error) {
	s.inspect(func(g *group) {
		if sub := g.subscription(topicID, ""); sub != nil {
			found = Subscription{sub.Filter, sub.Start.Time}
		}
	})
	if found.Filter == nil {
		err = errcode.New(errcode.GroupNotFound, "group %s does not read topic %s on broker group %s", s.name, s.table.TopicName(topicID), s.table.catalog.Group())
	}
	return found, err
}

// CheckFilter refuses a receiver that expects another filter than the group's.
func (s Sharing) CheckFilter(topicID int64, sub Subscription, expected *wire.Filter) error {
	if expected = Canonical(expected); sameFilter(sub.Filter, expected) {
		return nil
	}
	return errcode.New(errcode.GroupConflict, "group %s reads topic %s with %s, and this receiver asks for %s, so each would pass over the other's messages; use another group",
		s.name, s.table.TopicName(topicID), filterText(sub.Filter), filterText(expected))
}

// Stock is what a shared group has in one track.
type Stock struct {
	// Placed goes into each step.
	Placed int64
	// Offset is the committed one, and Waiting the lowest that has yet to be leased or passed over.
	Offset, Waiting, Frontier int64
	// Held is the lowest that a worker has, under a live or an overruled lease, or else the frontier.
	Held int64
	// These count messages. Room is how many more may be taken in.
	Ready, Suspects, Overruled, Room int64
	// Unchecked, if set, is progress that may speak of a lost tail. A Rewind must come before any Admit.
	Unchecked *wire.Progress
	Withheld  bool
	// Told and PurgedRetries are as in a wire.Lease.
	Told          wire.Told
	PurgedRetries int64
}

// Stock reports false unless the group reads the topic.
func (s Sharing) Stock(topic *topics.Topic, id TrackID) (stock Stock, found bool) {
	s.inspect(func(g *group) {
		sub := g.subscription(id.TopicID, "")
		if found = sub != nil; !found {
			return
		}
		q := queueOf(sub, id.Queue)
		track, open := trackOf(q, id.Retry), int64(0)
		offset := track.Progress.Offset
		stock = Stock{
			Placed: g.placed(sub, q, id.Retry), Offset: offset, Waiting: offset, Frontier: offset, Held: offset,
			Withheld: g.withholding(topic, sub).withheld(id.Queue) != wire.Hold_None, Told: orElse(q.Told, wire.Told{}), PurgedRetries: q.GetPurgedRetries(),
		}
		if unchecked(track.Progress) || len(track.Skipped) > 0 {
			stock.Unchecked = track.Progress
		}
		if l := g.ledgers[track]; l != nil {
			stock.Waiting, stock.Frontier, open = l.firstOf(ready, blocked, suspect, delayed), l.frontier, l.open()
			stock.Held = l.firstOf(leased, overruled)
			stock.Ready, stock.Suspects, stock.Overruled = l.in[ready].messages, l.in[suspect].messages, l.in[overruled].messages
		}
		roomUnder := func(bound int64) int64 { return max(2*(bound-s.table.openMessages)-open, 0) / 3 }
		if stock.Room = roomUnder(maxOpen); g.Ordered {
			stock.Room = min(stock.Room, max(roomUnder(maxOrderedOpen), orderedFloor-open))
		}
	})
	return stock, found
}

func (g *group) ledgerOf(id TrackID) *ledger {
	if sub := g.subscription(id.TopicID, ""); sub != nil {
		if i, ok := findQueue(sub, id.Queue); ok {
			return g.ledgers[trackOf(sub.Queues[i], id.Retry)]
		}
	}
	return nil
}

func (s Sharing) inspectLedger(id TrackID, fn func(*ledger)) {
	s.inspect(func(g *group) {
		if l := g.ledgerOf(id); l != nil {
			fn(l)
		}
	})
}

// AppendRange adds [first, end) to pairs of offsets, of which none lies after it.
func AppendRange(ranges []int64, first, end int64) []int64 {
	if n := len(ranges); n > 0 && ranges[n-1] == first {
		ranges[n-1] = end
		return ranges
	}
	return append(ranges, first, end)
}

// Open returns, as pairs of offsets, a track's unfinished messages below its frontier.
func (s Sharing) Open(id TrackID) (ranges []int64) {
	s.inspectLedger(id, func(l *ledger) {
		for r := range l.openRuns() {
			ranges = AppendRange(ranges, r.first, r.end)
		}
	})
	return ranges
}

// Overruled returns, as pairs of offsets, the messages of a track whose holders have yet to let go.
func (s Sharing) Overruled(id TrackID) (ranges []int64) {
	s.inspectLedger(id, func(l *ledger) {
		for r := range l.in[overruled].all() {
			ranges = AppendRange(ranges, r.first, r.end)
		}
	})
	return ranges
}

// Suspect is a message whose lease has expired, and how many deliveries it has had.
type Suspect struct {
	Offset   int64
	Attempts int32
}

// Suspects returns the first of a track, up to limit.
func (s Sharing) Suspects(id TrackID, limit int) (suspects []Suspect) {
	s.inspectLedger(id, func(l *ledger) {
		for r := range l.in[suspect].all() {
			for offset := r.first; offset < r.end; offset++ {
				if len(suspects) == limit {
					return
				}
				suspects = append(suspects, Suspect{offset, r.attempts})
			}
		}
	})
	return suspects
}

// Deciding reports whether a receiver that is no member has an attempt whose expiry would make a dead letter.
func (s Sharing) Deciding(receiver int64) (deciding bool) {
	s.inspect(func(g *group) { deciding = g.deciding[receiver] > 0 })
	return deciding
}

// sortedLedgers returns a group's, so that what a leader proposes does not depend on chance.
func (g *group) sortedLedgers() []*ledger {
	return slices.SortedFunc(maps.Values(g.ledgers), func(a, b *ledger) int { return a.id.Compare(b.id) })
}

func (l *ledger) newStep(kind groupstate.StepKind) *groupstate.Step {
	s := l.group.subscription(l.id.TopicID, "")
	return NewStep(kind, l.id, l.group.placed(s, queueOf(s, l.id.Queue), l.id.Retry))
}

// NewStep returns one for a track, as it stands since placed.
func NewStep(kind groupstate.StepKind, id TrackID, placed int64) *groupstate.Step {
	return &groupstate.Step{Kind: kind, TopicID: id.TopicID, Queue: id.Queue, Retry: id.Retry, Placed: placed}
}

// Due returns the steps that end up to limit leases and delays which are due at a time of the log, and a time before
// which no other is.
func (s Sharing) Due(now int64, limit int) (steps []*groupstate.Step, next int64) {
	next = endless
	s.inspect(func(g *group) {
		for _, l := range g.sortedLedgers() {
			if l.earliest.Load() <= now {
				earliest := int64(endless)
				for _, p := range []phase{delayed, leased, overruled} {
					step := l.newStep(groupstate.StepKind_Expire)
					for r := range l.in[p].all() {
						if r.due == 0 {
							continue
						}
						if earliest = min(earliest, r.due); r.due <= now && limit > 0 {
							step.Ranges, limit = AppendRange(step.Ranges, r.first, r.end), limit-1
						}
					}
					if len(step.Ranges) > 0 {
						steps = append(steps, step)
					}
				}
				l.earliest.Store(earliest)
			}
			next = min(next, l.earliest.Load())
		}
	})
	return steps, next
}

// Leaver is a failed message that is to be parked.
type Leaver struct {
	TrackID
	Placed, Offset int64
	Attempts       int32
	Error          string
	// Due is when it is to return, by the log's time, or zero for a dead letter.
	Due int64
}

// Leavers returns up to limit of the group's retries, and as many of its dead letters, in order.
func (s Sharing) Leavers(limit int) (leavers []Leaver) {
	s.inspect(func(g *group) {
		retries, dead := limit, limit
		for _, l := range g.sortedLedgers() {
			placed := l.newStep(groupstate.StepKind_Parked).Placed
			for r := range l.in[leaving].all() {
				room := &retries
				if r.due == 0 {
					room = &dead
				}
				for offset := r.first; offset < r.end && *room > 0; offset, *room = offset+1, *room-1 {
					leavers = append(leavers, Leaver{l.id, placed, offset, r.attempts, r.failure, r.due})
				}
			}
		}
	})
	return leavers
}

// Leaving reports whether any of some messages has yet to be parked.
func (s Sharing) Leaving(some Stretch) (is bool) {
	s.inspectLedger(some.TrackID, func(l *ledger) { is = l.in[leaving].overlaps(some.First, some.End) })
	return is
}
