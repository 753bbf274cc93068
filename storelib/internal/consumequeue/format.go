package consumequeue

import (
	"encoding/binary"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/perigeemq/perigee/storelib/internal/codec"
	"github.com/perigeemq/perigee/storelib/internal/storeerr"
)

const (
	// EntrySize is the size of an entry on disk.
	EntrySize = 52
	// MaxTopic is the longest topic name, in bytes.
	MaxTopic = 200

	magic      = "PGCQ"
	headerSize = codec.FrameOverhead + 16
)

var le = binary.LittleEndian

// ID names a queue.
type ID struct {
	Topic string
	Queue uint32
}

// ValidateTopic returns an error unless the name is safe as that of a directory.
func ValidateTopic(topic string) error {
	bad := func(c rune) bool {
		return (c < 'a' || c > 'z') && (c < 'A' || c > 'Z') && (c < '0' || c > '9') && !strings.ContainsRune("-_.%|@:", c)
	}
	if topic == "" || len(topic) > MaxTopic || topic[0] == '.' || strings.ContainsFunc(topic, bad) {
		return fmt.Errorf("%w: topic %.210q must be 1 to %d letters, digits and - _ . %% | @ :, not starting with a dot",
			storeerr.ErrInvalid, topic, MaxTopic)
	}
	return nil
}

// Entry notes one batch. Offset and Ordinal are those of its first message.
type Entry struct {
	Offset, Ordinal uint64
	Position        int64
	Size, Count     uint32
	Time            int64
	Term            uint64
}

// Mark is a place in a queue: how many entries and messages came before it.
type Mark struct {
	Entry, Offset uint64
}

// State is what a checkpoint keeps of a queue.
type State struct {
	ID
	// Serial is the ordinal of the queue's first message. It tells the queue from an earlier one of
	// the same name, and is the same on every replica.
	Serial uint64
	End    Mark
}

func salt(serial, number uint64) uint32 {
	return uint32((serial*0x9E3779B97F4A7C15)>>32) + uint32(number)
}

func appendEntry(b []byte, e Entry, salt uint32) []byte {
	b = le.AppendUint64(b, e.Offset)
	b = le.AppendUint64(b, e.Ordinal)
	b = le.AppendUint64(b, uint64(e.Position))
	b = le.AppendUint32(b, e.Size)
	b = le.AppendUint32(b, e.Count)
	b = le.AppendUint64(b, uint64(e.Time))
	b = le.AppendUint64(b, e.Term)
	b = le.AppendUint32(b, 0)
	codec.Seal(b[len(b)-EntrySize:], salt)
	return b
}

func decodeEntry(b []byte, salt uint32) (Entry, bool) {
	if len(b) < EntrySize || !codec.Sealed(b[:EntrySize], salt) {
		return Entry{}, false
	}
	e := Entry{
		Offset: le.Uint64(b), Ordinal: le.Uint64(b[8:]), Position: int64(le.Uint64(b[16:])),
		Size: le.Uint32(b[24:]), Count: le.Uint32(b[28:]), Time: int64(le.Uint64(b[32:])), Term: le.Uint64(b[40:]),
	}
	return e, e.Count > 0
}

func encodeHeader(serial, first uint64) []byte {
	return codec.Frame(magic, le.AppendUint64(le.AppendUint64(nil, serial), first))
}

// Layout says which file holds an entry, and where in it.
type Layout struct {
	Dir            string
	EntriesPerFile uint64
}

// span is the entries from and up to, but not including, to. They are all in one file.
type span struct {
	first    uint64 // of the file
	from, to uint64
}

// span returns the longest span that starts at from and does not pass to.
func (l Layout) span(from, to uint64) span {
	first := from - from%l.EntriesPerFile
	return span{first, from, min(to, first+l.EntriesPerFile)}
}

func (s span) offset(number uint64) int64 { return headerSize + int64(number-s.first)*EntrySize }

func (l Layout) path(id ID, serial uint64, s span) string {
	return filepath.Join(l.Dir, id.Topic, fmt.Sprintf("%d-%d-%d", id.Queue, serial, s.first))
}
