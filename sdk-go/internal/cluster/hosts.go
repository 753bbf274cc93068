package cluster

import (
	"cmp"
	"slices"
)

// Readable returns every queue that may hold messages: the retired ones, and then Slots.
func (r *Route) Readable() []Slot {
	retired := r.Topic.Layout.Retired
	if len(retired) == 0 {
		return r.Slots
	}
	slots := make([]Slot, len(retired), len(retired)+len(r.Slots))
	for i, slot := range retired {
		slots[i] = Slot{Group: r.Cluster.Group(slot.Group), Queue: slot.Queue}
	}
	return append(slots, r.Slots...)
}

// Hosts returns the groups of Readable, by name.
func (r *Route) Hosts() []*Group {
	hosts := slices.Clone(r.Groups)
	for _, slot := range r.Topic.Layout.Retired {
		if !slices.ContainsFunc(hosts, func(g *Group) bool { return g.Name == slot.Group }) {
			hosts = append(hosts, r.Cluster.Group(slot.Group))
		}
	}
	slices.SortFunc(hosts, func(a, b *Group) int { return cmp.Compare(a.Name, b.Name) })
	return hosts
}

// HostOf returns the group of a queue in Readable, or nil.
func (r *Route) HostOf(queue int32) *Group {
	for _, slot := range r.Readable() {
		if slot.Queue == queue {
			return slot.Group
		}
	}
	return nil
}
