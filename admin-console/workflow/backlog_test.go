package workflow

import (
	"testing"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

func TestOnlyCommitsDrain(t *testing.T) {
	ranges := []admin.QueueRange{{Queue: admin.Queue{ID: 0}, Start: 4, End: 10}, {Queue: admin.Queue{ID: 1}}}
	expired := []admin.QueueRange{{Start: 10, End: 10}}
	for name, c := range map[string]struct {
		ranges  []admin.QueueRange
		readers []string
		queue   admin.GroupQueue
		left    int64
		drained bool
	}{
		"at the end":                   {ranges, []string{""}, admin.GroupQueue{Topic: "t", Offset: 10}, 0, true},
		"behind":                       {ranges, []string{""}, admin.GroupQueue{Topic: "t", Offset: 7, Lag: 3}, 3, false},
		"a retry is due":               {ranges, []string{""}, admin.GroupQueue{Topic: "t", Offset: 10, RetryLag: 1}, 1, false},
		"never came to the queue":      {ranges, []string{""}, admin.GroupQueue{Topic: "other", Offset: 10}, 6, false},
		"one of two broadcast readers": {ranges, []string{"x", "y"}, admin.GroupQueue{Topic: "t", Reader: "x", Offset: 10}, 6, false},
		"not yet told of a gap":        {expired, []string{""}, admin.GroupQueue{Topic: "t", Offset: 7}, 0, false},
	} {
		group := admin.GroupDescription{Queues: []admin.GroupQueue{c.queue}}
		for _, reader := range c.readers {
			group.Filters = append(group.Filters, admin.GroupFilter{Topic: "t", Reader: reader})
		}
		if left, drained := unfinished(group, "t", c.ranges); left != c.left || drained != c.drained {
			t.Errorf("%s: got %d, %v; want %d, %v", name, left, drained, c.left, c.drained)
		}
	}
}
