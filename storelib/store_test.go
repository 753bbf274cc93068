package storelib

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cespare/xxhash/v2"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type clock struct{ ms atomic.Int64 }

func (c *clock) now() time.Time          { return time.UnixMilli(1_700_000_000_000 + c.ms.Load()) }
func (c *clock) advance(d time.Duration) { c.ms.Add(d.Milliseconds()) }

func start(t testing.TB, dir string, o Options, c *clock) *Store {
	t.Helper()
	s, err := open(dir, o, c.now, xxhash.Sum64)
	must(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
	return s
}

func put(t testing.TB, s *Store, topic, key, body string) Receipt {
	t.Helper()
	r, err := s.Append(topic, 0, Message{[]byte(key), []byte(body)})
	must(t, err)
	return r
}

func expectBodies(t *testing.T, messages iter.Seq2[Stored, error], want ...string) {
	t.Helper()
	var got []string
	for m, err := range messages {
		must(t, err)
		got = append(got, string(m.Body))
	}
	if !slices.Equal(got, want) {
		t.Fatalf("bodies %q, want %q", got, want)
	}
}

func TestMessagesRoundTrip(t *testing.T) {
	dir, o := t.TempDir(), Options{SegmentSize: 4 << 10}
	s := start(t, dir, o, new(clock))
	want := []Message{{}, {[]byte("注文"), []byte{0, 0xff, '\n'}}, {[]byte("k"), nil}, {nil, bytes.Repeat([]byte("x"), 1<<20)}}
	put(t, s, "other", "", "takes id 0")
	for range 40 {
		_, err := s.Append("t", 7, want[:3]...)
		must(t, err)
	}
	_, err := s.Append("t", 7, want[3])
	must(t, err)
	must(t, s.Close())

	s = start(t, dir, o, new(clock))
	for offset := uint64(0); offset <= 120; {
		messages, err := s.Read("t", 7, offset, 7)
		if err != nil || len(messages) != min(7, int(121-offset)) {
			t.Fatalf("%d messages at %d, error %v", len(messages), offset, err)
		}
		for _, m := range messages {
			w := want[offset%3+offset/120*3]
			byID, err := s.ByID(m.ID)
			if m.Offset != offset || m.ID != offset+1 || !bytes.Equal(m.Key, w.Key) || !bytes.Equal(m.Body, w.Body) ||
				err != nil || byID.Receipt != m.Receipt || byID.QueueID != (QueueID{Topic: "t", Queue: 7}) {
				t.Fatalf("at %d: %+v with key %q; by id %+v, error %v", offset, m.Receipt, m.Key, byID.Receipt, err)
			}
			offset++
		}
	}
	if messages, err := s.Read("t", 7, 121, 1); len(messages) != 0 || err != nil {
		t.Fatalf("at the end: %d messages, error %v", len(messages), err)
	}
	if _, err := s.ByID(122); !errors.Is(err, ErrNotFound) {
		t.Fatalf("an id not given yet: %v", err)
	}
}

func TestCollidingKeysFindOnlyTheirOwn(t *testing.T) {
	dir := t.TempDir()
	for round := range 2 { // from memory, then from the files
		s, err := open(dir, Options{}, time.Now, func([]byte) uint64 { return 42 })
		must(t, err)
		if round == 0 {
			_, err = s.Append("t", 0, Message{[]byte("a"), []byte("a1")}, Message{[]byte("b"), []byte("b1")}, Message{})
			must(t, err)
			put(t, s, "u", "a", "another topic")
			put(t, s, "t", "a", "a2")
		}
		expectBodies(t, s.ByKey("t", []byte("a")), "a1", "a2")
		expectBodies(t, s.ByKey("t", []byte("b")), "b1")
		expectBodies(t, s.ByKey("t", []byte("c")))
		expectBodies(t, s.ByKey("t", nil))
		must(t, s.Close())
	}
}

func TestTimeNeverGoesBack(t *testing.T) {
	dir, c := t.TempDir(), new(clock)
	s := start(t, dir, Options{}, c)
	first := put(t, s, "t", "", "1")
	c.advance(time.Second)
	second := put(t, s, "t", "", "2")
	must(t, s.Close())
	c.advance(-time.Hour)
	s = start(t, dir, Options{}, c)
	put(t, s, "t", "", "3")
	expectBodies(t, s.ByTime("t", time.Time{}, first.Time), "1")
	expectBodies(t, s.ByTime("t", second.Time, time.Time{}), "2", "3")
	if offset, err := s.OffsetAt("t", 0, first.Time.Add(time.Millisecond)); offset != 1 || err != nil {
		t.Fatalf("offset %d, error %v", offset, err)
	}
}

func TestDeletedTopicStaysDeleted(t *testing.T) {
	dir := t.TempDir()
	s := start(t, dir, Options{}, new(clock))
	old := put(t, s, "t", "k", "old")
	put(t, s, "gone", "k", "old")
	must(t, s.Expire()) // takes a checkpoint
	must(t, errors.Join(s.DeleteTopic("t"), s.DeleteTopic("gone")))
	if r := put(t, s, "t", "k", "new"); r.Offset != 0 {
		t.Fatalf("the successor starts at %d", r.Offset)
	}
	// A copy of the open directory is what kill -9 would leave.
	crashed := t.TempDir()
	must(t, os.CopyFS(crashed, os.DirFS(dir)))
	must(t, s.Close())
	if _, err := os.Stat(dir + "/consumequeue/gone"); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("the deleted topic's directory: %v", err)
	}
	for _, dir := range []string{dir, crashed} {
		s = start(t, dir, Options{}, new(clock))
		expectBodies(t, s.ByKey("t", []byte("k")), "new")
		if _, err := s.ByID(old.ID); !errors.Is(err, ErrNotFound) || len(s.Queues()) != 1 {
			t.Fatalf("queues %v; the old message: %v", s.Queues(), err)
		}
	}
}

func TestRetentionByAge(t *testing.T) {
	dir, c := t.TempDir(), new(clock)
	s := start(t, dir, Options{}, c)
	put(t, s, "t", "k", "old")
	c.advance(DefaultRetention)
	must(t, s.Expire())
	expectBodies(t, s.ByKey("t", []byte("k")), "old")

	c.advance(time.Millisecond) // the active segment expires although nothing is written
	must(t, s.Expire())
	must(t, s.Close())
	s = start(t, dir, Options{}, c)
	if _, err := s.Read("t", 0, 0, 1); !errors.Is(err, ErrTrimmed) {
		t.Fatalf("reading an expired message: %v", err)
	}
	if r := put(t, s, "t", "k", "new"); r.Offset != 1 || r.ID != 1 {
		t.Fatalf("after retention emptied the store: %+v", r)
	}
	expectBodies(t, s.ByKey("t", []byte("k")), "new")
}

func TestRetentionBySize(t *testing.T) {
	s := start(t, t.TempDir(), Options{SegmentSize: 10_000, RetentionBytes: 40_000, Retention: Forever}, new(clock))
	for range 200 {
		put(t, s, "t", "", strings.Repeat("x", 949)) // a record of 1,000 bytes
	}
	must(t, s.Expire())
	if start, end := s.Bounds("t", 0); start != 160 || end != 200 {
		t.Fatalf("bounds %d to %d", start, end)
	}
}

func TestConcurrentAppendsKeepTheirOrder(t *testing.T) {
	s := start(t, t.TempDir(), Options{SyncFlush: true, SegmentSize: 16 << 10}, new(clock))
	var wg sync.WaitGroup
	for writer := range 16 {
		wg.Go(func() {
			next := uint64(0)
			for i := range 40 {
				body := fmt.Sprint(writer, "-", i)
				r, err := s.Append("t", 0, Message{Body: []byte(body)})
				messages, readErr := s.Read("t", 0, r.Offset, 1)
				if err != nil || readErr != nil || r.Offset < next || string(messages[0].Body) != body {
					t.Errorf("%s at %d: errors %v and %v", body, r.Offset, err, readErr)
					return
				}
				next = r.Offset + 1
			}
		})
	}
	wg.Wait()
	if _, end := s.Bounds("t", 0); end != 16*40 {
		t.Fatalf("%d messages", end)
	}
}

func TestBadCalls(t *testing.T) {
	dir := t.TempDir()
	s := start(t, dir, Options{}, new(clock))
	expect := func(want, err error) {
		t.Helper()
		if !errors.Is(err, want) {
			t.Errorf("error %v, want %v", err, want)
		}
	}
	appendError := func(topic string, messages ...Message) error {
		_, err := s.Append(topic, 0, messages...)
		return err
	}
	expect(ErrInvalid, appendError("../x", Message{}))
	expect(ErrInvalid, appendError("t"))
	expect(ErrInvalid, appendError("t", Message{Body: make([]byte, MaxAppendSize)}))
	expect(ErrInvalid, s.DeleteTopic(""))
	_, err := Open(dir, Options{})
	expect(ErrLocked, err)
	put(t, s, "t", "", "still works")
	must(t, s.Close())
	expect(ErrClosed, appendError("t", Message{}))
	_, err = s.Read("t", 0, 0, 1)
	expect(ErrClosed, err)
}

func TestReadmeShowsTheExample(t *testing.T) {
	readme, err := os.ReadFile("README.md")
	must(t, err)
	example, err := os.ReadFile("example_test.go")
	must(t, err)
	if _, run, _ := bytes.Cut(example, []byte("func run")); len(run) == 0 || !bytes.Contains(readme, run) {
		t.Fatal("README.md does not hold the function run of example_test.go")
	}
}

func goldenBatch() []byte {
	return appendBatch(nil, QueueID{Topic: "t", Queue: 2}, []Message{{[]byte("k"), []byte("hi")}, {}})
}

func TestGoldenBatch(t *testing.T) {
	if got, want := hex.EncodeToString(goldenBatch()), "01740202016b0268690000193f8439"; got != want {
		t.Fatalf("got %s want %s", got, want)
	}
}

func FuzzBatch(f *testing.F) {
	f.Add(goldenBatch())
	f.Fuzz(func(t *testing.T, b []byte) {
		var messages []Message
		id, _, err := walkBatch(b, func(m Message) { messages = append(messages, m) })
		if err != nil {
			return
		}
		again := appendBatch(nil, id, messages)
		if got, count, err := walkBatch(again, func(Message) {}); got != id || count != len(messages) || err != nil || len(again) > batchSize(id.Topic, messages) {
			t.Fatalf("%x came back as %x", b, again)
		}
	})
}

func BenchmarkSyncAppend(b *testing.B) {
	for _, writers := range []int{1, 64} {
		b.Run(fmt.Sprint(writers, " writers"), func(b *testing.B) {
			s := start(b, b.TempDir(), Options{SyncFlush: true}, new(clock))
			var next atomic.Int64
			var wg sync.WaitGroup
			b.ResetTimer()
			for range writers {
				wg.Go(func() {
					for body := make([]byte, 128); next.Add(1) <= int64(b.N); {
						if _, err := s.Append("t", 0, Message{Body: body}); err != nil {
							b.Error(err)
						}
					}
				})
			}
			wg.Wait()
		})
	}
}
