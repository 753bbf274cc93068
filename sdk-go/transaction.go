package perigee

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
	"github.com/perigeemq/perigee/sdk-go/internal/parking"
)

// checkTimeout bounds the context of one TransactionConfig.Check.
const checkTimeout = 10 * time.Second

// ErrCommitPending means that Transact's local transaction succeeded, but the broker has not confirmed the
// commit. Do not repeat the transaction: a check-back will commit the message.
var ErrCommitPending = errors.New("the local transaction succeeded, and its message waits for a check-back")

// TransactionID names a transaction. It has String, MarshalText and UnmarshalText methods, so that the local
// transaction can store it.
type TransactionID struct{ parking.ID }

// ParseTransactionID reads what TransactionID.String wrote.
func ParseTransactionID(text string) (TransactionID, error) {
	id, err := parking.ParseID(text)
	return TransactionID{id}, err
}

// Verdict is how a local transaction ended.
type Verdict int

// The verdicts.
const (
	// Undecided has the broker ask again later. It is the answer whenever the transaction may yet succeed.
	Undecided Verdict = iota
	// Committed delivers the message.
	Committed
	// RolledBack discards it for good.
	RolledBack
)

// Transaction is an open transaction that TransactionConfig.Check is asked about.
type Transaction struct {
	ID TransactionID
	// Message is the first of Messages. There are more only after TransactBatch or BeginBatch.
	Message  Message
	Messages []DelayedMessage
	// Began is when the message was stored.
	Began time.Time
	// Checks counts the broker's questions, this one included, since its last change of leader. It is 0
	// when Transact asks, after the local transaction returned an error.
	Checks int
}

// TransactionConfig configures a TransactionProducer. Group and Check are required.
type TransactionConfig struct {
	// Group names the producers that can answer for one another's transactions, as the instances of a
	// service with one database can.
	Group string
	// Check looks up how a local transaction ended. The broker has it called, on any producer of the group,
	// for a transaction that is still open after 6 s, and every 30 s from then on. After 15 checks the
	// message is left to the operator: see `perigee dlq list --transactions`.
	//
	// The transaction may still be running in another process, so finding no trace of it means RolledBack
	// only if it can no longer succeed. An error or a panic counts as Undecided. Calls are concurrent, and
	// their context ends after 10 s.
	Check func(ctx context.Context, tx *Transaction) (Verdict, error)
	// Producer's Compression, Selector, timeouts and Hooks apply. The send that hooks see is Begin's.
	Producer ProducerConfig
}

// TransactionProducer sends messages that are delivered if and only if a local transaction succeeds. It is
// safe for concurrent use, and answers the broker's checks until it is closed.
type TransactionProducer struct {
	config  TransactionConfig
	logger  *slog.Logger
	parking *parking.Sender
	stop    context.CancelFunc
	stopped chan struct{}

	mu      sync.Mutex
	running map[TransactionID]bool // in a Transact of this producer
}

// NewTransactionProducer returns a producer, which starts to answer checks at once.
func (c *Client) NewTransactionProducer(config TransactionConfig) (*TransactionProducer, error) {
	if err := names.ProducerGroup.Check(config.Group); err != nil {
		return nil, err
	}
	if config.Check == nil {
		return nil, errcode.New(errcode.InvalidArgument, "TransactionConfig.Check is nil; without it, a crash leaves transactions open")
	}
	resolved, err := config.Producer.resolve()
	if err != nil {
		return nil, err
	}
	select {
	case <-c.cluster.Done():
		return nil, ErrClosed
	default:
	}
	p := &TransactionProducer{
		config: config, logger: c.cluster.Logger, parking: parking.NewSender(c.cluster, resolved),
		stopped: make(chan struct{}), running: make(map[TransactionID]bool),
	}
	var ctx context.Context
	ctx, p.stop = context.WithCancel(context.Background())
	go func() {
		defer close(p.stopped)
		p.parking.ServeChecks(ctx, config.Group, p.answer)
	}()
	return p, nil
}

// Transact stores m unseen, runs local, and commits m if that returns nil. If m cannot be stored, local is
// not run. A nil result means that m has taken its place in its queue.
//
// An error from local does not prove that it failed: a database may commit and lose its reply. So Transact
// then asks Check, acts on the verdict, and returns local's error unless the verdict is Committed.
//
// After local has succeeded, the error matches ErrCommitPending, or else ErrAlreadyDecided if another
// producer's Check was too quick to say RolledBack.
func (p *TransactionProducer) Transact(ctx context.Context, m *Message, local func(context.Context, TransactionID) error) error {
	if m == nil {
		return message.ErrNil
	}
	return p.TransactBatch(ctx, []DelayedMessage{{Message: *m}}, local)
}

// TransactBatch is Transact for up to 1,000 messages of one topic, with any keys: all are delivered, or none.
// Together they may be as large as one body and 256 KiB.
//
// A message with a zero At enters its queue at the commit, and those with one key do so in the order given. A nil
// result means that they all have. Any other becomes a timer at the commit, which Producer.CancelTimers finds by its key.
func (p *TransactionProducer) TransactBatch(ctx context.Context, messages []DelayedMessage, local func(context.Context, TransactionID) error) error {
	if local == nil {
		return errcode.New(errcode.InvalidArgument, "the local transaction is nil")
	}
	id, err := p.BeginBatch(ctx, messages)
	if err != nil {
		return err
	}
	began := time.Now()
	p.setRunning(id, true)
	defer p.setRunning(id, false)
	if err := local(ctx, id); err != nil {
		switch p.check(ctx, &Transaction{ID: id, Message: messages[0].Message, Messages: messages, Began: began}) {
		case Committed:
		case RolledBack:
			p.report(ctx, id, p.Rollback(ctx, id))
			return err
		default:
			return err
		}
	}
	err = p.Commit(ctx, id)
	if err != nil && !errors.Is(err, ErrAlreadyDecided) && !errors.Is(err, ErrMessageNotFound) {
		return fmt.Errorf("%w: %w", ErrCommitPending, err)
	}
	return err
}

func (p *TransactionProducer) setRunning(id TransactionID, running bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if running {
		p.running[id] = true
	} else {
		delete(p.running, id)
	}
}

// Begin stores m unseen, until Commit, Rollback or a check-back decides. Prefer Transact where the local
// transaction fits in a function. After an error, do not run the local transaction.
func (p *TransactionProducer) Begin(ctx context.Context, m *Message) (TransactionID, error) {
	id, err := p.config.Producer.Hooks.parkOne(ctx, p.parking, parking.Item{Message: m, ProducerGroup: p.config.Group})
	return TransactionID{id}, err
}

// BeginBatch is Begin for the messages of a TransactBatch, which get one id between them.
func (p *TransactionProducer) BeginBatch(ctx context.Context, messages []DelayedMessage) (TransactionID, error) {
	hooks, parts := &p.config.Producer.Hooks, make([]parking.Timed, len(messages))
	var sends []hookedSend
	for i, m := range messages {
		if parts[i] = (parking.Timed{Message: m.Message, At: m.At}); hooks.set() {
			sends = append(sends, hooks.begin(ctx, &parts[i].Message))
		}
	}
	var id parking.ID
	item, err := parking.TransactionOf(p.config.Group, parts)
	if err == nil {
		id, err = p.parking.ParkOne(ctx, item)
	}
	for _, send := range sends {
		send.end(Receipt{}, err)
	}
	return TransactionID{id}, err
}

// Commit has a transaction's messages enter their queues, once. The first decision stands: a repeat succeeds,
// and the opposite fails with ErrAlreadyDecided. The broker remembers a decision for an hour, or a million
// decisions if those come sooner. After that both fail with ErrMessageNotFound.
func (p *TransactionProducer) Commit(ctx context.Context, id TransactionID) error {
	return p.parking.End(ctx, id.ID, true)
}

// Rollback discards a transaction's messages. Its errors are those of Commit.
func (p *TransactionProducer) Rollback(ctx context.Context, id TransactionID) error {
	return p.parking.End(ctx, id.ID, false)
}

func (p *TransactionProducer) answer(ctx context.Context, c parking.Check) {
	id := TransactionID{c.ID}
	p.mu.Lock()
	running := p.running[id]
	p.mu.Unlock()
	if running {
		return
	}
	tx := &Transaction{ID: id, Message: c.Messages[0].Message, Began: c.Began, Checks: c.Count}
	for _, m := range c.Messages {
		tx.Messages = append(tx.Messages, DelayedMessage{m.Message, m.At})
	}
	if v := p.check(ctx, tx); v == Committed || v == RolledBack {
		p.report(ctx, id, p.parking.End(ctx, c.ID, v == Committed))
	}
}

func (p *TransactionProducer) check(ctx context.Context, tx *Transaction) Verdict {
	id := tx.ID
	defer func() {
		if cause := recover(); cause != nil {
			p.logger.Error("a transaction's Check panicked", "transaction", id, "panic", cause, "stack", string(debug.Stack()))
		}
	}()
	limited, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	verdict, err := p.config.Check(limited, tx)
	if p.report(ctx, id, err); err != nil {
		return Undecided
	}
	return verdict
}

func (p *TransactionProducer) report(ctx context.Context, id TransactionID, err error) {
	if err != nil && ctx.Err() == nil {
		p.logger.Warn("cannot settle a transaction", "transaction", id, "error", err)
	}
}

// Close stops answering checks, and waits for the calls of Check under way, whose contexts it ends. Open
// transactions are left to the group's other producers, or to the next one that starts.
func (p *TransactionProducer) Close(ctx context.Context) error {
	p.stop()
	p.parking.Close(ctx)
	select {
	case <-p.stopped:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
