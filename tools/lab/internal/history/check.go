package history

import (
	"fmt"
	"time"
)

const (
	// maxPerKind bounds the report: one cause often shows in thousands of messages.
	maxPerKind = 5
	// clockTolerance is how far a broker group's time may be from the true one: 1 s, and as much again for the
	// calls that compare clocks.
	clockTolerance = 2 * time.Second
)

// Check returns the promises that a history breaks: the first few cases of each kind.
func Check(h *History) []Violation {
	c := &checker{History: h, sends: make(map[Name]*Send, len(h.Sends)), losses: newTimeline(h.Losses), counts: make(map[cause]int)}
	for i := range h.Sends {
		c.sends[h.Sends[i].Name] = &h.Sends[i]
	}
	if h.ClocksJumped {
		c.skew = clockTolerance
	}
	c.collectExpiries()
	c.collectPolicies()
	c.checkSightings()
	c.checkFinal()
	c.assembleLog()
	c.checkLog()
	c.checkExpiries()
	c.checkOverstays()
	c.checkLookups()
	c.checkTimers()
	c.checkAvailability()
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
	sends  map[Name]*Send
	losses timeline
	// skew is how far a group's time may be off in this history.
	skew time.Duration

	// expiries are the History's, and what consumers were told. Each queue's rise in both offset and time.
	// expired has the first retained offset of each queue.
	expiries map[Queue][]Expiry
	topics   map[string]*topicRules
	expired  map[Queue]int64
	dropped  map[Queue]time.Time
	migrated bool
	// log is what the queues hold, and what they are known to have held before that was deleted, by queue and offset.
	log []*Read

	violations []Violation
	counts     map[cause]int
}

// cause is what violations are counted by, up to maxPerKind. An ordered shared group that is behind is counted apart,
// so that its pending violations do not crowd out those of other groups.
type cause struct {
	kind  Kind
	group *Group
}

func (c *checker) report(kind Kind, format string, args ...any) {
	c.add(Violation{Kind: kind}, nil, format, args)
}

// miss reports something that has not happened yet.
func (c *checker) miss(kind Kind, format string, args ...any) {
	c.add(Violation{Kind: kind, Pending: true}, nil, format, args)
}

func (c *checker) add(v Violation, group *Group, format string, args []any) {
	by := cause{v.Kind, group}
	if c.counts[by]++; c.counts[by] <= maxPerKind {
		v.Detail = fmt.Sprintf(format, args...)
		c.violations = append(c.violations, v)
	}
}

// lossBetween reports whether a loss took effect after from, and not after until.
func (c *checker) lossBetween(from, until time.Time) bool {
	for i := range c.losses.during(from, until) {
		if !c.losses.spans[i].Until.After(until) {
			return true
		}
	}
	return false
}

// binding returns the fate that the cluster is held to.
func (c *checker) binding(s *Send) Fate {
	if s.Fate != Refused && c.losses.overlaps(s.Begun, s.Settled) {
		return Unknown
	}
	return s.Fate
}

func clock(t time.Time) string { return t.Format("15:04:05.000") }
