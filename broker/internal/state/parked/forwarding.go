package parked

import (
	"slices"
	"sort"
	"time"

	"github.com/RoaringBitmap/roaring/v2/roaring64"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/proto/wire"
)

// departureMemory outlasts the longest delay.
const departureMemory = 367 * 24 * time.Hour

// Origin is the id that a timer's producer got, wherever the timer is now.
type Origin struct {
	Issuer wire.Issuer
	ID     wire.ParkedID
}

// forwarding lets a timer that is carried between broker groups be cancelled by its first id.
type forwarding struct {
	// departed is the timers that were carried away, the last of them at lastDeparture.
	departed      *roaring64.Bitmap
	lastDeparture int64
	aliases       []alias // by first
	pruned        int64
}

// alias gives the first ids of timers that were carried here together. The ids first..end of this store are, in
// order, the numbers that the issuer gave out in its term. time is when one of them was last seen pending.
type alias struct {
	issuer     wire.Issuer
	term, time int64
	first, end uint64
	numbers    *roaring64.Bitmap
}

// aliasesOf encodes origins as runs, whose First counts from the first origin.
func aliasesOf(origins []Origin) (aliases []*schedulestate.Alias) {
	for first, end := 0, 0; first < len(origins); first = end {
		o, numbers := origins[first], roaring64.New()
		for ; end < len(origins); end++ {
			next := origins[end]
			if next.Issuer != o.Issuer || next.ID.Epoch != o.ID.Epoch || end > first && uint64(next.ID.Number) <= numbers.Maximum() {
				break
			}
			numbers.Add(uint64(next.ID.Number))
		}
		numbers.RunOptimize()
		aliases = append(aliases, (&alias{issuer: o.Issuer, term: o.ID.Epoch, first: uint64(first), numbers: numbers}).encode())
	}
	return aliases
}

func (a *alias) encode() *schedulestate.Alias {
	return &schedulestate.Alias{
		ClusterID: a.issuer.ClusterID, Group: a.issuer.Group, Term: a.term, First: int64(a.first), Time: a.time, Numbers: encodeIDs(a.numbers),
	}
}

func (f *forwarding) add(a *schedulestate.Alias) error {
	numbers, err := decodeIDs(a.Numbers)
	if err == nil {
		f.aliases = append(f.aliases, alias{
			issuer: wire.Issuer{ClusterID: a.ClusterID, Group: a.Group}, term: a.Term, time: a.Time,
			first: uint64(a.First), end: uint64(a.First) + numbers.GetCardinality(), numbers: numbers,
		})
	}
	return err
}

func (f *forwarding) arrive(aliases []*schedulestate.Alias, first uint64, now int64) error {
	for _, a := range aliases {
		a.First, a.Time = a.First+int64(first), now
		if err := f.add(a); err != nil {
			return err
		}
	}
	return nil
}

func (f *forwarding) depart(id uint64, now int64) {
	f.departed.Add(id)
	f.lastDeparture = now
}

// prune forgets, once in each decisionMemory, the aliases of which nothing has been pending since the last time.
func (f *forwarding) prune(pending *roaring64.Bitmap, now int64) {
	if now-f.pruned < decisionMemory.Milliseconds() {
		return
	}
	if now-f.lastDeparture > departureMemory.Milliseconds() {
		f.departed.Clear()
	}
	f.aliases = slices.DeleteFunc(f.aliases, func(a alias) bool { return a.time < f.pruned && !anyIn(pending, a.first, a.end) })
	for i := range f.aliases {
		if a := &f.aliases[i]; anyIn(pending, a.first, a.end) {
			a.time = now
		}
	}
	f.pruned = now
}

func anyIn(ids *roaring64.Bitmap, first, end uint64) bool {
	it := ids.Iterator()
	it.AdvanceIfNeeded(first)
	return it.HasNext() && it.Next() < end
}

func (f *forwarding) encode() *schedulestate.Forwarding {
	stored := &schedulestate.Forwarding{Departed: encodeIDs(f.departed), LastDeparture: f.lastDeparture, Pruned: f.pruned}
	for i := range f.aliases {
		stored.Aliases = append(stored.Aliases, f.aliases[i].encode())
	}
	return stored
}

func (f *forwarding) decode(stored *schedulestate.Forwarding) (err error) {
	if stored == nil {
		return nil
	}
	f.lastDeparture, f.pruned = stored.LastDeparture, stored.Pruned
	for _, a := range stored.Aliases {
		if err := f.add(a); err != nil {
			return err
		}
	}
	f.departed, err = decodeIDs(stored.Departed)
	return err
}

// Adopted returns the id that a timer got when it was last carried here, or nil.
func (s *Store) Adopted(o Origin) *wire.ParkedID {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, a := range slices.Backward(s.forwarding.aliases) {
		if number := uint64(o.ID.Number); a.issuer == o.Issuer && a.term == o.ID.Epoch && a.numbers.Contains(number) {
			id := a.first + a.numbers.Rank(number) - 1
			return &wire.ParkedID{Epoch: int64(s.termOf(id)), Number: int64(id)}
		}
	}
	return nil
}

// OriginOf returns the first id of a pending timer. Here is this broker group.
func (s *Store) OriginOf(id uint64, here wire.Issuer) Origin {
	s.mu.Lock()
	defer s.mu.Unlock()
	aliases := s.forwarding.aliases
	if i := sort.Search(len(aliases), func(i int) bool { return aliases[i].end > id }); i < len(aliases) && aliases[i].first <= id {
		a := &aliases[i]
		number, _ := a.numbers.Select(id - a.first) // within the cardinality, as id < a.end
		return Origin{a.issuer, wire.ParkedID{Epoch: a.term, Number: int64(number)}}
	}
	return Origin{here, wire.ParkedID{Epoch: int64(s.termOf(id)), Number: int64(id)}}
}
