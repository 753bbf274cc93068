// Package callers connects to the cluster as the users of a gateway, such as those who send over HTTP or gRPC. So the brokers judge, throttle
// and log each of them under its own name.
package callers

import (
	"cmp"
	"container/list"
	"context"
	"crypto/sha256"
	"errors"
	"sync"
	"time"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/errcode"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

const (
	// maxClients are kept, each until it has been unused for idleFor.
	maxClients = 256
	idleFor    = 10 * time.Minute
	// refusedFor is how long the cluster's refusal of a login stands. Servers slow an address that fails more often.
	refusedFor    = 10 * time.Second
	sweepInterval = time.Second
)

// ErrRevoked ends what a user has under way when its secret leaves the users file.
var ErrRevoked = errcode.New(errcode.Unauthenticated, "the user or its secret is no longer in the users file")

var errStopping = errcode.New(errcode.Stopping, "the server is stopping")

// Login is a user's name and secret, which the users file has accepted.
type Login struct {
	User   string
	Secret perigee.Secret
}

// Client calls the cluster as one user.
type Client struct {
	SDK      *perigee.Client
	Producer *perigee.Producer
	// Admin is set only by ConnectWithAdmin.
	Admin *admin.Client
}

// Connect returns a Client, which must be closed.
func Connect(ctx context.Context, config perigee.Config) (Client, error) {
	sdk, err := perigee.Connect(ctx, config)
	if err != nil {
		return Client{}, err
	}
	producer, err := sdk.NewProducer(perigee.ProducerConfig{})
	if err != nil {
		return Client{}, errors.Join(err, sdk.Close())
	}
	return Client{SDK: sdk, Producer: producer}, nil
}

// ConnectWithAdmin is Connect for those who also ask about topics and groups.
func ConnectWithAdmin(ctx context.Context, config perigee.Config) (Client, error) {
	c, err := Connect(ctx, config)
	if err != nil {
		return c, err
	}
	if c.Admin, err = admin.Connect(ctx, config); err != nil {
		c.Close()
	}
	return c, err
}

// Close gives up the messages that are still under way. Whoever sent those has been told that their outcome is unknown.
func (c Client) Close() {
	ended, end := context.WithCancel(context.Background())
	end()
	_ = c.Producer.Close(ended)
	_ = c.SDK.Close()
	if c.Admin != nil {
		_ = c.Admin.Close()
	}
}

// key holds no secret, so that comparing keys tells nothing of one.
type key struct {
	user   string
	secret [sha256.Size]byte
}

type entry struct {
	login Login
	// life ends when the entry leaves the pool.
	life context.Context
	end  context.CancelCauseFunc
	// ready is closed once client or err is set.
	ready  chan struct{}
	client Client
	err    error
	calls  sync.WaitGroup

	// These are guarded by the pool's lock. uses has the context.CancelFunc of each call.
	uses    list.List
	expires time.Time // unless it is in use then
	refused bool
}

// use is one call's hold on an entry.
type use struct {
	*entry
	place *list.Element
}

// Pool keeps a Client for each login that is in use. It is safe for concurrent use.
type Pool struct {
	config  perigee.Config
	users   *auth.Users
	limit   int
	connect func(context.Context, perigee.Config) (Client, error)
	life    context.Context
	stop    context.CancelCauseFunc
	running sync.WaitGroup

	mu      sync.Mutex
	entries map[key]*entry
}

// Start returns a pool whose clients are made by connect with config, but for its credentials. If users is nil,
// the only login is the empty one.
func Start(config perigee.Config, users *auth.Users, connect func(context.Context, perigee.Config) (Client, error)) *Pool {
	p := &Pool{config: config, users: users, limit: maxClients, connect: connect, entries: make(map[key]*entry)}
	p.life, p.stop = context.WithCancelCause(context.Background())
	p.running.Go(p.keepSweeping)
	return p
}

// Close ends the calls under way, waits for them, and closes the clients.
func (p *Pool) Close() {
	p.mu.Lock()
	p.stop(errStopping)
	p.mu.Unlock()
	p.running.Wait()
}

// Use runs work with the client of a login. Its context also ends if the login does, and Use then returns ErrRevoked
// beside work's error.
func (p *Pool) Use(ctx context.Context, login Login, work func(context.Context, Client) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return p.UseIn(ctx, cancel, login, work)
}

// UseIn is Use for a context that serves only this work, and so may be ended by cancel. That spares making another.
func (p *Pool) UseIn(ctx context.Context, cancel context.CancelFunc, login Login, work func(context.Context, Client) error) error {
	e, err := p.acquire(login, cancel)
	if err != nil {
		return err
	}
	defer p.release(e)
	select {
	case <-e.ready:
	case <-ctx.Done():
		return cmp.Or(context.Cause(e.life), ctx.Err())
	}
	if e.err != nil {
		return e.err
	}
	if err = work(ctx, e.client); err != nil && e.life.Err() != nil {
		return errors.Join(context.Cause(e.life), err)
	}
	return err
}

func (p *Pool) acquire(login Login, cancel context.CancelFunc) (use, error) {
	k := key{login.User, sha256.Sum256([]byte(login.Secret))}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() != nil {
		return use{}, errStopping
	}
	e := p.entries[k]
	if e == nil {
		if len(p.entries) >= p.limit && !p.evict() {
			return use{}, errcode.New(errcode.Busy, "this server is calling the cluster for %d other users, which is its limit; try again, or use another", p.limit)
		}
		e = &entry{login: login, ready: make(chan struct{})}
		e.life, e.end = context.WithCancelCause(p.life)
		p.entries[k] = e
		p.running.Go(func() { p.keep(k, e) })
	}
	e.calls.Add(1)
	return use{e, e.uses.PushBack(cancel)}, nil
}

func (p *Pool) release(e use) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if e.uses.Remove(e.place); !e.refused {
		e.expires = time.Now().Add(idleFor)
	}
	e.calls.Done()
}

// keep connects an entry, and closes its client after its last call.
func (p *Pool) keep(k key, e *entry) {
	config := p.config
	config.User, config.Secret, config.SecretFile = e.login.User, e.login.Secret, ""
	e.client, e.err = p.connect(e.life, config)
	p.mu.Lock()
	if errors.Is(e.err, errcode.Unauthenticated) {
		e.refused, e.expires = true, time.Now().Add(refusedFor)
	} else if e.err != nil {
		p.remove(k, e, e.err) // the next call tries again
	}
	p.mu.Unlock()
	if close(e.ready); e.err == nil {
		<-e.life.Done()
		p.mu.Lock()
		for place := e.uses.Front(); place != nil; place = place.Next() {
			place.Value.(context.CancelFunc)()
		}
		p.mu.Unlock()
		e.calls.Wait()
		e.client.Close()
	}
}

// remove and evict need the lock.
func (p *Pool) remove(k key, e *entry, why error) {
	if p.entries[k] == e {
		delete(p.entries, k)
	}
	e.end(why)
}

// evict removes the entry that has been unused for longest, and reports whether there was one.
func (p *Pool) evict() bool {
	var oldest *entry
	var itsKey key
	for k, e := range p.entries {
		if e.uses.Len() == 0 && (oldest == nil || e.expires.Before(oldest.expires)) {
			oldest, itsKey = e, k
		}
	}
	if oldest != nil {
		p.remove(itsKey, oldest, perigee.ErrClosed)
	}
	return oldest != nil
}

func (p *Pool) keepSweeping() {
	for tick := time.Tick(sweepInterval); ; {
		select {
		case <-p.life.Done():
			return
		case now := <-tick:
			p.sweep(now)
		}
	}
}

func (p *Pool) sweep(now time.Time) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for k, e := range p.entries {
		if _, err := p.users.Verify(e.login.User, string(e.login.Secret)); err != nil {
			p.remove(k, e, ErrRevoked)
		} else if (e.uses.Len() == 0 || e.refused) && now.After(e.expires) {
			p.remove(k, e, perigee.ErrClosed)
		}
	}
}
