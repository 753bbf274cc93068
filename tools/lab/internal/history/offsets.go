package history

import (
	"sort"
	"time"
)

// checkOffsets holds the committed offsets against each other, and against the calls before and after them.
func (g *groupChecker) checkOffsets() {
	released := g.releases()
	var lastLoss time.Time
	for _, loss := range g.Losses {
		lastLoss = later(lastLoss, loss.Until)
	}
	seen := make(map[Queue][]Commit)
	for _, commit := range g.group.Commits {
		at := commit.Offset
		if before := seen[at.Queue]; len(before) > 0 {
			g.checkStep(before[len(before)-1], commit)
		}
		seen[at.Queue] = append(seen[at.Queue], commit)
		// Before a loss, the offset counted messages that the log may no longer have.
		if p, ok := released[at.Queue].before(at.Index); ok && p.at.After(commit.At) && commit.Asked.After(lastLoss) && !g.stale(commit) {
			g.reportHeld(p.read.Name, Premature, "%s was at %s at %s, and was not done with %s at %s", g.group, at, clock(commit.At), p.read.Name, p.read.Place)
		}
	}
	for _, h := range g.calls {
		at := h.Read.Place.Offset
		commits := seen[at.Queue]
		i := sort.Search(len(commits), func(i int) bool { return !commits[i].At.Before(h.Read.At) })
		if i == 0 || h.HandedBack || g.frozen(h) {
			continue
		}
		if last := commits[i-1]; last.Offset.Index > at.Index && !g.rewound(at, last.Asked, h.Read.At) && !g.stale(last) {
			g.report(Redelivered, "%s was at %s at %s, and then %s had %s at %s", g.group, last.Offset, clock(last.At), h, h.Read.Name, at)
		}
	}
}

func (g *groupChecker) checkStep(before, now Commit) {
	if now.Offset.Index < before.Offset.Index && !g.lossBetween(before.Asked, now.At) && !g.stale(before) && !g.sought(now.Offset, before.Asked, now.At) {
		g.report(WentBack, "%s was at %s at %s, and at %d at %s", g.group, before.Offset, clock(before.At), now.Offset.Index, clock(now.At))
	}
}

// stale reports whether the message before a committed offset is one that the group was told it had lost. A member
// may commit such an offset after a loss, before it hears of that and goes back.
func (g *groupChecker) stale(c Commit) bool {
	return g.lostTold.cover(Offset{c.Offset.Queue, c.Offset.Index - 1})
}

// releases says from when on the offset of each queue may pass its messages.
func (g *groupChecker) releases() map[Queue]peaks {
	released := make(map[Queue]peaks)
	for read := range g.owed {
		if at := read.Place.Offset; !g.expiredTold.cover(at) {
			released[at.Queue] = released[at.Queue].add(read, g.releasedAt(read))
		}
	}
	return released
}

// releasedAt returns when the group first finished a message, handed it back or had it skipped, or else forever.
func (g *groupChecker) releasedAt(read *Read) time.Time {
	d := g.deliveryOf(read.Name)
	done := earlier(d.finished, g.skippedAt(read.Place.Offset))
	if g.group.handsBack() || d.letters > 0 && g.group.MaxRetries > 0 {
		done = earlier(done, d.failed)
	}
	return done
}
