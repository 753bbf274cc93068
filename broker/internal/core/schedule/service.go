// Package schedule is the leader's side of delayed messages, transactions, retries and dead letters. Their
// state is in package parked.
//
//	park.go         takes delayed and half messages
//	handback.go     takes retries and dead letters
//	resubmit.go     takes those that a consumer sends whole
//	fire.go         acts on whatever comes due
//	future.go       finds what a clock that was ahead has put off
//	route.go        finds a parked message's queue by the layout of the moment
//	plan.go         gathers what enters queues here into one command; batches.go takes messages out of batches
//	dispatch.go     sends what belongs on another broker group
//	accept.go       takes what another broker group sends
//	vacate.go       carries away what is parked for a topic that has left
//	settle.go       cancels, commits and rolls back
//	decide.go       sees such a decision through, wherever the message belongs
//	timers.go       lists timers, by key too, and cancels many at once
//	compound.go     takes and commits transactions of several messages
//	checks.go       asks producers about open transactions
//	deadletters.go  lists, resends and drops
//	maintain.go     keeps the timeline, on every replica
package schedule

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/agreed"
	"github.com/perigeemq/perigee/broker/internal/core/janitor"
	"github.com/perigeemq/perigee/broker/internal/core/logtime"
	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/rpc"
)

const (
	maxDelay = 366 * 24 * time.Hour
	// maxSets bounds the combinations of kind, group and topic that have something parked.
	maxSets = 1 << 16
	// commandBytes is the size at which a command that the leader fills is cut. It is under batch.Slack,
	// so that a batch within it and one more message is no larger than a producer's may be.
	commandBytes = 512 << 10
	// replyBytes is the size at which a reply is cut.
	replyBytes = 4 << 20
)

// Log is what the service needs of the replicated log.
type Log interface {
	command.Proposer
	Leading() (term replication.Term, err error)
	Now() time.Time
	Feature() feature.Version
}

// Settings are the broker's, with their defaults filled in.
type Settings struct {
	MaxBody int
	// MaxParked bounds timers and transactions together, and apart from them retries and dead letters.
	MaxParked int64
	// Agreed returns those that the broker group decides.
	Agreed func() agreed.Values
}

// Service serves front ends of any protocol. It is safe for concurrent use.
type Service struct {
	Settings
	Log    Log
	Topics *topics.Table
	Store  *parked.Store
	Reader *reading.Reader
	Disk   *janitor.Disk
	Time   *logtime.Tracker
	Logger *slog.Logger
	// NameServers returns those of this cluster.
	NameServers func() []string
	// Client is how other servers are called, those of a cluster that a topic has migrated to included.
	Client rpc.ClientConfig
	// OtherNameServers are those of such clusters that get the credentials of Client unasked.
	OtherNameServers []string
	// CheckReader, if set, refuses a consumer group that would not read its lanes of a topic.
	CheckReader func(group string, topicID int64) error
	// Raise brings the broker group to a feature version.
	Raise func(context.Context, feature.Version) error

	checks     checks
	dispatcher atomic.Pointer[dispatcher] // nil unless the broker leads
}

// Lead fires timers, runs the outbox and ends check-backs until ctx ends. It is work for command.WhileLeading.
func (s *Service) Lead(ctx context.Context, term replication.Term) {
	d := s.startDispatcher(ctx, term)
	defer d.close()
	s.dispatcher.Store(d)
	defer s.dispatcher.Store(nil)
	var workers sync.WaitGroup
	workers.Go(func() { s.fire(ctx, term, d) })
	workers.Go(d.vacate)
	workers.Go(func() { s.endChecks(ctx, term) })
	workers.Wait()
}

// commit proposes only in the term in which the proposal was made up: after a loss, ids name other messages.
func (s *Service) commit(ctx context.Context, term replication.Term, p replication.Proposal) error {
	p.Term = term
	return command.Commit(ctx, s.Log, p)
}

// proveLeading fails if a later leader has taken over unnoticed.
func (s *Service) proveLeading(ctx context.Context, term replication.Term) error {
	return s.commit(ctx, term, replication.Proposal{Command: command.Tick})
}

// roomFor refuses a record that would be over a limit.
func (s *Service) roomFor(label *parked.Label, census *parked.Census) error {
	count, what := census.ByKind[parked.Retry]+census.ByKind[parked.DeadLetter], "retries and dead letters"
	if label.Kind == parked.Timer || label.Kind == parked.Half {
		count = census.ByKind[parked.Timer] + census.ByKind[parked.Half] + census.ByKind[parked.Abandoned]
		what = "delayed messages and transactions"
	}
	if count+int64(max(len(duesOf(label)), 1)) > s.MaxParked {
		return errcode.New(errcode.LimitReached, "broker group %s holds %d %s, and the limit set by max_parked is %d", s.Topics.Group(), count, what, s.MaxParked)
	}
	if census.Sets >= maxSets && !s.Store.Holds(label.Set()) {
		return errcode.New(errcode.LimitReached, "broker group %s holds parked messages for %d pairs of topic and group, which is the limit", s.Topics.Group(), maxSets)
	}
	census.ByKind[label.Kind]++
	return nil
}

// Refusal is why one item of a list was not taken, while the others were.
type Refusal struct {
	Item int
	Err  error
}

// Refusals is in the order of the items.
type Refusals []Refusal

func (r *Refusals) add(item int, err error) { *r = append(*r, Refusal{item, err}) }

func checkCount(what string, count, limit int) error {
	if count < 1 || count > limit {
		return errcode.New(errcode.InvalidArgument, "a request is for 1 to %d %s, not %d", limit, what, count)
	}
	return nil
}

func isSettled(err error) bool { return errors.Is(err, parked.ErrNotPending) }

// throttle keeps a lasting fault from filling the log.
type throttle struct{ last time.Time }

func (t *throttle) allow() bool {
	if time.Since(t.last) < time.Minute {
		return false
	}
	t.last = time.Now()
	return true
}
