package traffic

import (
	"bytes"
	"compress/flate"
	"slices"
	"testing"
)

func TestCheck(t *testing.T) {
	type message struct{ key, body []byte }
	job := Job{First: 7, Messages: 3000, Size: 128, Keyed: true}
	for name, c := range map[string]struct {
		change func([]message) []message
		sound  bool
	}{
		"as sent":            {func(m []message) []message { return m }, true},
		"in another order":   {func(m []message) []message { slices.Reverse(m); return m }, true},
		"one missing":        {func(m []message) []message { return m[1:] }, false},
		"one twice":          {func(m []message) []message { return append(m, m[5]) }, false},
		"one for another":    {func(m []message) []message { m[1] = m[2]; return m }, false},
		"a flipped bit":      {func(m []message) []message { m[9].body[127] ^= 1; return m }, false},
		"a short body":       {func(m []message) []message { m[9].body = m[9].body[:127]; return m }, false},
		"a lost key":         {func(m []message) []message { m[9].key = nil; return m }, false},
		"two keys exchanged": {func(m []message) []message { m[1].key, m[2000].key = m[2000].key, m[1].key; return m }, false},
	} {
		t.Run(name, func(t *testing.T) {
			var keys keyMaker
			var messages []message
			for i := job.First; i < job.First+job.Messages; i++ {
				messages = append(messages, message{keys.key(i), bytes.Clone(Body(i, job.Size))})
			}
			var tally Tally
			for _, m := range c.change(messages) {
				tally += TallyOf(m.key, m.body)
			}
			if err := job.Check(tally); (err == nil) != c.sound {
				t.Fatalf("Check returned %v", err)
			}
		})
	}
}

func TestBodiesDoNotCompress(t *testing.T) {
	const count, size = 1024, 128
	var out bytes.Buffer
	w, _ := flate.NewWriter(&out, flate.BestCompression)
	for i := range int64(count) {
		if _, err := w.Write(Body(i, size)); err != nil {
			t.Fatal(err)
		}
	}
	if err := w.Close(); err != nil || out.Len() < count*size {
		t.Fatalf("%d bytes became %d (%v)", count*size, out.Len(), err)
	}
}
