package shared

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
)

// handler feeds a pool of workers from the queue. It need not keep keys apart: in an ordered group, the broker leases
// one message of a key at a time.
type handler struct {
	handling.Config
	consumer *Consumer
	pool     *handling.Pool[work]
	// running counts the calls that are not settled.
	running int
	// returned is the call that Settle has just seen, for Take, which follows and has the time.
	returned struct {
		messages int
		began    time.Duration
	}
}

type work struct {
	*claim
	began time.Duration
}

// Handle starts a consumer that passes its messages to a handler.
func Handle(ctx context.Context, cl *cluster.Cluster, config Config, calls handling.Config) (*Consumer, error) {
	c := newConsumer(cl, config)
	h := &handler{Config: calls, consumer: c}
	h.pool = handling.NewPool(ctx, calls, c.mu, h, c.follower.Alerts())
	c.handler, c.room.free = h, calls.Concurrency*calls.BatchSize
	if calls.MaxCalls > 0 && calls.MaxCalls < math.MaxInt/calls.BatchSize {
		c.room.left = calls.MaxCalls * calls.BatchSize
	}
	if retries := calls.Policy.MaxRetries; retries < math.MaxInt {
		c.maxRetries = new(int32(min(retries, math.MaxInt32)))
	}
	if err := c.follower.Start(ctx); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	h.pool.Start()
	return c, nil
}

// Take implements handling.Source.
func (h *handler) Take(call *handling.Call[work], now time.Duration) {
	c := h.consumer
	if h.returned.messages > 0 {
		c.room.noteCall(h.returned.messages, h.returned.began, now)
		h.returned.messages = 0
	}
	for c.queue.grown = 0; len(call.Work) < h.BatchSize && c.queue.grown < c.follower.PollBytes(); {
		cl, m := c.take(now)
		if cl == nil {
			break
		}
		call.Add(m, work{cl, now})
	}
	if len(call.Work) > 0 {
		h.running++
		c.room.free -= h.BatchSize
		if c.room.left < math.MaxInt {
			if c.room.left -= h.BatchSize; c.room.left == 0 {
				c.stopTaking()
			}
		}
	}
	if c.queue.count > 0 {
		h.pool.Wake()
	}
	c.plan(now)
}

// Settle implements handling.Source.
func (h *handler) Settle(call *handling.Call[work], outcome handling.Outcome) {
	h.running--
	h.consumer.room.free += h.BatchSize
	h.returned.messages, h.returned.began = len(call.Work), call.Work[0].began
	for i, w := range call.Work {
		switch interrupted, err := outcome.Of(call.Messages[i]); {
		case err == nil:
			w.mark(finished)
		case interrupted:
			w.mark(givenBack)
		default:
			w.fail(w.lot.link.policy.Judge(int(w.attempt), err), true)
		}
	}
}

// Holds implements handling.Source.
func (h *handler) Holds(call *handling.Call[work], now time.Duration) bool {
	return !slices.ContainsFunc(call.Work, func(w work) bool { return !w.lot.link.trusted(now) })
}

func (h *handler) stopRevoked(cause error) {
	for call := range h.pool.Calls() {
		if slices.ContainsFunc(call.Work, func(w work) bool { return w.revoked }) {
			call.Stop(cause)
		}
	}
}
