package remoting

import (
	"fmt"
	"math/bits"
	"runtime/debug"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/rpc"
)

const (
	// What a request costs beyond its bytes, and what its goroutine does if it has one.
	inlineCost = 512
	handleCost = 8 << 10
	// smallFrame is read however short of memory the server is, so that it can be refused by its opaque.
	smallFrame = 2 << 10
	// Up to pooledFrame, a partial frame is kept in a pooled buffer, whose size is a power of two.
	pooledFrame = 1 << 20
)

// reader is what a connection has of the frame that it is reading. One goroutine uses it at a time.
type reader struct {
	// partial is the start of a frame. Its capacity is counted in the server's bytes: it grows with what has
	// arrived, so that claiming a size takes only memory that the server can spare.
	partial []byte
	// unsigned is how much of that is also counted in the server's unsigned bytes.
	unsigned int64
	// skip is what is still to come of a frame that has been refused.
	skip int
	// users have signed requests on this connection, and not failed since. The users file bounds them.
	users   []string
	request Request
}

// feed serves the requests that data completes, and keeps nothing that aliases it. A fault closes the connection.
func (c *Conn) feed(data []byte) {
	s := c.server
	defer c.survive(nil)
	for len(data) > 0 && c.ctx.Err() == nil {
		n, err := c.step(data)
		if err != nil {
			s.warn(&s.malformed, c, "closed a RocketMQ client's connection: cannot read its frame", "error", err)
			c.Close()
			return
		}
		data = data[n:]
	}
}

// room returns where the rest of a large frame goes, or nil. What is read there and then fed is not copied.
func (r *reader) room() []byte {
	if cap(r.partial)-len(r.partial) <= ownReadSize {
		return nil
	}
	_, end, _ := sizes(r.partial) // it has grown, so its prefix is sound
	return r.partial[len(r.partial):min(end, cap(r.partial))]
}

// forget lets go of a request that has been dispatched, whose memory is no longer counted.
func (r *reader) forget() {
	f := &r.request.Frame
	clear(f.fields)
	if f.Body, f.Remark = nil, nil; cap(f.unescaped) > smallFrame {
		f.unescaped = nil
	}
}

// step takes some of data, and returns how much.
func (c *Conn) step(data []byte) (int, error) {
	r := &c.reader
	if r.skip > 0 {
		n := min(r.skip, len(data))
		if r.skip -= n; r.skip == 0 {
			c.reading.set(0)
		}
		return n, nil
	}
	if len(r.partial) == 0 {
		if len(data) >= prefixSize {
			headerEnd, end, err := sizes(data)
			if err != nil {
				return 0, err
			}
			if end <= len(data) {
				return end, c.dispatch(data[:end], headerEnd, nil)
			}
		}
		c.reading.set(c.server.now())
	}
	if len(r.partial) < prefixSize {
		n := min(prefixSize-len(r.partial), len(data))
		c.keep(data[:n], prefixSize)
		if len(r.partial) < prefixSize {
			return n, nil
		}
		// Its rest may be empty, so the prefix is looked at now.
		_, err := c.gather(nil)
		return n, err
	}
	return c.gather(data)
}

// gather adds to a partial frame that has its prefix, and serves it once it is whole.
func (c *Conn) gather(data []byte) (int, error) {
	r := &c.reader
	headerEnd, end, err := sizes(r.partial)
	if err != nil {
		return 0, err
	}
	goal := end
	if len(r.partial) < headerEnd {
		goal = headerEnd
	}
	n := min(goal-len(r.partial), len(data))
	switch kept := c.keep(data[:n], goal); {
	case !kept && len(r.partial) < headerEnd:
		return 0, errBusy
	case !kept:
		r.skip, n = end-len(r.partial), 0
		err = c.dispatch(r.partial, headerEnd, errBusy)
	case len(r.partial) == end:
		c.reading.set(0)
		// The frame is counted again as a request.
		frame := r.partial
		c.dropPartial()
		defer recycle(frame)
		return n, c.dispatch(frame, headerEnd, nil)
	default:
		return n, nil
	}
	c.dropPartial()
	return n, err
}

// keep appends to the partial frame, which will not outgrow goal, and returns false if there is no room.
func (c *Conn) keep(data []byte, goal int) bool {
	r := &c.reader
	if needed := len(r.partial) + len(data); needed > cap(r.partial) {
		size := max(min(2*needed, goal), smallFrame)
		if needed >= smallFrame && goal <= pooledFrame && c.known.Load() && c.server.canSpare(2*goal) {
			size = goal
		}
		if size <= pooledFrame {
			size = 1 << bits.Len(uint(size-1))
		}
		if size == smallFrame {
			c.server.used.Add(smallFrame)
		} else if !c.reservePartial(size - cap(r.partial)) {
			return false
		}
		outgrown := r.partial
		r.partial = append(newBuffer(size), outgrown...)
		recycle(outgrown)
	}
	r.partial = append(r.partial, data...)
	return true
}

func newBuffer(size int) []byte {
	if size > pooledFrame {
		return make([]byte, 0, size)
	}
	return rpc.GetBuffer(size)[:0:size]
}

func recycle(buffer []byte) {
	if cap(buffer) <= pooledFrame {
		rpc.PutBuffer(buffer)
	}
}

// reservePartial keeps strangers to a share of the memory. A signature covers the body, so their frames have
// to be read before they can be refused.
func (c *Conn) reservePartial(bytes int) bool {
	s := c.server
	if !c.known.Load() {
		c.reader.unsigned += int64(bytes)
		if s.unsigned.Add(int64(bytes)) > s.unsignedLimit() {
			return false // the frame is dropped, and its count with it
		}
	}
	return s.reserve(bytes)
}

func (c *Conn) dropPartial() {
	c.server.unsigned.Add(-c.reader.unsigned)
	c.reader.unsigned = 0
	c.server.used.Add(-int64(cap(c.reader.partial)))
	c.reader.partial = nil
}

// dispatch serves a frame, or answers it with refusal if that is set. It fails only if the frame is malformed.
func (c *Conn) dispatch(frame []byte, headerEnd int, refusal error) error {
	s, request := c.server, &c.reader.request
	defer c.reader.forget()
	if err := request.parse(frame, headerEnd); err != nil {
		return err
	}
	if request.IsResponse() {
		return nil // the server's own requests are one-way, which some clients overlook
	}
	route := s.routes[RequestCode(request.Code)]
	reply := Reply{
		conn: c, route: route, began: s.now(), opaque: request.Opaque, encoded: request.Encoding,
		oneWay: request.flag&flagOneWay != 0, fromGo: request.Language == Go,
		givesUpIfBusy: request.version < busyRetriedFrom && RequestCode(request.Code).isSend(),
	}
	if route == nil {
		reply.route = s.unsupported
	}
	if request.Language == Java {
		// It reads either encoding whichever it writes, and JSON costs it more.
		reply.encoded = Binary
	}
	c.encoding.Store(uint32(reply.encoded))
	if refusal == nil {
		refusal = c.admit(request, &reply, len(frame))
	}
	switch {
	case refusal != nil:
		reply.Fail(refusal)
	case route.Inline != nil:
		route.Inline(request, reply)
	default:
		request.Go(reply, route.Handle)
	}
	return nil
}

// admit returns why a request is not served, or counts it against the limits.
func (c *Conn) admit(request *Request, reply *Reply, size int) (err error) {
	s, route, code := c.server, reply.route, RequestCode(request.Code)
	if users := s.config.Users; users != nil {
		c.spoke.Store(true)
		if err = c.authenticate(request, users, size); err == nil {
			if c.known.Store(true); route != s.unsupported {
				c.audit(request, reply)
				err = route.Needs(request)
			}
		}
		if err != nil {
			s.warn(&s.refused, c, "refused a RocketMQ request", "request", code.String(), "error", err)
			return err
		}
	} else if route != s.unsupported {
		c.audit(request, reply)
	}
	// Only now, so that a stranger cannot keep a connection open.
	c.quiet.set(reply.began)
	if route == s.unsupported {
		s.warn(&s.unknown, c, "a RocketMQ request is not supported", "request", code.String(), "code", request.Code)
		return Errorf(NotSupported, "Perigee does not support %v (code %d) on this listener", code, request.Code)
	}
	return reply.Grow(size + inlineCost)
}

func (c *Conn) audit(request *Request, reply *Reply) {
	if audit := c.server.config.Audit; audit != nil {
		reply.audited = audit(request)
	}
}

// authenticate counts a large frame meanwhile, since a login that is slowed keeps it in memory.
func (c *Conn) authenticate(request *Request, users *auth.Users, size int) error {
	if s := c.server; size > ownReadSize {
		s.used.Add(int64(size))
		defer s.used.Add(-int64(size))
		if !c.known.Load() {
			s.unsigned.Add(int64(size))
			defer s.unsigned.Add(-int64(size))
		}
	}
	return request.authenticate(users)
}

func (c *Conn) handle(request *Request, reply Reply, handler Handler) {
	c.held.Add(1)
	request.reply = &reply
	c.server.workers.Go(func() {
		defer c.held.Add(-1)
		defer c.survive(&reply)
		response, err := handler(c.server.ctx, request)
		c.quiet.set(c.server.now())
		if err != nil {
			reply.Fail(err)
		} else {
			reply.Send(&response)
		}
	})
}

// survive is deferred, so that a panic costs one request or, without a reply, one connection.
func (c *Conn) survive(reply *Reply) {
	cause := recover()
	if cause == nil {
		return
	}
	c.server.config.Logger.Error("a handler panicked", "error", cause, "stack", string(debug.Stack()))
	if reply == nil {
		c.Close()
	} else {
		reply.Fail(fmt.Errorf("%v failed; see the server's log", reply.route.Code))
	}
}
