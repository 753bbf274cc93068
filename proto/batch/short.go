package batch

import "iter"

// Most entries of a directory are short: a body under 16 KiB, and at most a key under 128 bytes and a time close to
// the batch's. A broker passes over every entry, so it reads these in loops that keep their state in registers, and
// leaves the others to Reader.Next.

// shortEntry is a short entry at the start of some bytes, whose key is those from keyAt to end.
type shortEntry struct {
	bodySize   int
	late       int // in zigzag form
	keyAt, end int
}

// shortEntryAt returns the zero value unless directory starts with a short entry.
func shortEntryAt(directory []byte) shortEntry {
	if len(directory) < 6 || directory[0]&^(hasTime|hasKey) != 0 {
		return shortEntry{}
	}
	has, size, at, late := directory[0], int(directory[1]), 2, 0
	if size >= 0x80 {
		size, at = size&0x7f|int(directory[2])<<7, 3
	}
	if has&hasTime != 0 {
		if late, at = int(directory[at]), at+1; late >= 0x80 {
			late, at = late&0x7f|int(directory[at])<<7, at+1
		}
	}
	if size|late >= 1<<14 {
		return shortEntry{}
	}
	if has&hasKey == 0 {
		return shortEntry{size, late, at, at}
	}
	n := int(directory[at])
	if n == 0 || n >= 0x80 || at+1+n > len(directory) {
		return shortEntry{}
	}
	return shortEntry{size, late, at + 1, at + 1 + n}
}

// skipShort passes over the short entries that come next. It stops before one whose body is over maxBody, or is not
// all in the payload.
func (r *Reader) skipShort(maxBody int) {
	rest, index, left, keyBytes := r.directory.rest, r.Index, r.payloadLeft, 0
	for ; index+1 < r.count; index++ {
		e := shortEntryAt(rest)
		if e.end == 0 || e.bodySize > min(maxBody, left) {
			break
		}
		rest, left, keyBytes = rest[e.end:], left-e.bodySize, keyBytes+e.end-e.keyAt
	}
	if keyBytes > 0 {
		r.flags |= flagKeyed
	}
	if r.payload != nil {
		r.payload = r.payload[r.payloadLeft-left:]
	}
	r.directory.rest, r.Index, r.payloadLeft = rest, index, left
}

// Keys yields the key and then the look-up keys of each message in turn. The batch must be valid.
func (b *Batch) Keys() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for r := b.Directory(); ; {
			rest := r.directory.rest
			for e := shortEntryAt(rest); e.end > 0; e = shortEntryAt(rest) {
				if e.keyAt < e.end && !yield(rest[e.keyAt:e.end]) {
					return
				}
				rest = rest[e.end:]
			}
			if r.directory.rest = rest; len(rest) == 0 || !r.Next() || len(r.Key) > 0 && !yield(r.Key) {
				return
			}
			for f := (fields{rest: r.lookupKeys}); len(f.rest) > 0; {
				if !yield(f.sized(MaxKey)) {
					return
				}
			}
		}
	}
}
