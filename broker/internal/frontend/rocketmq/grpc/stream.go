package grpc

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

// gRPC's own statuses. Whatever a method has to say is in its reply.
const (
	statusOK            = "0"
	statusExhausted     = "8"
	statusUnimplemented = "12"
)

// endless is the patience of a read that may wait for ever.
const endless time.Duration = 0

var errAborted = errors.New("the client has cancelled the call, or its connection has closed")

// stream is the bytes of one call. Its connection's lock guards all that changes.
type stream struct {
	metadata
	conn *conn
	id   uint32
	// ctx ends when the call is aborted, and shortly before its deadline, so that the client hears why it failed.
	ctx    context.Context
	cancel context.CancelFunc

	// data has come and is not read yet. ended says that no more follows.
	data     []byte
	ended    bool
	readable sync.Cond
	inflow   inflow
	// outflow is what the client has added to its connection's streamOutflow, less what was sent.
	outflow                    int64
	started, answered, aborted bool
}

// inflow is the part of a window that the client has used. What has been read is given back in large pieces.
type inflow struct{ unread, read int }

func newStream(c *conn, id uint32, m metadata) *stream {
	st := &stream{metadata: m, conn: c, id: id}
	st.readable.L = &c.mu
	if timeout, ok := parseTimeout(m.timeout); ok {
		st.ctx, st.cancel = context.WithTimeout(context.Background(), timeout-min(timeout/10, time.Second))
	} else {
		st.ctx, st.cancel = context.WithCancel(context.Background())
	}
	return st
}

// claim reports whether the call is yet to be started, which is then up to the caller. Like take, abort and the two
// credits, it needs the lock.
func (st *stream) claim() bool {
	if st.started {
		return false
	}
	st.started = true
	st.conn.server.early.Add(-1)
	return true
}

func (st *stream) take(data []byte, end bool) {
	st.data, st.ended = append(st.data, data...), end
	st.readable.Signal()
}

// abort's caller wakes those who write.
func (st *stream) abort() {
	st.aborted = true
	st.credit(len(st.data))
	st.data = nil
	st.cancel()
	st.readable.Signal()
}

func (st *stream) credit(bytes int) {
	st.conn.credit(0, &st.conn.inflow, bytes)
	if !st.ended && !st.aborted {
		st.conn.credit(st.id, &st.inflow, bytes)
	}
}

func (c *conn) credit(id uint32, flow *inflow, bytes int) {
	if flow.unread, flow.read = flow.unread-bytes, flow.read+bytes; flow.read >= window/4 {
		_ = c.framer.WriteWindowUpdate(id, uint32(flow.read))
		flow.read = 0
		c.flush()
	}
}

// read returns the next size bytes, or io.EOF if the client has ended its side before them.
func (st *stream) read(size int, patience time.Duration) (got []byte, err error) {
	c := st.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	var late *bool
	for len(got) < size {
		switch n := min(size-len(got), len(st.data)); {
		case st.aborted:
			return nil, errAborted
		case n > 0:
			if n == size {
				got = st.data[:n:n]
			} else {
				got = append(slices.Grow(got, size-len(got)), st.data[:n]...)
			}
			if st.data = st.data[n:]; len(st.data) == 0 {
				st.data = nil
			}
			st.credit(n)
		case st.ended && len(got) == 0:
			return nil, io.EOF
		case st.ended:
			return nil, io.ErrUnexpectedEOF
		case late == nil && patience != endless:
			var timer *time.Timer
			late, timer = alarm(&st.readable, patience)
			defer timer.Stop()
		case late != nil && *late:
			return nil, os.ErrDeadlineExceeded
		default:
			st.readable.Wait()
		}
	}
	return got, nil
}

// alarm sets a flag after a while, under the lock of a condition, and wakes those who wait for that.
func alarm(condition *sync.Cond, after time.Duration) (*bool, *time.Timer) {
	late := new(bool)
	return late, time.AfterFunc(after, func() {
		condition.L.Lock()
		defer condition.L.Unlock()
		*late = true
		condition.Broadcast()
	})
}

var replyHeaders = []hpack.HeaderField{{Name: ":status", Value: "200"}, {Name: "content-type", Value: "application/grpc"}}

// write gives p to the writer, as the client's windows allow. Without flush, its end may wait for finish.
func (st *stream) write(p []byte, flush bool) error {
	c := st.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	var late *bool
	for len(p) > 0 {
		switch n := min(int64(min(len(p), frameSize)), c.outflow, c.streamOutflow+st.outflow); {
		case st.aborted:
			return errAborted
		case n > 0 && c.frames.Len() < writeBuffer:
			if !st.answered {
				c.writeHeaders(st.id, false, replyHeaders...)
			}
			_ = c.framer.WriteData(st.id, false, p[:n])
			p, st.answered, st.outflow, c.outflow = p[n:], true, st.outflow-n, c.outflow-n
		case late == nil:
			var timer *time.Timer
			late, timer = alarm(&c.writable, writePatience)
			defer timer.Stop()
		case *late:
			st.abort()
			c.writeReset(st.id, http2.ErrCodeCancel)
			return os.ErrDeadlineExceeded
		default:
			c.flush()
			c.writable.Wait()
		}
	}
	if flush {
		c.flush()
	}
	return nil
}

// finish ends the call. A client that is still sending is told to stop.
func (st *stream) finish(status, message string) {
	c := st.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if !st.aborted {
		fields := make([]hpack.HeaderField, 0, 4)
		if !st.answered {
			fields = append(fields, replyHeaders...)
		}
		if fields = append(fields, hpack.HeaderField{Name: "grpc-status", Value: status}); message != "" {
			fields = append(fields, hpack.HeaderField{Name: "grpc-message", Value: message})
		}
		if c.writeHeaders(st.id, true, fields...); !st.ended {
			c.writeReset(st.id, http2.ErrCodeNo)
		}
	}
	st.abort()
	delete(c.streams, st.id)
	c.flush()
}
