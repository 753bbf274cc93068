// Package cluster is a client's view of a cluster: where topics live, who leads each broker group, and
// the connections to them.
//
//	route, err := c.Topic(ctx, "orders")
//	for _, group := range route.Groups {
//		reply, err := cluster.Call(ctx, group, c.Broker.QueueRanges, request)
//	}
//
// Everything here is safe for concurrent use. A Route and a *wire.Cluster never change once returned.
// Lock order: a successor's Cluster.mu, its parent's, then Group.mu. Nothing is taken under others.mu.
package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"os"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/broker"
	"github.com/perigeemq/perigee/proto/wire/groups"
	"github.com/perigeemq/perigee/proto/wire/nameserver"
	"github.com/perigeemq/perigee/proto/wire/schedule"
	"github.com/perigeemq/perigee/proto/wire/shared"
	"github.com/perigeemq/perigee/proto/wire/storage"
)

const (
	refreshInterval = 30 * time.Second
	// refreshSpacing is the time between refreshes while errors keep asking for them. After a quiet spell or a
	// change of the catalog, the first refreshBurst come quickSpacing apart, since sends wait for the one that
	// finds a new layout.
	refreshSpacing = 100 * time.Millisecond
	quickSpacing   = 5 * time.Millisecond
	refreshBurst   = 16
	// topicsPerRequest keeps a refresh within what a NameServer accepts.
	topicsPerRequest = 1000
	// busyPatience is how long Connect tries NameServers that answer Busy.
	busyPatience = 30 * time.Second
)

// ErrClosed is the error of a client, producer or consumer that has been closed.
var ErrClosed = errors.New("perigee: closed")

// Config configures Connect. Zero values mean the defaults of perigee.Config.
type Config struct {
	NameServers      []string
	TLS              *tls.Config
	CAFile           string
	User             string
	Secret           Secret
	SecretFile       string
	OtherNameServers []string
	NamedOnly        bool
	IgnoreEnv        bool
	NoAutoCreate     bool
	Dial             rpc.DialFunc
	Logger           *slog.Logger
}

func (c *Config) getenv(name string) string {
	if c.IgnoreEnv {
		return ""
	}
	return os.Getenv(name)
}

// Cluster is the route cache and the connections of one client.
type Cluster struct {
	// These are the stubs for Call, Try and rpc.Call. Each serves every address.
	Broker   broker.Client
	Groups   groups.Client
	Schedule schedule.Client
	Shared   shared.Client
	Storage  storage.Client
	Logger   *slog.Logger

	identity
	login      *login
	pool       *rpc.Pool
	prober     broker.Client
	nameServer nameserver.Client
	life       context.Context
	end        context.CancelFunc
	stale      chan struct{} // holds a token while a refresh is wanted
	lookups    singleflight.Group
	// parent is set on a cluster that a topic has migrated to, and pinned is then the only id it may have.
	parent *Cluster
	pinned int32

	// spawning orders spawn against Close. No other lock is taken under it.
	spawning sync.Mutex
	workers  sync.WaitGroup

	mu      sync.Mutex
	servers []*server
	info    *wire.Cluster // nil until a NameServer has known a broker
	topics  map[string]*topicEntry
	groups  map[string]*Group
	changed chan struct{}
	next    *refresh // the one that has not begun yet
	// successors are the clusters that topics have migrated to, by id.
	successors map[int32]*Cluster
	// opened has those too that a later link to the same cluster, with another login, has replaced there.
	opened map[linkKey]*Cluster
}

// identity is what a cluster shares with its relatives.
type identity struct {
	credentials  *credentials
	others       *others
	noAutoCreate bool
}

// refresh is one round of the background refresh. err is set before done is closed.
type refresh struct {
	done chan struct{}
	err  error
}

// Connect asks the NameServers once, and fails if none answers. A cluster without brokers is no error.
func Connect(ctx context.Context, config Config) (*Cluster, error) {
	credentials, err := newCredentials(&config)
	if err != nil {
		return nil, err
	}
	if len(config.NameServers) == 0 {
		config.NameServers = defaultNameServers(config.getenv("PERIGEE_NAMESERVER"))
	}
	others, err := newOthers(&config, credentials)
	if err != nil {
		return nil, err
	}
	return connectAs(ctx, config.NameServers, identity{credentials, others, config.NoAutoCreate}, others.own, config.Logger)
}

func connectAs(ctx context.Context, nameServers []string, id identity, l *login, logger *slog.Logger) (*Cluster, error) {
	c, err := newCluster(nameServers, id, l, logger)
	if err != nil {
		return nil, err
	}
	if err := c.greet(ctx); err != nil && !errors.Is(err, errcode.NoBroker) {
		c.Close()
		return nil, err
	}
	c.start()
	if id.credentials.secretFile != "" || id.credentials.caFile != "" {
		c.spawn(c.rereadFiles)
	}
	return c, nil
}

// greet asks again while a NameServer is busy, as one is with the logins from an address where others fail.
func (c *Cluster) greet(ctx context.Context) error {
	for deadline := time.Now().Add(busyPatience); ; {
		_, err := c.ask(ctx, &wire.RouteRequest{}, anyReply)
		if !errors.Is(err, errcode.Busy) || time.Now().After(deadline) || sleep.For(ctx, refreshSpacing) != nil {
			return err
		}
	}
}

func newCluster(nameServers []string, id identity, l *login, logger *slog.Logger) (*Cluster, error) {
	c := &Cluster{
		Logger:   logger,
		identity: id,
		login:    l,
		pool:     rpc.NewPool(l.ClientConfig),
		stale:    make(chan struct{}, 1),
		topics:   make(map[string]*topicEntry),
		groups:   make(map[string]*Group),
		changed:  make(chan struct{}),
		next:     &refresh{done: make(chan struct{})},
	}
	if c.Logger == nil {
		c.Logger = slog.New(slog.DiscardHandler)
	}
	if err := cmp.Or(c.SetNameServers(nameServers), c.makeStubs()); err != nil {
		return nil, err
	}
	c.life, c.end = context.WithCancel(context.Background())
	return c, nil
}

func (c *Cluster) makeStubs() error {
	var errs [6]error
	c.prober, errs[0] = broker.NewClient("broker", c.pool.Options()...)
	c.Groups, errs[1] = groups.NewClient("groups", c.pool.Options()...)
	c.Schedule, errs[2] = schedule.NewClient("schedule", c.pool.Options()...)
	c.Shared, errs[3] = shared.NewClient("shared", c.pool.Options()...)
	c.Storage, errs[4] = storage.NewClient("storage", c.pool.Options()...)
	c.nameServer, errs[5] = nameserver.NewClient("nameserver", c.pool.Options()...)
	c.Broker = wholeStatus{c.prober}
	return errors.Join(errs[:]...)
}

func (c *Cluster) start() {
	select {
	case <-c.stale:
	default:
	}
	c.spawn(c.keepFresh)
}

// Close ends the calls that go through a Group, stops the background work and closes the connections.
func (c *Cluster) Close() error {
	c.spawning.Lock()
	c.end()
	c.spawning.Unlock()
	c.workers.Wait()
	return c.pool.Close()
}

// ClientConfig returns what another pool needs to connect as this cluster's own does.
func (c *Cluster) ClientConfig() rpc.ClientConfig { return c.login.ClientConfig }

// Done is closed by Close.
func (c *Cluster) Done() <-chan struct{} { return c.life.Done() }

// spawn runs fn, which must return soon after c.life ends, unless the cluster is closed.
func (c *Cluster) spawn(fn func()) bool {
	c.spawning.Lock()
	defer c.spawning.Unlock()
	if c.life.Err() != nil {
		return false
	}
	c.workers.Go(fn)
	return true
}

// Changed returns a channel that is closed when a cached route is next replaced or removed, or a topic is
// added, here or on a successor. Take it before reading the routes. A change of leader does not count: Call and Try follow that.
func (c *Cluster) Changed() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.changed
}

// Invalidate asks for a refresh of every cached route, and does not wait. Call it on any routing error.
func (c *Cluster) Invalidate() {
	select {
	case c.stale <- struct{}{}:
	default:
	}
}

// Refresh is Invalidate, and waits for a refresh that began after the call.
func (c *Cluster) Refresh(ctx context.Context) error {
	c.mu.Lock()
	next := c.next
	c.mu.Unlock()
	c.Invalidate()
	select {
	case <-next.done:
		return next.err
	case <-ctx.Done():
		return ctx.Err()
	case <-c.life.Done():
		return ErrClosed
	}
}

func (c *Cluster) keepFresh() {
	ticker := time.NewTicker(refreshInterval)
	defer ticker.Stop()
	failing := false
	var paidUntil time.Time // when the refreshes so far would have ended, had each taken a refreshSpacing
	var version int64       // of the catalog, after the last refresh
	for {
		select {
		case <-ticker.C:
		case <-c.stale:
		case <-c.life.Done():
			return
		}
		c.mu.Lock()
		round := c.next
		c.next = &refresh{done: make(chan struct{})}
		topics := c.topicNames()
		c.mu.Unlock()

		for more := true; more; more = round.err == nil && len(topics) > 0 {
			n := min(len(topics), topicsPerRequest)
			round.err = c.refreshTopics(topics[:n])
			topics = topics[n:]
		}
		close(round.done)
		if round.err != nil && !failing && c.life.Err() == nil {
			c.Logger.Warn("cannot refresh routes; going on with the cached ones", "error", round.err)
		}
		failing = round.err != nil
		before := version
		c.mu.Lock()
		if c.info != nil {
			version = c.info.CatalogVersion
		}
		c.mu.Unlock()
		if now := time.Now(); paidUntil.Before(now) || version != before {
			paidUntil = now
		}
		paidUntil = paidUntil.Add(refreshSpacing)
		if sleep.For(c.life, max(time.Until(paidUntil)-refreshBurst*refreshSpacing, quickSpacing)) != nil {
			return
		}
	}
}
