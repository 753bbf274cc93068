// Package consumer reads topics, alone or as a member of a consumer group.
//
// A Consumer has a link to each broker group of its topics. The link's puller (pull.go) fills a stream
// for each queue (stream.go), and Poll (poll.go) or a dispatcher's workers (dispatch.go) empty them in
// turn. Which streams exist is decided by the topics' layouts (solo.go), or by the leases of the link's
// member (member.go). Each stream's ledger (ledger.go) holds what is finished, until it is committed
// (commit.go).
//
// Consumer.mu guards all of that state. It is never held during a call to a broker or to the application.
package consumer

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/groups"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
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
	CommitInterval              time.Duration
	HandoverTimeout             time.Duration
	// OnGap may be nil.
	OnGap func(Gap)
}

type Subscription struct {
	Topic         string
	Filter        *wire.Filter // nil for none
	FilterVersion int32
	From          position.Position
}

// Gap is perigee.Gap.
type Gap struct {
	Topic      string
	Queue      int
	First, End int64
	Lost       bool
	Retries    bool
}

// topic is a subscription to one generation of a topic.
type topic struct {
	name string
	id   int64
	Subscription
	// start is where to begin on a broker group that has not been reached yet.
	start   *wire.Place
	deleted bool
	// placed is, without a group, the queues that have a stream or are not to be read.
	placed map[int32]bool
}

// Consumer is safe for concurrent use, except that Poll reuses its slice.
type Consumer struct {
	config   Config
	cluster  *cluster.Cluster
	groups   groups.Client
	instance int64
	// alerts is for what costs or holds up messages, which must be seen even if the client has no logger.
	alerts     *slog.Logger
	dispatcher *dispatcher // nil for a polling consumer

	life    context.Context
	end     context.CancelFunc
	workers sync.WaitGroup
	// reporting keeps calls of OnGap apart.
	reporting sync.Mutex
	closing   sync.Once

	mu     sync.Mutex
	topics []*topic
	links  []*link
	ready  rotation
	// queues counts the running streams, lanes aside, and buffered is the sum of their bytes, lanes too.
	queues, buffered int
	poller           poller
	// err is why life ended.
	err error
}

var started = time.Now()

// now reads the monotonic clock alone, which is cheap enough to do for each message. It is never zero.
func now() time.Duration { return time.Since(started) + 1 }

// New starts a polling consumer. It returns once the start positions are fixed.
func New(ctx context.Context, cl *cluster.Cluster, config Config) (*Consumer, error) {
	c, err := newConsumer(cl, config)
	if err != nil {
		return nil, err
	}
	return c, c.start(ctx)
}

func newConsumer(cl *cluster.Cluster, config Config) (*Consumer, error) {
	stub, err := groups.NewClient("groups", cl.Options()...)
	if err != nil {
		return nil, err
	}
	c := &Consumer{config: config, cluster: cl, groups: stub, instance: rand.Int64() | 1, alerts: cl.Logger}
	c.life, c.end = context.WithCancel(context.Background())
	c.poller.wake = make(chan struct{}, 1)
	if !c.alerts.Enabled(c.life, slog.LevelWarn) {
		c.alerts = slog.Default()
	}
	if config.Group != "" {
		c.alerts = c.alerts.With("group", config.Group)
	}
	return c, nil
}

func (c *Consumer) start(ctx context.Context) error {
	changed := c.cluster.Changed()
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
	c.workers.Go(func() { c.followRoutes(changed) })
	return nil
}

func (c *Consumer) subscribe(ctx context.Context) error {
	for _, sub := range c.config.Subscriptions {
		route, err := c.cluster.FreshTopic(ctx, sub.Topic)
		if errors.Is(err, errcode.NoNameServer) {
			route, err = c.cluster.Topic(ctx, sub.Topic)
		}
		if err != nil {
			return err
		}
		c.topics = append(c.topics, &topic{name: sub.Topic, id: route.Topic.ID, Subscription: sub})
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

// addLinks returns the links that route made necessary.
func (c *Consumer) addLinks(route *cluster.Route) []*link {
	known := len(c.links)
	for _, g := range route.Groups {
		if c.linkTo(g) == nil {
			l := &link{consumer: c, group: g, clusterID: route.ClusterID, wake: make(chan struct{}, 1)}
			if c.config.Group != "" {
				l.member = newMember(l)
			}
			c.links = append(c.links, l)
		}
	}
	return c.links[known:]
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
	l.running = true
	l.consumer.workers.Go(l.keepPulling)
	if l.member != nil {
		l.consumer.workers.Go(l.member.keepInSync)
		l.consumer.workers.Go(l.member.keepCommitting)
	}
}

// followRoutes notices topics that are deleted or grow, and a client that is closed.
func (c *Consumer) followRoutes(changed <-chan struct{}) {
	for {
		select {
		case <-changed:
		case <-c.life.Done():
			return
		case <-c.cluster.Done():
			c.mu.Lock()
			c.fail(cluster.ErrClosed)
			c.mu.Unlock()
			return
		}
		changed = c.cluster.Changed()
		c.mu.Lock()
		for _, t := range c.topics {
			if route, err := c.routeOf(t); err != nil {
				c.dropTopic(t)
			} else if !t.deleted {
				c.adopt(t, route)
			}
		}
		c.mu.Unlock()
	}
}

// adopt begins to read what is new in a topic's route.
func (c *Consumer) adopt(t *topic, route *cluster.Route) {
	for _, l := range c.addLinks(route) {
		l.run()
	}
	if c.config.Group == "" {
		c.readNewQueues(t, route)
	}
}

func (c *Consumer) routeOf(t *topic) (*cluster.Route, error) {
	if route := c.cluster.Cached(t.name); route != nil && route.Topic.ID == t.id {
		return route, nil
	}
	return nil, errDeleted(t)
}

func errDeleted(t *topic) error {
	return errcode.New(errcode.TopicNotFound, "topic %q was deleted; if it has been created again, start a new consumer", t.name)
}

// dropTopic ends the subscription to a deleted topic, and the consumer with the last one.
func (c *Consumer) dropTopic(t *topic) {
	if t.deleted {
		return
	}
	t.deleted = true
	c.cluster.Invalidate()
	for _, l := range c.links {
		for _, s := range l.streams {
			if s.topic == t {
				s.stop()
			}
		}
	}
	if c.dispatcher != nil {
		c.alerts.Warn("a topic was deleted, and is no longer consumed", "topic", t.name)
	}
	if slices.ContainsFunc(c.topics, func(t *topic) bool { return !t.deleted }) {
		c.poller.notices = append(c.poller.notices, errDeleted(t))
		signal(c.poller.wake)
	} else {
		c.fail(errDeleted(t))
	}
}

// fail ends the background work. The first error stands.
func (c *Consumer) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.end()
	if c.dispatcher != nil {
		if !errors.Is(err, cluster.ErrClosed) {
			c.alerts.Error("the consumer has stopped", "error", err)
		}
		c.dispatcher.drain()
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
			idle, err = c.dispatcher.close(ctx)
		}
		c.mu.Lock()
		c.fail(cluster.ErrClosed)
		c.mu.Unlock()
		c.workers.Wait()

		// A caller that is out of time, as after a signal, still prefers a moment's wait to repeats.
		if ctx.Err() != nil {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), lastWord)
			defer cancel()
		}
		err = errors.Join(err, c.flushAll(ctx))
		// While a handler runs, its queue must not go to another member before the lease ends.
		if idle {
			c.leave(ctx)
		}
	})
	return err
}

// share is how many bytes one stream may hold, so that a few which are stuck do not stop the others.
func (c *Consumer) share() int { return c.config.Prefetch / min(2*max(c.queues, 1), 64) }

func (c *Consumer) filters() (filters []*wire.TopicFilter) {
	for _, t := range c.topics {
		if t.Filter != nil && !t.deleted {
			filters = append(filters, &wire.TopicFilter{TopicID: t.id, Filter: t.Filter})
		}
	}
	return filters
}

// offer gives s a turn if it has something to deliver.
func (c *Consumer) offer(s *stream) {
	if s.queued || !s.hasFresh() && len(s.tasks.due) == 0 {
		return
	}
	c.ready.push(s)
	if c.dispatcher != nil {
		c.dispatcher.wakeOne()
	} else {
		signal(c.poller.wake)
	}
}

// reportGap tells the application of a gap, unless the stream is no longer read. Call it without c.mu.
func (c *Consumer) reportGap(s *stream, gap *wire.Gap) {
	c.mu.Lock()
	stopped := s.stopped
	c.mu.Unlock()
	if stopped {
		return
	}
	g := Gap{
		Topic: s.topic.name, Queue: s.source.Queue, First: gap.First, End: gap.End,
		Lost: gap.Cause == wire.GapCause_Lost, Retries: s.cursor.Lane != "",
	}
	if c.config.OnGap != nil {
		c.reporting.Lock()
		defer c.reporting.Unlock()
		c.config.OnGap(g)
		return
	}
	text := "retention deleted messages before they were consumed"
	if g.Lost {
		text = "the brokers lost messages that were already fetched; their offsets now hold others"
	}
	c.alerts.Warn(text, "topic", g.Topic, "queue", g.Queue, "retries", g.Retries, "first_offset", g.First, "messages", g.End-g.First)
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

// reach calls fn for each of targets at once, and returns those for which it succeeded. A broker group
// that is down does not fail the others, nor hold them up for long. It is an error if none is reached.
func reach[T any](ctx context.Context, targets []T, fn func(context.Context, T) error) ([]T, error) {
	const grace = 2 * time.Second
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		calls   sync.WaitGroup
		errs    = make([]error, len(targets))
		giveUp  = sync.OnceValue(func() *time.Timer { return time.AfterFunc(grace, cancel) })
		reached []T
	)
	for i, target := range targets {
		calls.Go(func() {
			if errs[i] = fn(ctx, target); errs[i] == nil {
				giveUp()
			} else if !passing(errs[i]) {
				cancel()
			}
		})
	}
	calls.Wait()
	giveUp().Stop()
	for i, err := range errs {
		if err == nil {
			reached = append(reached, targets[i])
		} else if !passing(err) || errors.Is(err, errcode.TopicNotFound) {
			return nil, err
		}
	}
	if len(reached) == 0 {
		return nil, errs[0]
	}
	return reached, nil
}
