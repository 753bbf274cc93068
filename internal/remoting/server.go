package remoting

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/ondemand"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/sleep"
)

// The defaults are those of the native listeners.
const (
	defaultConnections   = 10_000
	defaultBytesInFlight = 256 << 20
	defaultIdleTimeout   = 5 * time.Minute
)

const (
	// MaxHeld bounds the requests of one connection that wait in a Handle. A consumer holds one for each queue.
	MaxHeld = 4096
	// stallTimeout is how long a peer may take over a frame that it has begun, or leave a write waiting.
	stallTimeout = 30 * time.Second
	// pressedTimeout stands in for it while the server is short of memory.
	pressedTimeout = 2 * time.Second
	// greetingTimeout is how long a connection may take over its first request, if requests must be signed.
	greetingTimeout = 10 * time.Second
	warnInterval    = time.Second
)

var errBusy = errcode.New(errcode.Busy, "the server holds as many bytes as max_bytes_in_flight allows; try again later")

// Config configures Serve.
type Config struct {
	Routes []Route
	// TLS, if set, is required of every connection.
	TLS *tls.Config
	// Users, if set, must have signed every request.
	Users  *auth.Users
	Limits rpc.Limits
	// Observe, if set, is told of each request that has been answered. The code of a success is zero.
	Observe func(method string, took time.Duration, code errcode.Code)
	// Audit, if set, sees each request of an authenticated caller that has a route, before its rights are checked. What
	// it returns, unless that is nil, is told how the request ended. It must not keep the request.
	Audit  func(*Request) func(error)
	Logger *slog.Logger
}

// Server serves RocketMQ's clients on one listener.
type Server struct {
	config      Config
	listener    net.Listener
	routes      map[RequestCode]*route
	unsupported *route
	started     time.Time

	// used is the bytes of frames being read, requests being served and replies not yet written.
	used atomic.Int64
	// unsigned is the part of that which connections hold that have not yet signed a request.
	unsigned atomic.Int64
	// delayed counts the replies that are held back, and opened the connections so far.
	delayed, opened atomic.Int64

	malformed, unknown, refused, unheard, dropped throttle
	// turnedAway counts connections beyond the limit, and busy the requests that found no room.
	turnedAway, busy atomic.Uint64

	ctx  context.Context
	stop context.CancelFunc
	// workers has the acceptor, the sweeper and each connection's reader. Those add the goroutines that they start.
	workers sync.WaitGroup

	mu    sync.Mutex
	conns map[*Conn]struct{}
}

// Serve serves the routes until Close. It owns ln, which must be a TCP listener.
func Serve(ln net.Listener, config Config) (*Server, error) {
	limits := &config.Limits
	limits.Connections = min(cmp.Or(limits.Connections, defaultConnections), rpc.MaxConnections())
	limits.BytesInFlight = cmp.Or(limits.BytesInFlight, defaultBytesInFlight)
	limits.IdleTimeout = cmp.Or(limits.IdleTimeout, defaultIdleTimeout)
	s := &Server{
		config: config, listener: ln, started: time.Now(), routes: make(map[RequestCode]*route), conns: make(map[*Conn]struct{}),
		unsupported: &route{method: "rocketmq.Unsupported"},
	}
	for _, r := range config.Routes {
		if r.Needs == nil || (r.Handle == nil) == (r.Inline == nil) || s.routes[r.Code] != nil {
			return nil, errors.Join(fmt.Errorf("%v must have one route, with its rights and one handler", r.Code), ln.Close())
		}
		s.routes[r.Code] = &route{r, "rocketmq." + r.Code.String()}
	}
	if config.TLS == nil {
		if err := ondemand.Start(); err != nil {
			return nil, errors.Join(err, ln.Close())
		}
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.workers.Go(s.accept)
	s.workers.Go(s.sweep)
	return s, nil
}

// Close closes the listener and the connections, ends the contexts of running handlers and waits for them.
// It may be called more than once.
func (s *Server) Close() error {
	s.stop()
	err := s.listener.Close()
	for _, c := range s.connections() {
		c.Close()
	}
	s.workers.Wait()
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}

// Refusals returns how many connections and requests the server has turned away at its limits. A nil one has none.
func (s *Server) Refusals() (connections, requests uint64) {
	if s == nil {
		return 0, 0
	}
	return s.turnedAway.Load(), s.busy.Load()
}

func (s *Server) connections() []*Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.conns))
}

func (s *Server) accept() {
	for s.ctx.Err() == nil {
		socket, err := s.listener.Accept()
		if err == nil {
			err = s.open(socket)
		}
		if err != nil && s.ctx.Err() == nil {
			s.warn(&s.dropped, nil, "cannot accept a RocketMQ client", "error", err)
			_ = sleep.For(s.ctx, 50*time.Millisecond)
		}
	}
}

func (s *Server) open(socket net.Conn) error {
	c := newConn(s, socket.RemoteAddr())
	s.mu.Lock()
	full := len(s.conns) >= s.config.Limits.Connections
	s.mu.Unlock()
	if full {
		s.turnedAway.Add(1)
		s.warn(&s.dropped, c, "refused a RocketMQ client: max_connections is reached", "limit", s.config.Limits.Connections)
		return socket.Close()
	}
	read, err := c.attach(socket)
	if err != nil {
		return err
	}
	s.mu.Lock()
	s.conns[c] = struct{}{}
	s.mu.Unlock()
	s.workers.Go(func() {
		defer c.ended()
		read()
	})
	if s.ctx.Err() != nil {
		c.Close()
	}
	return nil
}

func (s *Server) forget(c *Conn) {
	s.mu.Lock()
	delete(s.conns, c)
	s.mu.Unlock()
}

// sweep closes the connections that are idle or stalled.
func (s *Server) sweep() {
	ticker := time.NewTicker(min(max(s.config.Limits.IdleTimeout/4, time.Millisecond), pressedTimeout/2))
	defer ticker.Stop()
	for {
		select {
		case <-s.ctx.Done():
			return
		case <-ticker.C:
		}
		now, patience := s.now(), stallTimeout
		if s.used.Load() > s.config.Limits.BytesInFlight/2 || s.unsigned.Load() > s.unsignedLimit()/2 {
			patience = pressedTimeout
		}
		for _, c := range s.connections() {
			switch {
			case c.reading.longerThan(patience, now):
				c.drop("it is too slow to finish a frame")
			case c.writing.longerThan(patience, now):
				c.drop("it does not read its replies")
			case !c.known.Load() && !c.spoke.Load() && c.quiet.longerThan(greetingTimeout, now):
				c.Close()
			case c.held.Load() == 0 && c.quiet.longerThan(s.config.Limits.IdleTimeout, now):
				c.Close()
			}
		}
	}
}

// now is a monotonic time that is never zero.
func (s *Server) now() time.Duration { return time.Since(s.started) + 1 }

// since is when something began, on the server's clock, or zero while it is not so.
type since struct{ at atomic.Int64 }

func (t *since) set(now time.Duration) { t.at.Store(int64(now)) }

func (t *since) longerThan(limit, now time.Duration) bool {
	at := time.Duration(t.at.Load())
	return at != 0 && now-at > limit
}

func (s *Server) unsignedLimit() int64 { return max(s.config.Limits.BytesInFlight/4, MaxFrame) }

// canSpare reports whether there is room for memory that only makes the server faster.
func (s *Server) canSpare(bytes int) bool {
	return s.used.Load()+int64(bytes) <= s.config.Limits.BytesInFlight/4
}

func (s *Server) reserve(bytes int) bool {
	if s.used.Add(int64(bytes)) > s.config.Limits.BytesInFlight {
		s.used.Add(-int64(bytes))
		return false
	}
	return true
}

func (s *Server) finish(r *Reply, err error) {
	s.used.Add(-r.cost)
	if r.audited != nil && err != nil {
		r.audited(errcode.Wrap(codeOf(err), err))
	} else if r.audited != nil {
		r.audited(nil)
	}
	if errors.Is(err, errBusy) {
		s.busy.Add(1)
	}
	if s.config.Observe != nil {
		s.config.Observe(r.route.method, s.now()-r.began, codeOf(err))
	}
}

// throttle keeps a client from filling the log with one kind of line.
type throttle struct{ next atomic.Int64 }

func (s *Server) warn(t *throttle, c *Conn, message string, args ...any) {
	now, next := int64(s.now()), t.next.Load()
	if now < next || !t.next.CompareAndSwap(next, now+int64(warnInterval)) {
		return
	}
	if c != nil {
		args = append(args, "client", c.remote.String())
	}
	s.config.Logger.Warn(message, args...)
}
