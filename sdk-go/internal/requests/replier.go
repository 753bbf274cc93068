package requests

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/replyto"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

const (
	// replyPatience is how long a reply is tried again, unless its request's whole timeout is shorter.
	replyPatience = 15 * time.Second
	// clockMemory is how long a broker group's time is reckoned from one reading.
	clockMemory = 10 * time.Second
)

// Replier answers requests. It is safe for concurrent use, and runs no goroutine.
type Replier struct {
	cluster *cluster.Cluster

	mu     sync.Mutex
	clocks map[*cluster.Group]reading
}

// reading is a broker group's time, which is zero if it did not answer, and when that was learned.
type reading struct{ theirs, at time.Time }

// NewReplier returns one that has made no call yet.
func NewReplier(c *cluster.Cluster) *Replier {
	return &Replier{cluster: c, clocks: make(map[*cluster.Group]reading)}
}

// Reply sends m to where a request says.
func (r *Replier) Reply(ctx context.Context, replyTo string, m *message.Message) error {
	if m == nil {
		m = new(message.Message)
	}
	var encoded batch.Message
	size, err := message.Prepare(&encoded, m, batch.HighestMaxBody) // the broker has its own max_body
	if err != nil {
		return err
	}
	const batchOverhead = 32
	var b batch.Builder
	b.Reset(make([]byte, 0, size+batchOverhead), time.Now().UnixMilli())
	b.Add(&encoded)
	return r.send(ctx, replyTo, &wire.Reply{Message: b.Finish(batch.None)})
}

// Fail tells a requester why there is no reply.
func (r *Replier) Fail(ctx context.Context, replyTo string, cause error) error {
	if cause == nil {
		return errcode.New(errcode.InvalidArgument, "the error to reply with is nil")
	}
	text := cause.Error()
	return r.send(ctx, replyTo, &wire.Reply{Failure: new(strings.ToValidUTF8(text[:min(len(text), replyto.MaxFailure)], ""))})
}

func (r *Replier) send(ctx context.Context, replyTo string, reply *wire.Reply) error {
	to, err := replyto.Parse(replyTo)
	if err != nil {
		return err
	}
	g, err := r.groupOf(ctx, to)
	if err != nil {
		return err
	}
	reply.Request, reply.Topic = to.Request, to.Topic
	return r.call(ctx, g, to, min(to.Timeout+time.Millisecond, replyPatience), reply)
}

// call sends a reply, and notes the broker group's time. With a nil reply it only asks for the time.
func (r *Replier) call(ctx context.Context, g *cluster.Group, to replyto.Address, patience time.Duration, reply *wire.Reply) error {
	request := &wire.SendReplyRequest{ClusterID: to.ClusterID, Inbox: to.Inbox, Reply: reply}
	response, err := cluster.CallWith(ctx, g, cluster.Policy{Patience: patience}, r.cluster.Schedule.SendReply, request)
	if err == nil {
		r.mu.Lock()
		r.clocks[g] = reading{time.UnixMilli(response.Time), time.Now()}
		r.mu.Unlock()
	}
	return err
}

// groupOf finds an address's broker group, at either end of a migration. Since anyone who may send can write an
// address, only a group that the NameServers know is called.
func (r *Replier) groupOf(ctx context.Context, to replyto.Address) (*cluster.Group, error) {
	meant := func(c *cluster.Cluster) bool { return c.KnownID() == to.ClusterID }
	if !slices.ContainsFunc(r.cluster.Relatives(), meant) {
		route, err := r.cluster.Present(ctx, to.Topic)
		if err == nil && route.Topic.Successor != nil {
			_, err = route.Next(ctx)
		} else if err == nil {
			_, err = route.Predecessor(ctx)
		}
		if err != nil {
			return nil, err
		}
	}
	all := r.cluster.Relatives()
	i := slices.IndexFunc(all, meant)
	if i < 0 {
		return nil, errcode.New(errcode.WrongCluster, "the request wants its reply on another cluster")
	}
	c := all[i]
	// A group of the route is known even while it is not registered, as during its restart.
	if route := c.Cached(to.Topic); route != nil {
		if i := slices.IndexFunc(route.Groups, func(g *cluster.Group) bool { return g.Name == to.Group }); i >= 0 {
			return route.Groups[i], nil
		}
	}
	registered := func(info *wire.Cluster) bool {
		return slices.ContainsFunc(info.Groups, func(g *wire.BrokerGroup) bool { return g.Name == to.Group })
	}
	if info, err := c.Info(ctx); err != nil || !registered(info) {
		survey, err := c.Survey(ctx, false)
		if err != nil {
			return nil, err
		}
		if !registered(survey.Cluster) {
			return nil, errcode.New(errcode.NoBroker, "the request wants its reply on broker group %s, which is not registered", to.Group)
		}
	}
	return c.Group(to.Group), nil
}

// timeLeft returns how long a request's sender still waits. It goes by the brokers' time where it can, so that a
// responder whose clock is wrong passes over no request.
func (r *Replier) timeLeft(ctx context.Context, to replyto.Address, storedAt time.Time) time.Duration {
	now := time.Now()
	if g, err := r.groupOf(ctx, to); err == nil {
		last := r.lastReading(g)
		if time.Since(last.at) > clockMemory {
			if r.call(ctx, g, to, time.Second, nil) != nil {
				r.mu.Lock()
				r.clocks[g] = reading{at: time.Now()}
				r.mu.Unlock()
			}
			last = r.lastReading(g)
		}
		if now = time.Now(); !last.theirs.IsZero() {
			now = last.theirs.Add(time.Since(last.at))
		}
	}
	return min(storedAt.Add(to.Timeout).Sub(now), to.Timeout)
}

func (r *Replier) lastReading(g *cluster.Group) reading {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.clocks[g]
}

// Respond is a handler that answers a request with what answer returns. perigee.Client.Responder has the rules.
func (r *Replier) Respond(ctx context.Context, m *message.Received, answer func(context.Context, *message.Received) (*message.Message, error)) error {
	var to replyto.Address
	if m.ReplyTo != "" {
		to, _ = replyto.Parse(m.ReplyTo)
	}
	if to.Inbox == "" {
		_, err := answer(ctx, m)
		return err
	}
	left := r.timeLeft(ctx, to, m.StoredAt)
	if left <= 0 {
		r.cluster.Logger.Debug("passing over a request whose sender waits no longer", "topic", m.Topic, "id", m.ID)
		return nil
	}
	limited, cancel := context.WithTimeout(ctx, left)
	defer cancel()
	reply, err := answer(limited, m)
	if err == nil {
		if err = r.Reply(ctx, m.ReplyTo, reply); !errors.Is(err, errcode.TooLarge) && !errors.Is(err, errcode.InvalidArgument) {
			return err
		}
	}
	if ctx.Err() != nil {
		return err
	}
	// This policy would always retry, so the verdict shows only whether the handler used GiveUp or RetryAfter.
	switch v := (handling.Policy{MaxRetries: 1, Delays: []time.Duration{0}}).Judge(1, err); {
	case v.Dead:
		_ = r.Fail(ctx, m.ReplyTo, err) // the dead letter matters more
		return err
	case v.Asked:
		return err
	case limited.Err() != nil:
		return nil
	}
	return r.Fail(ctx, m.ReplyTo, err)
}
