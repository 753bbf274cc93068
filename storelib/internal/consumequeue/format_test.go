package consumequeue

import (
	"bytes"
	"encoding/hex"
	"testing"

	"github.com/perigeemq/perigee/storelib/internal/codec"
)

func goldenEntry() []byte {
	return encodeEntry(Entry{Offset: 1, Ordinal: 2, Position: 3, Size: 4, Count: 5, Time: 6, Term: 7}, salt(2, 9))
}

func encodeEntry(e Entry, salt uint32) []byte {
	b := make([]byte, EntrySize)
	putEntry(b, &e)
	codec.Seal(b, salt)
	return b
}

func TestGoldenBytes(t *testing.T) {
	for want, got := range map[string][]byte{
		"0100000000000000020000000000000003000000000000000400000005000000060000000000000007000000000000004df34e25": goldenEntry(),
		"50474351010000001000000002000000000000000800000000000000193a5d87":                                         encodeHeader(2, 8),
	} {
		if hex.EncodeToString(got) != want {
			t.Errorf("got %x want %s", got, want)
		}
	}
}

func TestAnEntryIsValidOnlyInItsPlace(t *testing.T) {
	for _, c := range []struct {
		serial, number uint64
		valid          bool
	}{{2, 9, true}, {2, 8, false}, {3, 9, false}} {
		if _, ok := decodeEntry(goldenEntry(), salt(c.serial, c.number)); ok != c.valid {
			t.Errorf("%+v: valid is %v", c, ok)
		}
	}
}

func FuzzEntry(f *testing.F) {
	f.Add(goldenEntry(), salt(2, 9))
	f.Fuzz(func(t *testing.T, b []byte, salt uint32) {
		if e, ok := decodeEntry(b, salt); ok && !bytes.HasPrefix(b, encodeEntry(e, salt)) {
			t.Errorf("%+v does not encode to %x", e, b)
		}
	})
}
