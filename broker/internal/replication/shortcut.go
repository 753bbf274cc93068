package replication

import (
	"time"

	"github.com/hashicorp/raft"
)

// The library passes a committed entry from the goroutine that learns of the majority to its main loop, and from
// there to the one that applies. That suits bulk, which keeps all three busy. For a lone message each hand-off
// costs more than the work, so a leader applies small entries on the spot, and followers do theirs in groups.

const (
	// smallAppend is the most data that takes the shortcut.
	smallAppend = 64 << 10
	// gatherTime is how long small entries gather for a step that no proposer waits for.
	gatherTime = 2 * time.Millisecond
)

// applyIfCommitted applies the entries after prev through last, which the leader has stored, if they are the next
// ones and a majority has them. Otherwise, and if it reports false, the library sees to them in its own time.
func (g *reign) applyIfCommitted(prev, last uint64) bool {
	at := g.applier.progress()
	// Once the reign is current, whatever is not applied is of its term. Without a change of membership among
	// that, the applied membership is the one in force. So counting replicas is all that commitment takes.
	if !g.current.Load() || at.index < prev || at.index >= last || at.index < g.membersIndex.Load() {
		return false
	}
	voters, holders := 0, 0
	for _, server := range at.members {
		if server.Suffrage != raft.Voter {
			continue
		}
		voters++
		if node := string(server.ID); node == g.config.Node || g.peers.get(node).following(g.term).match >= last {
			holders++
		}
	}
	if holders < majorityOf(voters) || !g.applier.mu.TryLock() {
		return false
	}
	defer g.applier.mu.Unlock()
	g.applier.applyLocked(g.instance, last)
	return true
}

// appliedAlone takes the shortcut for a leader that is its own majority, which has just stored logs.
func (g *reign) appliedAlone(logs []*raft.Log) {
	if !g.applyIfCommitted(logs[0].Index-1, logs[len(logs)-1].Index) {
		return
	}
	for _, l := range logs {
		l.Type = raft.LogNoop // or the library would wake its applying goroutine for nothing
	}
}

// confirmed takes the shortcut after a follower has stored a small append. If the majority was there without it,
// the follower's next append waits a moment, and so one call carries what would have taken many.
func (l link) confirmed(prev, last uint64) {
	g := l.reignIn(l.term)
	if g == nil {
		return
	}
	if l.applier.progress().index < last {
		g.applyIfCommitted(prev, last)
	} else if l.store.LastIndex() < last+maxAppendEntries/2 { // it is not catching up
		time.Sleep(gatherTime)
	}
}

// commitToPass returns the commit index for the library of a follower that is given an append of size bytes.
// A later append brings it again, an empty one if need be.
func (in *instance) commitToPass(commit uint64, size int) uint64 {
	if size > 0 && size <= smallAppend && in.passedCommit.within(gatherTime) {
		return 0
	}
	in.passedCommit.mark()
	return commit
}
