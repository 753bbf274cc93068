// Package requests is both ends of request and reply. A Requester polls an inbox on a broker while it waits for
// replies, and a Replier sends them there. The requests themselves are ordinary messages.
package requests

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/replyto"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

const (
	defaultTimeout = 30 * time.Second
	// pollWait is also how long an inbox is polled after its last reply.
	pollWait = time.Second
)

// The errors that package perigee exports.
var (
	ErrNoReply = errors.New("the request was sent, and no reply came")
	ErrFailed  = errors.New("the responder failed")
)

// Requester is safe for concurrent use. It runs a goroutine for each inbox, only while replies are awaited there.
type Requester struct {
	cluster *cluster.Cluster
	secret  string
	life    context.Context
	end     context.CancelFunc
	pollers sync.WaitGroup

	mu      sync.Mutex
	inboxes map[*cluster.Group]*inbox
	// opening holds a token while a group's inbox is being opened, which serves those who wait for it too.
	opening map[*cluster.Group]chan struct{}
}

// inbox is one that is being polled. Requester.mu guards what changes.
type inbox struct {
	group     *cluster.Group
	clusterID int32
	name      string
	// failing is set while its broker group does not answer. New requests then prefer another.
	failing bool
	waiting map[string]*waiter // by request
}

type waiter struct {
	in             *inbox
	request, topic string
	// done is closed once reply or err is set.
	done  chan struct{}
	reply *wire.Reply
	err   error
}

// NewRequester returns one that has made no call yet.
func NewRequester(c *cluster.Cluster) *Requester {
	r := &Requester{
		cluster: c, secret: rand.Text(),
		inboxes: make(map[*cluster.Group]*inbox), opening: make(map[*cluster.Group]chan struct{}),
	}
	r.life, r.end = context.WithCancel(context.Background())
	return r
}

// Close fails the requests that wait, and returns once no goroutine is left.
func (r *Requester) Close() {
	r.mu.Lock()
	r.end()
	r.mu.Unlock()
	r.pollers.Wait()
}

// Request has send store m with the header of a request, and returns the first reply.
func (r *Requester) Request(ctx context.Context, m *message.Message, send func(context.Context, *message.Message) (message.Receipt, error)) (*message.Message, error) {
	if m == nil {
		return nil, message.ErrNil
	}
	timeout := defaultTimeout
	if deadline, ok := ctx.Deadline(); ok {
		timeout = min(time.Until(deadline), replyto.MaxTimeout)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	deadline, _ := ctx.Deadline()
	w := &waiter{request: rand.Text(), topic: m.Topic, done: make(chan struct{})}
	if err := r.enlist(ctx, w, m.Key); err != nil {
		return nil, err
	}
	defer r.dismiss(w)

	address := replyto.Address{
		ClusterID: w.in.clusterID, Group: w.in.group.Name, Inbox: w.in.name, Topic: w.topic, Request: w.request,
		Timeout: min(max(time.Until(deadline), 0)+time.Millisecond, replyto.MaxTimeout),
	}
	request := *m
	request.Headers = append(slices.Clip(m.Headers), batch.Header{Name: replyto.Header, Value: address.String()})
	_, err := send(ctx, &request)
	if err != nil && !errors.Is(err, errcode.OutcomeUnknown) {
		return nil, err
	}
	select {
	case <-w.done:
	case <-ctx.Done():
	}
	r.dismiss(w)
	switch {
	case w.reply != nil:
		return decode(w.reply)
	case err != nil:
		return nil, cluster.WithCause(err, ctx.Err())
	case w.err != nil:
		return nil, fmt.Errorf("%w: %w", ErrNoReply, w.err)
	}
	return nil, fmt.Errorf("%w: %w", ErrNoReply, ctx.Err())
}

func decode(reply *wire.Reply) (*message.Message, error) {
	if reply.Failure != nil {
		return nil, fmt.Errorf("%w: %s", ErrFailed, *reply.Failure)
	}
	source := message.Source{Topic: reply.Topic}
	decoded, err := source.Append(nil, &wire.StoredBatch{Data: reply.Message}, 0)
	if err != nil {
		return nil, err
	}
	if len(decoded) != 1 {
		return nil, errcode.New(errcode.MalformedBatch, "a reply has %d messages", len(decoded))
	}
	return &decoded[0].Message, nil
}

// enlist makes w wait at an inbox on one of the topic's broker groups that answers.
func (r *Requester) enlist(ctx context.Context, w *waiter, key string) error {
	var retry cluster.Retry
	for turn := -1; ; turn++ {
		if r.life.Err() != nil {
			return cluster.ErrClosed
		}
		route, err := r.cluster.Destination(ctx, w.topic)
		if err != nil || r.join(w, route) {
			return err
		}
		if turn < 0 {
			// The key's own group comes first, since the request needs that one anyway.
			if turn = chance.N(len(route.Groups)); key != "" {
				turn = slices.Index(route.Groups, route.Slots[routing.Slot(key, len(route.Slots))].Group)
			}
		}
		g := route.Groups[turn%len(route.Groups)]
		switch token := r.tokenOf(g); {
		case !acquire(ctx, token):
			err = ctx.Err()
		case r.join(w, route):
			<-token
		default:
			err = r.open(ctx, w, g, route.ClusterID)
			<-token
		}
		if err == nil || ctx.Err() == nil && !mayPass(err) {
			return err
		}
		var pause time.Duration
		if ctx.Err() == nil {
			pause = retry.Failed(err)
		}
		if ctx.Err() != nil || sleep.For(ctx, pause) != nil {
			if retry.Err() == nil {
				return ctx.Err()
			}
			// Only the poll's outcome may be unknown, so its error is not passed on as it is.
			return cluster.WithCause(errcode.New(unsentCode(retry.Err()), "the request was not sent: %v", retry.Err()), ctx.Err())
		}
	}
}

func (r *Requester) tokenOf(g *cluster.Group) chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.opening[g] == nil {
		r.opening[g] = make(chan struct{}, 1)
	}
	return r.opening[g]
}

func acquire(ctx context.Context, token chan<- struct{}) bool {
	select {
	case token <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func mayPass(err error) bool {
	return cluster.Passing(errcode.Of(err)) || errcode.Of(err) == errcode.OutcomeUnknown
}

func unsentCode(err error) errcode.Code {
	if code := errcode.Of(err); code != errcode.OutcomeUnknown {
		return code
	}
	return errcode.Unreachable
}

// join makes w wait at an inbox that is open and well, if the route has one.
func (r *Requester) join(w *waiter, route *cluster.Route) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, g := range route.Groups {
		if in := r.inboxes[g]; in != nil && !in.failing {
			w.in, in.waiting[w.request] = in, w
			return true
		}
	}
	return false
}

// open makes w wait at the inbox on a broker group, if that answers.
func (r *Requester) open(ctx context.Context, w *waiter, g *cluster.Group, clusterID int32) error {
	response, err := cluster.Try(ctx, g, cluster.Policy{}, r.cluster.Schedule.AwaitReplies, &wire.AwaitRepliesRequest{ClusterID: clusterID, Secret: r.secret})
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.life.Err() != nil {
		return cluster.ErrClosed
	}
	in := r.inboxes[g]
	if in == nil {
		in = &inbox{group: g, clusterID: clusterID, name: response.Inbox, waiting: make(map[string]*waiter)}
		r.inboxes[g] = in
		r.pollers.Go(func() { r.poll(in) })
	}
	w.in, in.waiting[w.request], in.failing = in, w, false
	return nil
}

// dismiss ends the wait of w, which nothing changes afterwards.
func (r *Requester) dismiss(w *waiter) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(w.in.waiting, w.request)
}

// poll hands out an inbox's replies, until a poll has brought none and nobody waits.
func (r *Requester) poll(in *inbox) {
	var retry cluster.Retry
	request := &wire.AwaitRepliesRequest{ClusterID: in.clusterID, Secret: r.secret, WaitMs: int32(pollWait.Milliseconds())}
	for {
		response, err := cluster.Try(r.life, in.group, cluster.Policy{Hold: pollWait}, r.cluster.Schedule.AwaitReplies, request)
		if r.life.Err() != nil {
			err = cluster.ErrClosed
		}
		var replies []*wire.Reply
		if err == nil {
			replies, request.Taken, retry = response.Replies, request.Taken[:0], cluster.Retry{}
		}
		for _, reply := range replies {
			request.Taken = append(request.Taken, reply.Request)
		}
		if !r.handOut(in, replies, err) {
			return
		}
		if err != nil {
			_ = sleep.For(r.life, retry.Failed(err))
		}
	}
}

// handOut gives the waiters what a poll has brought, and reports whether the inbox stays open.
func (r *Requester) handOut(in *inbox, replies []*wire.Reply, err error) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, reply := range replies {
		// The broker has checked the responder's right to the topic that the reply names.
		if w := in.waiting[reply.Request]; w != nil && w.topic == reply.Topic {
			w.reply = reply
			close(w.done)
			delete(in.waiting, w.request)
		}
	}
	if in.failing = err != nil; in.failing && !mayPass(err) {
		for _, w := range in.waiting {
			w.err = err
			close(w.done)
		}
		clear(in.waiting)
	}
	if len(replies) == 0 && len(in.waiting) == 0 {
		delete(r.inboxes, in.group)
		return false
	}
	return true
}
