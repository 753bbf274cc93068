// Package catalog is a copy of a cluster's list of topics and broker groups.
//
// The home group changes the catalog, one version at a time. Every other broker group, and every
// NameServer, keeps a copy and advances it by deltas. Versions only rise, so a group that returns with an
// old copy cannot revive a deleted topic.
package catalog

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sort"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

// These limits keep the whole catalog within one frame.
const (
	MaxTopics = 20_000
	// MaxQueues is for the Weight of all topics together.
	MaxQueues = 100_000
	// A copy older than the oldest tombstone is sent the whole catalog.
	maxTombstones = 4_000
)

// ErrLacksBase means that a delta starts after the version of the copy, or is exact and starts before it.
var ErrLacksBase = errors.New("the catalog lacks the base of the delta")

// Catalog is not safe for concurrent use. Its zero value is empty, and of no cluster. The topics that it
// takes and returns are shared, and must not be changed.
type Catalog struct {
	clusterID  int32
	version    int64
	home       string
	feature    feature.Version
	live       map[string]*wire.Topic
	queues     int           // in all live topics
	tombstones []*wire.Topic // oldest first
	// recent has every live topic in order of version, among versions that have been replaced.
	recent       []*wire.Topic
	recentWeight int
	groups       map[string]*wire.GroupRecord
	userQuotas   map[string]*wire.UserQuota
	limited      int            // users and live topics whose quota limits anything
	hosted       map[string]int // by broker group: its queues, open, retired or planned
	floor        int64          // tombstones up to this version, inclusive, are forgotten
}

// Change is one topic's part in a delta. Old is nil for a new topic and New for a deleted one. A topic
// that was deleted and made again gives two changes.
type Change struct{ Old, New *wire.Topic }

func (c *Catalog) ClusterID() int32 { return c.clusterID }
func (c *Catalog) Version() int64   { return c.version }
func (c *Catalog) Home() string     { return c.home }

// Feature returns the catalog's feature version, which never falls.
func (c *Catalog) Feature() feature.Version { return max(c.feature, feature.Released) }

// FeatureOf returns the feature version that whoever takes a delta must understand.
func FeatureOf(delta *wire.CatalogDelta) feature.Version {
	return feature.Reported(delta.GetFeatureVersion())
}

// FeatureField returns a version as an optional field, which the released version leaves out.
func FeatureField(v feature.Version) *int32 {
	if v <= feature.Released {
		return nil
	}
	return new(int32(v))
}

// FromRoute returns the whole catalog, from a NameServer's answer to a request for it.
func FromRoute(route *wire.RouteResponse) *wire.CatalogDelta {
	if route.Catalog != nil {
		return route.Catalog
	}
	cluster := route.Cluster
	// The first release gives no tombstones, so the floor sends every older copy the whole.
	whole := &wire.CatalogDelta{
		ClusterID: cluster.ID, Version: cluster.CatalogVersion, Floor: cluster.CatalogVersion, Home: cluster.Home,
		FeatureVersion: FeatureField(feature.Reported(cluster.CatalogFeatureVersion)),
		Topics:         slices.SortedFunc(slices.Values(route.Topics), func(a, b *wire.Topic) int { return cmp.Compare(a.Version, b.Version) }),
	}
	if len(cluster.Records) > 0 {
		whole.Groups = cluster.Records
	}
	return whole
}

// Weight counts what a live topic adds to the catalog: its queues, open, retired or planned, its fences and its discards.
func Weight(topic *wire.Topic) int {
	weight := len(topic.Layout.Slots) + len(topic.Layout.Retired) + len(topic.Layout.Fences) + len(topic.Layout.Dropped) + 2*len(topic.History)
	for _, d := range topic.Discards {
		weight += len(d.Ranges)
		for _, b := range d.Backlogs {
			weight += 1 + len(b.Ranges)
		}
	}
	if topic.Change != nil {
		weight += len(topic.Change.Slots)
	}
	return weight
}

// Size returns the number of topics, and their Weight.
func (c *Catalog) Size() (topics, queues int) { return len(c.live), c.queues }

// Topic returns the live topic of that name, or nil.
func (c *Catalog) Topic(name string) *wire.Topic { return c.live[name] }

// LastDeleted returns the id in the latest tombstone of that name, or zero.
func (c *Catalog) LastDeleted(name string) int64 {
	for _, tombstone := range slices.Backward(c.tombstones) {
		if tombstone.Name == name {
			return tombstone.ID
		}
	}
	return 0
}

// Topics returns the live topics, by name.
func (c *Catalog) Topics() []*wire.Topic {
	return slices.SortedFunc(maps.Values(c.live), func(a, b *wire.Topic) int { return cmp.Compare(a.Name, b.Name) })
}

// Since returns what brings a copy at version up to date.
func (c *Catalog) Since(version int64) *wire.CatalogDelta {
	if version < c.floor || version > c.version {
		version = 0
	}
	delta := &wire.CatalogDelta{ClusterID: c.clusterID, Base: version, Version: c.version, Home: c.home, Floor: c.floor, FeatureVersion: FeatureField(c.feature)}
	for _, topic := range after(c.recent, version) {
		if !c.replaced(topic) {
			delta.Topics = append(delta.Topics, topic)
		}
	}
	delta.Topics = append(delta.Topics, after(c.tombstones, version)...)
	for _, record := range c.Groups() {
		if record.Version > version {
			delta.Groups = append(delta.Groups, record)
		}
	}
	delta.Quotas = c.quotasSince(version)
	slices.SortFunc(delta.Topics, byVersion)
	return delta
}

// after returns those of topics, which are in order of version, that are of a later one.
func after(topics []*wire.Topic, version int64) []*wire.Topic {
	return topics[sort.Search(len(topics), func(i int) bool { return topics[i].Version > version }):]
}

func byVersion(a, b *wire.Topic) int { return cmp.Compare(a.Version, b.Version) }

func (c *Catalog) replaced(topic *wire.Topic) bool { return c.live[topic.Name] != topic }

// AllHosts returns the broker groups that have a queue, open, retired or planned, by name.
func (c *Catalog) AllHosts() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c.hosted)), func(group string) bool { return c.hosted[group] == 0 })
}

// Next returns the delta that makes the next version, in which topic is created, changed or deleted. It
// sets the topic's Version.
func (c *Catalog) Next(topic *wire.Topic) *wire.CatalogDelta {
	delta := c.nextDelta()
	topic.Version, delta.Topics = delta.Version, []*wire.Topic{topic}
	return delta
}

// nextDelta returns the delta to the next version, as yet without a change.
func (c *Catalog) nextDelta() *wire.CatalogDelta {
	return &wire.CatalogDelta{
		ClusterID: c.clusterID, Base: c.version, Version: c.version + 1, Home: c.home, Floor: c.floor, FeatureVersion: FeatureField(c.feature),
	}
}

// Apply advances the catalog, and returns what changed. A delta with nothing new is ignored. After an
// error the catalog is as it was.
func (c *Catalog) Apply(delta *wire.CatalogDelta) ([]Change, error) {
	switch {
	case c.clusterID != 0 && delta.ClusterID != c.clusterID:
		return nil, errcode.New(errcode.WrongCluster, "the catalog is of cluster %08x, not %08x", uint32(delta.ClusterID), uint32(c.clusterID))
	case delta.Base > c.version, delta.GetExact() && delta.Base != c.version:
		return nil, ErrLacksBase
	case delta.Version <= c.version:
		return nil, nil
	}
	if err := check(delta); err != nil {
		return nil, err
	}
	if c.live == nil {
		c.live, c.groups, c.hosted = make(map[string]*wire.Topic), make(map[string]*wire.GroupRecord), make(map[string]int)
	}
	for _, record := range delta.Groups {
		if record.Version > c.version {
			c.groups[record.Name] = record
		}
	}
	c.takeQuotas(delta.Quotas)
	var changes []Change
	if delta.Base == 0 {
		changes = c.dropAbsent(delta)
	}
	if delta.Base == 0 || delta.GetExact() {
		c.floor = max(c.floor, delta.Floor)
	}
	for _, topic := range delta.Topics {
		if topic.Version > c.version {
			changes = c.put(topic, changes)
		}
	}
	if !slices.IsSortedFunc(delta.Topics, byVersion) {
		slices.SortStableFunc(c.recent, byVersion)
		slices.SortStableFunc(c.tombstones, byVersion)
	}
	if c.recentWeight > 2*c.queues {
		c.recent, c.recentWeight = slices.DeleteFunc(c.recent, c.replaced), c.queues
	}
	if extra := len(c.tombstones) - maxTombstones; extra > 0 {
		c.floor = max(c.floor, c.tombstones[extra-1].Version)
		c.tombstones = c.tombstones[extra:]
	}
	c.clusterID, c.version, c.home, c.feature = delta.ClusterID, delta.Version, delta.Home, max(c.feature, FeatureOf(delta))
	return changes, nil
}

// dropAbsent removes the topics that a whole catalog lacks, whose tombstones may be forgotten.
func (c *Catalog) dropAbsent(whole *wire.CatalogDelta) (changes []Change) {
	mentioned := make(map[int64]bool, len(whole.Topics))
	for _, topic := range whole.Topics {
		mentioned[topic.ID] = true
	}
	for _, topic := range c.Topics() {
		if !mentioned[topic.ID] {
			c.remove(topic)
			changes = append(changes, Change{Old: topic})
		}
	}
	return changes
}

func (c *Catalog) put(topic *wire.Topic, changes []Change) []Change {
	old := c.live[topic.Name]
	if old != nil && (!topic.Deleted || topic.ID == old.ID) {
		c.remove(old)
		if topic.Deleted || topic.ID != old.ID {
			changes, old = append(changes, Change{Old: old}), nil
		}
	}
	if topic.Deleted {
		c.tombstones = append(c.tombstones, topic)
		return changes
	}
	c.live[topic.Name] = topic
	c.queues += Weight(topic)
	c.recent, c.recentWeight = append(c.recent, topic), c.recentWeight+Weight(topic)
	c.countHosted(topic, 1)
	c.countLimited(topic.Quota, 1)
	return append(changes, Change{Old: old, New: topic})
}

func (c *Catalog) remove(topic *wire.Topic) {
	delete(c.live, topic.Name)
	c.queues -= Weight(topic)
	c.countHosted(topic, -1)
	c.countLimited(topic.Quota, -1)
}

// check refuses a delta that would make a reader of the catalog fail.
func check(delta *wire.CatalogDelta) error {
	if v := FeatureOf(delta); v > feature.Highest { // decoding has already dropped the fields that are new
		return errcode.New(errcode.Unsupported, "the catalog is at feature version %d, and this server understands up to %d; upgrade it", v, feature.Highest)
	}
	if delta.ClusterID == 0 || len(delta.Topics) > MaxTopics+maxTombstones {
		return errcode.New(errcode.InvalidArgument, "a catalog of cluster %08x with %d topics", uint32(delta.ClusterID), len(delta.Topics))
	}
	for _, topic := range delta.Topics {
		if err := names.Topic.Check(topic.Name); err != nil {
			return err
		}
		if !topic.Deleted && (topic.Layout == nil || len(topic.Layout.Slots) == 0) {
			return errcode.New(errcode.InvalidArgument, "topic %q has no queues", topic.Name)
		}
	}
	return cmp.Or(checkRecords(delta.Groups), checkQuotas(delta.Quotas))
}
