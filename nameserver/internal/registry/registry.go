// Package registry is what a NameServer knows: the brokers of one cluster, and its topic catalog.
//
// It has no clock, socket or lock. Callers pass the time in, and call one method at a time.
package registry

import (
	"errors"
	"log/slog"
	"time"

	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
)

// Registry holds the registered brokers and the newest catalog that any of them has reported.
type Registry struct {
	logger  *slog.Logger
	brokers map[brokerName]*broker
	// departed holds the runs that unregistered, so that a heartbeat which their farewell overtook cannot
	// bring them back. It has at most MaxBrokers entries.
	departed map[brokerName]departure
	catalog  *catalog.Catalog
}

type brokerName struct{ group, node string }

type broker struct {
	instance int64
	// replaced is the run whose registration this one took over, or zero.
	replaced int64
	revision int64
	info     *wire.BrokerInfo
	// clusterID is zero until the broker has a catalog.
	clusterID int32
	lastHeard time.Time
}

type departure struct {
	instance int64
	at       time.Time
}

// New returns an empty registry.
func New(logger *slog.Logger) *Registry {
	return &Registry{
		logger:   logger,
		brokers:  make(map[brokerName]*broker),
		departed: make(map[brokerName]departure),
		catalog:  new(catalog.Catalog),
	}
}

// Heartbeat registers a broker or renews its registration. The registry keeps parts of req.
func (r *Registry) Heartbeat(req *wire.HeartbeatRequest, now time.Time) (*wire.HeartbeatResponse, error) {
	if err := checkHeartbeat(req); err != nil {
		return nil, err
	}
	name := brokerName{req.Group, req.Node}
	next, err := r.successor(name, req)
	if err != nil {
		return nil, err
	}
	if next == nil {
		return &wire.HeartbeatResponse{}, nil
	}
	if err := r.admit(name, next); err != nil {
		return nil, err
	}
	if err := r.absorb(next, req.Catalog); err != nil {
		return nil, err
	}
	if old := r.brokers[name]; old == nil || old.instance != next.instance {
		r.logger.Info("a broker registered", "group", name.group, "node", name.node, "address", next.info.Address)
	}
	next.lastHeard = now
	r.brokers[name] = next
	return r.response(next), nil
}

// successor returns the broker's entry as req leaves it, or nil if req builds on what the registry lacks.
func (r *Registry) successor(name brokerName, req *wire.HeartbeatRequest) (*broker, error) {
	if r.departed[name].instance == req.Instance {
		return nil, errcode.New(errcode.Stopping, "this run of broker %s/%s has unregistered", name.group, name.node)
	}
	next := broker{instance: req.Instance}
	switch old := r.brokers[name]; {
	case old == nil:
	case old.instance == req.Instance:
		next = *old
	case old.replaced == req.Instance:
		// Otherwise two live brokers with one name would push each other out without end.
		return nil, errcode.New(errcode.InvalidArgument, "the broker at %s has since registered as %s/%s; give each broker its own group and node",
			old.info.Address, name.group, name.node)
	default:
		next.replaced = old.instance
	}
	if next.info == nil || req.Revision > next.revision {
		if req.Info == nil {
			return nil, nil
		}
		next.revision, next.info, next.clusterID = req.Revision, req.Info, req.Info.ClusterID
	}
	if req.Catalog != nil {
		if next.clusterID != 0 && next.clusterID != req.Catalog.ClusterID {
			return nil, errcode.New(errcode.InvalidArgument, "the broker is of cluster %08x and its catalog of %08x",
				uint32(next.clusterID), uint32(req.Catalog.ClusterID))
		}
		next.clusterID = req.Catalog.ClusterID
	}
	return &next, nil
}

// admit refuses a broker that there is no room for, or whose cluster is not that of the others.
func (r *Registry) admit(name brokerName, b *broker) error {
	old := r.brokers[name]
	if old == nil && len(r.brokers) >= MaxBrokers {
		return errcode.New(errcode.LimitReached, "this NameServer has %d brokers, which is its limit", MaxBrokers)
	}
	if old != nil && old.info.Cluster == b.info.Cluster && old.clusterID == b.clusterID {
		return nil
	}
	for otherName, other := range r.brokers {
		sameID := b.clusterID == 0 || other.clusterID == 0 || b.clusterID == other.clusterID
		if otherName == name || (other.info.Cluster == b.info.Cluster && sameID) {
			continue
		}
		// Whoever had this name and this address is gone. Dropping it lets a re-founded cluster in as soon
		// as each of its brokers has called, and not only when the old ones expire.
		if old != nil && old.info.Address == b.info.Address {
			delete(r.brokers, name)
		}
		return errcode.New(errcode.WrongCluster,
			"this NameServer serves cluster %q (id %08x), and the broker is of cluster %q (id %08x); give each cluster its own NameServers",
			other.info.Cluster, uint32(other.clusterID), b.info.Cluster, uint32(b.clusterID))
	}
	return nil
}

// absorb advances the catalog by the delta, if any, of a broker that has been admitted.
func (r *Registry) absorb(b *broker, delta *wire.CatalogDelta) error {
	if b.clusterID != 0 && r.catalog.ClusterID() != 0 && b.clusterID != r.catalog.ClusterID() {
		r.logger.Warn("the brokers are of a new cluster; forgetting the old one's topics", "cluster", b.info.Cluster)
		r.catalog = new(catalog.Catalog)
	}
	if delta == nil {
		return nil
	}
	// After a gap, the version in the response tells the broker where to start.
	if _, err := r.catalog.Apply(delta); !errors.Is(err, catalog.ErrGap) {
		return err
	}
	return nil
}

func (r *Registry) response(b *broker) *wire.HeartbeatResponse {
	response := &wire.HeartbeatResponse{Registered: true, HighestFeatureVersion: int32(feature.Highest)}
	if b.clusterID == r.catalog.ClusterID() {
		response.CatalogVersion = r.catalog.Version()
	}
	return response
}

// Registration says whether a run of a broker is registered. It is not a sign of life.
func (r *Registry) Registration(ref *wire.BrokerRef) *wire.HeartbeatResponse {
	if b := r.brokers[brokerName{ref.Group, ref.Node}]; b != nil && b.instance == ref.Instance {
		return r.response(b)
	}
	return &wire.HeartbeatResponse{}
}

// Unregister drops a run of a broker for good. It leaves a later run of the same broker alone.
func (r *Registry) Unregister(ref *wire.BrokerRef, now time.Time) error {
	if err := checkBroker(ref.Group, ref.Node, ref.Instance); err != nil {
		return err
	}
	name := brokerName{ref.Group, ref.Node}
	if _, known := r.departed[name]; known || len(r.departed) < MaxBrokers {
		r.departed[name] = departure{ref.Instance, now}
	}
	if b := r.brokers[name]; b != nil && b.instance == ref.Instance {
		delete(r.brokers, name)
		r.logger.Info("a broker unregistered", "group", name.group, "node", name.node)
	}
	return nil
}

// Expire drops the brokers that were last heard at cutoff or before.
func (r *Registry) Expire(cutoff time.Time) {
	for name, b := range r.brokers {
		if !b.lastHeard.After(cutoff) {
			delete(r.brokers, name)
			r.logger.Warn("dropped a silent broker", "group", name.group, "node", name.node, "last_heard", b.lastHeard)
		}
	}
	for name, d := range r.departed {
		if !d.at.After(cutoff) {
			delete(r.departed, name)
		}
	}
}
