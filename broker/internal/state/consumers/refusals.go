package consumers

import (
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file says whether a group takes an admission, and whether it needs one.

// checkAdmission returns why an admission is refused, before anything has changed.
func (t *Table) checkAdmission(g *group, a *Admission) error {
	if err := g.checkKind(a.Client, a.converts()); err != nil {
		return err
	}
	if a.Shared {
		if err := g.checkReshape(true, g.orderedAfter(a)); err != nil {
			return err
		}
	}
	earlier := g.member(a.Instance)
	switch {
	case !a.Leased(): // its instance follows from its name, and its locks say whether it is ordered
	case earlier != nil && earlier.Name != a.Name:
		return errcode.New(errcode.GroupConflict, "member %s of group %s cannot change its name", earlier.Name, g.Name)
	case a.Shared:
	case orElse(g.stored().Ordered, a.Ordered) != a.Ordered:
		return errcode.New(errcode.GroupConflict, "group %s is stored as %s and this consumer is %s; make them agree, with `perigee group set` if need be",
			g.Name, modeText(!a.Ordered), modeText(a.Ordered))
	case g.Ordered != a.Ordered && len(g.Members) > 0:
		return errcode.New(errcode.GroupConflict, "group %s is %s and this consumer is %s; make them agree, or stop the group's members first",
			g.Name, modeText(g.Ordered), modeText(a.Ordered))
	}
	added := 0
	for _, wanted := range a.Topics {
		if _, err := t.catalog.Topic(wanted.TopicID); err != nil {
			return err
		}
		if s := g.subscription(wanted.TopicID, a.Reader()); s == nil {
			place := firstPlace(a.Places, wanted.TopicID)
			if place == nil {
				return errcode.New(errcode.Busy, "group %s was deleted while this member joined", g.Name)
			}
			added += 1 + len(place.Queues)
		} else if a.Leased() {
			if err := t.checkFilter(g, s, wanted, a.addsMember()); err != nil {
				return err
			}
		}
	}
	return t.checkLimits(g, a.addsMember() && earlier == nil, added)
}

// checkFilter lets a filter replace the stored one if it has a higher version, or the same while nobody
// reads with the stored one. An older filter may only stand by while a change rolls out. Those that are no members
// cannot be seen, so for one of them the stored filter counts as in use.
func (t *Table) checkFilter(g *group, s *groupstate.Subscription, wanted *wire.MemberTopic, member bool) error {
	inUse := len(g.readers(s)) > 0 || !member
	switch {
	case sameFilter(s.Filter, wanted.Filter), wanted.FilterVersion > s.FilterVersion,
		wanted.FilterVersion == s.FilterVersion && !inUse, wanted.FilterVersion < s.FilterVersion && inUse:
		return nil
	}
	return errcode.New(errcode.GroupConflict, "group %s reads topic %s with %s, and this consumer asks for %s, so each would pass over the other's messages; "+
		"use another group, or set a FilterVersion above %d to replace the group's filter",
		g.Name, t.TopicName(s.TopicID), filterText(s.Filter), filterText(wanted.Filter), s.FilterVersion)
}

func (t *Table) checkLimits(g *group, newMember bool, newOffsets int) error {
	const fix = "delete groups that are no longer used with `perigee group delete`"
	switch {
	case t.groups[g.Name] == nil && len(t.groups) >= maxGroups:
		return errcode.New(errcode.LimitReached, "broker group %s has %d consumer groups, which is the limit; %s", t.catalog.Group(), maxGroups, fix)
	case newMember && len(g.Members) >= maxSharedMembers, newMember && len(g.Members) >= maxMembers && !g.GetShared():
		return errcode.New(errcode.LimitReached, "group %s has %d members, which is the limit", g.Name, len(g.Members))
	case newMember && t.members >= maxAllMembers:
		return errcode.New(errcode.LimitReached, "the consumer groups on broker group %s have %d members, which is the limit", t.catalog.Group(), maxAllMembers)
	case newOffsets > 0 && g.offsetCount+newOffsets > maxOffsets:
		return errcode.New(errcode.LimitReached, "group %s would have over %d offsets on broker group %s, which is the limit", g.Name, maxOffsets, t.catalog.Group())
	case newOffsets > 0 && t.offsets+newOffsets > maxAllOffsets:
		return errcode.New(errcode.LimitReached, "broker group %s would keep over %d offsets, which is the limit; %s", t.catalog.Group(), maxAllOffsets, fix)
	}
	return nil
}

// Missing returns the indexes of those of an admission's topics that have no subscription, and so need a place.
func (t *Table) Missing(a *Admission) (missing []int) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	g := t.groupFor(a)
	for i, wanted := range a.Topics {
		if g.subscription(wanted.TopicID, g.reader(a.Name)) == nil {
			missing = append(missing, i)
		}
	}
	return missing
}

// Admitted reports whether the admission of an unleased client would change nothing. The error is why it would be
// refused, as far as that is plain before its places are known.
func (t *Table) Admitted(a *Admission) (bool, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	g := t.groupFor(a)
	if err := g.checkKind(a.Client, a.converts()); err != nil {
		return false, err
	}
	m := g.member(a.Instance)
	current := !a.addsMember() || m != nil && (a.Caller.User == "" || !g.untied(m)) &&
		slices.EqualFunc(m.Topics, a.Topics, func(has *groupstate.MemberTopic, wanted *wire.MemberTopic) bool {
			return has.TopicID == wanted.TopicID && sameFilter(has.Filter, wanted.Filter)
		})
	for _, wanted := range a.Topics {
		// Without readers, the member that brought the stored filter has gone.
		if s := g.subscription(wanted.TopicID, a.Reader()); s == nil || m != nil && !g.reads(m, s) && len(g.readers(s)) == 0 {
			current = false
		}
	}
	if current && g.speaks(a.Client) {
		return true, nil
	}
	return false, t.checkLimits(g, a.addsMember() && m == nil, 0)
}
