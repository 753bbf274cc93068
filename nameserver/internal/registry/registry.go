// Package registry is what a NameServer knows: the brokers of one cluster, and its topic catalog.
//
// It has no clock, socket or lock. Callers pass the time in, and call one method at a time.
package registry

import (
	"cmp"
	"errors"
	"log/slog"
	"maps"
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
	// refused holds, by run, the brokers that were last turned away. It has at most MaxBrokers entries.
	refused map[int64]*refusal
	served  served
	catalog *catalog.Catalog
	// marks says how far each broker's log has come. It has at most MaxBrokers entries.
	marks map[brokerName]mark
	// strays holds the addresses of the brokers that founded a second group of a name. It has at most MaxBrokers entries.
	strays    map[brokerName]string
	evictions int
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
	// since is when this NameServer, in this run or an earlier one, first served it. Zero is never.
	since     int64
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
		refused:  make(map[int64]*refusal),
		catalog:  new(catalog.Catalog),
		marks:    make(map[brokerName]mark),
		strays:   make(map[brokerName]string),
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
	next.lastHeard = now
	if req.Info != nil || next.clusterID != r.brokers[name].clusterID {
		if rivals, err := r.admit(name, next, req.TakesOver); rivals != nil || err != nil {
			return rivals, err
		}
	}
	if err := r.absorb(req.Catalog); err != nil {
		return nil, err
	}
	if old := r.brokers[name]; old == nil || old.instance != next.instance {
		r.logger.Info("a broker registered", "group", name.group, "node", name.node, "address", next.info.Address)
		r.noteStart(name, next, req.Interrupted)
	}
	r.brokers[name] = next
	r.noteMark(name, next, req.Mark)
	if req.Catalog != nil && len(req.Catalog.Groups) > 0 {
		r.evictSuperseded()
	}
	response := r.response(next)
	_, response.WentBack = r.wentBack(name, next)
	response.GroupReached = r.groupReached(name, next)
	return response, nil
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
	case old.replaced == req.Instance && req.Info != nil && !contests(req.Info, old):
		// Otherwise a late call of an earlier run, or a live broker that asks no rival, would push the other out.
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
	next.since = cmp.Or(req.Since, next.since)
	if req.Catalog != nil {
		if next.clusterID != 0 && next.clusterID != req.Catalog.ClusterID {
			return nil, errcode.New(errcode.InvalidArgument, "the broker is of cluster %08x and its catalog of %08x",
				uint32(next.clusterID), uint32(req.Catalog.ClusterID))
		}
		next.clusterID = req.Catalog.ClusterID
	}
	return &next, nil
}

// absorb advances the catalog by the delta, if any, of a broker that has been admitted.
func (r *Registry) absorb(delta *wire.CatalogDelta) error {
	if delta == nil {
		return nil
	}
	// After a missed delta, the version in the response tells the broker where to start.
	if _, err := r.catalog.Apply(delta); !errors.Is(err, catalog.ErrLacksBase) {
		return err
	}
	return nil
}

func (r *Registry) response(b *broker) *wire.HeartbeatResponse {
	response := &wire.HeartbeatResponse{Registered: true, HighestFeatureVersion: int32(feature.Highest)}
	if b.clusterID == r.catalog.ClusterID() {
		response.CatalogVersion = r.catalog.Version()
	}
	if b.clusterID != 0 {
		response.Since = r.served.since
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
	delete(r.refused, ref.Instance)
	if b := r.brokers[name]; b != nil && b.instance == ref.Instance {
		r.noteMark(name, b, ref.Mark)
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
	maps.DeleteFunc(r.refused, func(_ int64, o *refusal) bool { return !o.lastHeard.After(cutoff) })
	maps.DeleteFunc(r.departed, func(_ brokerName, d departure) bool { return !d.at.After(cutoff) })
}
