package history

import (
	"slices"
	"sort"
	"time"
)

// overhead is more than a message takes beside its body, even in a batch of its own.
const overhead = 256

// leave says on what condition a message may be deleted.
type leave int

const (
	never leave = iota
	onceFinished
	evenUnfinished
)

// topicRules is all that may delete a topic's messages.
type topicRules struct {
	// policies has at least one. Each Until is the latest time at which a broker group may still have gone by it.
	policies []Policy
	purges   []Purge
	// begun and settled are the bytes of the topic's sends, by those two times.
	begun, settled volume
}

// volume is a running total, in the order of time.
type volume []amount

type amount struct {
	at    time.Time
	bytes int64
}

func (v volume) accumulate() {
	slices.SortFunc(v, func(a, b amount) int { return a.at.Compare(b.at) })
	for i := 1; i < len(v); i++ {
		v[i].bytes += v[i-1].bytes
	}
}

func (v volume) before(at time.Time) int64 {
	if i := sort.Search(len(v), func(i int) bool { return !v[i].at.Before(at) }); i > 0 {
		return v[i-1].bytes
	}
	return 0
}

func (c *checker) collectPolicies() {
	c.topics = make(map[string]*topicRules)
	for _, p := range c.Policies {
		if p.Until.IsZero() {
			p.Until = forever
		} else { // a broker group that was cut off from the home hears of the change later
			p.Until = c.deadline(p.Until)
		}
		if c.topics[p.Topic] == nil {
			c.topics[p.Topic] = new(topicRules)
		}
		c.topics[p.Topic].policies = append(c.topics[p.Topic].policies, p)
	}
	for _, p := range c.Purges {
		rules := c.rulesOf(p.Topic)
		rules.purges = append(rules.purges, p)
	}
	for i := range c.Sends {
		s := &c.Sends[i]
		if rules, bytes := c.rulesOf(s.Topic), int64(s.Size+overhead); s.Fate != Refused {
			if rules.begun = append(rules.begun, amount{s.Begun, bytes}); s.Receipt != nil {
				rules.settled = append(rules.settled, amount{s.Settled, bytes})
			}
		}
	}
	for _, rules := range c.topics {
		rules.begun.accumulate()
		rules.settled.accumulate()
	}
}

func (c *checker) rulesOf(topic string) *topicRules {
	if c.topics[topic] == nil {
		c.topics[topic] = &topicRules{policies: []Policy{{Age: c.Retention, Span: Span{Until: forever}}}}
	}
	return c.topics[topic]
}

// lossy reports whether an operator has ever allowed a topic to lose what a group has not finished.
func (r *topicRules) lossy() bool {
	return len(r.purges) > 0 || slices.ContainsFunc(r.policies, func(p Policy) bool { return p.DropUnread || p.Bytes > 0 })
}

// mayGo returns the widest leave to delete a message that a policy, a purge or a drop had given by some time. The
// message must be one that was sent.
func (c *checker) mayGo(read *Read, by time.Time) leave {
	s, most := c.sends[read.Name], never
	rules := c.rulesOf(s.Topic)
	for _, p := range rules.purges {
		if !p.From.After(by) && s.earliest().Before(p.Before.Add(c.skew+time.Millisecond)) {
			return evenUnfinished
		}
	}
	if begun, ok := c.dropped[read.Place.Offset.Queue]; ok && !begun.After(by) {
		most = onceFinished
	}
	for _, p := range rules.policies {
		last := earlier(by, p.Until)
		old := last.Sub(s.earliest())+clockTolerance >= p.Age
		switch {
		case p.From.After(by):
		// A cap takes the oldest first, but its queues need not keep exact step.
		case old && p.DropUnread, p.Bytes > 0 && rules.begun.before(last)-rules.settled.before(s.Begun) > p.Bytes/2:
			return evenUnfinished
		case old:
			most = onceFinished
		}
	}
	return most
}

// checkHold requires that nothing which the group had yet to finish was deleted, unless an operator said so.
func (g *groupChecker) checkHold() {
	if g.retriesExpired && !g.rulesOf(g.group.Topic).lossy() {
		g.report(Unfinished, "%s was told that retries of its own had expired", g.group)
	}
	for read := range g.owed {
		gone := g.goneAt(read.Place.Offset)
		if gone.Equal(forever) || g.mayGo(read, gone) != onceFinished {
			continue
		}
		switch done := g.releasedAt(read); {
		case done.Equal(forever) && !g.expiredTold.cover(read.Place.Offset):
			// It may have been finished after the members' journals were read.
			g.owes(Unfinished, "%s at %s was gone at %s, and %s never had it", read.Name, read.Place, clock(gone), g.group)
		case done.After(gone):
			g.reportHeld(read.Name, Unfinished, "%s at %s was gone at %s, before %s was done with it", read.Name, read.Place, clock(gone), g.group)
		}
	}
}
