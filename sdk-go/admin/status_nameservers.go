package admin

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
)

// NameServerStatus is what one NameServer says of itself.
type NameServerStatus struct {
	Address string
	// Version is that of its program. It is empty if it does not say, as the first release does not.
	Version string
	// HighestFeatureVersion is the latest that it understands; zero with Err.
	HighestFeatureVersion int
	Err                   error
}

// described is a NameServer and what it said.
type described struct {
	address string
	info    *wire.NameServerInfo
	err     error
}

func (d described) status() NameServerStatus {
	if d.err != nil {
		return NameServerStatus{Address: d.address, Err: d.err}
	}
	return NameServerStatus{Address: d.address, Version: d.info.Version, HighestFeatureVersion: int(feature.Reported(d.info.HighestFeatureVersion))}
}

func (d described) servesOtherThan(clusterID int32) bool {
	return d.err == nil && d.info.Cluster != nil && d.info.Cluster.Running && d.info.Cluster.ID != 0 && d.info.Cluster.ID != clusterID
}

func (c *Client) describeNameServers(ctx context.Context, addresses []string) []described {
	ctx, cancel := context.WithTimeout(ctx, statusTimeout)
	defer cancel()
	all, _ := inParallel(addresses, func(address string) (described, error) {
		info, err := c.cluster.DescribeNameServer(ctx, address)
		return described{address, info, err}, nil
	})
	return all
}

// withOutsiders explains why the NameServers give no routes although some brokers run. If none runs, it returns err.
func withOutsiders(err error, nameServers []described) error {
	const named = 5
	for _, ns := range nameServers {
		if ns.err != nil || len(ns.info.Outsiders) == 0 {
			continue
		}
		var brokers []string
		for _, o := range ns.info.Outsiders[:min(len(ns.info.Outsiders), named)] {
			brokers = append(brokers, fmt.Sprintf("%s/%s at %s", o.Group, o.Node, o.Address))
		}
		return errcode.New(errcode.NoBroker, "no broker serves yet, though %d run (%s): %s", len(ns.info.Outsiders), strings.Join(brokers, ", "), ns.info.Outsiders[0].Reason)
	}
	return err
}

// waitingBrokers returns, by group, the brokers that NameServers know of and do not yet give routes to.
func waitingBrokers(described []described) map[string][]*wire.Outsider {
	waiting := make(map[string][]*wire.Outsider)
	for _, ns := range described {
		if ns.err != nil {
			continue
		}
		for _, o := range ns.info.Outsiders {
			if !o.Refused {
				waiting[o.Group] = append(waiting[o.Group], o)
			}
		}
	}
	return waiting
}

// withWaiting returns a group's listed replicas, and those that wait under other names.
func withWaiting(listed []*wire.Replica, waiting []*wire.Outsider) []*wire.Replica {
	all := slices.Clip(listed)
	for _, o := range waiting {
		if !slices.ContainsFunc(all, func(r *wire.Replica) bool { return r.Node == o.Node }) {
			all = append(all, &wire.Replica{Node: o.Node, Address: o.Address})
		}
	}
	return all
}
