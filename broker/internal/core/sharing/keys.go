package sharing

import (
	"maps"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
)

// keyed is a message's offset and the hash of its key. Two keys with one hash only wait for each other. As in any ordered
// group, the messages without a key count as one key.
type keyed struct {
	offset int64
	key    uint64
}

func keyOf(m reading.Message) keyed { return keyed{int64(m.Offset), topics.KeyHash(m.Key)} }

// keys says which of the open messages of an ordered track are the first of their keys. The log holds no key, so a new
// leader reads them again.
type keys struct {
	chains map[uint64]chain
	// heads has the key of each message that is the first of its own, and overruled that of each whose holder has yet to
	// let go after a seek or a skip.
	heads, overruled map[int64]uint64
	// freed has the messages that may go out, until the log is told.
	freed []int64
}

// chain is the open messages of one key.
type chain struct {
	// later is those that wait, in order, for the holds to end: one for its head, and one for each overruled message.
	later []int64
	holds int32
}

func newKeys() *keys {
	return &keys{chains: make(map[uint64]chain), heads: make(map[int64]uint64), overruled: make(map[int64]uint64)}
}

// overrule comes before any add.
func (k *keys) overrule(m keyed) {
	c := k.chains[m.key]
	c.holds++
	k.chains[m.key], k.overruled[m.offset] = c, m.key
}

// add takes the messages in order.
func (k *keys) add(m keyed) {
	if c := k.chains[m.key]; c.holds > 0 {
		c.later = append(c.later, m.offset)
		k.chains[m.key] = c
	} else {
		k.chains[m.key], k.heads[m.offset], k.freed = chain{holds: 1}, m.key, append(k.freed, m.offset)
	}
}

// release ends one hold on a key.
func (k *keys) release(key uint64) {
	c := k.chains[key]
	switch c.holds--; {
	case c.holds > 0:
	case len(c.later) == 0:
		delete(k.chains, key)
		return
	default:
		k.heads[c.later[0]], k.freed = key, append(k.freed, c.later[0])
		c.later, c.holds = c.later[1:], 1
	}
	k.chains[key] = c
}

// finish frees the messages that waited for those of [first, end).
func (k *keys) finish(first, end int64) {
	for offset := first; offset < end; offset++ {
		if key, ok := k.heads[offset]; ok {
			delete(k.heads, offset)
			k.release(key)
		}
	}
}

// drop forgets the messages before start, which are deleted, but for those that are still open, which are given as pairs
// of offsets. So one that a worker has goes on holding its key, which could not be read again.
func (k *keys) drop(start int64, open []int64) {
	gone := func(offset int64) bool {
		if offset >= start {
			return false
		}
		boundsUpTo, _ := slices.BinarySearch(open, offset+1)
		return boundsUpTo%2 == 0
	}
	for key, c := range k.chains {
		if len(c.later) > 0 && c.later[0] < start {
			c.later = slices.DeleteFunc(c.later, gone)
			k.chains[key] = c
		}
	}
	k.freed = slices.DeleteFunc(k.freed, gone)
	for _, offset := range slices.Sorted(maps.Keys(k.heads)) {
		if gone(offset) {
			k.finish(offset, offset+1)
		}
	}
}

// letGo ends the holds of the overruled messages but for those that still are, which are given as pairs of offsets.
func (k *keys) letGo(still []int64) {
	for _, offset := range slices.Sorted(maps.Keys(k.overruled)) {
		for len(still) > 0 && still[1] <= offset {
			still = still[2:]
		}
		if key := k.overruled[offset]; len(still) == 0 || offset < still[0] {
			delete(k.overruled, offset)
			k.release(key)
		}
	}
}

// takeFreed returns up to limit of the freed messages, in order.
func (k *keys) takeFreed(limit int) []int64 {
	n := min(limit, len(k.freed))
	taken := k.freed[:n:n]
	k.freed = k.freed[n:]
	slices.Sort(taken)
	return taken
}
