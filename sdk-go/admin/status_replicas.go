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

// askGroups asks the listed replicas of each group, and the other members that those know of.
func (c *Client) askGroups(ctx context.Context, clusterID int32, listed map[string][]*wire.Replica) map[string][]report {
	groups := slices.Collect(maps.Keys(listed))
	all, _ := inParallel(groups, func(name string) ([]report, error) { return c.askGroup(ctx, clusterID, name, listed[name]), nil })
	reports := make(map[string][]report, len(groups))
	for i, name := range groups {
		reports[name] = all[i]
	}
	return reports
}

// report is a replica and what it said; status is nil if it did not answer.
type report struct {
	ReplicaStatus
	status *wire.BrokerStatus
	// misled says that another broker answered at its address.
	misled bool
}

// askGroup returns a report of each replica, by node.
func (c *Client) askGroup(ctx context.Context, clusterID int32, name string, registered []*wire.Replica) []report {
	ask := func(replicas []*wire.Replica, registered bool) []report {
		reports := c.askReplicas(ctx, name, replicas, registered)
		for i, r := range reports {
			if r.status != nil && r.status.ClusterID != 0 && r.status.ClusterID != clusterID {
				reports[i] = unanswered(replicas[i], registered)
				reports[i].misled = true
				reports[i].Err = errcode.New(errcode.Unreachable, "the advertised address of broker %q, %s, leads to a broker of another cluster", r.Node, r.Address)
			}
		}
		return reports
	}
	reports := ask(registered, true)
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
	reports = append(reports, ask(unlisted, false)...)
	slices.SortFunc(reports, func(a, b report) int { return cmp.Compare(a.Node, b.Node) })
	return reports
}

func unanswered(r *wire.Replica, registered bool) report {
	return report{ReplicaStatus: ReplicaStatus{
		Node: r.Node, Address: r.Address, PeerAddress: r.PeerAddress, Role: "unreachable", Registered: registered, Lag: -1, Silent: -1,
		DiskLasts: -1, ArchiveBytes: -1,
	}}
}

func (c *Client) askReplicas(ctx context.Context, group string, replicas []*wire.Replica, registered bool) []report {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	reports, _ := inParallel(replicas, func(r *wire.Replica) (report, error) {
		out := unanswered(r, registered)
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
			out.misled = true
			out.Err = errcode.New(errcode.Unreachable, "the advertised address of broker %q, %s, leads to broker %q of group %q", r.Node, r.Address, s.Node, s.Group)
		default:
			out.status, out.Role, out.Term, out.LastIndex, out.AppliedIndex = s, s.Role, s.Term, s.LastIndex, s.AppliedIndex
			out.LogBytes, out.DiskTotal, out.DiskFree, out.HeapBytes = s.LogBytes, s.DiskTotal, s.DiskFree, s.HeapBytes
			out.CacheHits, out.CacheMisses, out.Flush = s.CacheHits, s.CacheMisses, s.Flush
			out.Version, out.HighestFeatureVersion = s.Version, int(feature.Reported(s.HighestFeatureVersion))
			if s.DiskLastsMs != nil {
				out.DiskLasts = time.Duration(min(*s.DiskLastsMs, Forever.Milliseconds())) * time.Millisecond
			}
			if s.ArchiveBytes != nil {
				out.ArchiveBytes, out.MissingObjects = *s.ArchiveBytes, s.MissingObjects
			}
		}
		return out, nil
	})
	return reports
}

func leads(s *wire.BrokerStatus) bool { return s.Role == "leader" }

// bestInformed returns the status of the likeliest leader, or else of the replica with the longest log, or nil.
func bestInformed(reports []report) *wire.BrokerStatus {
	var best *wire.BrokerStatus
	for _, r := range reports {
		switch s := r.status; {
		case s == nil:
		case best == nil, leads(s) && (!leads(best) || outranks(s, best)), !leads(best) && s.LastIndex > best.LastIndex:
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
		r.NoMember = best != nil && leads(best) && !isMember(best, r.Node)
		if r.status != nil {
			answering++
			r.Removed = r.LastIndex > 0 && r.NoMember && !isMember(r.status, r.Node)
		}
		if r.Removed {
			r.Role = "removed"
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
		group.Refusal = errcode.New(errcode.NoBroker, "no broker is registered for broker group %q; start its brokers, or if it is lost for good, restore it or run `perigee cluster forget %[1]s`", name)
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
	// One that is recovering knows what the group waits for.
	recovering := func(r report) bool { return r.status != nil && r.Role == "recovering" }
	if i := slices.IndexFunc(reports, recovering); i >= 0 && best.Role != "recovering" {
		best = reports[i].status
	}
	words := best.Role
	if best.Refusal != nil {
		words = best.Refusal.Message
	}
	return errcode.New(errcode.NoMajority, "the group has no leader, and %d of its %d replicas answer (%s: %s)", answering, len(reports), best.Node, words)
}
