package consumequeue

const (
	heightBits = 6
	maxAddress = 1 << (63 - heightBits)
)

// Link is an extent's address, shifted left by 6 bits, plus its height.
//
// A queue's links are the extents that its newest one reaches by jumps alone, oldest first. One of height h
// jumps over 2^(h+1) - 1 extents, like a digit of a skew-binary number. So the links are logarithmic in
// number, and so are the steps from the newest extent to any other.
type Link uint64

func (l Link) address() int64 { return int64(l >> heightBits) }
func (l Link) height() Link   { return l & (1<<heightBits - 1) }

// newest returns the address of the last link, or 0.
func newest(links []Link) int64 {
	if len(links) == 0 {
		return 0
	}
	return links[len(links)-1].address()
}

// follow returns the links that stay when an extent is added, and that extent's height. It jumps to the
// newest of them.
func follow(links []Link) (kept []Link, height Link) {
	if n := len(links); n >= 2 && links[n-1].height() == links[n-2].height() {
		return links[:n-2], links[n-1].height() + 1
	}
	return links, 0
}

// extend adds an extent to the links, in place.
func extend(links []Link, address int64) []Link {
	kept, height := follow(links)
	return append(kept, Link(address)<<heightBits|height)
}

// Valid reports whether a store could have made the snapshot.
func (s Snapshot) Valid() bool {
	for _, q := range s.Queues {
		var previous int64
		for _, l := range q.Links {
			if l.address() <= previous || l.address() >= s.SharedEnd {
				return false
			}
			previous = l.address()
		}
		if q.End.Entry == 0 || q.End.Entry > q.End.Offset || q.Shared > q.End.Entry || (q.Shared == 0) != (len(q.Links) == 0) {
			return false
		}
	}
	return s.SharedLast == 0 && s.SharedEnd == 0 || 0 <= s.SharedLast && s.SharedLast < s.SharedEnd && s.SharedEnd < maxAddress
}
