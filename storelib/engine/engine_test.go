package engine

import (
	"errors"
	"testing"
)

var small = Options{SegmentSize: 16 << 10}

func TestLifeCycle(t *testing.T) {
	dir := t.TempDir()
	r := start(t, dir, small)
	if got := r.Recovered(); !got.Fresh || got.Suspect || r.FirstIndex() != 0 || r.LastIndex() != 0 {
		t.Fatalf("a new store recovered %+v", got)
	}
	must(t, r.fill(1200))
	must(t, <-r.checkpoint())
	must(t, r.fill(1210))
	r.expectNumbered(t, 1210)
	must(t, r.Close())
	if report := expectVerified(t, dir); report.Records != 1210 || report.QueueEntries < 1200 || !report.Clean {
		t.Fatalf("report %+v", report)
	}

	r = start(t, dir, small)
	if got := r.Recovered(); got.Fresh || got.Suspect || got.Index < 1200 {
		t.Fatalf("a closed store recovered %+v", got)
	}
	r.expectNumbered(t, 1210)
	if _, _, _, err := r.Base(); !errors.Is(err, ErrNotFound) {
		t.Fatalf("Base of a whole log: %v", err)
	}

	through := r.Segments()[30].LastIndex
	r.Trim(through + 1)
	must(t, r.Settle())
	if h, _, err := r.Header(through); r.FirstIndex() != through+1 || err != nil || h.Term != numbered(through).Term {
		t.Fatalf("after trimming through %d the log starts at %d after %+v, error %v", through, r.FirstIndex(), h, err)
	}
	r.expectNumbered(t, 1210)

	index, _, portable, err := r.Base()
	must(t, err)
	otherDir := t.TempDir()
	other := start(t, otherDir, Options{})
	must(t, other.fill(5))
	old := other.FindQueue(QueueID{"orders", 1})
	recovery, err := other.Install(portable)
	if err != nil || recovery.Index != through || string(recovery.State) != stateAt(index) || other.LastIndex() != 0 {
		t.Fatalf("Install: %+v, error %v", recovery, err)
	}
	if _, err := old.Entries(0, make([]Entry, 1)); !errors.Is(err, ErrStaleQueue) {
		t.Fatalf("a handle from before Install: %v", err)
	}
	other.applied = index
	must(t, other.fill(1210))
	must(t, <-other.checkpoint())
	must(t, other.Close())
	expectVerified(t, otherDir)
	other = start(t, otherDir, Options{})
	other.expectNumbered(t, 1210)
	_, mine, _ := r.ByOrdinal(2400)
	if _, theirs, _ := other.ByOrdinal(2400); mine != theirs {
		t.Fatalf("replicas with different segment sizes disagree: %+v and %+v", mine, theirs)
	}
}
