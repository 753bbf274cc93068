package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
)

// statusTimeout is how long a replica has to say how it is.
const statusTimeout = 2 * time.Second

// ClusterStatus is the state of a cluster at one moment.
type ClusterStatus struct {
	Name string
	// Home is the broker group that decides changes to topics.
	Home           string
	CatalogVersion int64
	NameServers    []string
	Topics         int
	// Groups are by name. They include those that hold queues, or are home, and have no registered broker.
	Groups []BrokerGroupStatus
	// CatalogFeatureVersion is the catalog's, as Finalize raises it.
	CatalogFeatureVersion int
	// NameServerStatuses has one for each of NameServers.
	NameServerStatuses []NameServerStatus
}

// Writable reports whether every broker group takes writes.
func (s ClusterStatus) Writable() bool {
	return !slices.ContainsFunc(s.Groups, func(g BrokerGroupStatus) bool { return !g.Writable() })
}

// BrokerGroupStatus is the state of one broker group.
type BrokerGroupStatus struct {
	Name string
	// Leader is the leading node; empty if there is none.
	Leader string
	Term   int64
	// Queues counts the queues of all topics that it holds.
	Queues int
	// Refusal is why it takes no writes; nil if it does.
	Refusal error
	// Replicas are by node: the registered brokers, and the members that those know of.
	Replicas []ReplicaStatus
	// FeatureVersion is zero if no replica answers.
	FeatureVersion int
}

// Writable reports whether the group takes writes.
func (g BrokerGroupStatus) Writable() bool { return g.Refusal == nil }

// ReplicaStatus is the state of one broker.
type ReplicaStatus struct {
	Node        string
	Address     string
	PeerAddress string
	// Role is leader, follower, candidate, recovering or joining; or unreachable, with Err set.
	Role string
	Err  error
	// Registered says that a NameServer lists it, and Voter that it counts towards the majority.
	Registered, Voter bool

	// Lag is how many log entries it is behind the leader, and Silent how long the leader has not heard from
	// it. Both are negative if unknown.
	Lag    int64
	Silent time.Duration

	// The rest is the replica's own word, and zero if it is unreachable. Sizes are in bytes.
	Term, LastIndex, AppliedIndex int64
	LogBytes, DiskTotal, DiskFree int64
	HeapBytes                     int64
	CacheHits, CacheMisses        int64
	// Version is that of its program, and is empty for the first release, which does not say.
	// HighestFeatureVersion is the latest that it understands.
	Version               string
	HighestFeatureVersion int
}

// ClusterStatus asks the NameServers, and then every replica at once. Brokers that are down are no error.
// A user without the monitor right gets perigee.ErrForbidden.
func (c *Client) ClusterStatus(ctx context.Context) (ClusterStatus, error) {
	survey, err := c.cluster.Survey(ctx, true)
	if err != nil {
		return ClusterStatus{}, err
	}
	info := survey.Cluster
	registered := map[string][]*wire.Replica{info.Home: nil}
	queues := make(map[string]int)
	for _, topic := range survey.Topics {
		t := topicFrom(topic)
		for _, q := range slices.Concat(t.Queues, t.Retired) {
			queues[q.Group]++
			registered[q.Group] = nil
		}
	}
	for _, g := range info.Groups {
		registered[g.Name] = g.Replicas
	}
	delete(registered, "")
	nameServers, described := c.cluster.NameServers(), make(chan []NameServerStatus, 1)
	go func() { described <- c.nameServerStatuses(ctx, nameServers) }()
	groups, _ := inParallel(slices.Sorted(maps.Keys(registered)), func(name string) (BrokerGroupStatus, error) {
		status := c.groupStatus(ctx, name, registered[name])
		status.Queues = queues[name]
		return status, nil
	})
	statuses := <-described
	if errors.Is(ctx.Err(), context.Canceled) {
		return ClusterStatus{}, ctx.Err()
	}
	if err := forbidden(groups); err != nil {
		return ClusterStatus{}, err
	}
	return ClusterStatus{
		Name: info.Name, Home: info.Home, CatalogVersion: info.CatalogVersion,
		NameServers: nameServers, Topics: len(survey.Topics), Groups: groups,
		CatalogFeatureVersion: int(feature.Reported(info.CatalogFeatureVersion)), NameServerStatuses: statuses,
	}, nil
}

// forbidden returns the replicas' refusal of the user, unless one of them answered. Then it is their users
// files that differ, and the status shows where.
func forbidden(groups []BrokerGroupStatus) (refusal error) {
	for _, g := range groups {
		for _, r := range g.Replicas {
			if r.Err == nil {
				return nil
			}
			if errors.Is(r.Err, errcode.Forbidden) {
				refusal = r.Err
			}
		}
	}
	return refusal
}

// report is a replica and what it said; status is nil if it did not answer.
type report struct {
	ReplicaStatus
	status *wire.BrokerStatus
}

func (c *Client) groupStatus(ctx context.Context, name string, registered []*wire.Replica) BrokerGroupStatus {
	reports := c.askReplicas(ctx, name, registered, true)
	// The leader knows the members best, and failing that whoever has the latest log.
	var members []*wire.MemberStatus
	if best := bestInformed(reports); best != nil {
		members = best.Members
	}
	var unlisted []*wire.Replica
	for _, m := range members {
		if !slices.ContainsFunc(registered, func(r *wire.Replica) bool { return r.Node == m.Node }) {
			unlisted = append(unlisted, &wire.Replica{Node: m.Node, Address: m.Address, PeerAddress: m.PeerAddress})
		}
	}
	reports = append(reports, c.askReplicas(ctx, name, unlisted, false)...)
	slices.SortFunc(reports, func(a, b report) int { return cmp.Compare(a.Node, b.Node) })
	return summarize(name, reports)
}

func (c *Client) askReplicas(ctx context.Context, group string, replicas []*wire.Replica, registered bool) []report {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	reports, _ := inParallel(replicas, func(r *wire.Replica) (report, error) {
		out := report{ReplicaStatus: ReplicaStatus{
			Node: r.Node, Address: r.Address, PeerAddress: r.PeerAddress, Role: "unreachable", Registered: registered, Lag: -1, Silent: -1,
		}}
		if r.Address == "" {
			out.Err = errcode.New(errcode.NoBroker, "broker %q is not registered", r.Node)
			return out, nil
		}
		s, err := rpc.Call(ctx, r.Address, c.cluster.Broker.Status, &wire.Empty{})
		switch {
		case errors.Is(err, errcode.Forbidden):
			out.Err = err
		case err != nil:
			out.Err = errcode.New(errcode.Unreachable, "the advertised address of broker %q is unreachable (%v)", r.Node, err)
		case s.Group != group || s.Node != r.Node:
			out.Err = errcode.New(errcode.Unreachable, "the advertised address of broker %q, %s, leads to broker %q of group %q", r.Node, r.Address, s.Node, s.Group)
		default:
			out.status, out.Role, out.Term, out.LastIndex, out.AppliedIndex = s, s.Role, s.Term, s.LastIndex, s.AppliedIndex
			out.LogBytes, out.DiskTotal, out.DiskFree, out.HeapBytes = s.LogBytes, s.DiskTotal, s.DiskFree, s.HeapBytes
			out.CacheHits, out.CacheMisses = s.CacheHits, s.CacheMisses
			out.Version, out.HighestFeatureVersion = s.Version, int(feature.Reported(s.HighestFeatureVersion))
		}
		return out, nil
	})
	return reports
}

func leads(s *wire.BrokerStatus) bool { return s.Role == "leader" }

// bestInformed returns the status of the latest leader, or else of the replica with the longest log, or nil.
func bestInformed(reports []report) *wire.BrokerStatus {
	var best *wire.BrokerStatus
	for _, r := range reports {
		switch s := r.status; {
		case s == nil:
		case best == nil, leads(s) && (!leads(best) || s.Term > best.Term), !leads(best) && s.LastIndex > best.LastIndex:
			best = s
		}
	}
	return best
}

func summarize(name string, reports []report) BrokerGroupStatus {
	group := BrokerGroupStatus{Name: name, FeatureVersion: featureOf(reports)}
	best := bestInformed(reports)
	var members []*wire.MemberStatus
	if best != nil {
		members = best.Members
	}
	answering := 0
	for _, r := range reports {
		if r.status != nil {
			answering++
		}
		for _, m := range members {
			if m.Node != r.Node {
				continue
			}
			if r.Voter = m.Voter; leads(best) {
				r.Lag, r.Silent = m.LagEntries, time.Duration(m.SilentMs)*time.Millisecond
			}
			if leads(best) && m.Node == best.Node {
				r.Lag, r.Silent = 0, 0
			}
		}
		group.Term = max(group.Term, r.Term)
		group.Replicas = append(group.Replicas, r.ReplicaStatus)
	}
	switch {
	case len(reports) == 0:
		group.Refusal = errcode.New(errcode.NoBroker, "no broker is registered for broker group %q; start its brokers", name)
	case best == nil:
		group.Refusal = fmt.Errorf("no broker of the group answers: %w", reports[0].Err)
	case leads(best):
		if group.Leader = best.Node; best.Refusal != nil {
			group.Refusal = errcode.From(best.Refusal)
		}
	default:
		group.Refusal = leaderless(best, reports, answering)
	}
	return group
}

// leaderless explains a group in which no replica that answers leads.
func leaderless(best *wire.BrokerStatus, reports []report, answering int) error {
	if i := slices.IndexFunc(reports, func(r report) bool { return r.Node == best.Leader && r.Err != nil }); i >= 0 {
		return fmt.Errorf("the leader does not answer: %w", reports[i].Err)
	}
	words := best.Role
	if best.Refusal != nil {
		words = best.Refusal.Message
	}
	return errcode.New(errcode.NoMajority, "the group has no leader, and %d of its %d replicas answer (%s: %s)", answering, len(reports), best.Node, words)
}
