// Package sending is the leader's side of storing messages, for front ends of any protocol. It checks what a
// producer has sent, and proposes those same bytes as one entry of the log. Package sessions applies the entry.
package sending

import (
	"context"
	"runtime"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/sessions"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// maxSend leaves room for an entry to be replicated in one frame.
	maxSend = 15 << 20
	// loneSend is the size below which a send is a message or two.
	loneSend = 2 << 10
)

// Log is what sending needs of the replicated log.
type Log interface {
	command.Proposer
	Leading() (term replication.Term, err error)
	Feature() feature.Version
	Now() time.Time
}

// Disk refuses messages that there is no room for, and ends segments. It is a *janitor.Disk.
type Disk interface {
	Admit(size int) error
	AdmitTo(topicID int64, size int) error
	Rolls(size int) bool
}

// Sender stores messages in a broker group's queues. It is safe for concurrent use.
type Sender struct {
	Log    Log
	Topics *topics.Table
	Disk   Disk
	// Senders is needed for requests that have a From.
	Senders *sessions.Senders
	// MaxBody bounds the body of a message.
	MaxBody int

	arrivals arrivals
}

// Request is batches that are to be stored together.
type Request struct {
	// ClusterID is that of the catalog by which they were routed.
	ClusterID int32
	// Envelopes is the batches, each behind its envelope, end to end. Append may move them about within the slice. It
	// is not referenced once Append has returned, unless the error is an uncertain one.
	Envelopes []byte
	// Built says that this broker has just encoded them, from messages that it has checked, so they are not validated.
	Built bool
	// Token, unless zero, names the request. After has the tokens of those that should reach the log before it.
	Token int64
	After []int64
	// Gate, if set, is asked about each batch before that is validated.
	Gate Gate
	// From, if set, is asked about each good batch that has no session.
	From Origins
}

// Gate decides which batches of a request may be stored.
type Gate interface {
	// Admit returns why a batch is refused, or nil. It is called for each in turn.
	Admit(envelope batch.Envelope, size int) error
}

func (s *Sender) checkServing(clusterID int32) error {
	if _, err := s.Log.Leading(); err != nil {
		return err
	}
	return s.Topics.CheckCluster(clusterID)
}

// OpenProducer begins a session, within which a batch that is sent again is stored once. It returns the session's id.
func (s *Sender) OpenProducer(ctx context.Context, clusterID int32, from Origin) (producer int64, err error) {
	if err := s.checkServing(clusterID); err != nil {
		return 0, err
	}
	// Random, not counted: a group that loses its tail must not give one id to two producers.
	producer = chance.ID()
	opened := &records.OpenSession{Producer: producer}
	if s.Log.Feature() >= feature.Senders {
		opened.Sender = new(from.record(producer))
	}
	return producer, command.Commit(ctx, s.Log, command.New(sessions.Open, opened))
}

// CloseProducer ends a session.
func (s *Sender) CloseProducer(ctx context.Context, producer int64) error {
	return command.Commit(ctx, s.Log, command.New(sessions.Close, &wire.ProducerSession{Producer: producer}))
}

// Window returns how many batches a producer may have in flight for one queue, where zero means one.
func (s *Sender) Window() int {
	if s.Log.Feature() < feature.Windows {
		return 0
	}
	return batch.MaxWindow
}

// Append validates a request's batches, and commits the good ones as one entry. It returns an outcome for each batch,
// in order. Those of the good ones are the state machine's own, and are not copied.
func (s *Sender) Append(ctx context.Context, req Request) ([]*wire.SendOutcome, error) {
	good, refused, err := s.admit(ctx, &req)
	if err != nil || len(good) == 0 {
		s.arrivals.pass(req.Token)
		return refused, err
	}
	s.arrivals.await(ctx, req.After)
	token := req.Token
	applied, err := command.Propose[*wire.SendResponse](ctx, s.Log, replication.Proposal{
		Command: sessions.Send, Data: good, Checksum: checksumOf(good), Roll: s.Disk.Rolls(len(good)),
		Queued: func() { s.arrivals.pass(token) },
	})
	if len(good) < loneSend {
		runtime.Gosched() // a pull that the message has woken is answered first
	}
	switch {
	case err != nil:
		s.arrivals.pass(token)
		return nil, err
	case refused == nil:
		return applied.Results, nil
	}
	stored := applied.Results
	for i := range refused {
		if refused[i] == nil {
			refused[i], stored = stored[0], stored[1:]
		}
	}
	return refused, nil
}

// admit refuses a request as a whole, or else screens it.
func (s *Sender) admit(ctx context.Context, req *Request) (good []byte, refused []*wire.SendOutcome, err error) {
	if err := s.checkServing(req.ClusterID); err != nil {
		return nil, nil, err
	}
	if len(req.Envelopes) > maxSend {
		return nil, nil, errcode.New(errcode.TooLarge, "a send of %d bytes is over the limit of %d", len(req.Envelopes), maxSend)
	}
	if len(req.After) > batch.MaxWindow {
		return nil, nil, errcode.New(errcode.InvalidArgument, "a send follows %d others; the limit is %d", len(req.After), batch.MaxWindow)
	}
	if err := s.Disk.Admit(len(req.Envelopes)); err != nil {
		return nil, nil, err
	}
	return s.screen(ctx, req)
}
