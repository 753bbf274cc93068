package catalog

import (
	"cmp"
	"maps"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// MaxGroupNames is how many names of broker groups a catalog records, those of forgotten ones included.
	MaxGroupNames = 10_000
	// RestoreTerms is the least by which a restore raises a group's term.
	RestoreTerms = 10_000
)

// Group returns the record of the broker group of that name, or nil.
func (c *Catalog) Group(name string) *wire.GroupRecord { return c.groups[name] }

// Groups returns the records of the broker groups, by name.
func (c *Catalog) Groups() []*wire.GroupRecord {
	return slices.SortedFunc(maps.Values(c.groups), func(a, b *wire.GroupRecord) int { return cmp.Compare(a.Name, b.Name) })
}

// Hosts reports whether a broker group has a queue, open, retired or planned.
func (c *Catalog) Hosts(group string) bool { return c.hosted[group] > 0 }

// Taken reports whether a group that is founded under a name would pass for one that the cluster counts on.
func (c *Catalog) Taken(name string) bool {
	record := c.groups[name]
	return name == c.home || c.Hosts(name) || record != nil && record.State == wire.GroupState_Active
}

// TakenNames returns every name that is Taken, in order.
func (c *Catalog) TakenNames() []string {
	all := slices.AppendSeq(slices.AppendSeq([]string{c.home}, maps.Keys(c.hosted)), maps.Keys(c.groups))
	slices.Sort(all)
	return slices.DeleteFunc(slices.Compact(all), func(name string) bool { return name == "" || !c.Taken(name) })
}

// NextGroup returns the delta that makes the next version, in which a record is added or replaced. It sets the
// record's Version.
func (c *Catalog) NextGroup(record *wire.GroupRecord) *wire.CatalogDelta {
	delta := c.nextDelta()
	record.Version, delta.Groups = delta.Version, []*wire.GroupRecord{record}
	return delta
}

func (c *Catalog) countHosted(topic *wire.Topic, by int) {
	var planned []*wire.Slot
	if topic.Change != nil {
		planned = topic.Change.Slots
	}
	for _, slots := range [][]*wire.Slot{topic.Layout.Slots, topic.Layout.Retired, planned} {
		for _, slot := range slots {
			if c.hosted[slot.Group] += by; c.hosted[slot.Group] == 0 {
				delete(c.hosted, slot.Group)
			}
		}
	}
}

func checkRecords(records []*wire.GroupRecord) error {
	if len(records) > MaxGroupNames {
		return errcode.New(errcode.LimitReached, "a catalog with %d broker groups; the limit is %d", len(records), MaxGroupNames)
	}
	for _, record := range records {
		if err := names.BrokerGroup.Check(record.Name); err != nil {
			return err
		}
		if record.Identity == nil {
			return errcode.New(errcode.InvalidArgument, "the record of broker group %s has no identity", record.Name)
		}
	}
	return nil
}
