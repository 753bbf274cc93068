// Package msgid is the id of a stored message.
package msgid

import (
	"encoding/binary"
	"encoding/hex"
	"hash/crc32"

	"github.com/perigeemq/perigee/proto/errcode"
)

const size = 20

// ID names one stored message for good. Its text is 40 hexadecimal digits: the fields in order.
type ID struct {
	Cluster uint32
	// Group is the GroupHash of the broker group that holds the message.
	Group uint32
	// Epoch is the Raft term in which it was stored. A group that loses its tail uses ordinals again,
	// but never in the same term.
	Epoch uint32
	// Ordinal counts the messages of the broker group.
	Ordinal uint64
}

// GroupHash returns what stands for a broker group in an ID.
func GroupHash(name string) uint32 { return crc32.ChecksumIEEE([]byte(name)) }

func (id ID) String() string {
	b := make([]byte, 0, size)
	b = binary.BigEndian.AppendUint32(b, id.Cluster)
	b = binary.BigEndian.AppendUint32(b, id.Group)
	b = binary.BigEndian.AppendUint32(b, id.Epoch)
	return hex.EncodeToString(binary.BigEndian.AppendUint64(b, id.Ordinal))
}

// Parse reads what String wrote.
func Parse(text string) (ID, error) {
	b, err := hex.DecodeString(text)
	if err != nil || len(b) != size {
		return ID{}, errcode.New(errcode.InvalidArgument, "%.60q is not a message id, which is %d hexadecimal digits", text, 2*size)
	}
	be := binary.BigEndian
	return ID{Cluster: be.Uint32(b), Group: be.Uint32(b[4:]), Epoch: be.Uint32(b[8:]), Ordinal: be.Uint64(b[12:])}, nil
}

// MarshalText implements encoding.TextMarshaler.
func (id ID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *ID) UnmarshalText(text []byte) (err error) {
	*id, err = Parse(string(text))
	return err
}
