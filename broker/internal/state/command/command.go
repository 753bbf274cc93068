// Package command is the seam between a broker's features and its replicated log.
//
// A feature is a Part of the state machine, which owns a Range of command numbers. Its RPC handlers call
// Propose, and its background work runs under WhileLeading.
package command

import (
	"context"
	"fmt"
	"unsafe"

	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/storelib/engine"
)

// Range is the command numbers of one Part, both ends included. First also names the part in checkpoints.
type Range struct{ First, Last uint8 }

// The ranges. Numbers are stored in the log, so none is ever changed or used again.
var (
	Housekeeping = Range{1, 2}
	Time         = Range{3, 3}
	Settings     = Range{4, 7}
	Sessions     = Range{8, 15}
	Topics       = Range{16, 47}
	Groups       = Range{48, 79}
	Schedule     = Range{80, 111}
	Archive      = Range{112, 119}
	Retention    = Range{120, 127}
	Bucket       = Range{128, 131}
)

// Tick is the command that changes nothing. Committing it proves that the proposer still leads.
const Tick uint8 = 1

// Part is one feature's share of the state machine. Its methods are called on one goroutine; a part
// locks whatever other goroutines read.
type Part interface {
	// Apply runs a command of the part's range. Every replica must reach the same state, so it reads
	// no clock, no setting, and nothing that retention may have deleted. The entry has the time, which goes back
	// only after a call to a state.Rewinder. Binary fields decoded from the entry alias it, and are valid only
	// during the call.
	//
	// An *errcode.Error refuses the command, and goes to the proposer. Any other error stops the broker.
	Apply(replication.Entry) (reply frame.Struct, err error)
	// LastCommand is the highest command that Apply has. It has every one from the first of its range.
	LastCommand() uint8
	// Snapshot encodes the part's state. An empty one is left out of the checkpoint, which a release that
	// lacks the part can therefore read.
	Snapshot() []byte
	// Restore replaces the part's state; an empty snapshot is the empty state. Topics is restored first.
	// Queues taken from the store earlier are stale.
	Restore(store *engine.Engine, snapshot []byte) error
}

// Result is what came of a command.
type Result struct {
	Reply   frame.Struct
	Refusal error
}

// Log is the broker's replicated log.
type Log = replication.Node[Result]

// Proposer is as much of the Log as it takes to commit commands.
type Proposer interface {
	Propose(context.Context, replication.Proposal) (Result, error)
}

// Propose commits a command, and returns the reply or the refusal of its part. Reply is the type that the
// part returns; a nil reply gives its zero value.
func Propose[Reply frame.Struct](ctx context.Context, log Proposer, p replication.Proposal) (Reply, error) {
	result, err := log.Propose(ctx, p)
	if err == nil {
		err = result.Refusal
	}
	reply, _ := result.Reply.(Reply)
	return reply, err
}

// Commit is Propose for a command without a reply.
func Commit(ctx context.Context, log Proposer, p replication.Proposal) error {
	_, err := Propose[frame.Struct](ctx, log, p)
	return err
}

// New returns the proposal of a command whose data is a Thrift struct.
func New(number uint8, data frame.Struct) replication.Proposal {
	return replication.Proposal{Command: number, Data: frame.Marshal(data)}
}

// Decode reads the data of a command made by New.
func Decode[T any, P interface {
	*T
	frame.Struct
}](e replication.Entry) (*T, error) {
	data := new(T)
	if err := frame.Unmarshal(e.Data, P(data)); err != nil {
		return nil, fmt.Errorf("command %d at index %d: %w", e.Command, e.Index, err)
	}
	return data, nil
}

// ReadSnapshot decodes what a Part's Snapshot returned. An empty one leaves state as it is.
func ReadSnapshot(snapshot []byte, state frame.Struct) error {
	if len(snapshot) == 0 {
		return nil
	}
	return frame.Unmarshal(snapshot, state)
}

// Run decodes a command, and applies it.
func Run[T any, P interface {
	*T
	frame.Struct
}](e replication.Entry, apply func(replication.Entry, *T) (frame.Struct, error)) (frame.Struct, error) {
	data, err := Decode[T, P](e)
	if err != nil {
		return nil, err
	}
	return apply(e, data)
}

// Unknown is the error for a command that this release does not have. It stops the broker, since going on
// without the command would part this replica from the others.
func Unknown(e replication.Entry) error {
	return fmt.Errorf("command %d at index %d is unknown; a newer release wrote it, so upgrade this broker", e.Command, e.Index)
}

// PositionOf returns where part, a slice of the entry's data, lies in the local log.
func PositionOf(e replication.Entry, part []byte) (int64, error) {
	at := uintptr(unsafe.Pointer(unsafe.SliceData(part))) - uintptr(unsafe.Pointer(unsafe.SliceData(e.Data)))
	if len(part) > len(e.Data) || at > uintptr(len(e.Data)-len(part)) {
		return 0, fmt.Errorf("a batch lies outside entry %d", e.Index)
	}
	return e.Position + int64(at), nil
}

// CheckTerm fails unless the node still leads in a term.
func CheckTerm(log *Log, term replication.Term) error {
	now, err := log.Leading()
	if err == nil && now != term {
		return errcode.New(errcode.NotLeader, "the broker no longer leads in term %d", term)
	}
	return err
}

// WhileLeading runs work for each term in which the node leads with its state current, until ctx ends.
// The context of work ends with the term, and the next work starts only after it has returned.
func WhileLeading(ctx context.Context, log *Log, work func(ctx context.Context, term replication.Term)) {
	for ctx.Err() == nil {
		changed := log.Changed()
		term, err := log.Leading()
		if err != nil {
			select {
			case <-changed:
			case <-ctx.Done():
			}
			continue
		}
		leading, cancel := context.WithCancel(ctx)
		done := make(chan struct{})
		go func() {
			defer close(done)
			work(leading, term)
		}()
		for now := term; now == term && err == nil && ctx.Err() == nil; now, err = log.Leading() {
			select {
			case <-changed:
			case <-ctx.Done():
			}
			changed = log.Changed()
		}
		cancel()
		<-done
	}
}
