package engine

import (
	"bytes"
	"errors"
	"math"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/perigeemq/perigee/storelib/internal/mapped"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// diskDir is a temporary directory whose pages are written back and can be evicted.
func diskDir(t *testing.T) string {
	dir := t.TempDir()
	var st unix.Statfs_t
	if must(t, unix.Statfs(dir, &st)); st.Type != unix.EXT4_SUPER_MAGIC && st.Type != unix.XFS_SUPER_MAGIC {
		t.Skip("needs ext4 or XFS")
	}
	return dir
}

func TestLittleIsWrittenTwice(t *testing.T) {
	const size = 500_000
	e := start(t, diskDir(t), Options{FlushInterval: time.Hour}).Engine
	// When other programs write much, the kernel writes warmed pages back early. That only adds, so the least counts.
	burst := func(perSync int) {
		t.Helper()
		least := math.Inf(1)
		for attempt := 0; attempt < 5 && least > 1.2; attempt++ {
			before := diskBytes(t)
			for range 3 {
				for range perSync {
					put(t, e, size)
				}
				must(t, e.Sync())
			}
			least = min(least, float64(diskBytes(t)-before)/float64(3*perSync*size))
		}
		if least > 1.2 {
			t.Errorf("with a sync every %d bytes, each is written %.2f times", perSync*size, least)
		}
	}
	burst(6)
	burst(40)

	const count = 50
	before := diskBytes(t)
	for range count {
		must(t, e.Append([]Record{{Header: Header{Index: e.LastIndex() + 1, Sync: true}, Data: make([]byte, 200)}}))
	}
	if each := (diskBytes(t) - before) / count; each > 16<<10 {
		t.Errorf("a small synced append after a burst writes %d bytes", each)
	}
}

func TestWarmingDirtiesNothing(t *testing.T) {
	e := start(t, diskDir(t), Options{FlushInterval: time.Hour}).Engine
	before := diskBytes(t)
	put(t, e, 200)
	awaitCondition(func() bool { return e.LogTraffic().Warmed >= 256<<10 })
	must(t, e.Sync())
	if written := diskBytes(t) - before; written > 64<<10 {
		t.Errorf("one small record wrote %d bytes", written)
	}
}

func TestOnlyWhatIsInMemoryIsLent(t *testing.T) {
	dir := diskDir(t)
	e := start(t, dir, Options{}).Engine
	old, want := put(t, e, 100_000)
	for range 40 {
		put(t, e, 500_000)
	}
	recent, _ := put(t, e, 100_000)
	must(t, e.Close())
	e, err := Open(dir, Options{})
	must(t, err)
	defer e.Close()
	lent := func(entry Entry) []byte {
		data, loan, err := e.LendBatch(entry)
		must(t, err)
		defer loan.Release()
		return bytes.Clone(data)
	}
	f, err := os.Open(firstSegment(dir))
	must(t, err)
	must(t, errors.Join(unix.Fadvise(int(f.Fd()), 0, 8<<20, unix.FADV_DONTNEED), f.Close()))
	if _, _, record, _, err := e.LendRecordUnverified(2); lent(old) != nil || record != nil || err != nil {
		t.Fatalf("evicted bytes were lent; error %v", err)
	}
	if data, err := e.ReadBatch(old, nil); err != nil || !bytes.Equal(data, want) || e.LogTraffic().Copied != 100_000 {
		t.Fatalf("reading evicted bytes: error %v, traffic %+v", err, e.LogTraffic())
	}
	if !bytes.Equal(lent(old), want) || lent(recent) == nil {
		t.Error("bytes in memory that another process wrote were not lent")
	}
}

// sparseFile is a file on a file system that reserves nothing.
type sparseFile struct{ vfs.File }

func (f sparseFile) Reserve(size int64) error {
	if have, err := f.Size(); err != nil || size <= have {
		return err
	}
	return f.Truncate(size)
}

func TestAFullDiskThatCannotReserveIsAnError(t *testing.T) {
	for _, size := range []int{1000, 100_000} {
		dir := t.TempDir()
		if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "size=2m"); err != nil {
			t.Skipf("mounting a small file system needs root: %v", err)
		}
		t.Cleanup(func() { must(t, unix.Unmount(dir, unix.MNT_DETACH)) })
		e := startOn(t, wrappingFS{vfs.OS{}, func(f vfs.File) vfs.File { return sparseFile{f} }}, dir, Options{}).Engine
		records := sealedRecord(size)
		var err error
		for err == nil {
			records[0].Index++
			err = e.Append(records)
		}
		if !errors.Is(err, mapped.ErrFault) {
			t.Fatalf("appending to a full disk: %v", err)
		}
		if _, data, err := e.Read(records[0].Index-1, nil); err != nil || !bytes.Equal(data, records[0].Data) {
			t.Errorf("the last record that fitted: %v", err)
		}
	}
}
