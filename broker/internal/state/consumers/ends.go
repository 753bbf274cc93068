package consumers

import (
	"errors"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
)

// An operator's request to delete a group, or to forget a subscription, reaches the broker groups at different moments.
// Each remembers it for a while, so that it does not inherit the subscription from one that the request has yet to
// reach. If the other has had as many such requests, what it has was made anew, and is inherited.

const (
	endLifeMs = 60_000
	// endsKept is how many are remembered at once. Beyond it the oldest is forgotten early.
	endsKept = 10_000
)

// ErrEnded refuses to inherit a subscription that an operator has just ended.
var ErrEnded = errcode.New(errcode.ChangeConflict, "the subscription was ended here, and not yet on the broker group that has it")

type endKey struct {
	group, reader string
	topicID       int64
}

func keyOfEnd(e *groupstate.End) endKey { return endKey{e.Group, e.Reader, e.TopicID} }

// ends is the requests that are remembered. Its zero value has none.
type ends struct {
	indexed[endKey, *groupstate.End]
}

func (es *ends) add(e *groupstate.End) { es.push(keyOfEnd(e), e) }

// note remembers the request of an entry, if it succeeded or found nothing to end.
func (es *ends) note(e replication.Entry, end *groupstate.End, outcome error) {
	if e.Feature < feature.InheritedGroups || outcome != nil && !errors.Is(outcome, errcode.GroupNotFound) {
		return
	}
	for len(es.all) >= endsKept || len(es.all) > 0 && e.Time-es.all[0].Time > endLifeMs {
		es.dropOldest(keyOfEnd(es.all[0]))
	}
	end.Time = e.Time
	es.add(end)
}

// count returns how many requests that are remembered at a time cover a subscription.
func (es *ends) count(group, reader string, topicID, now int64) (n int32) {
	keys := []endKey{{group, "", 0}, {group, "", topicID}, {group, reader, topicID}}
	if reader == "" {
		keys = keys[:2]
	}
	for _, key := range keys {
		for _, e := range es.byKey[key] {
			if now-e.Time <= endLifeMs {
				n++
			}
		}
	}
	return n
}
