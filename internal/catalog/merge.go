package catalog

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
)

// A home on an old directory has lost versions that other copies hold, and may since have made others. A version
// number then says nothing of what a copy has. So copies are compared by their contents, and the home takes what it
// lacks. A topic is dropped only for a tombstone.

// ClashError says that two copies have topics which cannot both be kept. Its text says what to do.
type ClashError struct{ text string }

func (e *ClashError) Error() string { return e.text }

const rightDirectory = "start the home on its latest directory, and restart the NameServers"

// Merge takes two whole catalogs of one cluster. It returns the delta after which ours has all that theirs has, and
// Since brings theirs up to date. That is nil if ours follows from theirs already.
func Merge(ours, theirs *wire.CatalogDelta) (*wire.CatalogDelta, error) {
	if err := check(theirs); err != nil {
		return nil, err
	}
	if theirs.Version > ours.Version && theirs.Floor <= ours.Version {
		if lacking, err := disagreements(theirs, ours); err == nil && lacking.none() {
			return exactly(*theirs, ours.Version), nil
		}
	}
	d, err := disagreements(ours, theirs)
	if err != nil || d.none() && theirs.Version <= ours.Version {
		return nil, err
	}
	// What the two disagree on gets a version above both, so it reaches every copy. Tombstones come first.
	delta := wire.CatalogDelta{
		ClusterID: ours.ClusterID, Version: max(ours.Version, theirs.Version) + 2, Floor: max(ours.Floor, theirs.Floor),
		Home: mergedHome(ours, theirs), FeatureVersion: FeatureField(max(FeatureOf(ours), FeatureOf(theirs))),
	}
	live, err := d.liveNames(ours)
	if err != nil {
		return nil, err
	}
	for _, topic := range d.topics {
		next := *topic
		if next.Version = delta.Version; next.Deleted {
			next.Version--
		}
		// The first release takes a tombstone for that of any topic with its name.
		if !next.Deleted || live[next.Name] == nil || FeatureOf(&delta) > feature.Released {
			delta.Topics = append(delta.Topics, &next)
		}
	}
	slices.SortStableFunc(delta.Topics, byVersion)
	for _, record := range d.groups {
		next := *record
		next.Version = delta.Version
		delta.Groups = append(delta.Groups, &next)
	}
	for _, record := range d.quotas {
		delta.Quotas = append(delta.Quotas, &wire.UserQuota{User: record.User, Quota: record.Quota, Version: delta.Version})
	}
	return exactly(delta, ours.Version), nil
}

// Skip returns the delta that takes a catalog from one version to a later one, and changes nothing else.
func Skip(clusterID int32, home string, v feature.Version, from, to int64) *wire.CatalogDelta {
	return exactly(wire.CatalogDelta{ClusterID: clusterID, Home: home, Version: to, FeatureVersion: FeatureField(v)}, from)
}

// exactly returns the delta for a base, and for no later one if its feature version can say so.
func exactly(delta wire.CatalogDelta, base int64) *wire.CatalogDelta {
	if delta.Base = base; FeatureOf(&delta) > feature.Released {
		delta.Exact = new(true)
	}
	return &delta
}

// disagreement has the right form of each topic and record that our copy lacks, or that theirs lacks and would
// not be sent.
type disagreement struct {
	topics []*wire.Topic
	groups []*wire.GroupRecord
	quotas []*wire.UserQuota
}

func (d disagreement) none() bool { return len(d.topics)+len(d.groups)+len(d.quotas) == 0 }

func disagreements(ours, theirs *wire.CatalogDelta) (d disagreement, err error) {
	own, other := topicsByID(ours), topicsByID(theirs)
	for _, t := range theirs.Topics {
		switch o := own[t.ID]; {
		case o != nil && (o.Name != t.Name || !o.Deleted && !t.Deleted && o.Created != t.Created):
			if delete(other, t.ID); !t.Deleted {
				return d, &ClashError{fmt.Sprintf("its topic %s has the id of the home's topic %s. To mend that, %s", t.Name, o.Name, rightDirectory)}
			}
		case o == nil:
			// Below our floor, it may be one whose tombstone we have forgotten.
			if t.Deleted && t.Version > ours.Floor || !t.Deleted && theirs.Version >= ours.Floor {
				d.topics = append(d.topics, t)
			}
		case o.Deleted:
		case t.Deleted:
			d.topics = append(d.topics, t)
			delete(own, t.ID)
		default:
			earlier, later := t, o
			if cmp.Or(cmp.Compare(t.Layout.Epoch, o.Layout.Epoch), cmp.Compare(t.Version, o.Version)) > 0 {
				earlier, later = o, t
			}
			if merged := withLaterQuota(withLaterRetention(later, earlier), earlier); merged != o {
				d.topics = append(d.topics, merged)
				delete(own, t.ID)
			}
			if !continues(later, earlier) {
				return d, &ClashError{fmt.Sprintf("the two have changed the queues of topic %s in different ways. To mend that, %s; or delete the topic", t.Name, rightDirectory)}
			}
		}
	}
	for _, o := range ours.Topics {
		t := other[o.ID]
		stale := !o.Deleted && (t == nil || !same(o, t)) || o.Deleted && t != nil && !t.Deleted
		if stale && own[o.ID] == o && o.Version <= theirs.Version {
			d.topics = append(d.topics, o)
		}
	}
	ownRecords, otherRecords := recordsByName(ours), recordsByName(theirs)
	for _, t := range theirs.Groups {
		if laterRecord(ownRecords[t.Name], t) == t {
			d.groups = append(d.groups, t)
		}
	}
	for _, o := range ours.Groups {
		if t := otherRecords[o.Name]; laterRecord(o, t) == o && o.Version <= theirs.Version && (t == nil || !same(o, t)) {
			d.groups = append(d.groups, o)
		}
	}
	d.quotas = disputedQuotas(ours, theirs)
	return d, nil
}

// liveNames returns the topics that there are once ours has taken the disagreement.
func (d disagreement) liveNames(ours *wire.CatalogDelta) (map[string]*wire.Topic, error) {
	byID := topicsByID(ours)
	for _, topic := range d.topics {
		byID[topic.ID] = topic
	}
	live := make(map[string]*wire.Topic)
	for _, listed := range slices.Concat(ours.Topics, d.topics) {
		switch topic, own := byID[listed.ID], live[listed.Name]; {
		case topic.Deleted:
		case own != nil && own.ID != topic.ID:
			return nil, &ClashError{fmt.Sprintf("each has its own topic %s, the home's created at %s and the other at %s. "+
				"Read what you need of the home's and run `perigee topic delete %[1]s`; the other then comes back", names.Quote(topic.Name), created(own), created(topic))}
		default:
			live[topic.Name] = topic
		}
	}
	return live, nil
}

func created(topic *wire.Topic) string {
	return time.UnixMilli(topic.Created).UTC().Format(time.RFC3339)
}

// continues reports whether the later form of a topic went through the changes of queues that the earlier one
// did, as far as its history reaches back.
func continues(later, earlier *wire.Topic) bool {
	return !slices.ContainsFunc(earlier.History, func(change *wire.LayoutChange) bool {
		return change.Step == wire.ChangeStep_Published && len(later.History) > 0 && later.History[0].Epoch <= change.Epoch &&
			!slices.ContainsFunc(later.History, func(c *wire.LayoutChange) bool {
				return c.Epoch == change.Epoch && c.Started == change.Started && c.Step == change.Step
			})
	})
}

// laterRecord returns the later of two records of one name, or ours if neither is. One of them may be nil.
func laterRecord(ours, theirs *wire.GroupRecord) *wire.GroupRecord {
	switch {
	case ours == nil || theirs == nil:
		return cmp.Or(ours, theirs)
	case theirs.Identity.Admitted != ours.Identity.Admitted:
		if theirs.Identity.Admitted > ours.Identity.Admitted {
			return theirs
		}
	case routing.Forgotten(ours):
	case routing.Forgotten(theirs), theirs.Version > ours.Version:
		return theirs
	}
	return ours
}

// mergedHome is that of the higher version, unless that group is nearer to leaving the cluster than the other.
func mergedHome(ours, theirs *wire.CatalogDelta) string {
	higher, lower := ours, theirs
	if theirs.Version > ours.Version {
		higher, lower = theirs, ours
	}
	own, other := recordsByName(ours), recordsByName(theirs)
	state := func(group string) wire.GroupState {
		return cmp.Or(laterRecord(own[group], other[group]), &wire.GroupRecord{State: wire.GroupState_Active}).State
	}
	if state(higher.Home) > state(lower.Home) {
		return lower.Home
	}
	return higher.Home
}

func same(a, b frame.Struct) bool { return bytes.Equal(frame.Marshal(a), frame.Marshal(b)) }

func topicsByID(whole *wire.CatalogDelta) map[int64]*wire.Topic {
	byID := make(map[int64]*wire.Topic, len(whole.Topics))
	for _, topic := range whole.Topics {
		byID[topic.ID] = topic
	}
	return byID
}

func recordsByName(whole *wire.CatalogDelta) map[string]*wire.GroupRecord {
	byName := make(map[string]*wire.GroupRecord, len(whole.Groups))
	for _, record := range whole.Groups {
		byName[record.Name] = record
	}
	return byName
}
