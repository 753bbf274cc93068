package engine

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/perigeemq/perigee/storelib/internal/codec"
)

func firstSegment(dir string) string { return filepath.Join(dir, logName, "00000000000000000000") }

// put appends a record that is one batch of a size, and returns the batch's place and bytes.
func put(t testing.TB, e *Engine, size int) (Entry, []byte) {
	t.Helper()
	records, extent := sealedRecord(size), e.log.Extent()
	records[0].Index = extent.Next
	must(t, e.Append(records))
	return Entry{Position: extent.End + 40, Size: uint32(size)}, records[0].Data
}

func TestLendingCopiesAndAllocatesNothing(t *testing.T) {
	e := start(t, t.TempDir(), Options{}).Engine
	entry, want := put(t, e, 100_000)
	allocations := testing.AllocsPerRun(9, func() {
		batch, first, batchErr := e.LendBatch(entry)
		h, checksum, record, second, recordErr := e.LendRecordUnverified(1)
		if batchErr != nil || recordErr != nil || !bytes.Equal(batch, want) || &batch[0] != &record[0] || len(record) != len(want) {
			t.Fatalf("lent %d and %d bytes, errors %v and %v", len(batch), len(record), batchErr, recordErr)
		}
		if h.Index != 1 || checksum != codec.CRC(want) {
			t.Fatalf("header %+v, checksum %x", h, checksum)
		}
		first.Release()
		second.Release()
	})
	if traffic := e.LogTraffic(); allocations != 0 || traffic.Lent != 20*100_000 || traffic.Copied != 0 {
		t.Errorf("%v allocations, traffic %+v", allocations, traffic)
	}
	Loan{}.Release()
	if _, _, err := e.LendBatch(Entry{Position: entry.Position + 1, Size: 20}); !errors.Is(err, ErrInvalid) {
		t.Errorf("a range that is no batch: %v", err)
	}
}

func TestALoanHoldsUpNothingAndOutlivesEverything(t *testing.T) {
	dir := t.TempDir()
	r := start(t, dir, manual)
	must(t, r.fill(100))
	_, _, data, loan, err := r.LendRecordUnverified(1)
	must(t, err)
	r.Trim(90)
	must(t, r.Settle())
	if _, err := os.Stat(firstSegment(dir)); !errors.Is(err, os.ErrNotExist) {
		t.Fatalf("retention left the lent segment: %v", err)
	}
	_, err = r.Install(makeBase(t))
	must(t, errors.Join(err, r.Close()))
	if !bytes.Equal(data, numbered(1).Data) {
		t.Error("the lent record changed")
	}
	loan.Release()
	if maps, _ := os.ReadFile("/proc/self/maps"); bytes.Contains(maps, []byte(dir)) {
		t.Error("a file is still mapped")
	}
}

func TestTruncateDoesNotCrashAHolder(t *testing.T) {
	const size = 3 << 20 // more than is kept reserved after the cut
	e := start(t, t.TempDir(), Options{}).Engine
	var lent, want [3][]byte
	for i := range lent {
		var entry Entry
		entry, want[i] = put(t, e, size)
		data, loan, err := e.LendBatch(entry)
		must(t, err)
		defer loan.Release()
		lent[i] = data
	}
	must(t, errors.Join(e.Truncate(3), e.Truncate(2)))
	_, later := put(t, e, 50_000)
	if _, got, err := e.Read(2, nil); err != nil || !bytes.Equal(got, later) {
		t.Errorf("the record after the cut: %v", err)
	}
	must(t, e.Close())
	if !bytes.Equal(lent[0], want[0]) {
		t.Error("the record before the cut changed")
	}
	if codec.Sealed(lent[1], 0) || !bytes.Equal(lent[2], make([]byte, size)) {
		t.Error("the records beyond the cut are still there")
	}
}

func TestLendingFindsDamageThatRepairMends(t *testing.T) {
	dir := t.TempDir()
	r := start(t, dir, Options{})
	must(t, errors.Join(r.fill(3), r.Sync()))
	_, entry, err := r.ByOrdinal(2)
	must(t, err)
	segment, err := os.ReadFile(firstSegment(dir))
	must(t, err)
	f, err := os.OpenFile(firstSegment(dir), os.O_WRONLY, 0)
	must(t, err)
	_, err = f.WriteAt([]byte{0}, int64(bytes.Index(segment, numbered(2).Data)+100))
	must(t, errors.Join(err, f.Close()))

	batch, _, err := r.LendBatch(entry)
	var damage *DamageError
	if !errors.As(err, &damage) || damage.Index != 2 || batch != nil {
		t.Fatalf("lending a damaged batch: %v", err)
	}
	must(t, r.Repair(damage, fetchNumbered))
	batch, loan, err := r.LendBatch(entry)
	defer loan.Release()
	if err != nil || !bytes.Equal(batch, numbered(2).Data) {
		t.Errorf("after the repair: %v", err)
	}
}

func TestAKnownChecksumCountsOnlyForItsOwnSlice(t *testing.T) {
	e := start(t, t.TempDir(), Options{}).Engine
	data := []byte("some data")
	right, wrong := KnownChecksum(data, codec.CRC(data)), KnownChecksum(data, 1)
	for i, c := range []struct {
		name    string
		record  Record
		damaged bool
	}{
		{"right", Record{Data: data, Checksum: right}, false},
		{"wrong, and so not computed again", Record{Data: data, Checksum: wrong}, true},
		{"left over from other data", Record{Data: []byte("more data"), Checksum: right}, false},
		{"left over from longer data", Record{Data: data[:4], Checksum: right}, false},
	} {
		c.record.Index = uint64(i + 1)
		must(t, e.Append([]Record{c.record}))
		_, _, err := e.Read(c.record.Index, nil)
		if _, damaged := errors.AsType[*DamageError](err); damaged != c.damaged || !damaged && err != nil {
			t.Errorf("%s: %v", c.name, err)
		}
	}
}
