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
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/sleep"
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
	// Groups are by name. They include those without a registered broker, except the retired ones that hold nothing.
	Groups []BrokerGroupStatus
	// CatalogFeatureVersion is the catalog's, as Finalize raises it.
	CatalogFeatureVersion int
	// NameServerStatuses has one for each of NameServers.
	NameServerStatuses []NameServerStatus
	// Retired names the broker groups that are retired, whether or not they run.
	Retired []string
	// Problems are by group and node.
	Problems []Problem
}

// Healthy reports whether the cluster is Writable, and has no Problems.
func (s ClusterStatus) Healthy() bool { return s.Writable() && len(s.Problems) == 0 }

// Writable reports whether every broker group takes writes that is not Dispensable.
func (s ClusterStatus) Writable() bool {
	return !slices.ContainsFunc(s.Groups, func(g BrokerGroupStatus) bool { return !g.Writable() && !g.Dispensable })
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
	// Retired groups get no new queues. One that has neither a queue nor the home role left is Dispensable: it
	// is no fault if its brokers are down.
	Retired, Dispensable bool
}

// Writable reports whether the group takes writes.
func (g BrokerGroupStatus) Writable() bool { return g.Refusal == nil }

// ReplicaStatus is the state of one broker.
type ReplicaStatus struct {
	Node        string
	Address     string
	PeerAddress string
	// Role is leader, follower, candidate, recovering, joining or removed; or unreachable, with Err set.
	Role string
	Err  error
	// Registered says that a NameServer lists it, and Voter that it counts towards the majority.
	Registered, Voter bool
	// Removed says that it has data, knows that it is no member any more, and still runs.
	Removed bool
	// NoMember says that the group has a leader, which does not count it: it was removed, or has yet to be added.
	// It holds none of the group's copies.
	NoMember bool

	// Lag is how many log entries it is behind the leader, and Silent how long the leader has not heard from
	// it. Both are negative if unknown.
	Lag    int64
	Silent time.Duration

	// The rest is the replica's own word, and zero if it is unreachable. Sizes are in bytes.
	Term, LastIndex, AppliedIndex int64
	LogBytes, DiskTotal, DiskFree int64
	HeapBytes                     int64
	CacheHits, CacheMisses        int64
	// Flush is sync if it now acknowledges from its disk, async if from its page cache, and empty if it does not say.
	Flush string
	// Version is that of its program, and is empty for the first release, which does not say.
	// HighestFeatureVersion is the latest that it understands.
	Version               string
	HighestFeatureVersion int
	// DiskLasts is how long its disk will last at the present growth, and zero if that is not filling. ArchiveBytes is
	// what the archive takes of it. Both are negative if unknown.
	DiskLasts    time.Duration
	ArchiveBytes int64
	// MissingObjects counts the objects of the archive that it should have and lacks.
	MissingObjects int64
}

// ClusterStatus asks the NameServers, and then every replica at once. Brokers that are down are no error.
// A user without the monitor right gets perigee.ErrForbidden.
//
// Servers contradict each other for a moment in every election, start and stop. So it watches a contradiction for
// 2 s before it calls that a Problem.
func (c *Client) ClusterStatus(ctx context.Context) (ClusterStatus, error) {
	status, found, err := c.look(ctx)
	if err != nil {
		return ClusterStatus{}, err
	}
	for _, pause := range secondLooks {
		if len(found.doubtful) == 0 || sleep.For(ctx, pause) != nil {
			break
		}
		later, again, err := c.look(ctx)
		if err != nil || ctx.Err() != nil {
			break
		}
		again.doubtful = slices.DeleteFunc(again.doubtful, func(p Problem) bool { return !slices.Contains(found.doubtful, p) })
		status, found = later, again
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		return ClusterStatus{}, ctx.Err()
	}
	status.Problems = found.sorted()
	return status, nil
}

// look asks every server once.
func (c *Client) look(ctx context.Context) (status ClusterStatus, found findings, err error) {
	survey, err := c.cluster.Survey(ctx, true)
	if errors.Is(err, errcode.NoBroker) {
		err = withOutsiders(err, c.describeNameServers(ctx, c.cluster.NameServers()))
	}
	if err != nil {
		return status, found, err
	}
	info := survey.Cluster
	status = ClusterStatus{
		Name: info.Name, Home: info.Home, CatalogVersion: info.CatalogVersion, NameServers: c.cluster.NameServers(), Topics: len(survey.Topics),
		CatalogFeatureVersion: int(feature.Reported(info.CatalogFeatureVersion)),
	}
	queues := make(map[string]int)
	for _, topic := range survey.Topics {
		for _, slot := range slices.Concat(topic.Layout.Slots, topic.Layout.Retired) {
			queues[slot.Group]++
		}
	}
	listed := map[string][]*wire.Replica{info.Home: nil}
	for group := range queues {
		listed[group] = nil
	}
	for _, record := range info.Records {
		if routing.CheckActive(record) == nil {
			listed[record.Name] = nil
		}
	}
	for _, g := range info.Groups {
		listed[g.Name] = g.Replicas
	}
	delete(listed, "")

	// A NameServer that hangs and a replica that hangs are waited for side by side.
	answers := make(chan []described, 1)
	go func() { answers <- c.describeNameServers(ctx, status.NameServers) }()
	reports := c.askGroups(ctx, info.ID, listed)
	nameServers := <-answers
	waiting := waitingBrokers(slices.DeleteFunc(slices.Clone(nameServers), func(ns described) bool { return ns.servesOtherThan(info.ID) }))
	more := make(map[string][]*wire.Replica)
	for group, brokers := range waiting {
		more[group] = withWaiting(listed[group], brokers)
	}
	maps.Copy(reports, c.askGroups(ctx, info.ID, more))

	found.ofNameServers(info, nameServers)
	for _, ns := range nameServers {
		status.NameServerStatuses = append(status.NameServerStatuses, ns.status())
	}
	for _, name := range slices.Sorted(maps.Keys(reports)) {
		g, record := summarize(name, reports[name]), routing.RecordOf(info, name)
		g.Queues = queues[name]
		switch {
		case routing.Forgotten(record) && g.Queues > 0:
			g.Refusal = errcode.New(errcode.NoBroker, "it is forgotten, and its topics have yet to move; `perigee cluster forget %s --yes` says what they wait for", name)
		case len(listed[name]) == 0 && len(waiting[name]) > 0:
			g.Refusal = cmp.Or[error](g.Refusal, errcode.New(errcode.NoBroker, "no NameServer gives a route to it"))
			g.Refusal = fmt.Errorf("%w; %s", g.Refusal, waiting[name][0].Reason)
		case len(reports[name]) == 0 && name == info.Home:
			g.Refusal = errcode.New(errcode.NoBroker, "no broker is registered for broker group %q, which is the home; start its brokers, or if it is lost for good, restore it", name)
			g.Retired = routing.Retired(record)
		case routing.Retired(record):
			g.Retired, g.Dispensable = true, g.Queues == 0 && name != info.Home
		}
		if g.Dispensable && bestInformed(reports[name]) == nil {
			continue // it is switched off, and the NameServers have yet to drop it
		}
		found.ofGroup(name, reports[name])
		status.Groups = append(status.Groups, g)
	}
	for _, record := range info.Records {
		if routing.Retired(record) {
			status.Retired = append(status.Retired, record.Name)
		}
	}
	return status, found, forbidden(status.Groups)
}

// forbidden returns the error with which the replicas refuse the user, or nil if any replica has answered. In that case
// their users files differ, and the status shows which replicas refuse.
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
