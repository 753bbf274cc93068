package engine

import (
	"errors"
	"fmt"
	"log/slog"
	"time"
)

// Options configure [Open]. The zero value of each field means its default.
type Options struct {
	// SegmentSize is the size at which the log starts a new file. Default 1 GiB.
	SegmentSize int64
	// SyncFlush makes every Append flush before it returns.
	SyncFlush bool
	// FlushInterval is how often the log is flushed without SyncFlush. Default 500 ms.
	FlushInterval time.Duration
	// MaxUnflushed is the number of unflushed bytes at which Append waits for the disk.
	MaxUnflushed int64
	// Identity is stored by the first Open and must match from then on.
	Identity Identity
	// Mend returns a good copy of a record when Open meets damage.
	Mend func(index uint64) (Record, error)
	// Logger defaults to one that discards.
	Logger *slog.Logger
}

// Identity says whose data a directory holds.
type Identity struct{ Cluster, Group, Node string }

// Recovery says where the applier resumes: with State, at the record after Index.
type Recovery struct {
	Index, Term uint64
	State       []byte
	Fresh       bool // the directory was empty
	Suspect     bool // the tail of the log may be lost
}

// Header describes a record of the log.
type Header struct {
	Index, Term   uint64
	Time          int64 // Unix milliseconds
	Kind, Command uint8 // opaque
	Sync          bool  // flush before Append returns, in any mode
	Roll          bool  // starts a new segment
}

// Record is one entry of the log.
type Record struct {
	Header
	Data []byte
}

// Segment describes one file of the log.
type Segment struct {
	FirstIndex, LastIndex uint64
	Bytes                 int64 // used, not reserved
	FirstTime, LastTime   int64
}

// Usage is the space on the file system and the log's share of it, in bytes.
type Usage struct{ Total, Free, LogBytes, Unflushed int64 }

// QueueID names a queue.
type QueueID struct {
	Topic string
	Queue uint32
}

// Batch is a range of a record's data whose last 4 bytes are the little-endian CRC-32C of the rest.
type Batch struct {
	Position    int64
	Size, Count uint32
	Time        int64
	Term        uint64
	KeyHashes   []uint64 // not retained
}

// Entry is a queue's note of one batch. Offset and Ordinal are those of its first message.
type Entry struct {
	Offset, Ordinal uint64
	Position        int64
	Size, Count     uint32
	Time            int64
	Term            uint64
}

// Located is an entry and the queue that holds it.
type Located struct {
	QueueID
	Entry
}

// Errors to match with errors.Is.
var (
	ErrLocked        = errors.New("data directory is in use by another process")
	ErrNewerFormat   = errors.New("written by a newer version")
	ErrIdentity      = errors.New("data directory belongs to another node")
	ErrNotFound      = errors.New("not found")
	ErrTrimmed       = errors.New("removed by retention")
	ErrNoSpace       = errors.New("no space left on the disk")
	ErrClosed        = errors.New("store is closed")
	ErrDerivedDamage = errors.New("a derived file is damaged")
	ErrInvalid       = errors.New("invalid argument")
	ErrStaleQueue    = errors.New("queue was dropped or replaced")
)

// DamageError reports flushed bytes of the log that fail their checksum.
type DamageError struct {
	File     string
	Position int64
	Index    uint64
}

func (d *DamageError) Error() string {
	return fmt.Sprintf("%s: record %d at position %d is damaged", d.File, d.Index, d.Position)
}

// Problem is one finding of [Verify].
type Problem struct {
	File     string
	Position int64
	Index    uint64 // of the record, for the log
	Derived  bool   // the file can be rebuilt from the log
	Detail   string
}

// Report is the result of [Verify].
type Report struct {
	Identity              Identity
	Clean                 bool
	FirstIndex, LastIndex uint64
	Segments              []Segment
	Records, Bytes        int64
	Queues, QueueEntries  int64
	IndexBlocks           int64
	Checkpoints           int64
	Problems              []Problem
}
