package commitlog

import (
	"bytes"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"time"

	"github.com/perigeemq/perigee/storelib/internal/storeerr"
	"github.com/perigeemq/perigee/storelib/vfs"
)

func openIn(dir string, segmentSize int64) (*Log, error) {
	return Open(dir, Origin{}, Options{
		FS: vfs.OS{}, Failure: storeerr.NewLatch(func(error) {}),
		SegmentSize: segmentSize, FlushInterval: time.Hour, MaxUnflushed: 64 << 20,
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestCloseLeavesLittleForOpenToSearch(t *testing.T) {
	dir, data := t.TempDir(), bytes.Repeat([]byte{7}, 4*minReserve)
	for index := uint64(1); index <= 2; index++ {
		l, err := openIn(dir, 1<<30)
		must(t, err)
		if index > 1 {
			if _, got, err := l.Read(index-1, nil); err != nil || !bytes.Equal(got, data) {
				t.Errorf("the record before the close has %d bytes, error %v", len(got), err)
			}
		}
		must(t, l.Append([]Record{{Header: Header{Index: index}, Data: data}}))
		s := l.active()
		must(t, l.Close())
		info, err := os.Stat(s.path)
		must(t, err)
		if spare := info.Size() - s.offset(s.end.position); spare != minReserve {
			t.Errorf("%d bytes follow record %d, want %d", spare, index, minReserve)
		}
	}
}

func TestOpenWarmsTheTail(t *testing.T) {
	dir := t.TempDir()
	l, err := openIn(dir, 1<<30)
	must(t, err)
	must(t, l.Append([]Record{{Header: Header{Index: 1}, Data: make([]byte, tailBytes/2)}}))
	must(t, l.Close())
	must(t, vfs.Update(vfs.OS{}, l.active().path, vfs.ReadOnly, func(f vfs.File) error {
		f.Evict(0)
		return nil
	}))
	l, err = openIn(dir, 1<<30)
	must(t, err)
	defer l.Close()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); runtime.Gosched() {
		r, err := l.Lend(1)
		r.Loan.Release()
		if must(t, err); r.Data != nil {
			return
		}
	}
	t.Fatal("the tail never came into memory")
}

// FuzzSegment overwrites part of a segment. Whatever then opens must give right records or errors.
func FuzzSegment(f *testing.F) {
	f.Add(uint16(0), []byte("header"))
	f.Add(uint16(tableOffset), []byte{1})
	f.Add(uint16(2*blockSize+150), make([]byte, 200))
	f.Add(uint16(2*blockSize+1400), []byte{recordMarker, 0, 0, 0, 0xff})
	f.Fuzz(func(t *testing.T, offset uint16, junk []byte) {
		dir := t.TempDir()
		data := func(index uint64) []byte { return bytes.Repeat([]byte{byte(index)}, 100) }
		l, err := openIn(dir, 4096)
		must(t, err)
		for index := uint64(1); index <= 10; index++ {
			must(t, l.Append([]Record{{Header: Header{Index: index}, Data: data(index)}}))
		}
		must(t, l.Close())
		path := filepath.Join(dir, segmentName(0))
		b, err := os.ReadFile(path)
		must(t, err)
		copy(b[int(offset)%len(b):], junk)
		must(t, os.WriteFile(path, b, 0o600))

		if l, err = openIn(dir, 4096); asDamage(err) != nil {
			return
		}
		must(t, err)
		defer l.Close()
		for index := uint64(1); index <= 10; index++ {
			if _, got, err := l.Read(index, nil); asDamage(err) == nil && !bytes.Equal(got, data(index)) {
				t.Fatalf("record %d is %x, error %v", index, got, err)
			}
		}
	})
}
