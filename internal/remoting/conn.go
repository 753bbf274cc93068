package remoting

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
)

// Conn is a client's connection. It is safe for concurrent use, and no method blocks on the client.
type Conn struct {
	server *Server
	id     int64
	remote net.Addr
	host   string
	// writePieces writes to the socket. It may change the slice, and not the bytes.
	writePieces func([][]byte) error
	// hangUp makes the reader end, and so call ended.
	hangUp func()
	ctx    context.Context
	cancel context.CancelFunc

	reader reader
	// pieces is the writer's list for writePieces.
	pieces [][]byte
	// held counts the requests that wait in a Handle, and delayed the replies that are held back.
	held, delayed atomic.Int32
	// spoke is set by its first whole request, and known by the first that was signed, if they have to be.
	spoke, known atomic.Bool
	// encoding is that of the last reply, and so one that the client reads.
	encoding                atomic.Uint32
	quiet, reading, writing since

	mu       sync.Mutex
	closed   bool
	output   output // frames that the writer has not taken
	unsent   int    // those, and what it is writing
	flushing bool
	opaque   int32
	onClose  []func()
}

func newConn(s *Server, remote net.Addr) *Conn {
	c := &Conn{server: s, id: s.opened.Add(1), remote: remote}
	if remote != nil {
		c.host, _, _ = net.SplitHostPort(remote.String())
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	c.reader.request.Conn = c
	c.quiet.set(s.now())
	c.known.Store(s.config.Users == nil)
	return c
}

// RemoteAddr returns the client's address.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// Host is the client's address without its port.
func (c *Conn) Host() string { return c.host }

// Context ends when the connection closes.
func (c *Conn) Context() context.Context { return c.ctx }

// OnClose has fn called once the connection has closed, or soon if it already has. It is called on another
// goroutine, so the caller may hold a lock that fn takes.
func (c *Conn) OnClose(fn func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		c.server.workers.Go(fn)
	} else {
		c.onClose = append(c.onClose, fn)
	}
}

// Notify sends the client a one-way request.
func (c *Conn) Notify(code RequestCode, fields []Field, body []byte) {
	c.mu.Lock()
	c.opaque++
	head := outgoing{encoding: Encoding(c.encoding.Load()), code: int32(code), opaque: c.opaque, flag: flagOneWay}
	c.mu.Unlock()
	c.enqueue(head, &Response{Fields: fields, Body: body})
	c.Flush()
}

// Close closes the connection, and drops the replies that have not been written.
func (c *Conn) Close() {
	c.mu.Lock()
	closed, callbacks := c.closed, c.onClose
	c.server.used.Add(-int64(c.output.size()))
	c.closed, c.output, c.onClose = true, nil, nil
	if !closed {
		c.cancel()
		c.server.workers.Go(func() {
			c.hangUp()
			for _, fn := range callbacks {
				fn()
			}
		})
	}
	c.mu.Unlock()
}

func (c *Conn) drop(why string) {
	c.server.warn(&c.server.dropped, c, "closed a RocketMQ client's connection: "+why)
	c.Close()
}

// ended is called when nothing more will be read.
func (c *Conn) ended() {
	c.Close()
	c.dropPartial()
	c.server.forget(c)
}
