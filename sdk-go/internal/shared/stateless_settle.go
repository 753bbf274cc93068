package shared

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/consumer"
)

// Outcome says in a settlement what has come of its message.
type Outcome func(*wire.Settlement)

func Finished(s *wire.Settlement) { s.Outcome = wire.Outcome_Finished }

func GivenBack(s *wire.Settlement) { s.Outcome = wire.Outcome_GivenBack }

// Extended takes zero for the group's invisible time.
func Extended(invisible time.Duration) Outcome {
	return func(s *wire.Settlement) {
		if s.Outcome = wire.Outcome_Extended; invisible > 0 {
			s.DelayMs = new(invisible.Milliseconds())
		}
	}
}

func Failed(cause error) Outcome {
	v := verdictOf(cause)
	return func(s *wire.Settlement) { setFailure(s, v, v.Asked) }
}

var errStale = errcode.New(errcode.LeaseLost, "the lease on the message has ended, and the message goes to another receiver, or has gone")

// Settle settles the messages of some tokens, and returns the result for each.
func Settle(ctx context.Context, cl *cluster.Cluster, acks *Acknowledger, texts []string, outcome Outcome) []error {
	var (
		results = make([]error, len(texts))
		tokens  []Token
	)
	for i, text := range texts {
		var token Token
		if token, results[i] = ParseToken(text); results[i] == nil {
			tokens = append(tokens, token)
		}
	}
	settled := settleTokens(ctx, cl, acks, tokens, outcome)
	for i := range results {
		if results[i] == nil {
			results[i], settled = settled[0], settled[1:]
		}
	}
	return results
}

// giveBack is a courtesy, also when ctx has ended. If it fails, the messages return when their leases end.
func giveBack(ctx context.Context, cl *cluster.Cluster, tokens []Token) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), consumer.LastWord)
	defer cancel()
	settleTokens(ctx, cl, nil, tokens, GivenBack)
}

// parcel is the tokens of one consumer group on one broker group.
type parcel struct {
	host    host
	request wire.SettleRequest
	// indexes are those of its settlements among all tokens.
	indexes []int
}

// settleTokens needs acks only to finish messages.
func settleTokens(ctx context.Context, cl *cluster.Cluster, acks *Acknowledger, tokens []Token, outcome Outcome) []error {
	var (
		results = make([]error, len(tokens))
		finder  = hostFinder{cl, make(map[string]*lookUp)}
		parcels []*parcel
	)
	for i, t := range tokens {
		var h host
		if h, results[i] = finder.find(ctx, t); results[i] != nil {
			continue
		}
		at := slices.IndexFunc(parcels, func(p *parcel) bool { return p.host.group == h.group && p.request.Group.Group == t.Group })
		if at < 0 {
			at, parcels = len(parcels), append(parcels, &parcel{host: h})
			parcels[at].request.Group = &wire.GroupRef{ClusterID: t.ClusterID, Group: t.Group}
		}
		p, s := parcels[at], place{t.TopicID, t.Queue, t.Retry}.settlement(t.Offset, t.Lease, 0)
		outcome(s)
		p.request.Settlements, p.indexes = append(p.request.Settlements, s), append(p.indexes, i)
	}
	if len(parcels) == 1 {
		parcels[0].send(ctx, acks, results)
		return results
	}
	// Broker groups are called side by side, so that one which is down holds up no other.
	byHost := make(map[*cluster.Group][]*parcel)
	for _, p := range parcels {
		byHost[p.host.group] = append(byHost[p.host.group], p)
	}
	var calls sync.WaitGroup
	for _, first := range parcels {
		if same := byHost[first.host.group]; same[0] == first {
			calls.Go(func() {
				for _, p := range same {
					p.send(ctx, acks, results)
				}
			})
		}
	}
	calls.Wait()
	return results
}

// call returns the indexes of the settlements that came too late, in order.
func (p *parcel) call(ctx context.Context) (stale []int32, err error) {
	reply, err := cluster.Call(ctx, p.host.group, p.host.route.Cluster.Shared.Settle, &p.request)
	if err != nil {
		return nil, err
	}
	return reply.Stale, nil
}

func (p *parcel) send(ctx context.Context, acks *Acknowledger, results []error) {
	var stale []int32
	var err error
	if p.request.Settlements[0].Outcome == wire.Outcome_Finished {
		stale, err = acks.send(ctx, p)
	} else {
		stale, err = p.call(ctx)
	}
	if errors.Is(err, errcode.GroupNotFound) {
		err = errStale
	}
	for at, i := range p.indexes {
		if results[i] = err; err == nil {
			if _, late := slices.BinarySearch(stale, int32(at)); late {
				results[i] = errStale
			}
		}
	}
}

// hostFinder finds the broker groups of tokens. It asks the NameServers once for each topic at most.
type hostFinder struct {
	cluster *cluster.Cluster
	topics  map[string]*lookUp
}

type lookUp struct {
	routes []*cluster.Route
	err    error
	fresh  bool
}

func (f hostFinder) find(ctx context.Context, t Token) (host, error) {
	l := f.topics[t.Topic]
	if l == nil {
		l = new(lookUp)
		l.routes, l.err = routesOf(ctx, f.cluster, t.Topic, false)
		f.topics[t.Topic] = l
	}
	for l.err == nil {
		for _, route := range l.routes {
			if g := route.HostOf(t.Queue); g != nil && route.ClusterID == t.ClusterID && route.Topic.ID == t.TopicID {
				return host{route, g}, nil
			}
		}
		if l.fresh {
			return host{}, errStale
		}
		l.routes, l.err = routesOf(ctx, f.cluster, t.Topic, true)
		l.fresh = true
	}
	if errors.Is(l.err, errcode.TopicNotFound) {
		return host{}, errStale
	}
	return host{}, l.err
}
