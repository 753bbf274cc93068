// Package shared reads topics in a shared group, where the brokers lease single messages to whoever has room.
//
// A Consumer's topics and memberships are kept by a consumer.Follower. On each link to a broker group, a heartbeat
// renews all that the member holds (link.go). The consumer asks for as many messages as it has room for (room.go), and
// queues the replies (receive.go, lot.go). A handler (handler.go) or Poll (poll.go) empties the queue, and what comes of
// each message goes back in ranges (settle.go). The Follower's lock guards all of that, and is never held during a call.
//
// Receive (stateless.go) and Settle (stateless_settle.go, token.go) make the same calls without a membership.
package shared

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/cloudwego/kitex/client/callopt"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/groups"
	"github.com/perigeemq/perigee/proto/wire/shared"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/consumer"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
)

// Config is a consumer's settings, checked and with defaults filled in.
type Config struct {
	consumer.Config
	// Invisible is zero for the brokers' default.
	Invisible time.Duration
}

// Consumer is safe for concurrent use, except that Poll reuses its slice.
type Consumer struct {
	config   Config
	follower consumer.Follower
	stub     shared.Client
	groups   groups.Client
	// maxRetries is what receives say of the handler's policy.
	maxRetries *int32
	closing    sync.Once

	mu      *sync.Mutex
	links   []*link
	queue   queue
	room    room
	handler *handler // nil for a polling consumer
	poller  poller
	// stopped is set once no more messages are taken.
	stopped bool
}

var now = handling.Now

func newConsumer(cl *cluster.Cluster, config Config) *Consumer {
	c := &Consumer{config: config, stub: cl.Shared, groups: cl.Groups}
	c.follower = consumer.NewFollower(cl, config.Config, sharer{c})
	c.mu, c.room.left = c.follower.Mutex(), math.MaxInt
	return c
}

// New starts a polling consumer. It returns once the start positions are fixed.
func New(ctx context.Context, cl *cluster.Cluster, config Config) (*Consumer, error) {
	c := newConsumer(cl, config)
	return c, c.follower.Start(ctx)
}

// sharer implements consumer.Sharer.
type sharer struct{ *Consumer }

func (s sharer) Join(ctx context.Context, join *wire.JoinGroupRequest, options ...callopt.Option) (*wire.JoinGroupResponse, error) {
	return s.stub.JoinShared(ctx, &wire.JoinSharedRequest{Join: join, InvisibleMs: int32(s.config.Invisible.Milliseconds())}, options...)
}

func (s sharer) Serve(k consumer.Link) func(context.Context) error { return s.serve(k).renew }

func (s sharer) Handles() bool { return s.handler != nil }

func (s sharer) Stop() { s.stopTaking() }

// stopTaking gives back what has not been begun, and lets nothing more come.
func (c *Consumer) stopTaking() {
	c.stopped = true
	if c.handler != nil {
		c.handler.pool.Drain()
	}
	c.breakReceives()
	c.giveBackQueued(func(*lot) bool { return true })
	c.room.stopTimer()
}

// Done is closed when the consumer has stopped.
func (c *Consumer) Done() <-chan struct{} { return c.follower.Done() }

// Err returns why the consumer has stopped, or nil.
func (c *Consumer) Err() error { return c.follower.Err() }

// Close lets running handlers finish, settles their messages and leaves the group.
func (c *Consumer) Close(ctx context.Context) (err error) {
	c.closing.Do(func() {
		c.mu.Lock()
		c.stopTaking()
		c.mu.Unlock()
		idle := true
		if c.handler != nil {
			idle, err = c.handler.pool.Close(ctx, consumer.LastWord)
		}
		ctx, cancel := consumer.WithLastWord(ctx)
		defer cancel()
		err = errors.Join(err, c.flush(ctx, c.allLinks()))
		// While a handler runs, its message must not go to another member before the lease ends.
		if c.follower.Stop(); idle {
			c.follower.Leave(ctx)
		}
	})
	return err
}

// allLinks returns a list that never changes. Call it without the lock.
func (c *Consumer) allLinks() []*link {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.links
}

// signal leaves a token in a channel of capacity one.
func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
