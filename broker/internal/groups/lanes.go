package groups

import (
	"slices"

	"github.com/perigeemq/perigee/broker/internal/groupstate"
	"github.com/perigeemq/perigee/proto/errcode"
)

// CheckReader returns GroupNotFound unless a group has offsets for a topic here. Without them, what enters
// its lanes is never delivered: a new subscription begins at their ends.
func (t *Table) CheckReader(name string, topicID int64) error {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if g := t.groups[name]; g != nil && slices.ContainsFunc(g.Subscriptions, func(s *groupstate.Subscription) bool { return s.TopicID == topicID }) {
		return nil
	}
	return errcode.New(errcode.GroupNotFound, "group %s no longer reads topic %s, so nobody would get the message; start a consumer of it first", name, t.topicName(topicID))
}
