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

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/routing"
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

// Gap is perigee.Gap.
type Gap struct {
	Topic      string
	Queue      int
	First, End int64
	Lost       bool
	Retries    bool
}

// topic is a subscription to one generation of a topic, on one cluster.
type topic struct {
	name string
	id   int64
	Subscription
	// start is where to begin on a broker group that has not been reached yet.
	start *wire.Place
	// deleted is also set once a migration has left nothing to read here.
	deleted bool
	// placed is, without a group, the queues that have a stream or are not to be read.
	placed map[int32]bool
	// withheld is set while any of its streams may be withheld. Until patientUntil, a member's streams also wait for older
	// queues whose route or lease has yet to arrive.
	withheld     bool
	patientUntil time.Duration
	obstacle     obstacle

	cluster   *cluster.Cluster
	clusterID int32
	// route is the last one adopted. fences has its fences' offsets in order, by queue.
	route             *cluster.Route
	fences            map[int32][]int64
	firstLayoutEpochs map[int32]routing.LayoutEpoch
	// heard is the highest version that a broker has said the topic has.
	heard int64
	// vanished are holdings whose lease a view has left out unasked. Only a route of version heard can say why.
	vanished []*holding
	// ended has the queues that went while this consumer read them, and toldDiscards what it has reported of others.
	ended        map[int32]bool
	toldDiscards []discardKey
	// retriesPurged is set once a lease has counted retries that a purge deleted.
	retriesPurged bool
	// previous and next are the other ends of migrations. next has no route until its cluster has answered.
	previous, next *topic
}

func (t *topic) layoutEpoch() routing.LayoutEpoch {
	return routing.LayoutEpoch(t.route.Topic.Layout.Epoch)
}

func (t *topic) setRoute(route *cluster.Route) {
	if t.route == nil {
		t.id, t.cluster, t.clusterID = route.Topic.ID, route.Cluster, route.ClusterID
		t.ended = make(map[int32]bool)
	}
	layout := route.Topic.Layout
	t.route, t.heard, t.obstacle = route, max(t.heard, route.Topic.Version), obstacle{}
	t.fences, t.firstLayoutEpochs = make(map[int32][]int64), make(map[int32]routing.LayoutEpoch)
	for _, fence := range layout.Fences {
		t.fences[fence.Queue] = append(t.fences[fence.Queue], fence.Offset)
	}
	for _, slot := range slices.Concat(layout.Retired, layout.Slots) {
		t.firstLayoutEpochs[slot.Queue] = routing.LayoutEpoch(slot.FirstEpoch)
	}
}

// currentRoute may be ahead of t.route. Call it with Consumer.mu.
func (t *topic) currentRoute() (*cluster.Route, error) {
	if route := t.cluster.Cached(t.name); route != nil && route.Topic.ID == t.id && route.ClusterID == t.clusterID {
		return route, nil
	}
	return nil, cluster.ErrDeleted(t.name)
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

// reportGap tells the application of a gap, unless the stream is no longer read. Messages that the group had
// finished when retention took them are no part of it. Call it without c.mu.
func (c *Consumer) reportGap(s *stream, gap *wire.Gap) {
	c.mu.Lock()
	missed, lost := []span{{first: gap.First, end: gap.End}}, gap.Cause == wire.GapCause_Lost
	if s.stopped {
		missed = nil
	} else if !lost {
		missed = s.ledger.unfinished(missed[0], s.skipped)
	}
	c.mu.Unlock()
	for _, part := range missed {
		c.announceGap(Gap{Topic: s.topic.name, Queue: s.source.Queue, First: part.first, End: part.end, Lost: lost, Retries: s.cursor.Lane != ""})
	}
}

func (c *Consumer) announceGap(g Gap) {
	if c.config.OnGap != nil {
		c.reporting.Lock()
		defer c.reporting.Unlock()
		c.config.OnGap(g)
		return
	}
	if g.First == g.End {
		c.alerts.Warn("a broker group or cluster was lost for good, with an unknown number of messages", "topic", g.Topic, "queue", g.Queue)
		return
	}
	text := "messages were deleted before they were consumed"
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
			} else if !Passing(errs[i]) {
				cancel()
			}
		})
	}
	calls.Wait()
	giveUp().Stop()
	for i, err := range errs {
		if err == nil {
			reached = append(reached, targets[i])
		} else if !Passing(err) || errors.Is(err, errcode.TopicNotFound) {
			return nil, err
		}
	}
	if len(reached) == 0 {
		return nil, errs[0]
	}
	return reached, nil
}
