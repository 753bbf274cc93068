package workload

import (
	"fmt"
	"slices"
	"strings"
)

// Uses is a set of ways to use a cluster, beyond those of every workload with Features. A run takes a few of them,
// since all at once would leave the machine no room for faults.
type Uses uint16

const (
	// Polling adds an ordered group that polls and commits, with a condition as its filter.
	Polling Uses = 1 << iota
	// Broadcast adds a broadcast group of named members, with a tag as its filter.
	Broadcast
	// Late adds an ordered group that joins while the run is under way, and Latest a group that then starts at the end.
	Late
	Latest
	// Seeks adds an ordered group that an operator moves back now and then.
	Seeks
	// Skips has the ordered group fail some messages until an operator skips them. That also skips a few sound ones.
	Skips
	// DeadLetters has the concurrent group fail some messages for good. An operator resends half of those.
	DeadLetters
	// LargeBodies adds a sender of bodies up to the default limit of 4 MiB.
	LargeBodies
	// Shared adds a shared group, which has DeadLetters if the concurrent group has. SharedOrdered adds an ordered one
	// with a filter, which has Skips if the ordered group has, and makes the group of Seeks a shared one.
	Shared
	SharedOrdered
	// SlowCalls has some calls of the ordered and the concurrent group outlast a hand-over. Those of a shared group always do.
	SlowCalls
	// Orders adds timers that are cancelled by their key, and gives a transaction several messages, some of them delayed.
	Orders

	AllUses = Orders | (Orders - 1)
	// JobUses are those that use the cluster as a job queue.
	JobUses = Shared | SharedOrdered | SlowCalls | Orders
)

var useNames = []string{"polling", "broadcast", "late", "latest", "seeks", "skips", "dead-letters", "large-bodies", "shared", "shared-ordered", "slow-calls", "orders"}

func (u Uses) has(use Uses) bool { return u&use != 0 }

func (u Uses) String() string {
	var names []string
	for bit, name := range useNames {
		if u.has(1 << bit) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ",")
}

func (u Uses) MarshalText() ([]byte, error) { return []byte(u.String()), nil }

// UnmarshalText reads what String wrote.
func (u *Uses) UnmarshalText(text []byte) error {
	*u = 0
	for name := range strings.FieldsFuncSeq(string(text), func(r rune) bool { return r == ',' }) {
		bit := slices.Index(useNames, name)
		if bit < 0 {
			return fmt.Errorf("%q is not one of %v", name, AllUses)
		}
		*u |= 1 << bit
	}
	return nil
}
