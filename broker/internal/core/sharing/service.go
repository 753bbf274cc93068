// Package sharing is the leader's side of shared groups, in which nobody owns a queue and messages are leased to whoever
// asks. It serves front ends of any protocol. The state is in package consumers, members join and leave through package
// groups, and docs/format/shared.md has the protocol.
//
// Each group that is in use has a dispatcher, which is one goroutine that works in rounds. A round takes all the calls that
// have come since the last, and is one entry of the log. What a dispatcher keeps is in memory, and a new leader works it
// out again.
//
//	receive.go     Receive waits in line, and then reads what it was leased
//	settle.go      Settle, Abandon and Skip; renew.go has a member's heartbeat
//	dispatcher.go  a group's goroutine; round.go has its rounds, feeds.go its topics, and lines.go the receives that wait
//	deal.go        who gets how many messages; alone.go who gets those whose leases have expired
//	gaps.go        tells receivers of missing messages, until one confirms
//	supply.go      what a queue has to give; scan.go reads it where that is needed, and keys.go keeps keys in order
//	parking.go     makes retries and dead letters of failed messages
package sharing

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/groups"
	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/core/schedule"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// termGrace is how long a new leader lets no lease expire, so that those who could not reach a leader may settle.
const termGrace = time.Second

// Config joins a Service to its broker.
type Config struct {
	Table  *consumers.Table
	Topics *topics.Table
	Log    *command.Log
	Reader *reading.Reader
	Groups *groups.Service
	// HandBack parks failed messages, each once for its token.
	HandBack func(ctx context.Context, group string, messages []*wire.FailedMessage, tokenOf func(i int) int64) (schedule.Refusals, error)
	Logger   *slog.Logger
}

// Service is safe for concurrent use.
type Service struct {
	Config

	// mu guards leadership, its dispatchers and their inboxes.
	mu         sync.Mutex
	leadership *leadership
}

// leadership is one term of leading.
type leadership struct {
	ctx         context.Context
	term        replication.Term
	began       time.Time
	dispatchers map[string]*dispatcher
	work        sync.WaitGroup
}

// New returns a service whose Lead must run while the broker leads.
func New(config Config) *Service { return &Service{Config: config} }

var errStopping = errcode.New(errcode.Stopping, "the broker is stopping")

// Lead is work for command.WhileLeading.
func (s *Service) Lead(ctx context.Context, term replication.Term) {
	r := &leadership{ctx: ctx, term: term, began: time.Now(), dispatchers: make(map[string]*dispatcher)}
	busy := s.Table.Busy()
	s.mu.Lock()
	s.leadership = r
	for _, name := range busy {
		s.dispatcherOf(name)
	}
	s.mu.Unlock()

	<-ctx.Done()
	s.mu.Lock()
	s.leadership = nil
	s.mu.Unlock()
	r.work.Wait()
}

// dispatcherOf starts one if need be. Call it with mu, during a leadership.
func (s *Service) dispatcherOf(group string) *dispatcher {
	d := s.leadership.dispatchers[group]
	if d == nil {
		d = newDispatcher(s, s.leadership, group)
		s.leadership.dispatchers[group] = d
		s.leadership.work.Go(d.run)
	}
	return d
}

// post has a group's dispatcher take what put adds to its inbox. Whatever is posted gets an answer.
func (s *Service) post(group string, put func(*inbox)) (*dispatcher, error) {
	term, err := s.Log.Leading()
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.leadership; r == nil || r.term != term || r.ctx.Err() != nil {
		return nil, errcode.New(errcode.Busy, "the broker is just beginning or ending its term as leader; try again")
	}
	d := s.dispatcherOf(group)
	put(&d.inbox)
	d.rouse()
	return d, nil
}
