package rpc

import (
	"context"
	"net"

	"github.com/perigeemq/perigee/proto/errcode"
)

// served is what the server keeps for one call. Only the call's goroutine touches it.
type served struct {
	link   *link
	seq    int32
	method *method
	permit Permit
	proven bool   // see budget
	answer string // set if it is a challenge, which is all that it is

	frame []byte
	reply *gathered
	code  errcode.Code
	after []func()

	held     []holding
	reserved int            // for the reply
	busy     *errcode.Error // set once the budget has refused it
	large    bool           // it has asked the budget for something
}

type servedKey struct{}

func servedCall(ctx context.Context) *served {
	call, _ := ctx.Value(servedKey{}).(*served)
	return call
}

// AfterReply runs fn once the reply to the call of ctx is written or has failed. Large binary fields are
// written by reference, so this is when their buffers come free: nothing reads them afterwards, even if the
// write failed. Outside a call it does nothing.
func AfterReply(ctx context.Context, fn func()) {
	if call := servedCall(ctx); call != nil {
		call.after = append(call.after, fn)
	}
}

// Recycle promises that nothing refers to the request's binary fields once the reply is written, so that
// their memory can take another request.
func Recycle(ctx context.Context) {
	if call := servedCall(ctx); call != nil && call.frame != nil {
		frame := call.frame
		call.frame = nil
		AfterReply(ctx, func() { PutBuffer(frame) })
	}
}

// Reserve makes sure that the call of ctx has room in Limits.BytesInFlight for a reply of size bytes, until
// that is written. A handler calls it before it builds a large reply, and not before a long wait. It may
// itself wait a second, and then fails with Busy. Outside a call it does nothing.
//
// A large reply that was not reserved is dropped if there is no room, and its caller gets OutcomeUnknown.
func Reserve(ctx context.Context, size int) error {
	call := servedCall(ctx)
	if call == nil || size <= max(call.reserved, smallFrame) {
		return nil
	}
	if !call.hold(size-call.reserved, call.link.server.budget.replies, true) {
		return call.busy
	}
	call.reserved = size
	return nil
}

// StandAside moves what the call of ctx holds of Limits.BytesInFlight to the share for polls, so that the call
// is in no other's way. A handler calls it before it waits for news. It fails with Busy if that share is full.
// Outside a call it does nothing.
func StandAside(ctx context.Context) error {
	call := servedCall(ctx)
	if call == nil {
		return nil
	}
	s := call.link.server
	for i, h := range call.held {
		if h.from == s.budget.polls {
			continue
		}
		moved, ok := s.budget.polls.try(h.n)
		if !ok {
			s.counts.busy.Add(1)
			return errcode.New(errcode.Busy, "the server is at its limit of %d bytes of waiting polls; try again shortly", s.budget.polls.size)
		}
		h.release()
		call.held[i] = moved
		call.link.watch.holds(nil)
	}
	return nil
}

// holdReply finds room for what was not reserved of a reply. It does not wait, since the reply exists already.
func (c *served) holdReply(size int) bool {
	return size <= c.reserved+smallFrame || c.hold(size-c.reserved, c.link.server.budget.replies, false)
}

// hold takes size bytes of the budget until the call is finished: from its method's own share if they are
// there, and otherwise from common, or from the newcomers' share if the connection is not yet proven.
func (c *served) hold(size int, common *share, wait bool) bool {
	if c.busy != nil {
		return false
	}
	s := c.link.server
	if !c.proven {
		common = s.budget.newcomers
	}
	c.large = true
	n := int64(1) << bufferShift(size) // what a buffer of that size takes
	h, ok := c.method.own.try(n)
	if !ok {
		patience := s.timeouts.room
		if !wait {
			patience = 0
		}
		h, ok = common.take(s.stopping, n, patience)
	}
	if !ok {
		s.counts.busy.Add(1)
		c.busy = errcode.New(errcode.Busy, "the server is at its limit of %d bytes in flight; try again shortly", s.config.Limits.BytesInFlight)
		return false
	}
	c.held = append(c.held, h)
	c.link.watch.holds(common)
	return true
}

// finish runs when the reply is written or has failed.
func (c *served) finish() {
	for _, fn := range c.after {
		fn()
	}
	if c.reply != nil {
		PutBuffer(c.reply.scratch)
	}
	for _, h := range c.held {
		h.release()
	}
	if c.held != nil {
		c.link.watch.holds(nil)
	}
	c.frame, c.reply, c.after, c.held = nil, nil, nil, nil // a handler may have kept its context
}

// Peer returns the address of the caller of ctx's call. Outside a call it is nil.
func Peer(ctx context.Context) net.Addr {
	if call := servedCall(ctx); call != nil {
		return call.link.socket.RemoteAddr()
	}
	return nil
}
