package registry

import (
	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// A directory that a broker left long ago looks sound from the inside. Only a witness can tell that it is outdated,
// and a NameServer is the one that is there when the broker's peers are not.

// mark is how far a broker's log has come, and where the broker was then.
type mark struct {
	*wire.LogMark
	info *wire.BrokerInfo
	// shortfall is why the broker has less than this now. The first start that shows it decides, since the broker
	// marks its directory once it is told.
	shortfall shortfall
}

type shortfall int

const (
	noShortfall shortfall = iota
	// lostInPlace is what a power cut leaves. Nothing better is left of this replica.
	lostInPlace
	// otherDirectory is an empty one, a copy, or one at another place. The right one may still exist.
	otherDirectory
)

func (r *Registry) noteMark(name brokerName, b *broker, next *wire.LogMark) {
	m, known := r.marks[name]
	switch {
	case next == nil || b.clusterID == 0, !known && len(r.marks) >= MaxBrokers:
	case !known, catalog.Differ(m.info.Identity, b.info.Identity), catalog.Further(next, m.LogMark):
		r.marks[name] = mark{LogMark: next, info: b.info}
	}
}

// wentBack reports whether a broker starts with less than its mark.
func (r *Registry) wentBack(name brokerName, b *broker) (mark, bool) {
	m, known := r.marks[name]
	start := b.info.StartsAt
	return m, known && start != nil && start.Index < m.Index && b.clusterID != 0 && !catalog.Differ(m.info.Identity, b.info.Identity)
}

// noteStart judges the directory that a broker registers with.
func (r *Registry) noteStart(name brokerName, b *broker, interrupted bool) {
	m, outdated := r.wentBack(name, b)
	switch {
	case m.LogMark == nil:
		return
	case b.clusterID == 0, outdated && m.info.Place != b.info.Place:
		m.shortfall = otherDirectory
	case !outdated && b.info.StartsAt != nil:
		m.shortfall = noShortfall
	case !outdated, m.shortfall != noShortfall:
	case interrupted:
		m.shortfall = lostInPlace
	default:
		m.shortfall = otherDirectory
	}
	r.marks[name] = m
}

// groupReached returns the furthest mark of a broker's group if the broker runs on another directory than the one
// that had its own, and otherwise nil.
func (r *Registry) groupReached(name brokerName, b *broker) *wire.LogMark {
	own := r.marks[name]
	if own.shortfall != otherDirectory || b.info.Cluster != r.served.name || b.clusterID != 0 && catalog.Differ(own.info.Identity, b.info.Identity) ||
		!r.catalog.Taken(name.group) || catalog.CheckHolder(r.catalog.Group(name.group), own.info.Identity) != nil {
		return nil
	}
	furthest := own.LogMark
	for otherName, m := range r.marks {
		if otherName.group == name.group && !catalog.Differ(m.info.Identity, own.info.Identity) && catalog.Further(m.LogMark, furthest) {
			furthest = m.LogMark
		}
	}
	if furthest.Voters <= 1 { // checkMark has judged a lone broker
		return nil
	}
	return furthest
}

// checkMark refuses a broker that would lead alone from an outdated copy, while a later one may still exist.
// One that has gone back in place has nothing better left, as after a power cut.
func (r *Registry) checkMark(name brokerName, b *broker) error {
	m, outdated := r.wentBack(name, b)
	if !outdated || b.info.StartsAt.Voters > 1 || m.Voters <= 1 && m.info.Place == b.info.Place {
		return nil
	}
	const text = "this directory is an outdated copy: it ends at entry %d, and broker %s/%s had reached %d at %s. %s"
	advice := "Start the broker on the later directory, and a further replica on an empty one with --join. " +
		"If the later one is lost, restart the NameServers to go on from this copy"
	if m.Voters > 1 {
		advice = "The group has more replicas now; start this one on an empty directory with --join"
	}
	return errcode.New(errcode.Superseded, text, b.info.StartsAt.Index, name.group, name.node, m.Index, m.info.Address, advice)
}

// checkSize refuses a broker that would lead alone from a copy of the days before its group grew or got its id.
// It goes by the catalog, which outlasts the marks when a NameServer restarts. A later term is that of a forced
// recovery.
func checkSize(record *wire.GroupRecord, info *wire.BrokerInfo) error {
	start := info.StartsAt
	if record == nil || start == nil || start.Voters != 1 || catalog.Differ(record.Identity, info.Identity) {
		return nil
	}
	if record.Identity.ID != 0 && info.Identity != nil && info.Identity.ID == 0 {
		return errcode.New(errcode.Superseded, "this directory is an outdated copy: %s", beforeFinalizing(record.Name))
	}
	if size := record.Size; size != nil && size.Voters > 1 && start.Index < size.Index && start.Term <= size.Term {
		return errcode.New(errcode.Superseded, "this directory is an outdated copy: it ends at entry %d, and broker group %s had %d voters at entry %d. "+
			"Start this broker on an empty directory with --join", start.Index, record.Name, size.Voters, size.Index)
	}
	return nil
}
