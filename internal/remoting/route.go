package remoting

import (
	"bytes"
	"cmp"
	"context"
	"time"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
)

// Route says how one request code is served. It has either Handle or Inline.
type Route struct {
	Code RequestCode
	// Needs refuses a caller who lacks the rights. It must be set, and must not block. It is not asked while
	// authentication is off.
	Needs Check
	// Handle runs on a goroutine of its own, so it may wait, as a long poll does, and may keep the request.
	// Its context ends when the server closes. One that waits for the client's sake should also watch
	// Conn.Context: a write must not, since clients close without waiting for one-way requests.
	Handle Handler
	// Inline runs on the connection's reader, and so in the order of the requests. Nothing more is read from
	// the connection meanwhile, so it may wait for a processor, and otherwise only to slow the client. The request is valid only
	// during the call. It, or whoever it hands the Reply to, answers exactly once.
	Inline func(*Request, Reply)
	// GoIgnoresStatus is for a write to which the Go client takes any reply as a success. That client is sent
	// no reply to a failure, so its call times out; the reason is logged.
	GoIgnoresStatus bool
}

// Request is a request from a caller who has the rights to it.
type Request struct {
	Frame
	Conn *Conn
	// User is nil, and may do everything, while authentication is off.
	User *auth.User

	secret []byte
	reply  *Reply // set for a Handle
}

// Grow is Reply.Grow for a Handle.
func (r *Request) Grow(size int) error { return r.reply.Grow(size) }

// GrowForJSON is Reply.Grow for a Handle that is about to decode the body. An element of a list takes two bytes of
// JSON and many more of memory, even if it is of the wrong type.
func (r *Request) GrowForJSON() error {
	const perElement = 192 // twice the largest, since a list is copied as it grows
	return r.reply.Grow(len(r.Body) + perElement*(bytes.Count(r.Body, []byte{','})+bytes.Count(r.Body, []byte{'['})))
}

// Credentials returns those that the request was signed with, for passing it on in its user's name. Both are
// empty while authentication is off.
func (r *Request) Credentials() (user, secret string) { return r.User.Name(), string(r.secret) }

// Handler is the Handle of a Route.
type Handler = func(context.Context, *Request) (Response, error)

// Go lets an Inline handler leave a request to one that may wait. That gets a copy, and answers.
func (r *Request) Go(reply Reply, handler Handler) {
	c := r.Conn
	err := reply.Grow(handleCost)
	if err == nil && c.held.Load() >= MaxHeld {
		err = errcode.New(errcode.Busy, "the connection has %d requests waiting, which is the limit", MaxHeld)
	}
	if err != nil {
		reply.Fail(err)
		return
	}
	c.handle(&Request{Frame: r.clone(), Conn: c, User: r.User, secret: r.secret}, reply, handler)
}

// MostHeld returns how many small requests can wait in a Handle, and leave most of the limits' bytes to others.
func MostHeld(limits rpc.Limits) int {
	return int(BytesInFlight(limits) / 3 / (handleCost + 4*inlineCost))
}

// BytesInFlight returns that of the limits, or its default.
func BytesInFlight(limits rpc.Limits) int64 {
	return cmp.Or(limits.BytesInFlight, defaultBytesInFlight)
}

// Check returns why a request's user may not make it, or nil.
type Check func(*Request) error

// AnyUser is for a request whose handler checks the rights, or whose reply any user may have.
func AnyUser(*Request) error { return nil }

// OnTopic requires a right to the topic that a field names. For the retries or dead letters of a consumer
// group it requires the right to consume as that group, or else to administer it.
func OnTopic(right auth.Right, field string) Check {
	return func(r *Request) error {
		topic := r.Text(field)
		group, ok := GroupOfTopic(topic)
		switch {
		case !ok:
			return r.User.Topic(right, topic)
		case right == auth.Send:
			return r.User.Group(auth.Consume, group)
		}
		return r.User.Group(right, group)
	}
}

// OnGroup requires a right to the group that a field names.
func OnGroup(right auth.Right, field string) Check {
	return func(r *Request) error { return r.User.Group(right, r.Text(field)) }
}

// OnCluster requires a right to the whole cluster.
func OnCluster(right auth.Right) Check {
	return func(r *Request) error { return r.User.Cluster(right) }
}

// All requires every one of checks.
func All(checks ...Check) Check {
	return func(r *Request) error {
		for _, check := range checks {
			if err := check(r); err != nil {
				return err
			}
		}
		return nil
	}
}

// route is a Route in a server's table.
type route struct {
	Route
	method string // for metrics
}

// Reply is the duty to answer one request. Until it is done, the request counts against the server's limits.
// Any goroutine may answer.
type Reply struct {
	conn    *Conn
	route   *route
	began   time.Duration // on the server's clock
	cost    int64
	opaque  int32
	oneWay  bool
	fromGo  bool
	encoded Encoding
	// notBefore is set by Delay, heldWhile by Hold, and audited by Config.Audit.
	notBefore time.Duration
	heldWhile context.Context
	audited   func(error)
	// givesUpIfBusy is for a send whose client would not try again after SystemBusy.
	givesUpIfBusy bool
}

// Conn returns the connection that the request came on.
func (r *Reply) Conn() *Conn { return r.conn }

// Grow counts more bytes against the server's limit until the request is answered, or returns an error if
// they do not fit.
func (r *Reply) Grow(size int) error {
	if !r.conn.server.reserve(size) {
		return errBusy
	}
	r.cost += int64(size)
	return nil
}

// Send answers. It does not block, and keeps nothing of the response but a Pooled body.
func (r *Reply) Send(response *Response) {
	r.Queue(response)
	r.conn.Flush()
}

// Queue is Send for one of many replies, which leave together at the connection's next Flush.
func (r *Reply) Queue(response *Response) {
	r.write(response)
	if r.audited != nil && response.Status != Success {
		refusal := Errorf(response.Status, "%s", response.Remark)
		r.audited(errcode.Wrap(codeOf(refusal), refusal))
		r.audited = nil
	}
	r.conn.server.finish(r, nil)
}

// Fail answers with the StatusOf err.
func (r *Reply) Fail(err error) {
	s := r.conn.server
	if r.oneWay || r.fromGo && r.route.GoIgnoresStatus {
		s.warn(&s.unheard, r.conn, "a RocketMQ request failed, and its client cannot be told", "request", r.route.Code.String(), "error", err)
	} else {
		r.heldWhile = nil
		status := StatusOf(err)
		if status == SystemBusy && r.givesUpIfBusy {
			status = ServiceNotAvailable
		}
		if isMalformed(err) {
			s.warn(&s.malformed, r.conn, "cannot parse a RocketMQ request", "request", r.route.Code.String(), "error", err)
		}
		r.write(&Response{Status: status, Remark: err.Error()})
		r.conn.Flush()
	}
	s.finish(r, err)
}

func (r *Reply) write(response *Response) {
	if !r.oneWay {
		head := outgoing{encoding: r.encoded, code: int32(response.Status), opaque: r.opaque, flag: flagResponse}
		if r.notBefore == 0 && r.heldWhile == nil || !r.conn.enqueueLater(r.heldWhile, r.notBefore, head, response) {
			r.conn.enqueue(head, response)
		}
	}
}
