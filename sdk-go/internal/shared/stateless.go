package shared

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/cloudwego/kitex/client/callopt"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/consumer"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

// This file receives without a membership. A call that waits is a probe, and only one that does not wait leases
// anything. So a caller that gives up leaves nothing leased, and the time at which a lease began is known.

const (
	// probeWait is how long a probe waits before the routes are looked at again.
	probeWait = 2 * time.Second
	// probeGrace is how long the other broker groups have to answer once one has messages.
	probeGrace = 20 * time.Millisecond
	// takeGrace is how long a call that leases may outlast its caller's context.
	takeGrace = time.Second
	// outagePatience is how long Receive tries while no broker group answers, if that is longer than its wait.
	outagePatience = 15 * time.Second
)

// Request is one stateless receive, checked and with defaults filled in. Config has one subscription.
type Request struct {
	Config
	Max, MaxBytes int
	Wait          time.Duration
}

// Delivery is perigee.Delivery.
type Delivery struct {
	message.Received
	Token string
	Until time.Time
}

// host is one broker group of a topic, on one of the clusters that have it.
type host struct {
	route *cluster.Route
	group *cluster.Group
}

// reception is one call of Receive.
type reception struct {
	Request
	cluster *cluster.Cluster
	topic   string
	// fresh is set when the routes are to be looked up again, and subscribed has the routes that were subscribed to.
	fresh      bool
	subscribed []*cluster.Route
	// again is set if the round has subscribed, and so says nothing yet.
	again bool

	got   []Delivery
	bytes int
	// answered is set if a broker group has served the round, and failure is one that is to be outwaited.
	answered bool
	failure  error
	// throttled is how long a quota has asked the next round to wait.
	throttled time.Duration
}

// routesOf returns where a topic has messages: on one cluster, or on two during a migration, the older first.
func routesOf(ctx context.Context, cl *cluster.Cluster, topic string, fresh bool) ([]*cluster.Route, error) {
	if route := cl.CachedDestination(topic); !fresh && route != nil && (route.Topic.Origin == nil || route.Topic.Origin.Finished) {
		return []*cluster.Route{route}, nil
	}
	route, err := cl.Present(ctx, topic)
	if err != nil {
		return nil, err
	}
	// The other end of a migration may be down, which must not hold up this one.
	routes := []*cluster.Route{route}
	if earlier, _ := route.Predecessor(ctx); earlier != nil {
		routes = slices.Insert(routes, 0, earlier)
	}
	if route.Topic.Successor != nil {
		if next, err := route.Next(ctx); err == nil {
			routes = append(routes, next)
		}
	}
	return routes, nil
}

// Receive leases messages. It returns none when the wait is over.
func Receive(ctx context.Context, cl *cluster.Cluster, request Request) ([]Delivery, error) {
	r := &reception{Request: request, cluster: cl, topic: request.Subscriptions[0].Topic}
	var retry cluster.Retry
	for began, wait := now(), time.Duration(0); ; {
		err := r.round(ctx, wait)
		switch spent := now() - began; {
		case ctx.Err() != nil:
			r.giveBack(ctx)
			return nil, cluster.WithCause(cmp.Or(retry.Err(), ctx.Err()), ctx.Err())
		case len(r.got) > 0:
			return r.got, nil
		case err != nil:
			return nil, err
		case r.again && spent < outagePatience:
			wait = 0
		case r.answered && spent >= r.Wait:
			cl.Invalidate() // the topic may have gained queues
			return nil, nil
		case !r.answered && r.failure != nil && spent >= max(r.Wait, outagePatience):
			return nil, cmp.Or(retry.Err(), r.failure)
		case r.answered:
			if wait == probeWait {
				cl.Invalidate()
			}
			pause := min(r.throttled, r.Wait-spent)
			_ = sleep.For(ctx, pause) // the next round sees the end of ctx
			wait, retry, r.throttled = min(r.Wait-spent-pause, probeWait), cluster.Retry{}, 0
		case r.failure != nil:
			wait = 0
			_ = sleep.For(ctx, retry.Failed(r.failure)) // the next round sees the end of ctx
		}
	}
}

// round waits until some broker groups have messages, and takes them.
func (r *reception) round(ctx context.Context, wait time.Duration) error {
	routes, err := routesOf(ctx, r.cluster, r.topic, r.fresh)
	if err != nil {
		return err
	}
	var hosts []host
	for _, route := range routes {
		for _, g := range route.Hosts() {
			hosts = slices.Insert(hosts, chance.N(len(hosts)+1), host{route, g})
		}
	}
	r.answered, r.failure, r.fresh, r.again = false, nil, false, false
	if wait > 0 || len(hosts) > 1 {
		if hosts, err = r.probe(ctx, routes, hosts, wait); err != nil {
			return err
		}
	}
	for _, h := range hosts {
		if len(r.got) == r.Max || r.bytes >= r.MaxBytes || ctx.Err() != nil {
			break
		}
		if err := r.note(ctx, routes, h, r.take(ctx, h)); err != nil {
			return err
		}
	}
	if wait > 0 && len(hosts) > 0 && len(r.got) == 0 {
		_ = sleep.For(ctx, chance.N(probeGrace)) // another receiver was quicker; the caller sees the end of ctx
	}
	return nil
}

// note takes in the outcome of a call, and returns it if it will not pass.
func (r *reception) note(ctx context.Context, routes []*cluster.Route, h host, err error) error {
	if errors.Is(err, errcode.GroupNotFound) && !slices.Contains(r.subscribed, h.route) {
		if err = r.subscribe(ctx, routes, h.route); err == nil {
			r.again = true
			return nil
		}
	}
	switch {
	case err == nil:
		r.answered = true
	case errcode.RetryAfter(err) > 0: // a quota slows a receiver, and does not fail it
		r.answered, r.throttled = true, errcode.RetryAfter(err)
	case errors.Is(err, errcode.GroupNotFound) && r.again:
	case errors.Is(err, errcode.GroupNotFound): // that broker group was down when the others were subscribed to
		r.failure, r.subscribed = err, nil
	case consumer.Passing(err):
		r.failure, r.fresh = err, r.fresh || errors.Is(err, errcode.TopicNotFound)
	default:
		return err
	}
	return nil
}

func (r *reception) request(h host) *wire.ReceiveRequest {
	return &wire.ReceiveRequest{
		Member: &wire.MemberRef{ClusterID: h.route.ClusterID, Group: r.Group},
		Topics: []*wire.ReceiveTopic{{TopicID: h.route.Topic.ID, Filter: r.Subscriptions[0].Filter}},
	}
}

// probe returns those of hosts that have messages.
func (r *reception) probe(ctx context.Context, routes []*cluster.Route, hosts []host, wait time.Duration) (supplied []host, err error) {
	type answer struct {
		reply *wire.ReceiveResponse
		err   error
	}
	probing, cancel := context.WithCancel(ctx)
	defer cancel()
	answers, answered := make([]answer, len(hosts)), make(chan int, len(hosts))
	for i, h := range hosts {
		go func() {
			request := r.request(h)
			request.WaitMs = int32((wait + time.Millisecond - 1).Milliseconds())
			answers[i].reply, answers[i].err = cluster.Try(probing, h.group, cluster.Policy{Hold: wait}, h.route.Cluster.Shared.Receive, request)
			if answers[i].err != nil && probing.Err() != nil {
				answers[i] = answer{}
			}
			answered <- i
		}()
	}
	for range hosts {
		switch a := answers[<-answered]; {
		case a.reply == nil || !a.reply.Available:
		case wait > 0:
			cancel()
		default:
			defer time.AfterFunc(probeGrace, cancel).Stop()
		}
	}
	pause := false
	for i, a := range answers {
		if a == (answer{}) {
			continue
		}
		if a.reply != nil {
			a.err = r.readNews(ctx, hosts[i], a.reply)
			pause = pause || a.err != nil
		}
		if a.reply != nil && a.reply.Available {
			supplied = append(supplied, hosts[i])
		} else if err := r.note(ctx, routes, hosts[i], a.err); err != nil {
			return nil, err
		}
	}
	if pause && len(supplied) == 0 {
		_ = sleep.For(ctx, min(wait, failurePause)) // the caller sees the end of ctx
	}
	return supplied, nil
}

// readNews reports the gaps of a reply, and returns its first failure.
func (r *reception) readNews(ctx context.Context, h host, reply *wire.ReceiveResponse) error {
	r.announceGaps(ctx, h, reply.Gaps)
	if len(reply.Failures) > 0 {
		return unreadable(r.topic, reply.Failures[0].Queue, errcode.From(reply.Failures[0].Failure))
	}
	return nil
}

// take leases what a broker group has now.
func (r *reception) take(ctx context.Context, h host) error {
	taking, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		_ = sleep.For(taking, takeGrace)
		cancel()
	})()
	request, stub := r.request(h), h.route.Cluster.Shared
	request.MaxMessages, request.MaxBytes = int32(r.Max-len(r.got)), int32(r.MaxBytes-r.bytes)
	request.InvisibleMs, request.Request = int32(r.Invisible.Milliseconds()), chance.ID()
	began := time.Now()
	reply, err := cluster.Try(taking, h.group, cluster.Policy{}, stub.Receive, request)
	switch {
	case err == nil && r.Ordered && !reply.Ordered && len(reply.Deliveries) > 0:
		err = errcode.New(errcode.GroupConflict, "group %q does not keep its keys in order; stop its workers and run `perigee group set %s --ordered`", r.Group, names.Quote(r.Group))
	case err == nil:
		had := len(r.got)
		// The broker counts from the start of the millisecond in which it made the leases.
		if err = r.decode(ctx, h, reply, began.Add(time.Duration(reply.InvisibleMs-1)*time.Millisecond)); err == nil {
			return r.readNews(ctx, h, reply)
		}
		r.got = r.got[:had]
	case !errcode.Of(err).Uncertain():
		return err
	}
	// If this fails too, the messages return when their leases end.
	abandoning, stop := context.WithTimeout(context.WithoutCancel(ctx), consumer.LastWord)
	defer stop()
	_, _ = cluster.Call(abandoning, h.group, stub.Settle, &wire.SettleRequest{
		Group: &wire.GroupRef{ClusterID: h.route.ClusterID, Group: r.Group}, Abandoned: []int64{request.Request},
	})
	return err
}

// decode adds the messages of a reply to r.got. It gives back those beyond MaxBytes, which a broker counts as stored.
func (r *reception) decode(ctx context.Context, h host, reply *wire.ReceiveResponse, until time.Time) error {
	lots, err := verify(reply)
	var surplus []Token
	for _, l := range lots {
		l.source = consumer.SourceOf(r.topic, h.route.ClusterID, h.group, l.queue, l.retry)
		for _, cl := range l.claims {
			token := Token{r.Group, r.topic, tokenNumbers{h.route.ClusterID, l.queue, l.topicID, cl.offset, cl.token, l.retry}}
			if r.bytes >= r.MaxBytes {
				surplus = append(surplus, token)
				continue
			}
			_, m, _, err := l.pop()
			if err != nil {
				return err
			}
			r.got, r.bytes = append(r.got, Delivery{*m, token.String(), until}), r.bytes+len(m.Body)
		}
	}
	giveBack(ctx, r.cluster, surplus)
	return err
}

func (r *reception) giveBack(ctx context.Context) {
	tokens := make([]Token, len(r.got))
	for i, d := range r.got {
		tokens[i], _ = ParseToken(d.Token) // it was made here
	}
	giveBack(ctx, r.cluster, tokens)
}

// subscribe has the group read the topic of route, which is one of routes.
func (r *reception) subscribe(ctx context.Context, routes []*cluster.Route, route *cluster.Route) error {
	config := r.Config.Config
	if route != routes[0] && !slices.Contains(r.subscribed, routes[0]) {
		// The group has read the cluster that the topic comes from, so it is to have all that was sent since.
		config.Subscriptions = slices.Clone(config.Subscriptions)
		config.Subscriptions[0].From = position.Position{}
	}
	err := consumer.NewFollower(route.Cluster, config, subscriber{Cluster: route.Cluster}).Subscribe(ctx, route)
	if err == nil {
		r.subscribed = append(r.subscribed, route)
	}
	return err
}

// subscriber is the consumer.Sharer of a follower that only subscribes, and so is asked for nothing but Join.
type subscriber struct {
	consumer.Sharer
	*cluster.Cluster
}

func (s subscriber) Join(ctx context.Context, join *wire.JoinGroupRequest, options ...callopt.Option) (*wire.JoinGroupResponse, error) {
	nobody := &wire.JoinGroupRequest{
		Member: &wire.MemberRef{ClusterID: join.Member.ClusterID, Group: join.Member.Group}, Ordered: join.Ordered, Topics: join.Topics,
	}
	return s.Shared.JoinShared(ctx, &wire.JoinSharedRequest{Join: nobody}, options...)
}
