package routing

import (
	"strconv"
	"testing"
)

// Every release must agree on these, or an upgrade would reorder keys.
func TestSlotsAreFixed(t *testing.T) {
	for key, want := range map[string][3]int{"order-1": {5, 5, 46988}, "ключ": {6, 10, 5812}, "a": {6, 8, 37982}} {
		if got := [3]int{Slot(key, 8), Slot(key, 13), Slot(key, 50_000)}; got != want {
			t.Errorf("%q: got %v, want %v", key, got, want)
		}
	}
}

func TestGrowthMovesKeysOnlyToNewSlots(t *testing.T) {
	const keys = 26_000
	var counts [13]int
	for i := range keys {
		key := strconv.Itoa(i)
		before, after := Slot(key, 8), Slot(key, 13)
		if after != before && after < 8 {
			t.Fatalf("key %s moved from %d to the old slot %d", key, before, after)
		}
		counts[after]++
	}
	for slot, count := range counts {
		if count < 1800 || count > 2200 {
			t.Errorf("slot %d has %d keys, where 2000 is even", slot, count)
		}
	}
}
