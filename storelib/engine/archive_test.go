package engine

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"testing"
	"time"

	"github.com/perigeemq/perigee/storelib/internal/archive"
	"github.com/perigeemq/perigee/storelib/storetest"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// withSteps returns a store with one object for each of so many steps.
func withSteps(t *testing.T, disk *storetest.Disk, steps int) *archivist {
	t.Helper()
	a := startArchivist(t, disk.FS(), "/data", 64<<10, newHistory())
	for range steps {
		a.sendMany(t, 12, 300, "orders")
		a.step(t, 0)
	}
	return a
}

func (a *archivist) fileOf(o Object) string { return a.objectPath(archive.NameOf(&o)) }

func overwrite(t *testing.T, fsys vfs.FS, path string, off int64, b []byte) {
	t.Helper()
	must(t, vfs.Update(fsys, path, vfs.ReadWrite, func(f vfs.File) error { return f.Write(off, b) }))
}

func lastError[T any](all iter.Seq2[T, error]) (last error) {
	for _, err := range all {
		last = err
	}
	return last
}

func expectMissing(t *testing.T, err error, id ObjectID) {
	t.Helper()
	m, ok := errors.AsType[*MissingError](err)
	if !ok || m.ID != id || !errors.Is(err, ErrMissing) || errors.Is(err, ErrTrimmed) || errors.Is(err, ErrNotFound) {
		t.Errorf("got %v, want object %v to be missing", err, id)
	}
}

func TestStepKeepsWhatIsWantedByTopicAndClass(t *testing.T) {
	t.Parallel()
	a := startArchivist(t, storetest.NewDisk().FS(), "/data", 1<<20, newHistory())
	a.sendMany(t, 60, 2000, "large", "spent")
	a.sendMany(t, 9, 10, "aa", "bb", "ccc") // the class is the length of the name
	for queue := range uint32(3) {
		a.starts[QueueID{"spent", queue}] = a.ends[QueueID{"spent", queue}]
	}
	step := a.plan(t, 256<<10)
	survey, err := a.SurveyStep(t.Context(), step.Through, a.wants)
	must(t, err)
	var kept int64
	for _, s := range a.wanted() {
		kept += int64(len(s.data()))
	}
	if logged := a.Segments()[0].Bytes; step.Kept != kept || step.Freed != logged-kept || fmt.Sprint(survey) != fmt.Sprint(step.Survey) {
		t.Errorf("the plan says %+v and the survey %+v, of %d bytes of which %d are wanted", step.Survey, survey, logged, kept)
	}
	must(t, a.commit(commandArchive, step.Plan))
	must(t, a.Settle())
	var got [][]string
	for _, o := range a.Objects() {
		got = append(got, nil)
		for _, topic := range o.Topics {
			got[len(got)-1] = append(got[len(got)-1], topic.Topic)
		}
	}
	if want := "[[large] [aa bb] [ccc]]"; fmt.Sprint(got) != want {
		t.Errorf("the objects hold %v, want %s", got, want)
	}
	a.expectAll(t)
	if _, err := a.FindQueue(QueueID{"spent", 0}).Entries(0, make([]Entry, 1)); !errors.Is(err, ErrTrimmed) {
		t.Errorf("reading what was not wanted: %v", err)
	}
	en, _ := a.readOne(a.batches[0])
	if data, _, err := a.LendBatch(en); data != nil || err != nil {
		t.Errorf("LendBatch gives %d bytes and %v", len(data), err)
	}
}

func TestBadStepsAreRefused(t *testing.T) {
	t.Parallel()
	a := withSteps(t, storetest.NewDisk(), 3)
	a.sendMany(t, 3, 10, "orders")
	objects, step := a.Objects(), a.plan(t, 0)
	merge, err := a.PlanMerge(t.Context(), []ObjectID{objects[0].ID, objects[1].ID}, a.wants, 0)
	must(t, err)
	calls := map[string]error{}
	_, calls["a step through records that may not be applied"] = a.PlanStep(t.Context(), a.applied, a.wants, 0)
	_, calls["a step through archived records"] = a.PlanStep(t.Context(), a.ArchivedThrough(), a.wants, 0)
	_, calls["negative room"] = a.PlanStep(t.Context(), step.Through, a.wants, -1)
	_, calls["a merge around an object"] = a.PlanMerge(t.Context(), []ObjectID{objects[0].ID, objects[2].ID}, a.wants, 0)
	_, calls["a merge of one object twice"] = a.PlanMerge(t.Context(), []ObjectID{objects[0].ID, objects[0].ID}, a.wants, 0)
	_, calls["a merge of nothing"] = a.PlanMerge(t.Context(), nil, a.wants, 0)
	_, calls["a merge beyond the room"] = a.PlanMerge(t.Context(), []ObjectID{objects[0].ID, objects[1].ID}, a.wants, 100)
	_, calls["a cut plan"] = a.Archive(step.Plan[:len(step.Plan)-1], a.applied+1, 1)
	_, calls["a step beyond its own command"] = a.Archive(step.Plan, step.Through, 1)
	_, calls["format 1"] = start(t, t.TempDir(), manual).Archive(step.Plan, 1000, 1)
	_, calls["an id with a sign"] = ParseObjectID("1-+2-3")
	must(t, a.commit(commandArchive, step.Plan))
	a.upload(t, objects[0])
	_, calls["a step twice"] = a.Archive(step.Plan, a.applied+1, 1)
	_, calls["a merge of an object that was placed since"] = a.Archive(merge.Plan, a.applied+1, 1)
	calls["a copy of an object that has a place"] = a.PutObject(objects[0].ID, bytes.NewReader(a.bytesOf(t, objects[0])))
	for name, err := range calls {
		if !errors.Is(err, ErrInvalid) {
			t.Errorf("%s: got %v, want ErrInvalid", name, err)
		}
	}
	a.expectAll(t)
}

func TestReplicasBuildTheSameBytes(t *testing.T) {
	t.Parallel()
	leader := startArchivist(t, storetest.NewDisk().FS(), "/data", 64<<10, newHistory())
	leader.sendMany(t, 90, 300, "orders", "gone", "bb")
	step := leader.plan(t, 16<<10)
	records := leader.records(t)
	must(t, leader.commit(commandArchive, step.Plan))
	must(t, leader.Settle())
	leader.dropTopic(t, "gone")
	records = append(records, leader.records(t)...)

	// This one has other segments, and has dropped a topic by the time that it builds.
	follower := startArchivist(t, storetest.NewDisk().FS(), "/data", 7<<10, leader.history)
	follower.builder.describer.Store(nil)
	for i := range records {
		records[i].Roll = false
	}
	follower.follow(t, records)
	if must(t, follower.Settle()); follower.FirstIndex() != 1 {
		t.Fatalf("the log begins at %d before any object is built", follower.FirstIndex())
	}
	follower.SetDescriber(describe)
	must(t, follower.Settle())
	for _, o := range leader.Objects() {
		if !bytes.Equal(leader.bytesOf(t, o), follower.bytesOf(t, o)) {
			t.Errorf("object %v differs", o.ID)
		}
	}
	if follower.expectAll(t); follower.FirstIndex() == 1 || fmt.Sprint(follower.Objects()) != fmt.Sprint(leader.Objects()) {
		t.Errorf("the log begins at %d, with the objects %+v", follower.FirstIndex(), follower.Objects())
	}
}

func (a *archivist) installFrom(t *testing.T, leader *archivist) {
	t.Helper()
	_, _, base, err := leader.Base()
	must(t, err)
	recovery, err := a.Install(base)
	must(t, err)
	a.applied = recovery.Index
	a.follow(t, leader.records(t))
	a.settle(t)
}

func TestNewReplicaIsFilledWithVerifiedCopies(t *testing.T) {
	t.Parallel()
	leader := withSteps(t, storetest.NewDisk(), 4)
	objects := leader.Objects()
	a := startArchivist(t, storetest.NewDisk().FS(), "/data", 64<<10, leader.history)
	if a.installFrom(t, leader); fmt.Sprint(a.MissingObjects()) != fmt.Sprint(objects) {
		t.Fatalf("missing are %+v, want all", a.MissingObjects())
	}
	_, err := a.readOne(a.batches[0])
	expectMissing(t, err, objects[0].ID)
	_, _, err = a.ByOrdinal(0)
	expectMissing(t, err, objects[0].ID)
	_, err = a.FindQueue(QueueID{"orders", 0}).OffsetAt(0)
	expectMissing(t, err, objects[0].ID)
	err = lastError(a.ByKey("orders", 1, 0, 0))
	expectMissing(t, err, objects[0].ID)

	// Another store's object has the same id, size and entries, and other batches.
	other := startArchivist(t, storetest.NewDisk().FS(), "/data", 64<<10, newHistory())
	for _, s := range leader.batches[:12] {
		s.key++
		other.send(t, s.message)
	}
	other.step(t, 0)
	good, foreign := leader.bytesOf(t, objects[0]), other.bytesOf(t, other.Objects()[0])
	if other.Objects()[0].ID != objects[0].ID || len(foreign) != len(good) {
		t.Fatalf("the other store has %+v", other.Objects())
	}
	bad := [][]byte{foreign, leader.bytesOf(t, objects[1]), good[:len(good)-1], slices.Concat(good[:archive.HeaderSize], foreign[archive.HeaderSize:1000], good[1000:])}
	for i := 0; i < len(good); i += 61 {
		bad = append(bad, slices.Clone(good))
		bad[len(bad)-1][i] ^= 4
	}
	for i, data := range bad {
		if err := a.PutObject(objects[0].ID, bytes.NewReader(data)); !errors.Is(err, ErrInvalid) {
			t.Errorf("bad copy %d: got %v, want ErrInvalid", i, err)
		}
	}
	if err := a.PutObject(ObjectID{Term: 9}, bytes.NewReader(good)); !errors.Is(err, ErrNotFound) {
		t.Errorf("a copy of an object that is not listed: %v", err)
	}

	described, err := DecodeObject(objects[0].Encode())
	must(t, errors.Join(err, VerifyObject(t.Context(), described, bytes.NewReader(good))))

	// One object can be read while its neighbours are missing.
	must(t, a.PutObject(objects[2].ID, bytes.NewReader(leader.bytesOf(t, objects[2]))))
	for _, s := range a.batches[24:36] {
		_, err := a.readOne(s)
		must(t, err)
	}
	for i, o := range a.MissingObjects() {
		if a.MissingCount() != 3-i {
			t.Errorf("%d are counted as missing, want %d", a.MissingCount(), 3-i)
		}
		must(t, a.PutObject(o.ID, bytes.NewReader(leader.bytesOf(t, o))))
	}
	a.expectAll(t)
	a.expectFiles(t)

	// A later base leaves the objects that it or the log after it lists, and nothing of another history.
	for _, s := range a.batches[:12] {
		a.starts[s.QueueID] = s.offset + uint64(s.count)
	}
	leader.dropUnwanted(t)
	for _, r := range []*archivist{a, other} {
		r.history = leader.history
		r.installFrom(t, leader)
	}
	a.expectFiles(t)
	a.expectAll(t)
	if files, _ := other.fs.List(other.path(archiveName)); len(files) > 0 || len(a.Objects()) != 3 {
		t.Errorf("the other store keeps %v, and this one lists %+v", files, a.Objects())
	}
}

func TestDamagedObjectIsFoundAndReplaced(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(t *testing.T, fsys vfs.FS, path string, other []byte){
		"a batch":   func(t *testing.T, fsys vfs.FS, path string, _ []byte) { overwrite(t, fsys, path, 100, []byte{0xEE}) },
		"removed":   func(t *testing.T, fsys vfs.FS, path string, _ []byte) { must(t, fsys.Remove(path)) },
		"exchanged": func(t *testing.T, fsys vfs.FS, path string, other []byte) { overwrite(t, fsys, path, 0, other) },
		"cut short": func(t *testing.T, fsys vfs.FS, path string, _ []byte) {
			must(t, vfs.Update(fsys, path, vfs.ReadWrite, func(f vfs.File) error { return f.Truncate(2000) }))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			disk := storetest.NewDisk()
			a := withSteps(t, disk, 2)
			o := a.Objects()[0]
			good := a.bytesOf(t, o)
			damage(t, disk.FS(), a.fileOf(o), a.bytesOf(t, a.Objects()[1]))
			var scrubbed []string
			for d, err := range a.Scrub(t.Context(), 0) {
				must(t, err)
				scrubbed = append(scrubbed, d.File)
			}
			if !slices.Equal(scrubbed, []string{a.fileOf(o)}) || len(a.MissingObjects()) != 1 {
				t.Errorf("Scrub finds %v, and missing are %+v", scrubbed, a.MissingObjects())
			}
			must(t, <-a.checkpoint())
			must(t, a.Close())
			report, err := VerifyOn(t.Context(), disk.FS(), "/data")
			if must(t, err); len(report.Problems) != 1 || report.Problems[0].File != a.fileOf(o) || report.Problems[0].Derived {
				t.Errorf("Verify finds %+v", report.Problems)
			}
			a = startArchivist(t, disk.FS(), "/data", 64<<10, a.history)
			_, err = a.readOne(a.batches[0])
			expectMissing(t, err, o.ID)
			_, err = a.ReadObject(o.ID, make([]byte, 1), 0)
			expectMissing(t, err, o.ID)
			must(t, a.PutObject(o.ID, bytes.NewReader(good)))
			a.expectAll(t)
		})
	}
}

// The log keeps a segment whose objects cannot be built from it, until it is repaired.
func TestDamageInTheLogHoldsTheTrim(t *testing.T) {
	t.Parallel()
	disk := storetest.NewDisk()
	a := startArchivist(t, disk.FS(), "/data", 64<<10, newHistory())
	a.sendMany(t, 12, 300, "orders")
	step, records := a.plan(t, 0), a.records(t)
	must(t, a.Sync())
	overwrite(t, disk.FS(), fmt.Sprintf("/data/%s/%020d", logName, 0), 8<<10+100, []byte{0xEE})
	_, err := a.PlanStep(t.Context(), step.Through, a.wants, 0)
	damage, ok := errors.AsType[*DamageError](err)
	if !ok {
		t.Fatalf("planning gives %v", err)
	}
	must(t, a.commit(commandArchive, step.Plan))
	if must(t, a.Settle()); a.FirstIndex() != 1 || len(a.MissingObjects()) != 1 {
		t.Fatalf("the log begins at %d, with %+v", a.FirstIndex(), a.ArchiveUsage())
	}
	must(t, a.Repair(damage, func(index uint64) (Record, error) { return records[index-1], nil }))
	if must(t, a.Settle()); a.FirstIndex() == 1 {
		t.Error("the log is not trimmed after the repair")
	}
	a.expectAll(t)
}

func TestPlacedObjectsAreReadFromTheBucket(t *testing.T) {
	t.Parallel()
	disk := storetest.NewDisk()
	a := withSteps(t, disk, 5)
	objects := a.Objects()
	for _, o := range objects[:3] {
		a.upload(t, o)
	}
	a.settle(t)
	a.expectFiles(t)
	a.expectAll(t)
	q := a.FindQueue(QueueID{"orders", 0})
	if below, remote := q.Archived(); below != a.ends[QueueID{"orders", 0}] || !remote {
		t.Errorf("archived below %d, remote %v", below, remote)
	}
	must(t, a.Close())
	if report := expectVerifiedOn(t, disk.FS(), "/data"); len(report.Placed) != 3 || report.Objects != 2 {
		t.Errorf("Verify checked %d objects, and names %d as placed", report.Objects, len(report.Placed))
	}

	a.bucket.down, a.bucket.reads = errors.New("the bucket is down"), 0
	a = startArchivist(t, disk.FS(), "/data", 64<<10, a.history)
	for _, s := range a.batches[36:] {
		_, err := a.readOne(s)
		must(t, err)
	}
	q = a.FindQueue(QueueID{"orders", 0})
	_, termErr := q.LastTerm()
	if _, err := q.OffsetAfterTerm(1); err != nil || termErr != nil || a.bucket.reads > 0 {
		t.Errorf("the start and the local reads asked the bucket %d times: %v, %v", a.bucket.reads, err, termErr)
	}
	if _, err := a.readOne(a.batches[0]); !errors.Is(err, a.bucket.down) || errors.Is(err, ErrMissing) {
		t.Errorf("with the bucket down: %v", err)
	}
	a.bucket.down = nil
	place := "bucket/" + objects[0].ID.String()
	for _, content := range [][]byte{nil, a.bytesOf(t, objects[1])} {
		a.bucket.put(place, content)
		_, err := a.readOne(a.batches[0])
		expectMissing(t, err, objects[0].ID)
	}
	if a.bucket.forgets == 0 || len(a.MissingObjects()) > 0 {
		t.Errorf("the bucket was told to forget %d times, and peers would be asked for %+v", a.bucket.forgets, a.MissingObjects())
	}
	// Whoever finds the bytes of ReadObject wrong must not be given the same from a cache.
	before := a.bucket.forgets
	if must(t, a.CheckObject(t.Context(), objects[0].ID)); a.bucket.forgets != before+1 {
		t.Error("a check leaves what was read of the bucket")
	}

	// A lost object goes once a later one shows that nothing in it is wanted.
	for _, s := range a.batches[:12] {
		a.starts[s.QueueID] = s.offset + uint64(s.count)
	}
	if ids := a.dropUnwanted(t); !slices.Equal(ids, []ObjectID{objects[0].ID}) {
		t.Errorf("unwanted are %v", ids)
	}
}

// A restore takes an object back from the bucket. Replaying its upload must not remove the file.
func TestReplayKeepsAFileThatALaterCommandNeeds(t *testing.T) {
	t.Parallel()
	disk := storetest.NewDisk()
	a := withSteps(t, disk, 1)
	o := a.Objects()[0]
	data := a.bytesOf(t, o)
	a.upload(t, o)
	uploaded := a.applied
	must(t, a.Settle())
	must(t, a.commit(commandPlace, []byte(o.ID.String())))
	must(t, a.PutObject(o.ID, bytes.NewReader(data)))
	must(t, a.Close())
	a, err := openArchivist(disk.FS(), "/data", 64<<10, a.history)
	must(t, err)
	defer a.Close()
	for _, index := range []uint64{a.applied, uploaded, a.LastIndex()} {
		must(t, a.apply(index))
		a.settle(t)
	}
	a.expectFiles(t)
	a.expectAll(t)
}

func TestMergeJoinsObjectsAndFreesWhatIsUnwanted(t *testing.T) {
	t.Parallel()
	disk := storetest.NewDisk()
	a := startArchivist(t, disk.FS(), "/data", 64<<10, newHistory())
	for range 5 {
		a.sendMany(t, 12, 300, "aa", "bb")
		a.step(t, 0)
	}
	a.dropTopic(t, "bb")
	var ids []ObjectID
	for _, o := range a.Objects() {
		ids = append(ids, o.ID)
	}
	before := a.ArchiveUsage().LocalBytes
	survey, err := a.SurveyObject(t.Context(), ids[0], a.wants)
	if must(t, err); survey.Kept != a.Objects()[0].Topics[0].Bytes || survey.Freed != survey.Kept {
		t.Errorf("of an object that is half wanted, the survey says %+v", survey)
	}
	step, err := a.PlanMerge(t.Context(), ids, a.wants, 0)
	must(t, err)
	stale, _ := a.readOne(a.batches[7])

	// Until the new object is built, also across a restart, the old ones are read.
	a.builder.describer.Store(nil)
	must(t, a.commit(commandArchive, step.Plan))
	a.settle(t)
	a.expectAll(t)
	must(t, a.Close())
	a = startArchivist(t, disk.FS(), "/data", 64<<10, a.history)
	a.settle(t)
	a.expectAll(t)
	a.expectFiles(t)
	stale.home = 0
	must(t, a.check(a.batches[7], stale))
	if u := a.ArchiveUsage(); u.Objects != 1 || u.LocalBytes != before-step.Freed || u.LocalBytes > before/2 {
		t.Errorf("%+v, from %d bytes by %+v", u, before, step.Survey)
	}
}

func TestKeysAreFoundInManyObjects(t *testing.T) {
	t.Parallel()
	disk := storetest.NewDisk()
	a := startArchivist(t, disk.FS(), "/data", 1<<20, newHistory())
	a.sendMany(t, 2*probeWindow, 600, "orders")
	if step := a.step(t, 1<<10); step.Objects != len(a.batches) {
		t.Fatalf("%d objects", step.Objects)
	}
	lost := a.Objects()[200]
	must(t, disk.FS().Remove(a.fileOf(lost)))
	var times []int64
	var err error
	for found, findErr := range a.ByKey("orders", 3, 0, 0) {
		if err = findErr; err == nil {
			times = append(times, found.Time)
		}
	}
	expectMissing(t, err, lost.ID)
	if len(times) != 29 || !slices.IsSorted(times) { // every seventh before the lost one
		t.Errorf("found the batches at %v", times)
	}
}

func TestCeilingsHoldInTheArchive(t *testing.T) {
	t.Parallel()
	a := withSteps(t, storetest.NewDisk(), 2)
	a.SetCeilings([]Ceiling{{End: a.batches[18].ordinal, Time: 50}})
	late := collect(t, a.ByTime("orders", 51, 0))
	early := collect(t, a.ByTime("orders", 50, 50))
	offset, err := a.FindQueue(a.batches[18].QueueID).OffsetAt(51)
	if must(t, err); len(late) != 6 || len(early) != 14 || early[13].Time != 50 || offset != a.batches[18].offset {
		t.Errorf("%d batches are after the ceiling, from offset %d, and %d at it", len(late), offset, len(early))
	}
}

// Rows longer than a page of entries, and batches larger than a piece.
func TestLargeObjects(t *testing.T) {
	t.Parallel()
	a := startArchivist(t, vfs.OS{}, scratchDir(t), DefaultSegmentSize, newHistory())
	a.sendMany(t, 700, 10, "orders")
	a.sendMany(t, 3, 1500<<10, "orders")
	a.step(t, 0)
	a.expectAll(t)
	must(t, a.CheckObject(t.Context(), a.Objects()[0].ID))
	entries, err := a.FindQueue(QueueID{"orders", 1}).Entries(10, make([]Entry, 500))
	if must(t, err); len(entries) < 220 || entries[0].Offset > 10 {
		t.Errorf("got %d entries", len(entries))
	}
	must(t, a.Close())
	var batches int
	must(t, DumpObjects(a.dir, func(_ ObjectID, at Located, data []byte) error {
		if batches++; parseMessage(data).QueueID != at.QueueID {
			t.Errorf("%+v has a batch of another queue", at)
		}
		return nil
	}))
	if batches != len(a.batches) {
		t.Errorf("dumped %d batches of %d", batches, len(a.batches))
	}
}

func TestScrubOfObjectsEndsWithItsContext(t *testing.T) {
	t.Parallel()
	a := withSteps(t, storetest.NewDisk(), 1)
	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	last := lastError(a.Scrub(ctx, 2000)) // the log takes a tenth of a second, and the object two
	if !errors.Is(last, context.DeadlineExceeded) || len(a.MissingObjects()) > 0 {
		t.Errorf("Scrub ends with %v, and %+v", last, a.ArchiveUsage())
	}
}
