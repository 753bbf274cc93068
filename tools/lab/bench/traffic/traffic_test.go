package traffic

import (
	"bytes"
	"compress/flate"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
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
			if err := job.Check(Outcome{Tally: tally}); (err == nil) != c.sound {
				t.Fatalf("Check returned %v", err)
			}
		})
	}
}

func TestAKeyIsItsNumberInHexadecimal(t *testing.T) {
	for _, i := range []int64{0, 9, 10, 0x0123456789ab, 0xfedcba987654, 1<<48 - 1} {
		if got, want := string(AppendKey([]byte("k"), i)), fmt.Sprintf("k%012x", i); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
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

// idle is a client that does nothing, so that what is left is the cost of the loops.
type idle struct{ size int }

func (c idle) Producer(context.Context, Job) (Producer, error) { return c, nil }
func (idle) Put(context.Context, []byte, []byte) error         { return nil }
func (idle) Flush(context.Context) error                       { return nil }
func (idle) Call(context.Context, []byte) error                { return nil }
func (idle) Close()                                            {}

// Read delivers from the cache of the processor, where a client has just put or verified a body.
func (c idle) Read(_ context.Context, _ Topic, deliver DeliverFrom) error {
	for body, more := Body(0, c.size), true; more; {
		more = deliver(0, nil, body)
	}
	return nil
}

func BenchmarkTheLoopsThemselves(b *testing.B) {
	for _, c := range []struct {
		name string
		job  Job
		do   func(Loops, context.Context, Job) (Outcome, error)
	}{
		{"send", Job{Size: 128, Cap: time.Hour}, Loops.Send},
		{"send-keyed", Job{Size: 128, Cap: time.Hour, Keyed: true}, Loops.Send},
		{"call", Job{Size: 128, Cap: time.Hour}, func(l Loops, ctx context.Context, job Job) (Outcome, error) { return l.Call(ctx, job, 256) }},
		{"consume-128", Job{Size: 128}, Loops.Consume},
		{"consume-1k", Job{Size: 1024}, Loops.Consume},
	} {
		b.Run(c.name, func(b *testing.B) {
			Noise()
			c.job.Messages, c.job.Topic.Queues = int64(b.N), 1
			before, err1 := host.CPU(os.Getpid())
			_, err2 := c.do(Loops{idle{c.job.Size}}, b.Context(), c.job)
			after, err3 := host.CPU(os.Getpid())
			if err := errors.Join(err1, err2, err3); err != nil {
				b.Fatal(err)
			}
			b.ReportMetric(float64(after-before)/float64(b.N), "cpu-ns/op")
		})
	}
}
