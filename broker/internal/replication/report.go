package replication

import (
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/raftwire"
	"github.com/perigeemq/perigee/broker/internal/replication/raftlog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
)

// report is what a replica says of itself when it is probed. raft.thrift explains the fields.
type report struct {
	node                              string
	bootstrapped, leading, leaderless bool
	term                              Term
	last                              raftlog.EntryID
	condition                         raftwire.Condition
	members                           raftlog.Members
	peerAddress, clientAddress        string
	lineage                           uint64
	highest                           feature.Version
	note                              []byte // only in another replica's report
	raiseDue                          bool
}

// willing reports whether a replica would lead if its log were known to be good enough.
func willing(c raftwire.Condition) bool { return !c.Full && !c.Leaving && !c.Outdated }

// fit reports whether a replica may lead after a normal election.
func fit(c raftwire.Condition) bool { return willing(c) && !c.Recovering }

// caughtUp reports whether a replica holds its share of the log and of the archive, as far as it knows.
func caughtUp(c raftwire.Condition) bool { return !c.Recovering && !c.Lacking }

// sound reports whether a replica may be chosen to lead or to vote while the group has a leader.
func sound(c raftwire.Condition) bool { return willing(c) && caughtUp(c) }

func (p report) toWire() *raftwire.Report {
	return &raftwire.Report{
		Bootstrapped: p.bootstrapped, Leading: p.leading, Leaderless: p.leaderless,
		Term: int64(p.term), LastIndex: int64(p.last.Index), LastTerm: int64(p.last.Term),
		Condition: &p.condition, Members: p.members.Encode(),
		PeerAddress: p.peerAddress, ClientAddress: p.clientAddress, Lineage: int64(p.lineage),
		Highest: int32(p.highest), RaiseDue: p.raiseDue,
	}
}

func reportFromWire(node string, w *raftwire.Report) (p report, err error) {
	p = report{
		node: node, bootstrapped: w.Bootstrapped, leading: w.Leading, leaderless: w.Leaderless,
		term: Term(w.Term), last: wireEntryID(w.LastTerm, w.LastIndex),
		peerAddress: w.PeerAddress, clientAddress: w.ClientAddress, lineage: uint64(w.Lineage),
		highest: feature.Reported(w.Highest), raiseDue: w.RaiseDue, note: w.Note,
	}
	if w.Condition != nil {
		p.condition = *w.Condition
	}
	if p.members, err = raftlog.DecodeMembers(w.Members); err != nil {
		return p, err
	}
	return p, raftlog.CheckAddress(p.peerAddress)
}

func wireEntryID(term, index int64) raftlog.EntryID {
	return raftlog.EntryID{Term: Term(term), Index: Index(index)}
}

// reporter describes the replica to its peers and to the broker. It never waits for the library's main loop.
type reporter struct {
	*env
	storage   *storage
	recovery  *recovery
	inventory *inventory
	election  *electionState
	peers     *directory
	views     *views
	started   time.Time
}

func (r *reporter) condition() raftwire.Condition {
	rf, disk := r.views.raft.Load(), &r.storage.disk
	return raftwire.Condition{
		Outdated: rf != nil && r.recovery.outdated(rf), Lacking: r.inventory.lacking.isSet(),
		Recovering: r.recovery.recovering(), Full: disk.full(r.timing) || disk.hung(r.timing), Leaving: r.election.leaving.Load(),
	}
}

// raiseDue reports whether this replica has run for its Config.RaiseAfter.
func (r *reporter) raiseDue() bool { return time.Since(r.started) >= r.config.RaiseAfter }

func (r *reporter) report() (own report, err error) {
	r.inventory.review()
	saved := r.storage.hardState.get()
	own = report{
		node: r.config.Node, term: saved.Term, lineage: saved.Lineage, condition: r.condition(),
		peerAddress: r.config.PeerAddress, clientAddress: r.config.ClientAddress, highest: r.config.Highest, raiseDue: r.raiseDue(),
	}
	own.last.Index = r.storage.lastIndex()
	if own.last.Term, err = r.storage.termAt(own.last.Index); err != nil {
		return own, err
	}
	rf := r.views.raft.Load()
	if own.bootstrapped = rf != nil; !own.bootstrapped {
		own.members = r.config.founders()
		return own, nil
	}
	own.members = rf.Members()
	if !rf.Silenced() && !r.storage.disk.hung(r.timing) {
		own.leading = rf.IsLeader() || r.election.isCampaigning(r.timing)
		own.leaderless = r.election.leaderless.Load() && !own.leading
		// A recovery election needs every voter to say so.
		if r.recovery.awaitsDirectory() && !r.election.isForced(r.timing) {
			own.leaderless = false
		}
	}
	return own, nil
}

// answerProbe returns the report for a caller that understands feature versions up to highest.
func (r *reporter) answerProbe(highest feature.Version) (*raftwire.Report, error) {
	own, err := r.report()
	if err != nil {
		return nil, errcode.Wrap(errcode.Damaged, err)
	}
	// This replica holds a raise that the caller cannot follow, and so cannot lead it. If the raise never commits,
	// the others must elect one of themselves.
	if highest < r.storage.hardState.required() {
		own.condition.Outdated = true
	}
	answer := own.toWire()
	if r.config.Note != nil {
		answer.Note = r.config.Note()
	}
	return answer, nil
}

func (r *reporter) status() Status {
	r.views.refresh()
	r.inventory.review()
	v := r.views.get()
	s := Status{
		Role: r.role(v), Term: v.term, Leader: v.leader,
		Applied: r.storage.applied().Index, LastIndex: r.storage.lastIndex(), Feature: r.storage.feature(), Highest: r.config.Highest,
	}
	for _, member := range v.members {
		m := Member{Node: member.Node, Voter: member.Voter}
		if m.Node == r.config.Node {
			m.PeerAddress, m.ClientAddress, m.Highest = r.config.PeerAddress, r.config.ClientAddress, r.config.Highest
			m.Match, m.LastContact, m.Recovering = s.LastIndex, time.Now(), !caughtUp(r.condition())
		} else {
			p := r.peers.get(m.Node)
			m.PeerAddress, m.ClientAddress, m.Highest = p.address(member.Address), p.clientAddress(), p.version()
			if v.leadership != nil {
				f := p.progressIn(v.term)
				m.Match, m.LastContact, m.Recovering = f.match, f.contact, !caughtUp(f.condition)
				m.LagEntries = uint64(s.LastIndex - min(m.Match, s.LastIndex))
			}
		}
		s.Members = append(s.Members, m)
	}
	slices.SortFunc(s.Members, func(a, b Member) int { return strings.Compare(a.Node, b.Node) })
	return s
}

func (r *reporter) role(v *view) Role {
	switch {
	case v.leadership != nil:
		return Leader
	case r.recovery.awaitsCluster.Load():
		return Candidate
	case r.views.raft.Load() == nil:
		return Joining
	case r.recovery.recovering():
		return Recovering
	case !v.members.Votes(r.config.Node):
		return Joining
	case v.leader == "":
		return Candidate
	case r.inventory.lacking.isSet():
		return Recovering
	}
	return Follower
}
