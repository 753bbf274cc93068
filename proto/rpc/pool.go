package rpc

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/cloudwego/gopkg/bufiox"
	"github.com/cloudwego/kitex/client"
	"github.com/cloudwego/kitex/pkg/endpoint"
	"github.com/cloudwego/kitex/pkg/remote"
	"github.com/cloudwego/kitex/pkg/remote/trans/gonet"
	"github.com/cloudwego/kitex/pkg/stats"
	"github.com/cloudwego/kitex/transport"
)

const (
	dialTimeout = 3 * time.Second
	// maxIdle is how many connections to one address are kept between calls.
	maxIdle = 32
	// An idle connection may have been closed by its peer. One that rested this long is probed before use,
	// because a request written to it would have an unknown outcome.
	probeAfter = 5 * time.Millisecond
)

// Pool holds a client's connections. Each carries one call at a time.
//
// They are Go's own connections, on Kitex's gonet transport: a reply is read straight into its frame,
// a call can be stopped by closing its connection, and an application gets no poller threads.
type Pool struct {
	config ClientConfig

	mu     sync.Mutex
	idle   map[string][]*conn
	closed bool
}

// ClientConfig says how a Pool connects. The zero value is plaintext without credentials.
type ClientConfig struct {
	// TLS, if set, is asked for each new connection.
	TLS func() *tls.Config
	// Credentials, if set, is asked for each call.
	Credentials func() (user, secret string)
}

// NewPool returns an empty pool.
func NewPool(config ClientConfig) *Pool { return &Pool{config: config, idle: make(map[string][]*conn)} }

// Options returns the options for a generated NewClient. One stub serves every address, through Call.
func (p *Pool) Options() []client.Option {
	return []client.Option{
		client.WithHostPorts("127.0.0.1:0"), // Kitex insists on an address; Call supplies the real one
		client.WithTransportProtocol(transport.TTHeader),
		client.WithTransHandlerFactory(gonet.NewCliTransHandlerFactory()),
		client.WithConnPool(callConn{}),
		client.WithMiddleware(p.connect),
		client.WithCodec(newFrameCodec()),
		client.WithPayloadCodec(newPayloadCodec()),
		client.WithStatsLevel(stats.LevelDisabled),
	}
}

// Close closes the idle connections, and the others as their calls return. Later calls fail.
func (p *Pool) Close() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	for _, conns := range p.idle {
		for _, c := range conns {
			c.Close()
		}
	}
	clear(p.idle)
	return nil
}

func (p *Pool) get(ctx context.Context, address string) (*conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for {
		c, err := p.takeIdle(address)
		if err != nil {
			return nil, err
		}
		if c == nil {
			break
		}
		if time.Since(c.lastUsed) < probeAfter || stillOpen(c.TCPConn) {
			return c, nil
		}
		c.Close()
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	raw, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	tcp := raw.(*net.TCPConn)
	return &conn{TCPConn: tcp, address: address, reader: bufiox.NewDefaultReader(tcp), writer: bufiox.NewDefaultWriter(tcp)}, nil
}

func (p *Pool) takeIdle(address string) (*conn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, net.ErrClosed
	}
	conns := p.idle[address]
	if len(conns) == 0 {
		return nil, nil
	}
	last := len(conns) - 1
	p.idle[address] = conns[:last]
	return conns[last], nil
}

func (p *Pool) put(c *conn) {
	c.lastUsed = time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || len(p.idle[c.address]) >= maxIdle {
		c.Close()
		return
	}
	p.idle[c.address] = append(p.idle[c.address], c)
}

// conn is a connection as the gonet transport wants it.
type conn struct {
	*net.TCPConn
	address  string
	reader   *bufiox.DefaultReader
	writer   *bufiox.DefaultWriter
	lastUsed time.Time
	reusable bool // its last call ended cleanly
}

func (c *conn) Reader() *bufiox.DefaultReader { return c.reader }
func (c *conn) Writer() *bufiox.DefaultWriter { return c.writer }

// connect is the middleware that gives a call its connection. Left to Kitex, a failed dial would be tried
// six times over, each with a line in the application's log.
func (p *Pool) connect(next endpoint.Endpoint) endpoint.Endpoint {
	return func(ctx context.Context, request, response any) error {
		call, ok := ctx.Value(outgoingKey{}).(*outgoing)
		if !ok {
			return errors.New("a stub was called without rpc.Call")
		}
		c, err := p.get(call.caller, call.address)
		if err != nil {
			return err
		}
		call.conn = c
		unwatch := context.AfterFunc(call.caller, func() { c.Close() })
		err = next(ctx, request, response)
		if unwatch() && c.reusable {
			p.put(c)
		} else {
			c.Close()
		}
		return err
	}
}

// callConn is what Kitex takes for its pool. It hands over the connection that connect chose.
type callConn struct{}

func (callConn) Get(ctx context.Context, _, _ string, _ remote.ConnOption) (net.Conn, error) {
	c := ctx.Value(outgoingKey{}).(*outgoing).conn
	c.reusable = false
	return c, nil
}

func (callConn) Put(c net.Conn) error {
	c.(*conn).reusable = true
	return nil
}

func (callConn) Discard(net.Conn) error { return nil }
func (callConn) Close() error           { return nil }
