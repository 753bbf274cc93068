package consumers

import (
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
)

// lapsesKept is how many ranges whose lease has lapsed are remembered. A late settlement of a message that another has
// finished since is told from a repeat only by these.
const lapsesKept = 1 << 14

type lapseKey struct {
	group string
	track TrackID
	token stamp
}

func keyOfLapse(l *groupstate.Lapse) lapseKey {
	return lapseKey{l.Group, TrackID{l.TopicID, l.Queue, l.Retry}, l.Token}
}

// lapses is those of all groups. Its zero value has none.
type lapses struct {
	indexed[lapseKey, *groupstate.Lapse]
}

func (ls *lapses) add(l *groupstate.Lapse) {
	if len(ls.all) >= lapsesKept {
		ls.dropOldest(keyOfLapse(ls.all[0]))
	}
	ls.push(keyOfLapse(l), l)
}

// lapsed notes that the lease of r has ended without its holder's doing.
func (l *ledger) lapsed(r *run) {
	l.group.table.lapses.add(&groupstate.Lapse{
		Group: l.group.Name, TopicID: l.id.TopicID, Queue: l.id.Queue, Retry: l.id.Retry, Token: r.grant.token, First: r.first, End: r.end,
	})
}

func (l *ledger) hasLapsed(token stamp, first, end int64) bool {
	return slices.ContainsFunc(l.group.table.lapses.byKey[lapseKey{l.group.Name, l.id, token}], func(lapse *groupstate.Lapse) bool {
		return lapse.First < end && first < lapse.End
	})
}
