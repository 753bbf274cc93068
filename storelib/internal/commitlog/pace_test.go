package commitlog

import (
	"bytes"
	"slices"
	"testing"
	"time"
)

func TestPace(t *testing.T) {
	const mib = 1 << 20
	steady := func(size int64) []int64 { return slices.Repeat([]int64{size}, 20) }
	for _, c := range []struct {
		name         string
		cycles       []int64 // bytes between syncs
		every        time.Duration
		bulk, direct bool
		window       int64
	}{
		{"a trickle", steady(1000), 500 * time.Millisecond, false, false, 256 << 10},
		{"too slow for huge pages", steady(8 * mib), 500 * time.Millisecond, false, false, 512 << 10},
		{"bulk", steady(20 * mib), 500 * time.Millisecond, true, false, 4 * mib},
		{"fast bulk", steady(200 * mib), 100 * time.Millisecond, true, false, 8 * mib},
		{"bulk and one early sync", append(steady(96*mib), mib), 500 * time.Millisecond, true, false, 4 * mib},
		{"bulk and then a lone record", append(steady(96*mib), 200), 500 * time.Millisecond, false, false, 256 << 10},
		{"bulk that slows down", append(steady(96*mib), steady(mib)[:5]...), 500 * time.Millisecond, false, false, 256 << 10},
		{"fast, and synced often", steady(2 * mib), 10 * time.Millisecond, false, true, 256 << 10},
	} {
		var p pace
		now := time.Unix(1, 0)
		for _, size := range c.cycles {
			p.appending(size, false)
			now = now.Add(c.every)
			p.synced(now)
		}
		if direct := p.direct(mib, false); p.bulk != c.bulk || direct != c.direct || p.window() != c.window || p.direct(200, true) {
			t.Errorf("%s: bulk %v, direct %v, window %d", c.name, p.bulk, direct, p.window())
		}
	}
}

func TestAnIdleLogReturnsToSmallPages(t *testing.T) {
	l, err := openIn(t.TempDir(), 1<<30)
	must(t, err)
	defer l.Close()
	data := bytes.Repeat([]byte{7}, 3*bulkBytes)
	must(t, l.Append([]Record{{Header: Header{Index: 1}, Data: data}}))
	m := l.active().mapping
	if l.rest(0); m.hugeFrom == 0 {
		t.Fatal("a busy log has small pages")
	}
	if l.rest(l.Extent().End); m.hugeFrom != 0 || l.pace.bulk {
		t.Fatal("an idle log has huge pages")
	}
	if _, got, err := l.Read(1, nil); err != nil || !bytes.Equal(got, data) {
		t.Errorf("the record in the page that was split: %v", err)
	}
}
