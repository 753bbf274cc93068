package cluster

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
)

// Route is where a topic lives. It is replaced, never changed, so comparing pointers tells whether it
// still holds. Take the cluster id and the groups of a request from here, and from nowhere else.
type Route struct {
	Topic     *wire.Topic
	ClusterID int32
	// Cluster is the one whose cache holds the route.
	Cluster *Cluster
	// Slots is Topic.Layout.Slots with the groups resolved. It is never empty.
	Slots []Slot
	// Groups are those in Slots, by name.
	Groups []*Group
	// MaxBody is the lowest body limit among them.
	MaxBody int
}

// Slot is a queue and its broker group.
type Slot struct {
	Group *Group
	Queue int32
}

// topicEntry is what is known of a topic that existed when this client asked for it.
type topicEntry struct {
	route *Route // nil once the topic is deleted
	// version is the latest catalog version at which that was true.
	version int64
	// seen is when the topic was last known to exist.
	seen time.Time
	// moved is the successor of the topic, or of an earlier one of its name. Only the very topic that
	// migrated takes it back, when an operator has given up the other cluster.
	moved *wire.TopicLink
}

// tombstoneLife is how long the name of a deleted topic is watched for a successor.
const tombstoneLife = time.Hour

// Cached returns the route in the cache, or nil if the topic was never looked up or has been deleted.
func (c *Cluster) Cached(topic string) *Route {
	c.mu.Lock()
	defer c.mu.Unlock()
	if entry := c.topics[topic]; entry != nil {
		return entry.route
	}
	return nil
}

// Topic returns a topic's route: from the cache, which keeps it fresh from then on, or from the
// NameServers. It fails with InvalidArgument, NoNameServer, NoBroker or TopicNotFound, and does not retry.
func (c *Cluster) Topic(ctx context.Context, topic string) (*Route, error) {
	if route := c.Cached(topic); route != nil {
		return route, nil
	}
	shared := c.lookups.DoChan(topic, func() (any, error) {
		return c.lookUp(c.life, topic, func(*wire.RouteResponse) bool { return c.Cached(topic) != nil })
	})
	select {
	case result := <-shared:
		if result.Err != nil && result.Shared {
			// The question may have been put before this caller saw the topic created.
			return c.lookUp(ctx, topic, nil)
		}
		return result.Val.(*Route), result.Err
	case <-ctx.Done():
		return nil, WithCause(errcode.New(errcode.NoNameServer, "no NameServer answers yet where topic %q is", topic), ctx.Err())
	}
}

// FreshTopic is Topic, but asks every NameServer whatever the cache holds.
func (c *Cluster) FreshTopic(ctx context.Context, topic string) (*Route, error) {
	return c.lookUp(ctx, topic, nil)
}

func (c *Cluster) lookUp(ctx context.Context, topic string, enough func(*wire.RouteResponse) bool) (*Route, error) {
	if err := names.Topic.Check(topic); err != nil {
		return nil, err
	}
	if _, err := c.ask(ctx, &wire.RouteRequest{Topics: []string{topic}}, enough); err != nil {
		return nil, err
	}
	if route := c.Cached(topic); route != nil {
		return route, nil
	}
	return nil, ErrNoSuchTopic(topic)
}

// ErrNoSuchTopic returns a TopicNotFound error.
func ErrNoSuchTopic(topic string) error {
	return errcode.New(errcode.TopicNotFound, "no such topic %q; create it with `perigee topic create %s`", topic, names.Quote(topic))
}

// Info returns the cluster's name, id, home and settings, from the cache if it has them.
func (c *Cluster) Info(ctx context.Context) (*wire.Cluster, error) {
	c.mu.Lock()
	info := c.info
	c.mu.Unlock()
	if info != nil {
		return info, nil
	}
	reply, err := c.Survey(ctx, false)
	if err != nil {
		return nil, err
	}
	return reply.Cluster, nil
}

// Survey asks every NameServer, and returns the newest catalog among them with every broker that any of
// them knows. The topics, if wanted, are not cached.
func (c *Cluster) Survey(ctx context.Context, topics bool) (*wire.RouteResponse, error) {
	return c.survey(ctx, &wire.RouteRequest{All: topics})
}

// SurveyHosts is Survey for the broker groups that have a queue of some topic, registered or not, by name.
func (c *Cluster) SurveyHosts(ctx context.Context) (*wire.Cluster, []string, error) {
	reply, err := c.survey(ctx, &wire.RouteRequest{All: true, Hosts: true})
	if err != nil {
		return nil, nil, err
	}
	hosts := reply.Hosts
	for _, topic := range reply.Topics { // from a NameServer of feature version 1
		for _, slot := range slices.Concat(topic.GetLayout().GetSlots(), topic.GetLayout().GetRetired()) {
			hosts = append(hosts, slot.Group)
		}
	}
	slices.Sort(hosts)
	return reply.Cluster, slices.Compact(hosts), nil
}

func (c *Cluster) survey(ctx context.Context, request *wire.RouteRequest) (*wire.RouteResponse, error) {
	replies, err := c.ask(ctx, request, nil)
	if err != nil {
		return nil, err
	}
	newest := slices.MaxFunc(replies, byCatalog)
	groups := make(map[string]*wire.BrokerGroup)
	for _, reply := range replies {
		for _, g := range reply.Cluster.Groups {
			if !routing.Forgotten(routing.RecordOf(newest.Cluster, g.Name)) {
				groups[g.Name] = mergeGroups(groups[g.Name], g)
			}
		}
	}
	info := *newest.Cluster
	info.Groups = slices.SortedFunc(maps.Values(groups), func(a, b *wire.BrokerGroup) int { return cmp.Compare(a.Name, b.Name) })
	return &wire.RouteResponse{Cluster: &info, Topics: newest.Topics, Hosts: newest.Hosts}, nil
}

func byCatalog(a, b *wire.RouteResponse) int {
	return cmp.Compare(a.Cluster.CatalogVersion, b.Cluster.CatalogVersion)
}

func mergeGroups(a, b *wire.BrokerGroup) *wire.BrokerGroup {
	if a == nil {
		return b
	}
	if cmp.Or(cmp.Compare(b.Admitted, a.Admitted), cmp.Compare(b.Term, a.Term)) > 0 {
		a, b = b, a
	}
	if b.Admitted != 0 && b.Admitted < a.Admitted { // a former holder of the name
		return a
	}
	merged := *a
	merged.Replicas = slices.Concat(a.Replicas, b.Replicas)
	slices.SortStableFunc(merged.Replicas, func(x, y *wire.Replica) int { return cmp.Compare(x.Node, y.Node) })
	merged.Replicas = slices.CompactFunc(merged.Replicas, func(x, y *wire.Replica) bool { return x.Node == y.Node })
	return &merged
}

// Group returns the broker group of a name, registered or not.
func (c *Cluster) Group(name string) *Group {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.group(name)
}

func (c *Cluster) group(name string) *Group {
	g := c.groups[name]
	if g == nil {
		g = newGroup(c, name)
		c.groups[name] = g
	}
	return g
}

// topicNames returns the topics to keep fresh.
func (c *Cluster) topicNames() []string {
	maps.DeleteFunc(c.topics, func(_ string, e *topicEntry) bool {
		return e.route == nil && e.moved == nil && time.Since(e.seen) > tombstoneLife
	})
	return slices.Collect(maps.Keys(c.topics))
}

// absorb updates the cache from a NameServer's reply.
func (c *Cluster) absorb(from *server, request *wire.RouteRequest, reply *wire.RouteResponse) error {
	info := reply.Cluster
	if c.pinned != 0 && c.pinned != info.ID {
		return errcode.New(errcode.WrongCluster, "the NameServer at %s serves another cluster than the topic has migrated to", from.address)
	}
	if c.info != nil && c.info.ID != info.ID {
		if from.learned || slices.ContainsFunc(c.servers, func(s *server) bool { return s.clusterID == c.info.ID }) {
			c.Invalidate() // the others may have moved on too
			return errcode.New(errcode.WrongCluster, "the NameServer at %s serves another cluster", from.address)
		}
		// Sending on to a cluster that an empty broker has founded would hide the messages from the real one.
		if !from.repointed && c.successors[info.ID] == nil {
			return errcode.New(errcode.WrongCluster, "the NameServer at %s now serves cluster %08x, and this client is of cluster %08x; "+
				"start that cluster's brokers, or restart the client if the new one is meant", from.address, uint32(info.ID), uint32(c.info.ID))
		}
		c.Logger.Warn("the NameServers now serve another cluster; forgetting all routes", "cluster", info.Name)
		c.forget()
	}
	from.repointed = false
	if c.info == nil || info.CatalogVersion >= c.info.CatalogVersion {
		c.info = info
		c.learnNameServers(info.NameServers)
		for name, g := range c.groups {
			g.forgotten.Store(routing.Forgotten(routing.RecordOf(info, name)))
		}
	}
	for _, g := range info.Groups {
		c.group(g.Name).absorb(g)
	}
	found := make(map[string]*wire.Topic, len(request.Topics))
	for _, topic := range reply.Topics {
		if !request.All && !topic.Deleted && topic.Layout != nil && len(topic.Layout.Slots) > 0 {
			found[topic.Name] = topic
		}
	}
	for _, name := range request.Topics {
		c.record(name, found[name], info.CatalogVersion)
	}
	return nil
}

// forget drops what was known of a cluster that another has replaced.
func (c *Cluster) forget() {
	c.info = nil
	for _, entry := range c.topics {
		entry.route, entry.version, entry.moved = nil, 0, nil
	}
	for _, g := range c.groups {
		g.forget()
	}
	c.announce()
	c.Invalidate()
}

// Learn caches a topic that the home group has just returned, which the NameServers may not know yet.
func (c *Cluster) Learn(topic *wire.Topic) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.info != nil && topic != nil && topic.Layout != nil && len(topic.Layout.Slots) > 0 {
		c.record(topic.Name, topic, topic.Version)
	}
}

// record notes that at a catalog version a name stood for topic, which is nil if for none.
func (c *Cluster) record(name string, topic *wire.Topic, version int64) {
	entry := c.topics[name]
	switch {
	case entry == nil && topic == nil, entry != nil && version < entry.version:
		return
	case entry == nil:
		entry = new(topicEntry)
		c.topics[name] = entry
	}
	entry.version = version
	old := entry.route
	if topic == nil {
		entry.route = nil
	} else if old == nil || old.Topic.ID != topic.ID || old.Topic.Version != topic.Version || old.MaxBody != maxBody(old.Groups) {
		entry.route = c.resolve(topic)
	}
	if topic != nil {
		entry.seen, entry.moved = time.Now(), cmp.Or(entry.moved, topic.Successor)
		if old != nil && old.Topic.ID == topic.ID && old.Topic.Successor != nil && topic.Successor == nil {
			entry.moved = nil
		}
	}
	if entry.route != old {
		c.announce()
	}
}

// resolve is the one place that decides which cluster and groups serve a topic.
func (c *Cluster) resolve(topic *wire.Topic) *Route {
	route := &Route{Topic: topic, ClusterID: c.info.ID, Cluster: c, Slots: make([]Slot, len(topic.Layout.Slots))}
	for i, slot := range topic.Layout.Slots {
		g := c.group(slot.Group)
		route.Slots[i] = Slot{Group: g, Queue: slot.Queue}
		if !slices.Contains(route.Groups, g) {
			route.Groups = append(route.Groups, g)
		}
	}
	slices.SortFunc(route.Groups, func(a, b *Group) int { return cmp.Compare(a.Name, b.Name) })
	route.MaxBody = maxBody(route.Groups)
	return route
}

func maxBody(groups []*Group) int {
	lowest := 0
	for _, g := range groups {
		if limit := int(g.maxBody.Load()); limit > 0 && (lowest == 0 || limit < lowest) {
			lowest = limit
		}
	}
	return cmp.Or(lowest, batch.DefaultMaxBody)
}

func (c *Cluster) announce() {
	close(c.changed)
	c.changed = make(chan struct{})
	if c.parent != nil {
		c.parent.mu.Lock()
		defer c.parent.mu.Unlock()
		c.parent.announce()
	}
}
