package parked

import (
	"encoding/binary"
	"errors"

	"github.com/perigeemq/perigee/internal/crc"
)

// Kind says why a message is parked.
type Kind uint8

// The kinds. Their numbers are stored.
const (
	Timer Kind = iota + 1
	Retry
	DeadLetter
	// Half is the message of an open transaction.
	Half
	// Abandoned is a Half that no check-back settled. Its record still says Half.
	Abandoned
)

// Label is the part of a record before its message. It can be read without the message, and never changes.
type Label struct {
	Kind    Kind
	TopicID int64
	// Queue is negative if the message's key decides.
	Queue int32
	// Group is the producer group of a Half, and the consumer group of a Retry or a DeadLetter. A Timer
	// has one only if it is Committed.
	Group string
	// Time is when it was parked.
	Time int64
	// Due is when the leader must next act: deliver a Timer or a Retry, drop a DeadLetter, abandon a Half.
	Due int64
	// Expires is when a DeadLetter or a Half is dropped.
	Expires int64
	// Attempts and Error say how a DeadLetter failed. In the place of Error a Timer has its Owner, and a Half
	// its Compound.
	Attempts int32
	Error    string
}

// Owner returns the user who set a Timer. It is empty for another kind, and if the broker had no users.
func (l *Label) Owner() string {
	if l.Kind != Timer {
		return ""
	}
	return l.Error
}

// SetOwner does nothing unless the label is a Timer's.
func (l *Label) SetOwner(user string) {
	if l.Kind == Timer {
		l.Error = user
	}
}

// Record is a parked message.
type Record struct {
	Label
	// Message is a batch. It has several messages only if the label is Committed or has a Compound.
	Message []byte
}

const (
	recordVersion = 1
	fixedSize     = 49
	checksumSize  = 4

	// MaxError bounds Label.Error, in bytes.
	MaxError = 1024
)

var (
	le = binary.LittleEndian

	errMalformed = errors.New("malformed record of a parked message")
)

// Size returns how many bytes the record takes in the log.
func (r *Record) Size() int { return r.size() + len(r.Message) }

func (l *Label) size() int { return fixedSize + len(l.Group) + len(l.Error) + checksumSize }

func (r *Record) appendTo(dst []byte) []byte {
	start := len(dst)
	dst = append(dst, recordVersion, byte(r.Kind), byte(len(r.Group)))
	dst = le.AppendUint16(dst, uint16(len(r.Error)))
	dst = le.AppendUint32(dst, uint32(len(r.Message)))
	dst = le.AppendUint32(dst, uint32(r.Queue))
	dst = le.AppendUint32(dst, uint32(r.Attempts))
	for _, n := range [...]int64{r.TopicID, r.Time, r.Due, r.Expires} {
		dst = le.AppendUint64(dst, uint64(n))
	}
	dst = append(append(dst, r.Group...), r.Error...)
	dst = le.AppendUint32(dst, crc.Update(0, dst[start:]))
	return append(dst, r.Message...)
}

// parseLabel reads the label at the front of data. The store has verified its checksum, or the entry's.
func parseLabel(data []byte) (l Label, messageSize uint32, err error) {
	if len(data) < fixedSize || data[0] != recordVersion || Kind(data[1]) < Timer || Kind(data[1]) > Half {
		return l, 0, errMalformed
	}
	groupEnd := fixedSize + int(data[2])
	errorEnd := groupEnd + int(le.Uint16(data[3:]))
	if len(data) < errorEnd+checksumSize {
		return l, 0, errMalformed
	}
	return Label{
		Kind:     Kind(data[1]),
		Queue:    int32(le.Uint32(data[9:])),
		Attempts: int32(le.Uint32(data[13:])),
		TopicID:  int64(le.Uint64(data[17:])),
		Time:     int64(le.Uint64(data[25:])),
		Due:      int64(le.Uint64(data[33:])),
		Expires:  int64(le.Uint64(data[41:])),
		Group:    string(data[fixedSize:groupEnd]),
		Error:    string(data[groupEnd:errorEnd]),
	}, le.Uint32(data[5:]), nil
}

// MessageSize returns the size of the message that follows the label which a row covers.
func MessageSize(label []byte) (int, error) {
	_, size, err := parseLabel(label)
	return int(size), err
}

// parseRecords reads records that lie end to end. Their messages alias data.
func parseRecords(data []byte) ([]Record, error) {
	var records []Record
	for len(data) > 0 {
		label, size, err := parseLabel(data)
		if err != nil {
			return nil, err
		}
		if data = data[label.size():]; uint64(size) > uint64(len(data)) {
			return nil, errMalformed
		}
		records, data = append(records, Record{label, data[:size]}), data[size:]
	}
	return records, nil
}
