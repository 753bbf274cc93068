package history

import (
	"maps"
	"slices"
)

// checkFinal requires that the last reading went through each queue once, and in order. It may be the only one that
// an archive has served.
func (c *checker) checkFinal() {
	next := make(map[Queue]int64)
	for _, read := range c.Final {
		at := read.Place.Offset
		if at.Index < next[at.Queue] {
			c.report(Repeated, "a new reader went back from offset %d to %s", next[at.Queue], at)
		}
		next[at.Queue] = at.Index + 1
	}
}

// checkReader builds the reader's belief of what the queues hold, which must end up as the truth.
func (c *checker) checkReader(r Reader) {
	belief := make(map[Offset]*Read)
	next := make(map[Queue]int64)
	latest := make(map[string]*Read) // by key
	var gaps []Gap
	for _, e := range r.Events {
		if g := e.Gap; g != nil {
			c.checkGap(r.Name, *g)
			gaps = append(gaps, *g)
			if !g.Lost {
				if !c.migrated {
					next[g.Queue] = g.End
				}
				continue
			}
			for index := g.First; index < g.End; index++ {
				delete(belief, Offset{g.Queue, index})
			}
			next[g.Queue] = g.First
			continue
		}
		at := e.Read.Place.Offset
		if at.Index < next[at.Queue] {
			c.report(Repeated, "%s went back from offset %d to %s without being told why", r.Name, next[at.Queue], at)
		}
		belief[at], next[at.Queue] = e.Read, at.Index+1
		if s := c.sends[e.Read.Name]; r.Ordered && s != nil && s.Ordered {
			if before, ok := latest[s.Name.Key]; ok && before.Name.Seq > s.Name.Seq {
				c.report(Reordered, "%s got %s from %s, and then %s from %s", r.Name, before.Name, before.Place, s.Name, e.Read.Place)
			}
			latest[s.Name.Key] = e.Read
		}
	}
	told := noticesOf(gaps, false)
	for _, read := range c.log {
		at := read.Place.Offset
		if believed, ok := belief[at]; ok && believed.Name == read.Name {
			delete(belief, at)
		} else if !told.cover(at) {
			c.miss(Skipped, "%s never got %s at %s", r.Name, read.Name, read.Place)
		}
	}
	for _, at := range slices.SortedFunc(maps.Keys(belief), compareOffsets) {
		c.miss(Untold, "%s got %s at %s, which is no longer there", r.Name, belief[at].Name, belief[at].Place)
	}
}
