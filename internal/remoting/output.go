package remoting

import (
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
)

const (
	// writeSize is the most that is written at once, so that a stall is told from a long reply.
	writeSize = 256 << 10
	// maxUnsent bounds the replies that wait for one connection.
	maxUnsent = 4 * MaxFrame
	// smallBacklog is what a connection may have waiting, however short of memory the server is.
	smallBacklog = 32 << 10
	// usualHeader is room enough for the header of a reply, but for its remark and the text of its fields.
	usualHeader = 400
	// sharedBuffer is the size up to which the buffers that small frames share grow. A body of that size is not copied.
	sharedBuffer = 64 << 10
)

// output is frames, end to end, in buffers that go back to the pool once they are written.
type output [][]byte

// add appends a frame, and returns its size.
func (o *output) add(head outgoing, r *Response) int {
	// Only what the buffers hold is counted, so one that is mostly empty is not kept.
	adopt := r.Pooled && len(r.Body) >= max(sharedBuffer, cap(r.Body)/2)
	needed := usualHeader + len(r.Remark)
	for i := range r.Fields {
		needed += len(r.Fields[i].text)
	}
	if !adopt {
		needed += len(r.Body)
	}
	last := o.room(needed)
	before := len(*last)
	*last = head.appendHeader(*last, r.Remark, r.Fields, len(r.Body))
	size := len(*last) - before + len(r.Body)
	if adopt {
		*o = append(*o, r.Body)
	} else if *last = append(*last, r.Body...); r.Pooled {
		recycle(r.Body)
	}
	return size
}

// room returns the last buffer, which it adds if need be, with room for size more bytes.
func (o *output) room(size int) *[]byte {
	var last []byte
	if len(*o) > 0 {
		last = (*o)[len(*o)-1]
	}
	if cap(last)-len(last) < size {
		if size = max(size, min(2*len(last), sharedBuffer)); size > pooledFrame {
			*o = append(*o, make([]byte, 0, size))
		} else {
			*o = append(*o, rpc.GetBuffer(size))
		}
	}
	return &(*o)[len(*o)-1]
}

func (o output) size() (size int) {
	for _, buffer := range o {
		size += len(buffer)
	}
	return size
}

func (c *Conn) enqueue(head outgoing, response *Response) {
	s := c.server
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return
	}
	// Replies cannot be refused, so they may pass the limit. Far beyond it, whoever is behind has to go.
	limit := s.config.Limits.BytesInFlight
	if c.unsent > maxUnsent || c.unsent > writeSize && !c.known.Load() || c.unsent > smallBacklog && s.used.Load() > limit+limit/2 {
		c.mu.Unlock()
		c.drop("it does not read its replies")
		return
	}
	size := c.output.add(head, response)
	c.unsent += size
	s.used.Add(int64(size))
	c.mu.Unlock()
}

// Congested returns a Busy error if a large reply should not be made now, because the client is far behind with
// its replies or the server is out of room.
func (c *Conn) Congested() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.unsent > MaxFrame {
		return errcode.New(errcode.Busy, "the client has yet to read %d bytes of replies", c.unsent)
	}
	if c.server.used.Load() > c.server.config.Limits.BytesInFlight {
		return errBusy
	}
	return nil
}

// Share returns a size for a reply that may have any. It is a small part of the room that is left, so that replies
// shrink long before the connection is Congested.
func (c *Conn) Share() int {
	const least, ofConn, ofServer = 16 << 10, 16, 128
	c.mu.Lock()
	defer c.mu.Unlock()
	left := c.server.config.Limits.BytesInFlight - c.server.used.Load()
	return int(max(min(int64(MaxFrame-c.unsent)/ofConn, left/ofServer), least))
}

// Flush has the queued replies written.
func (c *Conn) Flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.flushing && len(c.output) > 0 {
		c.flushing = true
		c.server.workers.Go(c.write)
	}
}

// write runs for as long as there is output. What comes during one write leaves in the next.
func (c *Conn) write() {
	var taken output
	for {
		c.mu.Lock()
		taken, c.output = c.output, taken[:0]
		c.flushing = len(taken) > 0
		c.mu.Unlock()
		if len(taken) == 0 {
			return
		}
		c.writeInSteps(taken)
		for _, buffer := range taken {
			recycle(buffer)
		}
		size := taken.size()
		clear(taken)
		c.server.used.Add(-int64(size))
		c.mu.Lock()
		c.unsent -= size
		c.mu.Unlock()
	}
}

// writeInSteps gives up at an error. The reader finds out by itself, once it has served what the client sent before it left.
func (c *Conn) writeInSteps(buffers output) {
	defer c.writing.set(0)
	for done := 0; len(buffers) > 0; { // done is how much of the first has been written
		step := c.pieces[:0]
		for room := writeSize; room > 0 && len(buffers) > 0; {
			piece := buffers[0][done:min(done+room, len(buffers[0]))]
			step, room, done = append(step, piece), room-len(piece), done+len(piece)
			if done == len(buffers[0]) {
				buffers, done = buffers[1:], 0
			}
		}
		c.writing.set(c.server.now())
		err := c.writePieces(step)
		if clear(step); err != nil {
			return
		}
		c.pieces = step
	}
}
