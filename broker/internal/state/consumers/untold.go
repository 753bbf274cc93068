package consumers

import (
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/proto/wire"
)

// A shared group moves past missing messages before any receiver has heard of them. So the command that moves it also
// stores the gap, which stays until a receiver has confirmed it.

// untoldKept is how many gaps one subscription stores before it forgets the oldest. A leader stops moving past messages
// long before that, and all of a catalog's discards together have fewer ranges.
const untoldKept = 1 << 17

// Gap returns the gap of some messages.
func (s Stretch) Gap(cause wire.SharedGapCause) *wire.SharedGap {
	return &wire.SharedGap{TopicID: s.TopicID, Queue: s.Queue, Retry: s.Retry, Cause: cause, First: s.First, End: s.End}
}

func addUntold(s *groupstate.Subscription, gaps ...*wire.SharedGap) {
	if len(gaps) > 0 {
		s.Untold = append(s.Untold, gaps...)
		s.Untold = s.Untold[max(len(s.Untold)-untoldKept, 0):]
	}
}

// removeTold forgets the gaps that receivers have confirmed.
func (g *group) removeTold(gaps []*wire.SharedGap) {
	if len(gaps) == 0 {
		return
	}
	told := make(map[wire.SharedGap]bool, len(gaps))
	for _, gap := range gaps {
		told[*gap] = true
	}
	for _, s := range g.Subscriptions {
		if s.Untold = slices.DeleteFunc(slices.Clone(s.Untold), func(gap *wire.SharedGap) bool { return told[*gap] }); len(s.Untold) == 0 {
			s.Untold = nil
		}
	}
}

// Untold returns the gaps in a topic that no receiver has confirmed, oldest first. They do not change.
func (s Sharing) Untold(topicID int64) (gaps []*wire.SharedGap) {
	s.inspect(func(g *group) {
		if sub := g.subscription(topicID, ""); sub != nil {
			gaps = sub.Untold
		}
	})
	return gaps
}
