package registry

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/safeguard"
	"github.com/perigeemq/perigee/proto/wire"
)

// A NameServer stores nothing, so whoever calls first after a restart must not win by that. The brokers
// remember since when it has served them, and that decides between clusters. Within one, the catalog's records
// decide. Where nothing does, the newcomer is told of its rivals, and asks them itself whether they still run.

// served is the cluster that gets routes. Its zero value is none.
type served struct {
	name string
	id   int32
	// since is the earliest that any of its brokers has said, or else when the first was admitted.
	since int64
	// led is set once a leader of it has registered. Without one it may be a single stray directory.
	led bool
}

// admit makes room for a broker. Otherwise it returns an error, or a response that names the broker's rivals.
func (r *Registry) admit(name brokerName, b *broker, takesOver bool) (rivals *wire.HeartbeatResponse, err error) {
	if r.brokers[name] == nil && len(r.brokers) >= MaxBrokers {
		return nil, errcode.New(errcode.LimitReached, "this NameServer has %d brokers, which is its limit", MaxBrokers)
	}
	if err = r.admitCluster(name, b); err == nil {
		err = r.checkStray(name, b)
	}
	if err == nil && b.clusterID != 0 {
		err = cmp.Or(r.checkHolder(name, b), r.checkMark(name, b), checkSize(r.catalog.Group(name.group), b.info))
	}
	if err == nil && !safeguard.GroupIdentity.Off() {
		rivals, err = r.admitToGroup(name, b, takesOver)
	}
	switch {
	case err != nil:
		r.refuse(name, b, err.Error())
	case rivals != nil:
		r.refuse(name, b, fmt.Sprintf("the broker at %s holds its place; only one of them may run", rivals.Rivals[0]))
	default:
		delete(r.refused, b.instance)
		if b.clusterID != 0 {
			r.served.since = min(r.served.since, cmp.Or(b.since, r.served.since))
			r.served.led = r.served.led || b.info.Leader
		}
	}
	return rivals, err
}

// admitCluster refuses a broker of another cluster than the one that is served, or changes to its cluster.
func (r *Registry) admitCluster(name brokerName, b *broker) error {
	if b.info.Cluster == r.served.name && (b.clusterID == 0 || b.clusterID == r.served.id) {
		return nil
	}
	if old := r.brokers[name]; old != nil && old.info.Address == b.info.Address {
		delete(r.brokers, name) // whoever had this name and this address is gone
	}
	if r.running() && !r.outranksServed(b) {
		return errcode.New(errcode.WrongCluster,
			"this NameServer serves cluster %q (id %08x), and the broker is of cluster %q (id %08x). Both keep their data. "+
				"Check the broker's --nameserver, --cluster and --dir, and give each cluster its own NameServers",
			r.served.name, uint32(r.served.id), b.info.Cluster, uint32(b.clusterID))
	}
	if b.clusterID == 0 {
		return nil
	}
	if r.served.id != 0 {
		r.logger.Warn("serving another cluster from now on", "cluster", b.info.Cluster,
			"id", fmt.Sprintf("%08x", uint32(b.clusterID)), "former_id", fmt.Sprintf("%08x", uint32(r.served.id)))
	}
	r.served = served{name: b.info.Cluster, id: b.clusterID, since: cmp.Or(r.seniority(b), b.lastHeard.UnixMilli())}
	r.catalog = new(catalog.Catalog)
	clear(r.marks)
	clear(r.strays)
	for otherName, other := range r.brokers {
		if other.clusterID != 0 || other.info.Cluster != b.info.Cluster {
			r.evict(otherName)
		}
	}
	return nil
}

// running reports whether a broker of the served cluster is registered.
func (r *Registry) running() bool {
	for _, b := range r.brokers {
		if b.clusterID != 0 {
			return true
		}
	}
	return false
}

func (r *Registry) outranksServed(b *broker) bool {
	if b.clusterID == 0 || !b.info.Leader {
		return false
	}
	since := r.seniority(b)
	return !r.served.led || since != 0 && since < r.served.since
}

// seniority is since when this NameServer has served the cluster of a broker that it does not serve now, or zero.
func (r *Registry) seniority(b *broker) int64 {
	since := b.since
	for _, other := range r.refused {
		if other.clusterID == b.clusterID && other.since != 0 {
			since = min(cmp.Or(since, other.since), other.since)
		}
	}
	return since
}

// admitToGroup settles a broker's standing against those that are registered under its group's name.
func (r *Registry) admitToGroup(name brokerName, b *broker, takesOver bool) (*wire.HeartbeatResponse, error) {
	var rivals wire.HeartbeatResponse
	var beaten []brokerName
	for otherName, other := range r.brokers {
		if otherName.group != name.group || other.instance == b.instance {
			continue
		}
		own, theirs := b.info.Identity, other.info.Identity
		differ := b.clusterID != 0 && other.clusterID != 0 && catalog.Differ(own, theirs)
		switch {
		case !differ && otherName != name:
		case differ && (catalog.Restores(theirs, own) || catalog.Replaces(theirs, own)):
			return nil, catalog.ErrSuperseded(name.group, theirs, own)
		case takesOver, !contests(b.info, other), differ && (catalog.Replaces(own, theirs) || catalog.Restores(own, theirs) && b.since != 0):
			beaten = append(beaten, otherName)
		default:
			rivals.Rivals = append(rivals.Rivals, other.info.Address)
			rivals.Restored = rivals.Restored || differ && catalog.Restores(own, theirs)
		}
	}
	if len(rivals.Rivals) > 0 {
		slices.Sort(rivals.Rivals)
		return &rivals, nil
	}
	for _, otherName := range beaten {
		r.evict(otherName)
	}
	return nil, nil
}

// contests reports whether a broker can ask another whether it still runs, and needs to.
func contests(info *wire.BrokerInfo, other *broker) bool {
	return info.Address != other.info.Address && !released(info)
}

// evictSuperseded drops the brokers whose names the catalog has given to others. They hear why when they call again.
func (r *Registry) evictSuperseded() {
	for name, b := range r.brokers {
		if b.clusterID != 0 && r.checkHolder(name, b) != nil {
			r.evict(name)
		}
	}
}

func (r *Registry) evict(name brokerName) {
	delete(r.brokers, name)
	r.evictions++
}

// Evictions counts the brokers that were dropped for the sake of others. When it rises, those who watch their
// registration should look again.
func (r *Registry) Evictions() int { return r.evictions }
