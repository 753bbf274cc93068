package commitlog

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/perigeemq/perigee/storelib/internal/storeerr"
	"github.com/perigeemq/perigee/storelib/internal/vfs"
)

// FuzzSegment overwrites part of a segment. Whatever then opens must give right records or errors.
func FuzzSegment(f *testing.F) {
	f.Add(uint16(0), []byte("header"))
	f.Add(uint16(tableOffset), []byte{1})
	f.Add(uint16(2*blockSize+150), make([]byte, 200))
	f.Add(uint16(2*blockSize+1400), []byte{recordMarker, 0, 0, 0, 0xff})
	f.Fuzz(func(t *testing.T, offset uint16, junk []byte) {
		dir := t.TempDir()
		open := func() (*Log, error) {
			return Open(dir, Origin{}, Options{
				FS: vfs.OS{}, Failure: storeerr.NewLatch(func(error) {}),
				SegmentSize: 4096, FlushInterval: time.Hour, MaxUnflushed: 1 << 20,
			})
		}
		check := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		data := func(index uint64) []byte { return bytes.Repeat([]byte{byte(index)}, 100) }
		l, err := open()
		check(err)
		for index := uint64(1); index <= 10; index++ {
			check(l.Append([]Record{{Header{Index: index}, data(index)}}))
		}
		check(l.Close())
		path := filepath.Join(dir, segmentName(0))
		b, err := os.ReadFile(path)
		check(err)
		copy(b[int(offset)%len(b):], junk)
		check(os.WriteFile(path, b, 0o600))

		if l, err = open(); asDamage(err) != nil {
			return
		}
		check(err)
		defer l.Close()
		for index := uint64(1); index <= 10; index++ {
			if _, got, err := l.Read(index, nil); asDamage(err) == nil && !bytes.Equal(got, data(index)) {
				t.Fatalf("record %d is %x, error %v", index, got, err)
			}
		}
	})
}
