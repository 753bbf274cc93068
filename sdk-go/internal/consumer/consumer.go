// Package consumer reads topics, alone or as a member of a consumer group.
//
// A Consumer has a link to each broker group of its topics. The link's pulls (pull.go, session.go, receive.go)
// fill a stream for each queue (stream.go), and Poll (poll.go) or a dispatcher's workers (dispatch.go) empty
// them in turn. Which streams exist is decided by the topics' layouts (solo.go), or by the leases of the
// link's member (member.go). Each stream's ledger (ledger.go) holds what is finished, until it is committed
// (commit.go). Topics and links come and go with the routes (follow.go, crossing.go, recreate.go), and the application
// hears of what went with them (dropped.go, discards.go), and of reads that fail (stalls.go). A queue
// moves while calls still run (keeping.go), and a message that kills its consumer is searched for (suspects.go).
//
// Consumer.mu guards all of that state. It is never held during a call to a broker or to the application.
package consumer

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

// Config is a consumer's settings, checked and with defaults filled in.
type Config struct {
	Group         string
	Subscriptions []Subscription
	// Name is the member's; Unnamed says that it was made up.
	Name                        string
	Unnamed, Ordered, Broadcast bool
	Allocation                  wire.Allocation
	Prefetch                    int
	ReuseMemory                 bool
	CommitInterval              time.Duration
	HandoverTimeout             time.Duration
	// Withholds has the consumer itself withhold newer queues until Poll has returned what older ones held.
	Withholds bool
	// OnGap may be nil.
	OnGap func(Gap)
}

type Subscription struct {
	Topic         string
	Filter        *wire.Filter // nil for none
	FilterVersion int32
	From          position.Position
}

// Consumer is safe for concurrent use, except that Poll reuses its slice.
type Consumer struct {
	// clockAhead is how many milliseconds this machine's clock was ahead of a broker's time, when that was last told.
	clockAhead atomic.Int64

	config  Config
	cluster *cluster.Cluster
	// alerts is for what costs or holds up messages, which must be seen even if the client has no logger.
	alerts     *slog.Logger
	dispatcher *dispatcher // nil for a polling consumer
	sharer     Sharer      // nil unless the group is shared

	life    context.Context
	end     context.CancelFunc
	workers sync.WaitGroup
	// reporting keeps calls of OnGap apart.
	reporting sync.Mutex
	closing   sync.Once
	// review holds a token when followRoutes has something to do.
	review chan struct{}

	mu     sync.Mutex
	topics []*topic
	links  []*link
	// instances tell this consumer from the other members, on each cluster.
	instances map[*cluster.Cluster]int64
	// leaving has the left channel of the last member on a broker group whose link has ended.
	leaving map[*cluster.Group]<-chan struct{}
	ready   rotation
	// queues counts the running streams, lanes aside, and buffered is the sum of their bytes, lanes too.
	queues, buffered int
	// grown is the memory of all decoded chunks, and waitingForRoom are the streams that may open none until it falls.
	grown          int
	waitingForRoom []*stream
	poller         poller
	// discardsDue is set when a stream, a route or a count of purged retries has come since reportDiscards last looked.
	discardsDue bool
	// failures has the running streams whose next messages the broker cannot read, and why.
	failures map[*stream]error
	// noTopic is set while every topic is deleted.
	noTopic      error
	noTopicSince time.Duration
	// parting is set once a Close waits for calls.
	parting bool
	// err is why life ended.
	err error
}

func now() time.Duration { return handling.Now() }

// New starts a polling consumer. It returns once the start positions are fixed.
func New(ctx context.Context, cl *cluster.Cluster, config Config) (*Consumer, error) {
	c := newConsumer(cl, config)
	return c, c.start(ctx)
}

func newConsumer(cl *cluster.Cluster, config Config) *Consumer {
	c := &Consumer{config: config, cluster: cl, alerts: alertsOf(cl, config.Group), review: make(chan struct{}, 1), instances: make(map[*cluster.Cluster]int64)}
	c.life, c.end = context.WithCancel(context.Background())
	c.leaving = make(map[*cluster.Group]<-chan struct{})
	c.failures = make(map[*stream]error)
	c.poller.wake = make(chan struct{}, 1)
	return c
}

func (c *Consumer) start(ctx context.Context) error {
	if err := c.subscribe(ctx); err != nil {
		c.end()
		c.leave(context.WithoutCancel(ctx))
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, l := range c.links {
		l.run()
	}
	c.workers.Go(c.followRoutes)
	return nil
}

func (c *Consumer) subscribe(ctx context.Context) error {
	for _, sub := range c.config.Subscriptions {
		route, err := c.firstRoute(ctx, sub)
		if err != nil {
			return err
		}
		t := &topic{name: sub.Topic, Subscription: sub}
		t.setRoute(route)
		c.topics = append(c.topics, t)
		c.addLinks(route)
	}
	if c.config.Group != "" {
		return c.joinAll(ctx)
	}
	for _, t := range c.topics {
		if err := c.place(ctx, t, t.From); err != nil {
			return err
		}
	}
	return nil
}

func (c *Consumer) linkTo(g *cluster.Group) *link {
	if i := slices.IndexFunc(c.links, func(l *link) bool { return l.group == g }); i >= 0 {
		return c.links[i]
	}
	return nil
}

func (l *link) run() {
	if l.running {
		return
	}
	if l.running = true; l.consumer.sharer != nil {
		l.share()
		return
	}
	l.consumer.workers.Go(l.keepPulling)
	if l.member != nil {
		l.consumer.workers.Go(l.member.keepInSync)
		l.consumer.workers.Go(l.member.keepCommitting)
	}
}

func (c *Consumer) routeOf(t *topic) (*cluster.Route, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return t.currentRoute()
}

// fail ends the background work. The first error stands.
func (c *Consumer) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.end()
	if c.handles() && !errors.Is(err, cluster.ErrClosed) {
		c.alerts.Error("the consumer has stopped", "error", err)
	}
	if c.dispatcher != nil {
		c.dispatcher.pool.Drain()
	} else if c.sharer != nil {
		c.sharer.Stop()
	}
}

// Done is closed when the consumer has stopped.
func (c *Consumer) Done() <-chan struct{} { return c.life.Done() }

// Err returns why the consumer has stopped, or nil.
func (c *Consumer) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err
}

// Close lets running handlers finish, commits what is finished and leaves the group.
func (c *Consumer) Close(ctx context.Context) (err error) {
	c.closing.Do(func() {
		idle := true
		if c.dispatcher != nil {
			c.dispatcher.giveUpQueues()
			idle, err = c.dispatcher.pool.Close(ctx, LastWord)
		}
		c.mu.Lock()
		c.fail(cluster.ErrClosed)
		c.mu.Unlock()
		c.workers.Wait()

		ctx, cancel := WithLastWord(ctx)
		defer cancel()
		if err = errors.Join(err, c.flushAll(ctx)); c.dispatcher != nil {
			err = errors.Join(err, c.dispatcher.doubt)
		}
		// While a handler runs, its queue must not go to another member before the lease ends.
		if idle {
			c.leave(ctx)
		}
	})
	return err
}

// WithLastWord returns ctx, or if that has ended, one that lasts LastWord. A caller of Close that is out of time, as after
// a signal, still prefers a short wait to messages that are delivered twice.
func WithLastWord(ctx context.Context) (context.Context, context.CancelFunc) {
	if ctx.Err() == nil {
		return ctx, func() {}
	}
	return context.WithTimeout(context.WithoutCancel(ctx), LastWord)
}

// share is how many bytes one stream may hold, so that a few which are stuck do not stop the others.
func (c *Consumer) share() int { return c.config.Prefetch / min(2*max(c.queues, 1), 64) }

// offer gives s a turn if it has something to deliver.
func (c *Consumer) offer(s *stream) {
	if s.queued || !s.hasFresh() && len(s.tasks.due) == 0 {
		return
	}
	c.ready.push(s)
	if c.dispatcher != nil {
		c.dispatcher.pool.Wake()
	} else {
		signal(c.poller.wake)
	}
}

// await returns when wake is signalled, the time has passed or the consumer has stopped.
func (c *Consumer) await(wake <-chan struct{}, limit time.Duration) {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-wake:
	case <-timer.C:
	case <-c.life.Done():
	}
}

// signal leaves a token in a channel of capacity one.
func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
