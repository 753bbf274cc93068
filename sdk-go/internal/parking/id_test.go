package parking

import (
	"math"
	"strings"
	"testing"
	"time"
)

func FuzzParseID(f *testing.F) {
	f.Add("p" + strings.Repeat("0123456789", 4))
	f.Add(strings.Repeat("0123456789", 4))
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := ParseID(text); err == nil && id.String() != strings.ToLower(text) {
			t.Fatalf("%q came back as %q", text, id)
		}
	})
}

func TestDueTimesAreRoundedUpAndClamped(t *testing.T) {
	for _, c := range []struct {
		at   time.Time
		want int64
	}{
		{time.UnixMilli(1500), 1500},
		{time.UnixMilli(1500).Add(1), 1501},
		{time.Unix(math.MinInt64/2, 0), 0},
		{time.Unix(math.MaxInt64/2, 0), 1000 << 40},
	} {
		if got := dueMillis(c.at); got != c.want {
			t.Errorf("%v is due at %d, want %d", c.at, got, c.want)
		}
	}
}
