//go:build unix

package producer

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

// windowed is a broker with one queue that advertises a window, and hands each request to the test.
type windowed struct {
	scripted
	window int32
	calls  chan *heldSend

	queueMu sync.Mutex
	queue   modelBroker
	batches [][]string
}

type heldSend struct {
	*wire.SendRequest
	reply chan func() (*wire.SendResponse, error)
}

func newWindowed(t *testing.T, window int32, adjust func(*Config)) (*windowed, rig) {
	b := &windowed{window: window, calls: make(chan *heldSend, batch.MaxWindow), queue: modelBroker{sessions: map[int64][]attempt{1: nil}}}
	r := rigFor(t, b, 1, adjust)
	must(t, r.SendAsync(t.Context(), keyed("k", "0"), nil))
	b.answer(<-b.calls)
	must(t, r.Flush(t.Context()))
	return b, r
}

func (b *windowed) Send(ctx context.Context, req *wire.SendRequest) (*wire.SendResponse, error) {
	call := &heldSend{req, make(chan func() (*wire.SendResponse, error), 1)}
	b.calls <- call
	select {
	case reply := <-call.reply:
		return reply()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (b *windowed) apply(call *heldSend) *wire.SendResponse {
	b.queueMu.Lock()
	defer b.queueMu.Unlock()
	reply := &wire.SendResponse{Window: b.window}
	for rest := call.Envelopes; len(rest) > 0; {
		e, data, after, _ := batch.NextEnvelope(rest)
		rest = after
		parsed, _ := batch.Parse(data)
		var bodies []string
		for r, _ := parsed.Messages(); r.Next(); {
			bodies = append(bodies, strings.TrimSpace(string(r.Body)))
		}
		b.batches = append(b.batches, bodies)
		code, first := b.queue.apply(attempt{numbers{e.Producer, e.ProducerEpoch, e.Sequence}, int(e.Ahead), len(b.batches) - 1})
		result := new(wire.SendOutcome)
		if code != 0 {
			result.Failure = errcode.ToWire(errcode.New(code, "refused"))
		} else {
			for _, earlier := range b.queue.log[:slices.Index(b.queue.log, first)] {
				result.Offset += int64(len(b.batches[earlier]))
			}
		}
		reply.Results = append(reply.Results, result)
	}
	return reply
}

func (call *heldSend) finish(reply *wire.SendResponse, err error) {
	call.reply <- func() (*wire.SendResponse, error) { return reply, err }
}

func (b *windowed) answer(call *heldSend) { call.finish(b.apply(call), nil) }

func (b *windowed) wantCounted(t *testing.T, messages int) {
	t.Helper()
	b.queueMu.Lock()
	defer b.queueMu.Unlock()
	next := 0
	for _, i := range b.queue.log {
		for _, body := range b.batches[i] {
			if body != strconv.Itoa(next) {
				t.Fatalf("message %s is stored where %d belongs", body, next)
			}
			next++
		}
	}
	if next != messages {
		t.Errorf("%d messages are stored, of %d", next, messages)
	}
}

func numbered(i, size int) *message.Message { return keyed("k", fmt.Sprintf("%-*d", size, i)) }

func TestSeveralBatchesOfAQueueAreInFlight(t *testing.T) {
	b, r := newWindowed(t, batch.MaxWindow, nil)
	var calls []*heldSend
	var offsets []int64
	for i := range r.config.MaxInFlight {
		must(t, r.SendAsync(t.Context(), numbered(1+i, 1), func(receipt message.Receipt, _ error) { offsets = append(offsets, receipt.Offset) }))
		calls = append(calls, <-b.calls)
		if i > 0 && !slices.Equal(calls[i].After, []int64{calls[i-1].Token}) {
			t.Errorf("request %d follows %v, and the one before is %d", i, calls[i].After, calls[i-1].Token)
		}
	}
	var replies []*wire.SendResponse
	for _, call := range calls {
		replies = append(replies, b.apply(call))
	}
	for i, call := range slices.Backward(calls) {
		call.finish(replies[i], nil)
	}
	must(t, r.Flush(t.Context()))
	if want := []int64{1, 2, 3, 4}; !slices.Equal(offsets, want) {
		t.Errorf("the callbacks got offsets %v, want %v", offsets, want)
	}
}

func TestAGroupWithoutAWindowGetsOneBatchAtATime(t *testing.T) {
	b, r := newWindowed(t, 0, func(c *Config) { c.BatchBytes = 1024 })
	for i := range 20 {
		must(t, r.SendAsync(t.Context(), numbered(1+i, 1024), nil))
	}
	for range 20 {
		call := <-b.calls
		if e, _, rest, _ := batch.NextEnvelope(call.Envelopes); e.Ahead != 0 || len(rest) > 0 {
			t.Fatalf("batch %d is behind %d others, and %d bytes follow it", e.Sequence, e.Ahead, len(rest))
		}
		b.answer(call)
	}
	must(t, r.Flush(t.Context()))
	b.wantCounted(t, 21)
}

func TestClosingCallsTheWholeWindowUnknown(t *testing.T) {
	b, r := newWindowed(t, 2, nil)
	var unknown []bool
	for i := range 3 {
		must(t, r.SendAsync(t.Context(), numbered(1+i, 1), func(_ message.Receipt, err error) {
			unknown = append(unknown, errors.Is(err, errcode.OutcomeUnknown))
		}))
		if i < 2 {
			<-b.calls
		}
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := r.Close(ended); err == nil || !slices.Equal(unknown, []bool{true, true, false}) {
		t.Errorf("Close returned %v, and the outcomes that are unknown are %v", err, unknown)
	}
}

func TestAWindowKeepsItsOrderThroughLostAndLateRequests(t *testing.T) {
	const messages = 600
	b, r := newWindowed(t, 6, func(c *Config) { c.BatchBytes = 256 << 10 })
	done := make(chan error)
	go func() {
		for i := 1; i < messages; i++ {
			err := r.SendAsync(t.Context(), numbered(i, 100<<10), func(receipt message.Receipt, err error) {
				if err != nil || receipt.Offset != int64(i) {
					t.Errorf("message %d: offset %d, %v", i, receipt.Offset, err)
				}
			})
			if err != nil {
				t.Error(err)
			}
		}
		done <- r.Flush(t.Context())
	}()
	random, lost := rand.New(rand.NewPCG(1, 2)), errcode.New(errcode.OutcomeUnknown, "lost")
	var late []*heldSend
	for {
		select {
		case err := <-done:
			must(t, err)
			b.wantCounted(t, messages)
			return
		case call := <-b.calls:
			switch random.IntN(24) {
			case 0:
				b.apply(call)
				call.finish(nil, lost)
			case 1:
				late = append(late, call)
				call.finish(nil, lost)
			case 2:
				call.finish(nil, errcode.New(errcode.Busy, "busy"))
			case 3, 4:
				for _, delayed := range late {
					b.apply(delayed)
				}
				late = nil
				fallthrough
			default:
				b.answer(call)
			}
		}
	}
}
