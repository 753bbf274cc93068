package faults

import (
	"reflect"
	"slices"
	"testing"
	"time"
)

var everything = Menu{Groups: 2, Kinds: Kinds(), Longest: time.Second}

func TestSeedFixesThePlan(t *testing.T) {
	if !reflect.DeepEqual(Plan(1, everything, 50), Plan(1, everything, 50)) {
		t.Error("one seed gave two plans")
	}
	if reflect.DeepEqual(Plan(1, everything, 50), Plan(2, everything, 50)) {
		t.Error("two seeds gave one plan")
	}
}

func TestPlanStaysWithinThePromises(t *testing.T) {
	const count = 5000
	seen, total := make(map[Kind]bool), 0
	for _, round := range Plan(1, everything, count) {
		forgetful := make(map[int]bool)
		for _, f := range round.Faults {
			seen[f.Kind], total = true, total+1
			if !slices.Contains([]Kind{PowerLoss, Blackout, Wipe, FlipBit, FailSyncs}, f.Kind) {
				continue
			}
			if round.Hasty || forgetful[f.Group] {
				t.Fatalf("two replicas may forget at once in %v", round)
			}
			forgetful[f.Group] = true
		}
	}
	if total != count || len(seen) != len(Kinds()) {
		t.Fatalf("got %d faults of %d kinds", total, len(seen))
	}
}
