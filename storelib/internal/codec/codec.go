// Package codec holds what every file format of the store has in common: little-endian integers,
// CRC-32C, and a frame of magic, version, body and checksum.
package codec

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/perigeemq/perigee/storelib/internal/storeerr"
)

// Version is the highest format that this code reads. A frame carries the lowest that can read it.
const Version = 2

// FrameOverhead is the size of a frame with an empty body.
const FrameOverhead = 16

// ErrCorrupt reports bytes that fail their checksum or do not parse.
var ErrCorrupt = errors.New("bad checksum or structure")

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	le         = binary.LittleEndian
)

// CRC returns the CRC-32C of b.
func CRC(b []byte) uint32 { return crc32.Checksum(b, castagnoli) }

// Seal overwrites the last 4 bytes of b with the CRC-32C of the rest, XORed with salt.
// A salt that depends on where b belongs exposes good bytes in the wrong place.
func Seal(b []byte, salt uint32) {
	le.PutUint32(b[len(b)-4:], CRC(b[:len(b)-4])^salt)
}

// Sealed reports whether b is as Seal left it.
func Sealed(b []byte, salt uint32) bool {
	return len(b) >= 4 && le.Uint32(b[len(b)-4:]) == CRC(b[:len(b)-4])^salt
}

// Frame returns a frame that every format can read.
func Frame(magic string, body []byte) []byte { return FrameSince(1, magic, body) }

// FrameSince returns magic (4 bytes), the version, the length of body, body and a checksum of them all.
func FrameSince(version uint32, magic string, body []byte) []byte {
	b := append(make([]byte, 0, FrameOverhead+len(body)), magic...)
	b = le.AppendUint32(b, version)
	b = le.AppendUint32(b, uint32(len(body)))
	b = append(append(b, body...), 0, 0, 0, 0)
	Seal(b, 0)
	return b
}

// Unframe returns the body of the frame at the start of b. It checks the checksum before the
// version, so that damage is not taken for a newer format.
func Unframe(magic string, b []byte) ([]byte, error) {
	if len(b) < FrameOverhead || string(b[:4]) != magic {
		return nil, ErrCorrupt
	}
	size := int64(le.Uint32(b[8:])) + FrameOverhead
	if size > int64(len(b)) || !Sealed(b[:size], 0) {
		return nil, ErrCorrupt
	}
	if v := le.Uint32(b[4:]); v > Version {
		return nil, fmt.Errorf("%w (format %d, at most %d is known)", storeerr.ErrNewerFormat, v, Version)
	}
	return b[12 : size-4], nil
}

// VersionOf returns the version of a frame that Unframe accepted.
func VersionOf(frame []byte) uint32 { return le.Uint32(frame[4:]) }

// AppendBytes appends b after its length as a varint.
func AppendBytes[T string | []byte](dst []byte, b T) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(b))), b...)
}

// Decoder reads fields from a buffer. After the first that does not fit, it returns zeros.
type Decoder struct {
	rest []byte
	bad  bool
}

// NewDecoder returns a decoder whose byte slices alias b.
func NewDecoder(b []byte) *Decoder { return &Decoder{rest: b} }

// Uvarint reads an unsigned varint.
func (d *Decoder) Uvarint() uint64 {
	v, n := binary.Uvarint(d.rest)
	if n <= 0 {
		d.rest, d.bad = nil, true
		return 0
	}
	d.rest = d.rest[n:]
	return v
}

// Varint reads a zig-zag varint.
func (d *Decoder) Varint() int64 {
	u := d.Uvarint()
	return int64(u>>1) ^ -int64(u&1)
}

// Count reads a number of items, each of which takes at least size of the remaining bytes.
func (d *Decoder) Count(size int) int {
	n := d.Uvarint()
	if n > uint64(len(d.rest)/size) {
		d.rest, d.bad = nil, true
		return 0
	}
	return int(n)
}

// Items reads a count, and that many items of a fixed size.
func (d *Decoder) Items(size int) []byte {
	n := d.Count(size) * size
	b := d.rest[:n:n]
	d.rest = d.rest[n:]
	return b
}

// Bytes reads what AppendBytes wrote.
func (d *Decoder) Bytes() []byte { return d.Items(1) }

// More reports whether any bytes are left.
func (d *Decoder) More() bool { return len(d.rest) > 0 }

// Finish returns ErrCorrupt unless every field fitted and nothing is left.
func (d *Decoder) Finish() error {
	if d.bad || len(d.rest) > 0 {
		return ErrCorrupt
	}
	return nil
}
