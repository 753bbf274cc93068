// Package consumers is the part of the state machine that holds consumer groups: their members, who owns each queue,
// and their offsets. It reads no clock, draws no random number and starts no goroutine. Package groups is the leader's
// side, and docs/format/groups.md has the protocol.
//
// Clients of every protocol share one model. They are admitted by one rule (admission.go), leave by one command
// (members.go), and keep the same subscriptions and offsets. They differ in how they come to own a queue:
//
//   - A leased member is given its queues, and commits under the token of a lease (leases.go, view.go).
//   - An unleased member picks its own. It commits under the stamp of the last seek (positions.go), and if it reads
//     in order it locks its queues first (locks.go).
//
// In a shared group nobody owns a queue, and single messages are leased. ledger.go has what is unfinished there, share.go
// and settling.go change it, and stock.go answers the leader's questions. settings.go has what is stored for any group.
//
// An ordered group gets a topic's new queues only once it has drained the old ones (withholding.go, drain.go).
// control.go and forget.go have the commands of operators, holds.go what the groups keep from retention, and users.go
// keeps one user's members from another.
//
// Beside what is stored, a table keeps what a leader works out from that and may lose: who among many members is to
// get which queue (deal.go), and users that cannot be stored yet. No command depends on either.
//
// Lock order: Table.mu, then those of package topics.
package consumers

import (
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

// The commands of command.Groups.
const (
	JoinGroup uint8 = 48 + iota
	LeaveGroup
	GrantLeases
	CommitOffsets
	SeekGroup
	PauseGroup
	SkipMessage
	DeleteGroup
	OpenQueues
	ReleaseGroup
	EnrolMember
	MarkOffsets
	LockQueues
	ForgetSubscription
	ShareMessages
	RetimeMember
	ConfigureGroup
)

// Limits, for one broker group. They are part of the state machine, so every replica must have the same.
const (
	maxGroups     = 10_000
	maxMembers    = 1 << 10 // of one group
	maxAllMembers = 1 << 15
	// A member of a shared group needs no view of the others.
	maxSharedMembers = 1 << 13
	// A subscription counts as one offset more than it has queues.
	maxOffsets    = 100_000 // of one group
	maxAllOffsets = 1_000_000
	maxSpans      = 2048 // of one commit
	maxSkipped    = 256  // of one queue, beyond its offset
	maxErrorText  = 1 << 10
)

// Catalog is what the table needs of a topics.Table.
type Catalog interface {
	Topic(id int64) (*topics.Topic, error)
	Group() string
}

// Table is safe for concurrent use. Only the state machine's goroutine changes what is stored. It replaces a
// Progress, Filter, Place or list of spans rather than changing it, so readers may keep those.
type Table struct {
	// OnDelete, if set before the log starts, is called by the Apply that deletes a group.
	OnDelete func(group string)
	// OnForget is like OnDelete, for the Apply that ends a group's last subscription to a topic.
	OnForget func(group string, topicID int64)

	catalog Catalog

	mu     sync.RWMutex
	groups map[string]*group
	// byTopic has the groups with a subscription to each topic.
	byTopic map[int64]map[*group]bool
	// staleWaiters has the readings of a topic in which a command may have changed who waits for a drain, until
	// UpdateWaiters takes them. It is nil unless they are tracked. waitersChanged holds a token when one is added.
	staleWaiters   map[groupTopic]bool
	waitersChanged chan struct{}
	// locking has every group with a lock.
	locking map[*group]bool
	ends    ends
	lapses  lapses
	// openMessages and failureBytes count those of all ledgers.
	openMessages, failureBytes int64
	// members and offsets count those of all groups.
	members, offsets int
	// lastShown is the latest revision of a view. Views differ between brokers, so each counts from its own seed.
	// They are negative, which no stamp is.
	lastShown int64
	// undealt has the deals whose readers have changed since, and regrouped holds a token when one is added.
	undealt   map[*audience]*group
	regrouped chan struct{}
}

// NewTable returns an empty table. seed should differ between brokers and between runs; no stored state depends on it.
func NewTable(catalog Catalog, seed int64) *Table {
	return &Table{
		catalog: catalog, groups: make(map[string]*group), waitersChanged: make(chan struct{}, 1),
		byTopic: make(map[int64]map[*group]bool), locking: make(map[*group]bool),
		lastShown: math.MinInt64 + seed&(1<<62-1), undealt: make(map[*audience]*group), regrouped: make(chan struct{}, 1),
	}
}

// stamp names a command for good: an index is used again after a lost tail, but never in the same term.
// Stamps rise along the log. They serve as revisions and as leases' tokens.
type stamp = int64

func stampOf(e replication.Entry) stamp { return int64(uint64(e.Term<<40) + uint64(e.Index)) }

func (t *Table) Apply(e replication.Entry) (frame.Struct, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch e.Command {
	case JoinGroup:
		return command.Run(e, t.join)
	case LeaveGroup:
		return command.Run(e, t.leave)
	case GrantLeases:
		return command.Run(e, t.grant)
	case CommitOffsets:
		return command.Run(e, t.commit)
	case SeekGroup:
		return command.Run(e, t.seek)
	case PauseGroup:
		return command.Run(e, t.pause)
	case SkipMessage:
		return command.Run(e, t.skip)
	case DeleteGroup:
		return command.Run(e, t.delete)
	case OpenQueues:
		return command.Run(e, t.open)
	case ReleaseGroup:
		return command.Run(e, t.release)
	case EnrolMember:
		return command.Run(e, t.enrol)
	case MarkOffsets:
		return command.Run(e, t.mark)
	case LockQueues:
		return command.Run(e, t.relock)
	case ForgetSubscription:
		return command.Run(e, t.forget)
	case ShareMessages:
		return command.Run(e, t.share)
	case RetimeMember:
		return command.Run(e, t.retime)
	case ConfigureGroup:
		return command.Run(e, t.configure)
	}
	return nil, command.Unknown(e)
}

func (*Table) LastCommand() uint8 { return ConfigureGroup }

// DropTopic forgets every offset and lease of a deleted topic. Members learn of it from the catalog.
func (t *Table) DropTopic(id int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for g := range t.byTopic[id] {
		g.dropSubscriptions(func(s *groupstate.Subscription) bool { return s.TopicID == id })
		g.wake()
		maps.DeleteFunc(g.claims, func(name, _ string) bool { return g.vacant(name) })
	}
	for g := range t.locking {
		if i, _ := g.findLock(wire.QueueRef{TopicID: id, Queue: math.MinInt32}); i < len(g.Locks) && g.Locks[i].TopicID == id {
			g.Locks = slices.DeleteFunc(g.Locks, func(l *groupstate.Lock) bool { return l.TopicID == id })
		}
	}
}

func (t *Table) Snapshot() []byte {
	t.mu.RLock()
	defer t.mu.RUnlock()
	var state groupstate.State
	if len(t.ends.all) > 0 {
		state.Ends = t.ends.all
	}
	if len(t.lapses.all) > 0 {
		state.Lapses = t.lapses.all
	}
	for _, name := range slices.Sorted(maps.Keys(t.groups)) {
		g := t.groups[name]
		state.Groups = append(state.Groups, g.Group)
		g.packLedgers(true) // no reader looks there
		defer g.packLedgers(false)
	}
	return frame.Marshal(&state)
}

func (t *Table) Restore(_ *engine.Engine, snapshot []byte) error {
	var state groupstate.State
	if err := command.ReadSnapshot(snapshot, &state); err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.groups, t.members, t.offsets = make(map[string]*group, len(state.Groups)), 0, 0
	t.ends, t.lapses, t.openMessages, t.failureBytes = ends{}, lapses{}, 0, 0
	for _, lapse := range state.Lapses {
		t.lapses.add(lapse)
	}
	for _, end := range state.Ends {
		t.ends.add(end)
	}
	clear(t.undealt)
	clear(t.byTopic)
	clear(t.locking)
	for _, stored := range state.Groups {
		g := t.load(stored)
		if err := g.unpackLedgers(); err != nil {
			return err
		}
		t.groups[g.Name] = g
	}
	return nil
}

func (t *Table) group(name string) (*group, error) {
	if g := t.groups[name]; g != nil {
		return g, nil
	}
	return nil, errcode.New(errcode.GroupNotFound, "no such consumer group %.130q; see `perigee group list`", name)
}

// inspect calls fn with a group, under the read lock.
func (t *Table) inspect(name string, fn func(*group) error) error {
	t.mu.RLock()
	defer t.mu.RUnlock()
	g, err := t.group(name)
	if err != nil {
		return err
	}
	return fn(g)
}
