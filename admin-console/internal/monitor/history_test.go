package monitor

import (
	"testing"
	"time"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

// snapshotAt has topic 1 on the broker groups a and b. A negative count means that the group is down.
func snapshotAt(second int, a, b int64) *Snapshot {
	s := &Snapshot{Time: time.Unix(int64(second), 0)}
	for name, written := range map[string]int64{"a": a, "b": b} {
		if written >= 0 {
			s.Status.Groups = append(s.Status.Groups, admin.BrokerGroupStatus{Name: name, Leader: "n1"})
		}
		if written > 0 {
			s.totals = append(s.totals, admin.TopicTotal{Generation: 1, BrokerGroup: name, Written: written})
		}
	}
	return s
}

func TestRatesCountOnlyWhatWasWrittenBetweenTwoReadings(t *testing.T) {
	var r recorder
	r.add(snapshotAt(0, 1000, 0))
	for i, step := range []struct {
		what string
		a, b int64
		want float64
	}{
		{"a group's first messages", 1010, 30, 20},
		{"a group is down", 1020, -1, 5},
		{"it returns", 1020, 9000, 0},
		{"queues were forgotten", 20, 9002, 1},
	} {
		r.add(snapshotAt(2*(i+1), step.a, step.b))
		if got := r.points[i]; got.Rate != step.want || got.Rates[1] != step.want {
			t.Errorf("%s: got %+v, want a rate of %v", step.what, got, step.want)
		}
	}
}

func TestHistoryIsBounded(t *testing.T) {
	var r recorder
	for second := range 3 * maxPoints {
		r.add(snapshotAt(second, 0, 0))
	}
	if len(r.points) != maxPoints || r.points[maxPoints-1].Time.Unix() != 3*maxPoints-1 {
		t.Errorf("%d points, the last at %v", len(r.points), r.points[len(r.points)-1].Time)
	}
}
