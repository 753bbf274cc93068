package history

import (
	"slices"
	"time"
)

// groupChecker has one group's record, sorted for look-ups.
type groupChecker struct {
	*checker
	group *Group
	// calls are the handlings in the order in which they began.
	calls    []*Handling
	messages map[Name]*delivery
	// expiredTold and lostTold are the group's gaps.
	expiredTold, lostTold notices
	retriesExpired        bool
	// advanced is when it last finished a message for the first time, or again because of a seek.
	advanced time.Time

	pauses, lapses map[string]timeline // by member
	seeks          timeline            // in the order of group.Seeks
	skips          map[Offset][]Skip
}

// delivery is all that a group did with one message.
type delivery struct {
	calls                        []*Handling
	successes, failures, letters int
	// acked is the end of the first Ack, or forever.
	acked time.Time
	// finished and failed are the ends of the first such calls, or forever. A last attempt that nobody answered has failed.
	finished, failed time.Time
}

var undelivered = delivery{acked: forever, finished: forever, failed: forever}

func (c *checker) checkGroup(group *Group) {
	g := &groupChecker{
		checker: c, group: group, messages: make(map[Name]*delivery), skips: make(map[Offset][]Skip),
		expiredTold: noticesOf(group.Gaps, false), lostTold: noticesOf(group.Gaps, true),
	}
	for _, gap := range group.Gaps {
		c.checkGap(group.String(), gap)
		g.retriesExpired = g.retriesExpired || gap.Retries && !gap.Lost
	}
	if group.Joined.Until.IsZero() {
		c.miss(Skipped, "%s never got to join", group)
		return
	}
	g.sortCalls()
	g.sortExcuses()
	g.checkDelivery()
	g.checkHold()
	g.checkOperator()
	g.checkRepeats()
	g.checkOffsets()
	switch {
	case group.Shared:
		g.checkLeases()
		g.checkAcks()
		g.checkAttempts()
	case group.Ordered:
		g.checkOwners()
	default:
		g.checkLeases()
	}
	if !group.Ordered {
		return
	}
	if g.checkFirstOrder(); group.Shared {
		g.checkSharedOrder()
	} else {
		g.checkReplayOrder()
	}
}

func (g *groupChecker) sortCalls() {
	for i := range g.group.Handlings {
		g.calls = append(g.calls, &g.group.Handlings[i])
	}
	slices.SortStableFunc(g.calls, func(a, b *Handling) int { return a.Read.At.Compare(b.Read.At) })
	entry := func(name Name) *delivery {
		if g.messages[name] == nil {
			g.messages[name] = new(undelivered)
		}
		return g.messages[name]
	}
	for _, h := range g.calls {
		d := entry(h.Read.Name)
		// A message that no worker has failed returns only as a resent dead letter, which it became after its last call.
		if h.HandedBack && d.failed.Equal(forever) && g.group.MaxRetries > 0 {
			if d.failed = (time.Time{}); len(d.calls) > 0 {
				d.failed = d.calls[len(d.calls)-1].Read.At
			}
		}
		switch d.calls = append(d.calls, h); {
		case !h.Failed:
			if d.successes == 0 || d.successes <= len(g.group.Seeks) && g.soughtBetween(d.finished, h.Ended) {
				g.advanced = later(g.advanced, h.Ended)
			}
			d.successes, d.finished = d.successes+1, earlier(d.finished, h.Ended)
		case h.Ending == "" || h.Ending == GaveUp:
			d.failures, d.failed = d.failures+1, earlier(d.failed, h.Ended)
		}
	}
	for _, l := range g.group.Letters {
		d := entry(l.Name)
		if d.letters++; l.Unanswered {
			d.failed = earlier(d.failed, l.Since.Add(-g.skew-time.Millisecond))
		}
	}
	for _, ack := range g.group.Acks {
		d := entry(ack.Name)
		d.acked = earlier(d.acked, ack.Until)
	}
	for _, s := range g.group.Skips {
		g.skips[s.Offset] = append(g.skips[s.Offset], s)
	}
}

func (g *groupChecker) deliveryOf(name Name) *delivery {
	if d := g.messages[name]; d != nil {
		return d
	}
	return &undelivered
}

// owed yields the messages that the group must get, unless it is told that they have expired.
func (g *groupChecker) owed(yield func(*Read) bool) {
	joined := g.group.Joined.Until
	for _, read := range g.log {
		at, s := read.Place.Offset, g.sends[read.Name]
		if at.Queue.Topic != g.group.Topic || s == nil || !g.group.selects(s) {
			continue
		}
		drop, dropped := g.dropped[at.Queue]
		goneBefore := dropped && drop.Before(joined) || at.Index < g.expired[at.Queue] && g.mayGo(read, joined) != never
		if goneBefore || g.group.Latest && !s.Begun.After(joined.Add(g.skew)) {
			continue
		}
		if !yield(read) {
			return
		}
	}
}

// skippedAt returns when an operator first tried, perhaps with success, to skip a message. That is forever if none did.
func (g *groupChecker) skippedAt(at Offset) time.Time {
	first := forever
	for _, s := range g.skips[at] {
		if s.Fate != Refused {
			first = earlier(first, s.From)
		}
	}
	return first
}

func (g *groupChecker) soughtBetween(from, until time.Time) bool {
	return slices.ContainsFunc(g.group.Seeks, func(s Seek) bool { return s.Until.After(from) && s.From.Before(until) })
}

// owes reports a message that the group has not finished yet. For an ordered shared group it adds when that last advanced.
func (g *groupChecker) owes(kind Kind, format string, args ...any) {
	if g.group.Shared && g.group.Ordered {
		g.add(Violation{Kind: kind, Pending: true, Advanced: g.advanced}, g.group, format, args)
	} else {
		g.miss(kind, format, args...)
	}
}

// checkDelivery requires that the group got all that it asked for, and nothing else.
func (g *groupChecker) checkDelivery() {
	for read := range g.owed {
		at, d := read.Place.Offset, g.deliveryOf(read.Name)
		if d.successes+d.letters > 0 || g.expiredTold.cover(at) {
			continue
		}
		// No gap names a message that was skipped or handed back before it expired.
		if at.Index >= g.expired[at.Queue] || g.skippedAt(at).Equal(forever) && (d.failures == 0 || !g.retriesExpired) {
			g.owes(Skipped, "%s never finished %s at %s", g.group, read.Name, read.Place)
		}
	}
	for _, h := range g.calls {
		switch s := g.sends[h.Read.Name]; {
		case s == nil:
		case s.Topic != g.group.Topic || !g.group.selects(s):
			g.report(Unasked, "%s got %s, which its filter leaves out", g.group, s.Name)
		case g.group.Latest && s.Receipt != nil && s.Settled.Add(clockTolerance).Before(g.group.Joined.From):
			g.report(Unasked, "%s began at the latest message at %s, and got %s from %s", g.group, clock(g.group.Joined.From), s.Name, clock(s.Settled))
		}
	}
}

// checkOwners looks for two members that were handling messages of one key at the same moment. The messages of a
// queue that have no key count as one.
func (g *groupChecker) checkOwners() {
	type line struct {
		key   string
		queue Queue
	}
	longest := make(map[line]*Handling) // of those begun so far, the one that ends last
	for _, h := range g.calls {
		// A resent dead letter has no place in its key's order.
		s := g.sends[h.Read.Name]
		if s == nil || h.HandedBack || g.frozen(h) {
			continue
		}
		in := line{key: h.Read.Name.Key}
		if s.Keyless {
			in = line{queue: h.Read.Place.Offset.Queue}
		}
		other := longest[in]
		if other != nil && other.Member != h.Member && other.heldUntil().After(h.Read.At) {
			g.report(TwoOwners, "in %s at %s, %s was handling %s and %s began %s",
				g.group, clock(h.Read.At), other.Member, other.Read.Place.Offset, h.Member, h.Read.Place.Offset)
		}
		if other == nil || h.heldUntil().After(other.heldUntil()) {
			longest[in] = h
		}
	}
}
