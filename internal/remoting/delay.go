package remoting

import (
	"context"
	"time"
)

// maxDelayed bounds the replies that a server holds back, and MaxHeld those of one connection. More leave at once.
const maxDelayed = 1 << 16

// Delay has the answer leave no sooner than d from now. Meanwhile only its own bytes are kept: the request's count
// against the server's limits ends when it is given, and the connection's other requests go on.
func (r *Reply) Delay(d time.Duration) { r.notBefore = r.conn.server.now() + d }

// Hold is Delay until ctx ends, for an answer that is no failure.
func (r *Reply) Hold(ctx context.Context) { r.heldWhile = ctx }

// OneWay reports whether the client wants no answer.
func (r *Reply) OneWay() bool { return r.oneWay }

// ID tells the connection from the server's others.
func (c *Conn) ID() int64 { return c.id }

// enqueueLater reports whether it has taken a reply, to write it when its time has come.
func (c *Conn) enqueueLater(heldWhile context.Context, notBefore time.Duration, head outgoing, response *Response) bool {
	s := c.server
	if notBefore <= s.now() && heldWhile == nil || c.delayed.Load() >= MaxHeld || s.delayed.Load() >= maxDelayed {
		return false
	}
	frame := head.append(nil, response.Remark, response.Fields, response.Body)
	c.delayed.Add(1)
	s.delayed.Add(1)
	s.used.Add(int64(len(frame)))
	write := func() { // on a connection that has closed, it only ends the counts
		c.mu.Lock()
		if c.closed {
			s.used.Add(-int64(len(frame)))
		} else {
			last := c.output.room(len(frame))
			*last, c.unsent = append(*last, frame...), c.unsent+len(frame)
		}
		c.mu.Unlock()
		c.delayed.Add(-1)
		s.delayed.Add(-1)
		c.Flush()
	}
	later := func() { time.AfterFunc(notBefore-s.now(), write) }
	if heldWhile == nil {
		later()
	} else {
		context.AfterFunc(heldWhile, later)
	}
	return true
}
