package history

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"
)

const (
	// maxPerKind bounds the report: one cause often shows in thousands of messages.
	maxPerKind = 5
	// flushLag is how long before a blackout an answer may have been given and still be undone by it. It is many
	// times the flush interval, for the sake of a busy disk.
	flushLag = 5 * time.Second
)

// Check returns the promises that a history breaks: the first few cases of each kind.
func Check(h *History) []Violation {
	c := &checker{History: h, sends: make(map[Name]*Send), expired: make(map[Queue]int64), counts: make(map[Kind]int)}
	for i := range h.Sends {
		c.sends[h.Sends[i].Name] = &h.Sends[i]
	}
	for _, o := range h.Expired {
		c.expired[o.Queue] = o.Index
	}
	c.checkSightings()
	c.assembleLog()
	c.checkLog()
	for _, r := range h.Readers {
		c.checkReader(r)
	}
	for i := range h.Groups {
		c.checkGroup(&h.Groups[i])
	}
	return c.violations
}

type checker struct {
	*History
	sends   map[Name]*Send
	expired map[Queue]int64 // the first retained offset
	// log is what the queues hold, and what they were seen to hold before it expired, by queue and offset.
	log []Read

	violations []Violation
	counts     map[Kind]int
}

func (c *checker) report(kind Kind, format string, args ...any) { c.add(kind, false, format, args) }

// miss reports something that has not happened yet.
func (c *checker) miss(kind Kind, format string, args ...any) { c.add(kind, true, format, args) }

func (c *checker) add(kind Kind, pending bool, format string, args []any) {
	if c.counts[kind]++; c.counts[kind] <= maxPerKind {
		c.violations = append(c.violations, Violation{Kind: kind, Detail: fmt.Sprintf(format, args...), Pending: pending})
	}
}

// blackoutBetween reports whether power was lost after from, and not after until.
func (c *checker) blackoutBetween(from, until time.Time) bool {
	return slices.ContainsFunc(c.Blackouts, func(at time.Time) bool { return at.After(from) && !at.After(until) })
}

// binding returns the fate that the cluster is held to.
func (c *checker) binding(s *Send) Fate {
	if s.Fate != Refused && c.blackoutBetween(s.Begun, s.Settled.Add(flushLag)) {
		return Unknown
	}
	return s.Fate
}

// reads yields every arrival of a message anywhere.
func (c *checker) reads(yield func(Read) bool) {
	for _, read := range c.Final {
		if !yield(read) {
			return
		}
	}
	for _, r := range c.Readers {
		for _, e := range r.Events {
			if e.Read != nil && !yield(*e.Read) {
				return
			}
		}
	}
	for _, g := range c.Groups {
		for _, h := range g.Handlings {
			if !yield(h.Read) {
				return
			}
		}
	}
}

// checkSightings holds each read against its send, and all reads and receipts against each other.
func (c *checker) checkSightings() {
	occupants := make(map[Place]Name)
	occupy := func(place Place, name Name) {
		key := place
		if len(c.Blackouts) == 0 {
			key.Epoch = 0
		}
		if first, ok := occupants[key]; !ok {
			occupants[key] = name
		} else if first != name {
			c.report(TwoMessages, "%s holds %s, and also %s", place, name, first)
		}
	}
	for _, s := range c.Sends {
		if s.Receipt != nil {
			occupy(*s.Receipt, s.Name)
		}
	}
	for read := range c.reads {
		occupy(read.Place, read.Name)
		s := c.sends[read.Name]
		if s == nil || s.Topic != read.Place.Offset.Queue.Topic {
			c.report(NeverSent, "%s holds %s", read.Place, read.Name)
			continue
		}
		if read.Digest != s.Digest {
			c.report(WrongBody, "%s at %s", read.Name, read.Place)
		}
		if fate := c.binding(s); fate != Kept && fate != Unknown {
			c.report(Unwanted, "%s was %s, yet is at %s", read.Name, fate, read.Place)
		}
		// The broker keeps time in milliseconds.
		if read.At.Before(s.Due) || read.StoredAt.Before(s.Due.Truncate(time.Millisecond)) {
			c.report(Early, "%s was stored %v, and read %v, before it was due", read.Name, s.Due.Sub(read.StoredAt), s.Due.Sub(read.At))
		}
	}
}

func (c *checker) assembleLog() {
	log := make(map[Offset]Read)
	for read := range c.reads {
		if at := read.Place.Offset; at.Index < c.expired[at.Queue] {
			log[at] = read
		}
	}
	for _, read := range c.Final {
		log[read.Place.Offset] = read
	}
	c.log = slices.SortedFunc(maps.Values(log), func(a, b Read) int { return compareOffsets(a.Place.Offset, b.Place.Offset) })
}

// compareOffsets puts a topic's queues in the order of their creation, which is the only way that a key moves.
func compareOffsets(a, b Offset) int {
	cluster := func(q Queue) int {
		if q.Migrated {
			return 1
		}
		return 0
	}
	return cmp.Or(cmp.Compare(a.Queue.Topic, b.Queue.Topic), cmp.Compare(cluster(a.Queue), cluster(b.Queue)),
		cmp.Compare(a.Queue.Number, b.Queue.Number), cmp.Compare(a.Index, b.Index))
}

// checkLog looks for messages that are stored twice, out of order or not at all.
func (c *checker) checkLog() {
	places := make(map[Name]Place)
	latest := make(map[string]Read) // the last ordered message of each key
	// unseen counts a topic's offsets that expired before anyone read them.
	unseen := make(map[string]int64)
	for queue, first := range c.expired {
		unseen[queue.Topic] += first
	}
	for _, read := range c.log {
		if at := read.Place.Offset; at.Index < c.expired[at.Queue] {
			unseen[at.Queue.Topic]--
		}
		if first, ok := places[read.Name]; ok {
			c.report(Repeated, "%s is at %s and at %s", read.Name, first, read.Place)
			continue
		}
		places[read.Name] = read.Place
		// A commit that a blackout undid is made again by a check-back, later.
		if s := c.sends[read.Name]; s == nil || !s.Ordered || s.Transaction && c.binding(s) != Kept {
			continue
		}
		before, ok := latest[read.Name.Key]
		if ok && (before.Name.Seq > read.Name.Seq || !c.Reshaped && before.Place.Offset.Queue != read.Place.Offset.Queue) {
			c.report(Reordered, "%s is at %s, and %s at %s", before.Name, before.Place, read.Name, read.Place)
		}
		latest[read.Name.Key] = read
	}
	for i := range c.Sends {
		s := &c.Sends[i]
		place, stored := places[s.Name]
		switch {
		case stored && s.Receipt != nil && place != *s.Receipt:
			c.report(Repeated, "%s was acknowledged at %s, and is at %s", s.Name, *s.Receipt, place)
		case stored || c.binding(s) != Kept:
		case s.Receipt != nil && s.Receipt.Offset.Index >= c.expired[s.Receipt.Offset.Queue]:
			c.report(Lost, "%s was acknowledged at %s, at %s", s.Name, *s.Receipt, clock(s.Settled))
		case unseen[s.Topic] > 0:
			unseen[s.Topic]--
		default:
			c.miss(Lost, "%s was acknowledged at %s", s.Name, clock(s.Settled))
		}
	}
}

func clock(t time.Time) string { return t.Format("15:04:05.000") }
