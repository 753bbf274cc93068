package commitlog

import (
	"errors"

	"github.com/perigeemq/perigee/storelib/internal/codec"
)

// Loan keeps lent bytes mapped. It holds up nothing else. The zero Loan holds nothing.
type Loan struct{ mapping *mapping }

// Release ends the loan. It must be called once, on one copy.
func (l Loan) Release() { l.mapping.release() }

// inMemory reports whether a range of the log can be read through the mapping without waiting for the disk.
func (p pin) inMemory(position int64, size int) bool {
	return p.mapping != nil && (p.hot || p.mapping.Resident(p.offset(position), int64(size)))
}

var errChecksum = errors.New("wrong checksum")

// lend returns a range that is in memory, or an error if it faults or is not whole.
func (l *Log) lend(p pin, position int64, size int, whole func([]byte) bool) (data []byte, _ Loan, err error) {
	err = p.mapping.Reader().Read(p.offset(position), int64(size), func(b []byte) error {
		if data = b; !whole(b) {
			return errChecksum
		}
		return nil
	})
	if err != nil {
		return nil, Loan{}, err
	}
	l.counts.lent.Add(uint64(size))
	return data, Loan{p.mapping.hold()}, nil
}

// LendSealed is ReadSealed without a copy. It returns nil and no error if the range is not in memory.
func (l *Log) LendSealed(position int64, size int) ([]byte, Loan, error) {
	p, err := l.pinRange(position, size)
	if err != nil {
		return nil, Loan{}, err
	}
	defer l.unpin(p)
	if !p.inMemory(position, size) {
		return nil, Loan{}, nil
	}
	data, loan, err := l.lend(p, position, size, func(b []byte) bool { return codec.Sealed(b, 0) })
	if err != nil {
		_, err = p.rereadSealed(position, size, nil)
	}
	return data, loan, err
}

// Lent is a record whose data lies in a mapping.
type Lent struct {
	Header
	Checksum uint32
	Data     []byte // nil if it is not in memory
	Loan     Loan
}

// Lend is Read without a copy.
func (l *Log) Lend(index uint64) (Lent, error) {
	f, err := l.locate(index)
	if err != nil {
		return Lent{}, err
	}
	defer l.unpin(f.pin)
	h := f.header
	r, position := Lent{Header: h.Header, Checksum: h.crc}, h.position+HeaderSize
	if !f.inMemory(position, int(h.size)) {
		return r, nil
	}
	if r.Data, r.Loan, err = l.lend(f.pin, position, int(h.size), func(b []byte) bool { return codec.CRC(b) == h.crc }); err != nil {
		return Lent{}, f.damaged()
	}
	return r, nil
}
