package cli

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

// receiptDelay is how long a receipt waits for others to share its write.
const receiptDelay = 10 * time.Millisecond

// sender sends what a feed submits, and accounts for every message.
type sender struct {
	*app
	producer *perigee.Producer
	options  sendOptions
	// routed is set once the topic's route is known. Only the feed touches it.
	routed bool
	// stop ends the feed.
	stop context.CancelFunc
	// pending counts the messages that have no result yet.
	pending atomic.Int64
	// timers is charged for each delayed message under way.
	timers *semaphore.Weighted

	// mu guards the rest, and app.out while results come in.
	mu                    sync.Mutex
	sent, failed, unknown int
	// lastSent is the highest line that was stored.
	lastSent int
	// failure is that of the earliest line.
	failure lineError
	// only describes the message, if the input was one body.
	only string
	// flusher is set while receipts wait in app.out.
	flusher *time.Timer
}

func newSender(a *app, producer *perigee.Producer, options sendOptions) *sender {
	return &sender{app: a, producer: producer, options: options, timers: semaphore.NewWeighted(timerBytes)}
}

// run runs feed until it returns, a message fails or ctx ends. Then it waits for all that was submitted.
func (s *sender) run(ctx context.Context, feed func(context.Context) error) error {
	feeding, stop := context.WithCancel(ctx)
	defer stop()
	s.stop = stop
	fed := make(chan error, 1)
	// A read of standard input cannot be interrupted, so this goroutine may last until the process exits.
	go func() { fed <- feed(feeding) }()
	var err error
	select {
	case err = <-fed:
	case <-feeding.Done():
		err = feeding.Err()
	}
	stop()
	// The producer's delivery timeout bounds these waits, so neither needs a context that ends.
	_ = s.timers.Acquire(context.WithoutCancel(ctx), timerBytes)
	if closeErr := s.producer.Close(context.WithoutCancel(ctx)); err == nil {
		err = closeErr
	}
	return s.conclude(err)
}

// submit hands m to the producer. The line is zero if the input is one body.
func (s *sender) submit(ctx context.Context, line int, m *perigee.Message) error {
	if s.options.delay > 0 {
		return s.submitDelayed(ctx, line, m)
	}
	if !s.routed {
		s.routed = true
		var cancel context.CancelFunc
		ctx, cancel = s.bounded(ctx)
		defer cancel()
	}
	s.pending.Add(1)
	return s.producer.SendAsync(ctx, m, func(r perigee.Receipt, err error) {
		s.settle(line, err, func() (receiptJSON, string) {
			return receiptJSON{Line: line, ID: r.ID.String(), Queue: new(r.Queue), Offset: new(r.Offset), Time: formatTime(r.StoredAt)},
				fmt.Sprintf("queue %d, offset %d, id %s", r.Queue, r.Offset, r.ID)
		})
	})
}

// receiptJSON is what --json prints of a message that was sent. A delayed one has no place in a queue yet.
type receiptJSON struct {
	Line   int    `json:"line,omitempty"`
	ID     string `json:"id,omitempty"`
	Timer  string `json:"timer,omitempty"`
	Topic  string `json:"topic"`
	Queue  *int   `json:"queue,omitempty"`
	Offset *int64 `json:"offset,omitempty"`
	Time   string `json:"time,omitempty"`
	Due    string `json:"due,omitempty"`
}

// settle records a message's result. describe is called only if something is to be printed.
func (s *sender) settle(line int, err error, describe func() (receiptJSON, string)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := s.pending.Add(-1) == 0
	if err != nil {
		if errors.Is(err, perigee.ErrOutcomeUnknown) {
			s.unknown++
		} else {
			s.failed++
		}
		if s.failure.err == nil || line < s.failure.line {
			s.failure = lineError{line, err}
		}
		s.stop()
		return
	}
	s.sent, s.lastSent = s.sent+1, max(s.lastSent, line)
	// Sending goes on if standard output fails. The writer keeps the error for Main.
	switch {
	case s.json:
		receipt, _ := describe()
		receipt.Topic = s.options.template.Topic
		if _ = s.printJSON(receipt); last {
			s.flush()
		} else if s.flusher == nil {
			s.flusher = time.AfterFunc(receiptDelay, s.flushWaiting)
		}
	case line == 0:
		_, s.only = describe()
	}
}

// flush writes out the receipts so far. The caller holds mu.
func (s *sender) flush() {
	if s.flusher != nil {
		s.flusher.Stop()
		s.flusher = nil
	}
	_ = s.out.Flush()
}

// flushWaiting leaves app.out alone unless receipts wait, since Main has it once the sender has concluded.
func (s *sender) flushWaiting() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.flusher != nil {
		s.flush()
	}
}

// conclude reports the totals. err is why the feed ended.
func (s *sender) conclude(err error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.flush()
	switch topic := s.options.template.Topic; {
	case s.unknown > 0 && s.failure.line == 0:
		return fmt.Errorf("%w\nthe message may or may not be stored", s.failure.err)
	case s.failure.err != nil && s.failure.line == 0:
		return s.failure.err
	case s.failure.err != nil:
		err = s.failure
	case errors.Is(err, context.Canceled):
		err = errors.New("interrupted")
	case err != nil:
		if _, ofLine := errors.AsType[lineError](err); !ofLine {
			return err
		}
	case s.json:
		return nil
	case s.only != "":
		s.note("Sent to %s: %s.", topic, s.only)
		return nil
	default:
		s.note("Sent %s to %s.", count(s.sent, "message"), topic)
		return nil
	}
	// Plain digits, because a script may resume from this number.
	totals := fmt.Sprintf("%d messages were sent", s.sent)
	if s.sent == 1 {
		totals = "1 message was sent"
	}
	if s.failed > 0 {
		totals += fmt.Sprintf(", %d failed", s.failed)
	}
	if s.unknown > 0 {
		totals += fmt.Sprintf(", %d may or may not be stored", s.unknown)
	}
	if s.failure.err != nil && s.lastSent > s.failure.line {
		totals += "; some of those sent come after that line"
	}
	return fmt.Errorf("%w\n%s", err, totals)
}
