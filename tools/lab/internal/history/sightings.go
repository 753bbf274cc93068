package history

import (
	"time"
)

// reads yields every arrival of a message anywhere.
func (c *checker) reads(yield func(*Read) bool) {
	for i := range c.Final {
		if !yield(&c.Final[i]) {
			return
		}
	}
	for _, r := range c.Readers {
		for _, e := range r.Events {
			if e.Read != nil && !yield(e.Read) {
				return
			}
		}
	}
	for _, g := range c.Groups {
		for i := range g.Handlings {
			if !yield(&g.Handlings[i].Read) {
				return
			}
		}
	}
}

// checkSightings holds each read against its send, and all reads and receipts against each other.
func (c *checker) checkSightings() {
	occupants := make(map[Place]Name, len(c.Sends))
	occupy := func(place Place, name Name) {
		key := place
		if len(c.Losses) == 0 {
			key.Term = 0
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
		if s.Fate != Kept && c.binding(s) != Unknown {
			c.report(Unwanted, "%s was %s, yet is at %s", read.Name, s.Fate, read.Place)
		}
		if !s.Withdrawn.IsZero() && read.StoredAt.After(s.Withdrawn.Add(c.skew)) && !c.losses.overlaps(s.Begun, s.Withdrawn) {
			c.report(Unwanted, "the timers of %s were cancelled at %s, and it was stored at %s", read.Name, clock(s.Withdrawn), clock(read.StoredAt))
		}
		// The broker keeps time in milliseconds.
		if read.At.Add(c.skew).Before(s.Due) || read.StoredAt.Before(s.Due.Truncate(time.Millisecond)) {
			c.report(Early, "%s was stored %v, and read %v, before it was due", read.Name, s.Due.Sub(read.StoredAt), s.Due.Sub(read.At))
		}
		if read.StoredAt.Sub(read.At) > clockTolerance || s.Begun.Sub(read.StoredAt) > clockTolerance {
			c.report(WrongTime, "%s was sent at %s and read at %s, and says that it was stored at %v", read.Name, clock(s.Begun), clock(read.At), read.StoredAt)
		}
	}
}
