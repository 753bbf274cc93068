package parked

import (
	"container/list"
	"slices"
	"sort"
	"time"
	"unique"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/broker/internal/replication"
)

// This file has what the store remembers so that requests can be repeated. Apply depends on these bounds,
// so changing one takes new command numbers.
const (
	writerMemory = 10 * time.Minute
	maxWriters   = 1 << 16
	maxTokens    = 1 << 14
	// A decision is remembered for decisionMemory, or until maxDecisions have followed it.
	decisionMemory = time.Hour
	maxDecisions   = 1 << 20
	// recentTerms is how many terms' ids are remembered although none of them is pending.
	recentTerms = 256
)

// termIDs is the ids [first, end) that were given out in one term.
type termIDs struct {
	term       replication.Term
	first, end uint64
}

// termOf returns the term in which id was given out, or zero.
func (s *state) termOf(id uint64) replication.Term {
	i := sort.Search(len(s.issued), func(i int) bool { return s.issued[i].end > id })
	if i == len(s.issued) || s.issued[i].first > id {
		return 0
	}
	return s.issued[i].term
}

func (s *state) noteIssued(e termIDs) {
	if last := len(s.issued) - 1; last >= 0 && s.issued[last].term == e.term {
		s.issued[last].end = e.end
		return
	}
	if old := len(s.issued) - recentTerms; old > 0 {
		recent := s.issued[old].first
		s.issued = slices.DeleteFunc(s.issued, func(e termIDs) bool {
			return e.first < recent && !anyIn(s.pending, e.first, e.end)
		})
	}
	s.issued = append(s.issued, e)
}

// writers holds the last request of each producer that parks messages, so that a repeat gets the first reply.
type writers struct {
	byID  map[int64]*list.Element
	byUse list.List // of *schedulestate.Writer, least recent first
}

func newWriters() *writers { return &writers{byID: make(map[int64]*list.Element)} }

func (w *writers) get(id int64) *schedulestate.Writer {
	if element := w.byID[id]; element != nil {
		return element.Value.(*schedulestate.Writer)
	}
	return nil
}

func (w *writers) put(writer *schedulestate.Writer) {
	if element := w.byID[writer.ID]; element != nil {
		w.byUse.Remove(element)
	}
	w.byID[writer.ID] = w.byUse.PushBack(writer)
}

func (w *writers) expire(now int64) {
	for oldest := w.byUse.Front(); oldest != nil; oldest = w.byUse.Front() {
		writer := oldest.Value.(*schedulestate.Writer)
		if now-writer.Time <= writerMemory.Milliseconds() {
			return
		}
		delete(w.byID, writer.ID)
		w.byUse.Remove(oldest)
	}
}

func (w *writers) all() (all []*schedulestate.Writer) {
	for element := w.byUse.Front(); element != nil; element = element.Next() {
		all = append(all, element.Value.(*schedulestate.Writer))
	}
	return all
}

// tokens is the last maxTokens tokens of failed messages. A consumer's repeat has the same token, and parks nothing.
type tokens struct {
	order []int64
	seen  map[int64]struct{}
}

// add reports whether token is new.
func (t *tokens) add(token int64) bool {
	if _, seen := t.seen[token]; seen {
		return false
	}
	if t.seen == nil {
		t.seen = make(map[int64]struct{})
	}
	if len(t.order) == maxTokens {
		delete(t.seen, t.order[0])
		t.order = t.order[1:]
	}
	t.order, t.seen[token] = append(t.order, token), struct{}{}
	return true
}

// decisions remembers which ids were delivered or withdrawn. It forgets a generation at a time, so it needs no time
// for each id.
type decisions struct{ older, newer generation }

type generation struct {
	since                int64
	count                uint64
	delivered, withdrawn *roaring64.Bitmap
	// sets says whose each decision was, in blocks of neighbouring ids. It is not stored, and Apply does not read it.
	sets map[uint64]*[setBlock]unique.Handle[Set]
}

const setBlock = 8

func newGeneration(since int64) generation {
	return generation{since: since, delivered: roaring64.New(), withdrawn: roaring64.New()}
}

func newDecisions() decisions { return decisions{newGeneration(0), newGeneration(0)} }

func (d *decisions) add(set Set, id uint64, fate Fate, now int64) {
	if now-d.newer.since >= decisionMemory.Milliseconds() || d.newer.count >= maxDecisions {
		d.older, d.newer = d.newer, newGeneration(now)
	}
	d.newer.count++
	if d.newer.sets == nil {
		d.newer.sets = make(map[uint64]*[setBlock]unique.Handle[Set])
	}
	if d.newer.sets[id/setBlock] == nil {
		d.newer.sets[id/setBlock] = new([setBlock]unique.Handle[Set])
	}
	d.newer.sets[id/setBlock][id%setBlock] = unique.Make(set)
	if fate == Delivered {
		d.newer.delivered.Add(id)
	} else {
		d.newer.withdrawn.Add(id)
	}
}

func (d *decisions) of(id uint64) Fate {
	switch {
	case d.newer.delivered.Contains(id) || d.older.delivered.Contains(id):
		return Delivered
	case d.newer.withdrawn.Contains(id) || d.older.withdrawn.Contains(id):
		return Withdrawn
	}
	return Gone
}

// DecidedIn returns the set that an id was in when it was delivered or withdrawn. It does not know that of a decision
// from before the checkpoint that this replica started from.
func (s *Store) DecidedIn(id uint64) (Set, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, g := range []*generation{&s.decisions.newer, &s.decisions.older} {
		if block := g.sets[id/setBlock]; block != nil && block[id%setBlock] != (unique.Handle[Set]{}) {
			return block[id%setBlock].Value(), true
		}
	}
	return Set{}, false
}
