package engine

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/perigeemq/perigee/storelib/internal/codec"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// rowsTopic has one message a batch, a trailer after each, and is wanted row by row.
const rowsTopic = "@rows"

func trailerOf(index uint64) []byte {
	b := append(bytes.Repeat([]byte{byte(index)}, 60), 0, 0, 0, 0)
	codec.Seal(b, 0)
	return b
}

var trailerSize = len(trailerOf(0))

func describe(topic string, batch []byte, hashes []uint64) ([]uint64, int, error) {
	if topic == rowsTopic {
		return hashes, trailerSize, nil
	}
	return append(hashes, parseMessage(batch).key), 0, nil
}

// sent is a batch that was appended.
type sent struct {
	message
	index, term, offset, ordinal uint64
}

func (s sent) data() []byte { return s.record(s.index, s.term).Data }

// history is what a group of replicas should hold.
type history struct {
	term, ordinal uint64
	batches       []sent
	ends, starts  map[QueueID]uint64
	settled       map[uint64]bool // the rows that are wanted no more
	bucket        bucket
}

func newHistory() *history {
	return &history{term: 1, ends: map[QueueID]uint64{}, starts: map[QueueID]uint64{}, settled: map[uint64]bool{}}
}

func (h *history) wants(id QueueID) Want {
	w := Want{Start: h.starts[id], Class: int64(len(id.Topic))}
	if id.Topic == rowsTopic {
		w.Holds = func(from, to uint64) bool {
			for from < to && h.settled[from] {
				from++
			}
			return from < to
		}
	}
	return w
}

func (h *history) wanted() []sent {
	return slices.DeleteFunc(slices.Clone(h.batches), func(s sent) bool { return !h.wants(s.QueueID).any(s.offset, s.offset+uint64(s.count)) })
}

// bucket is a Remote in memory.
type bucket struct {
	mu             sync.Mutex
	objects        map[string][]byte
	down           error
	reads, forgets int
}

func (b *bucket) put(place string, data []byte) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.objects == nil {
		b.objects = map[string][]byte{}
	}
	b.objects[place] = data
}

func (b *bucket) ReadAt(o Object, into []byte, off int64) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.reads++; b.down != nil {
		return b.down
	}
	if data := b.objects[o.Place]; off+int64(len(into)) <= int64(len(data)) {
		copy(into, data[off:])
		return nil
	}
	return ErrNotFound
}

func (b *bucket) Forget(Object) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.forgets++
}

// archivist is a replica that knows the commands of the archive.
type archivist struct {
	*replica
	*history
}

const (
	commandArchive = commandDrop + 1 + iota
	commandPlace
	commandDropObjects
	commandRoll
)

// openArchivist does not replay the log.
func openArchivist(fsys vfs.FS, dir string, segmentSize int64, h *history) (*archivist, error) {
	r, err := openReplica(fsys, dir, Options{SegmentSize: segmentSize, FlushInterval: time.Hour, Remote: &h.bucket})
	if err != nil {
		return nil, err
	}
	r.SetDescriber(describe)
	a := &archivist{r, h}
	r.other = a.applyOther
	if err := r.RaiseFormat(Format2); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return a, nil
}

func startArchivist(t fatalist, fsys vfs.FS, dir string, segmentSize int64, h *history) *archivist {
	t.Helper()
	a, err := openArchivist(fsys, dir, segmentSize, h)
	must(t, err)
	if t, ok := t.(interface{ Cleanup(func()) }); ok {
		t.Cleanup(func() { _ = a.Close() })
	}
	must(t, a.apply(a.LastIndex()))
	return a
}

func (a *archivist) applyOther(h Header, data []byte) (err error) {
	var ids []ObjectID
	if h.Command == commandPlace || h.Command == commandDropObjects {
		for text := range strings.FieldsSeq(string(data)) {
			if id, err := ParseObjectID(text); err == nil {
				ids = append(ids, id)
			}
		}
	}
	switch h.Command {
	case commandArchive:
		_, err = a.Archive(data, h.Index, h.Term)
	case commandPlace:
		_, place, _ := strings.Cut(string(data), " ")
		a.SetPlace(ids[0], place, h.Index)
	case commandDropObjects:
		a.DropObjects(ids, func(id QueueID) uint64 { return a.starts[id] }, h.Index)
	}
	return err
}

func (a *archivist) commit(command uint8, data []byte) error {
	index := a.applied + 1
	h := Header{Index: index, Term: a.term, Time: int64(index) * 10, Command: command, Sync: command == commandArchive, Roll: command == commandRoll}
	if err := a.Append([]Record{{Header: h, Data: data}}); err != nil {
		return err
	}
	return a.apply(index)
}

func (a *archivist) send(t fatalist, m message) {
	t.Helper()
	s := sent{m, a.applied + 1, a.term, a.ends[m.QueueID], a.ordinal}
	data := s.data()
	if m.Topic == rowsTopic {
		data = append(data, trailerOf(s.index)...)
	}
	must(t, a.commit(commandBatch, data))
	a.batches, a.ordinal = append(a.batches, s), a.ordinal+uint64(m.count)
	a.ends[m.QueueID] += uint64(m.count)
}

// sendMany sends to the three queues of each topic in turn.
func (a *archivist) sendMany(t fatalist, n, size int, topics ...string) {
	t.Helper()
	for i := range n {
		a.send(t, message{QueueID{topics[i%len(topics)], uint32(i / len(topics) % 3)}, uint32(1 + i%2), uint64(i % 7), size})
	}
}

func (a *archivist) dropTopic(t fatalist, topic string) {
	t.Helper()
	must(t, a.commit(commandDrop, message{QueueID: QueueID{Topic: topic}}.record(0, 0).Data))
	a.batches = slices.DeleteFunc(a.batches, func(s sent) bool { return s.Topic == topic })
	for id := range a.ends {
		if id.Topic == topic {
			delete(a.ends, id)
			delete(a.starts, id)
		}
	}
}

// plan ends the active segment, and plans a step for all of the log before the next.
func (a *archivist) plan(t fatalist, room int64) Step {
	t.Helper()
	must(t, a.commit(commandRoll, nil))
	must(t, a.settleWorker())
	step, err := a.PlanStep(context.Background(), a.applied-1, a.wants, room)
	must(t, err)
	return step
}

// step archives all of the log, and waits for that.
func (a *archivist) step(t fatalist, room int64) Step {
	t.Helper()
	step := a.plan(t, room)
	must(t, a.commit(commandArchive, step.Plan))
	must(t, a.Settle())
	return step
}

func (a *archivist) dropUnwanted(t fatalist) []ObjectID {
	t.Helper()
	ids, err := a.UnwantedObjects(context.Background(), a.wants)
	must(t, err)
	must(t, a.commit(commandDropObjects, []byte(strings.Trim(fmt.Sprint(ids), "[]"))))
	return ids
}

func (a *archivist) bytesOf(t fatalist, o Object) []byte {
	t.Helper()
	b := make([]byte, o.Size+1)
	n, err := a.ReadObject(o.ID, b, 0)
	if int64(n) != o.Size || !errors.Is(err, io.EOF) {
		t.Fatalf("read %d of the %d bytes of object %v: %v", n, o.Size, o.ID, err)
	}
	return b[:n]
}

func (a *archivist) upload(t fatalist, o Object) {
	t.Helper()
	place := "bucket/" + o.ID.String()
	a.bucket.put(place, a.bytesOf(t, o))
	must(t, a.commit(commandPlace, []byte(o.ID.String()+" "+place)))
}

// follow appends and applies the records of another replica.
func (a *archivist) follow(t fatalist, records []Record) {
	t.Helper()
	for _, r := range records {
		if r.Index > a.applied {
			must(t, a.Append([]Record{r}))
			must(t, a.apply(r.Index))
		}
	}
}

func (a *archivist) records(t fatalist) (records []Record) {
	t.Helper()
	for index := a.FirstIndex(); index <= a.LastIndex(); index++ {
		h, data, err := a.Read(index, nil)
		must(t, err)
		records = append(records, Record{Header: h, Data: data})
	}
	return records
}

// readOne reads a batch by its offset.
func (a *archivist) readOne(s sent) (Entry, error) {
	entries, err := a.FindQueue(s.QueueID).Entries(s.offset+uint64(s.count)-1, make([]Entry, 3))
	if err != nil || len(entries) == 0 {
		return Entry{}, fmt.Errorf("%d entries of %v at %d: %w", len(entries), s.QueueID, s.offset, err)
	}
	for i, en := range entries[1:] {
		if en.Offset != entries[i].Offset+uint64(entries[i].Count) {
			return Entry{}, fmt.Errorf("entries are not consecutive: %+v", entries)
		}
	}
	return entries[0], a.check(s, entries[0])
}

func (a *archivist) check(s sent, en Entry) error {
	if en.Offset != s.offset || en.Ordinal != s.ordinal || en.Count != s.count || en.Term != s.term || en.Time != int64(s.index)*10 {
		return fmt.Errorf("the entry of %+v is %+v", s, en)
	}
	want := s.data()
	data, err := a.ReadBatch(en, nil)
	if err == nil && s.Topic == rowsTopic {
		data, err = a.ReadBatch(en.Trailer(uint32(trailerSize)), data)
		want = append(want, trailerOf(s.index)...)
	}
	if err == nil && !bytes.Equal(data, want) {
		return fmt.Errorf("the batch of %+v has other bytes", s)
	}
	return err
}

// expectQueues checks that everything that is wanted is in its queue.
func (a *archivist) expectQueues(t fatalist) {
	t.Helper()
	for _, s := range a.wanted() {
		_, err := a.readOne(s)
		must(t, err)
	}
}

// expectAll checks that every way of reading gives everything that is wanted.
func (a *archivist) expectAll(t fatalist) {
	t.Helper()
	const anyKey = 1 << 63
	type query struct {
		topic string
		key   uint64
	}
	expected, firstOfTerm := map[query][]uint64{}, map[string]bool{}
	for _, s := range a.wanted() {
		en, err := a.readOne(s)
		must(t, err)
		must(t, a.check(s, Entry{Offset: en.Offset, Ordinal: en.Ordinal, Position: en.Position, Size: en.Size, Count: en.Count, Time: en.Time, Term: en.Term}))
		id, found, err := a.ByOrdinal(s.ordinal + uint64(s.count) - 1)
		if must(t, err); id != s.QueueID || found.Position != en.Position {
			t.Fatalf("ordinal %d is at %v %+v, want %+v", s.ordinal, id, found, s)
		}
		q := a.FindQueue(s.QueueID)
		start, end := q.Bounds()
		if start >= s.offset+uint64(s.count) || end != a.ends[s.QueueID] {
			t.Fatalf("the bounds of %+v are %d and %d", s, start, end)
		}
		if at, err := q.OffsetAt(en.Time); err != nil || at != max(s.offset, start) {
			t.Fatalf("the offset at the time of %+v is %d, error %v", s, at, err)
		}
		if name := fmt.Sprint(s.QueueID, s.term); !firstOfTerm[name] {
			firstOfTerm[name] = true
			before, _ := q.OffsetAfterTerm(s.term - 1)
			if after, err := q.OffsetAfterTerm(s.term); err != nil || before > max(s.offset, start) || after <= s.offset {
				t.Fatalf("the term of %+v is from offset %d to %d, error %v", s, before, after, err)
			}
		}
		if term, err := q.LastTerm(); s.offset+uint64(s.count) == end && (err != nil || term != s.term) {
			t.Fatalf("the last term of %+v is %d, error %v", s, term, err)
		}
		expected[query{s.Topic, anyKey}] = append(expected[query{s.Topic, anyKey}], s.ordinal)
		if s.Topic != rowsTopic {
			expected[query{s.Topic, s.key}] = append(expected[query{s.Topic, s.key}], s.ordinal)
		}
	}
	for q, want := range expected {
		all := a.ByKey(q.topic, q.key, 0, 0)
		if q.key == anyKey {
			all = a.ByTime(q.topic, 0, 0)
		}
		var got []uint64
		for _, found := range collect(t, all) {
			wanted := slices.Contains(want, found.Ordinal)
			// The segment of an unwanted batch may go between the look-up and the read.
			if _, err := a.ReadBatch(found.Entry, nil); err != nil && (wanted || !errors.Is(err, ErrTrimmed)) || found.Topic != q.topic {
				t.Fatalf("%+v gives %+v, error %v", q, found, err)
			}
			if wanted {
				got = append(got, found.Ordinal)
			}
		}
		if !slices.Equal(got, want) {
			t.Fatalf("%+v gives the ordinals %v, want %v", q, got, want)
		}
	}
}

// expectFiles checks that the archive's directory holds the local objects and nothing else.
func (a *archivist) expectFiles(t fatalist) {
	t.Helper()
	var want, got []string
	for _, o := range a.Objects() {
		if o.Place == "" {
			want = append(want, fmt.Sprintf("%v.%016x", o.ID, o.Digest))
		}
	}
	entries, err := a.fs.List(a.path(archiveName))
	must(t, err)
	for _, entry := range entries {
		got = append(got, entry.Name)
	}
	if slices.Sort(want); !slices.Equal(got, want) || a.log.HasKept() {
		t.Fatalf("the archive has the files %v, want %v; trimmed segments are kept: %v", got, want, a.log.HasKept())
	}
}

// settle has every file removed that can be, as the next checkpoint would.
func (a *archivist) settle(t fatalist) {
	t.Helper()
	a.checkpoint()
	must(t, a.Settle())
}
