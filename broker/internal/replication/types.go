package replication

import (
	"context"
	"time"

	"github.com/perigeemq/perigee/broker/internal/replication/raftlog"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/storelib/engine"
)

// Term is a Raft term, and Index the place of an entry in the log.
type (
	Term  = raftlog.Term
	Index = raftlog.Index
)

// Entry is a committed proposal, as a [Machine] sees it.
type Entry struct {
	Index    Index
	Term     Term
	Time     int64 // the leader's Config.Now when it appended the entry, in Unix milliseconds
	Command  uint8
	Feature  feature.Version // the group's at this entry, and so the same on every replica
	Position int64           // of Data[0] in the local log
	Data     []byte          // valid only during Apply
}

// Machine is the deterministic state that the log drives. But for Knows, its methods are never called at once.
type Machine[R any] interface {
	// Apply runs one command. Its result goes to the proposer, if that is on this node.
	// An error stops the node.
	Apply(Entry) (R, error)
	// Knows reports whether Apply has the command. Any goroutine may call it.
	Knows(command uint8) bool
	// Snapshot encodes the state after the last Apply.
	Snapshot() []byte
	// Restore replaces the state: at start, and whenever the store was reset to a checkpoint.
	// A nil state is the empty one. Queues taken from the engine earlier are stale.
	Restore(store *engine.Engine, state []byte) error
}

// MaxCommand is the highest command that a [Proposal] may carry. The rest belong to this package.
const MaxCommand = raftlog.MaxCommand

// Proposal is a command to be appended to the log.
type Proposal struct {
	// Command is from 1 to MaxCommand.
	Command uint8
	// Data is stored verbatim and may be empty. It is not referenced once Propose has returned,
	// unless the error is OutcomeUnknown.
	Data []byte
	// Checksum is optional, and saves the log a pass over Data.
	Checksum engine.Checksum
	// Sync makes each replica flush the entry before it counts towards the majority.
	Sync bool
	// Roll makes the entry start a new segment.
	Roll bool
	// Term, if set, refuses the proposal unless the node leads in that term. The check is made
	// before the entry is queued, so a Machine that needs certainty must compare Entry.Term.
	Term Term
	// Queued, if set, is called once the proposal has its place in the order: whatever is proposed from then
	// on comes after it in the log. It must not block.
	Queued func()
}

// Role is what a node is doing in its group.
type Role string

// The roles of a node.
const (
	Leader    Role = "leader"
	Follower  Role = "follower"
	Candidate Role = "candidate"
	// Recovering is a member that may have lost entries, and neither votes nor leads until it has
	// caught up. A follower that only lacks objects of the archive has this role too, but does vote.
	Recovering Role = "recovering"
	// Joining is a node that is not a voter: it waits to be added, or for its founding peers.
	Joining Role = "joining"
)

// Status is one node's view of its group.
type Status struct {
	Role               Role
	Term               Term
	Leader             string // node id; empty if none is known
	LastIndex, Applied Index
	Feature, Highest   feature.Version // the applied version, and the latest that this node understands
	Members            []Member        // sorted by Node
}

// Voters counts the members that vote.
func (s Status) Voters() (count int) {
	for _, m := range s.Members {
		if m.Voter {
			count++
		}
	}
	return count
}

// Member is one replica. Only the leader knows the progress of others: elsewhere Match,
// LagEntries, LastContact and Recovering are set for the node itself alone.
type Member struct {
	Node, PeerAddress, ClientAddress string
	Voter                            bool
	Match                            Index     // the last index known to be on the replica
	LagEntries                       uint64    // the leader's last index minus Match
	LastContact                      time.Time // zero if it never answered this leader
	Recovering                       bool
	Highest                          feature.Version // as it last said; zero if it never has
}

// Answer is one voter's Config.Note. It is empty for a release that has none.
type Answer struct {
	Node      string
	Note      []byte
	RoundTrip time.Duration
}

// Cluster is what a replica can ask beyond its group. It is needed when the peers cannot tell whether the replica
// has lost data or belongs to a group that exists, because there are none or they are all empty.
type Cluster interface {
	// Open is called once, before any other method and before peers are answered.
	Open(*engine.Engine) error
	// IDs returns those of the cluster and the group. Each is zero until it is known, and then never changes.
	IDs() (cluster int32, group int64)
	// MayFound says what must happen before a group is founded, if anything. An error stops the replica.
	MayFound(context.Context) (waitingFor string, err error)
	// AwaitClearance holds back a replica that has a term, which would otherwise vote at once, or lead if it is
	// alone. It reports whether the replica's log is known to have reached further than it does now.
	AwaitClearance(ctx context.Context, alone bool) (wentBack bool)
	// Reached returns an entry that the group is known to have committed, and the term at that time, if this replica
	// runs on another directory than the one that had it. Otherwise it returns zero. It must not wait.
	Reached() (term Term, index Index)
}
