package commitlog

import (
	"errors"
	"hash/crc32"
	"slices"

	"github.com/perigeemq/perigee/storelib/internal/codec"
	"github.com/perigeemq/perigee/storelib/internal/mapped"
)

// Loan keeps lent bytes mapped. It holds up nothing else. The zero Loan holds nothing.
type Loan struct{ mapping *mapping }

// Release ends the loan. It must be called once, on one copy.
func (l Loan) Release() { l.mapping.release() }

// checksum returns the CRC-32C of mapped bytes.
func (p pin) checksum(b []byte) (crc uint32) {
	if p.hot {
		return codec.CRC(b)
	}
	// hash/crc32 reads three parts of each such step at once, which the processor does not prefetch.
	// Out of main memory it is a quarter cheaper to load the step in order first.
	const step = 3 * 1344
	for part := range slices.Chunk(b, step) {
		loadLines(part)
		crc = crc32.Update(crc, castagnoli, part)
	}
	return crc
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// loadLines reads a byte of each cache line. Its result only keeps the compiler from dropping the loads.
//
//go:noinline
func loadLines(b []byte) (sum byte) { //nolint:unparam // see above
	for i := 0; i < len(b); i += 64 {
		sum |= b[i]
	}
	return sum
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
// Unless it is to verify, it does not read the range.
func (l *Log) LendSealed(position int64, size int, verify bool) ([]byte, Loan, error) {
	p, err := l.pinRange(position, size)
	if err != nil {
		return nil, Loan{}, err
	}
	defer l.unpin(p)
	if !p.inMemory(position, size) {
		return nil, Loan{}, nil
	}
	data, loan, err := l.lend(p, position, size, func(b []byte) bool {
		return !verify || size >= 4 && p.checksum(b[:size-4]) == le.Uint32(b[size-4:])
	})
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

// Lend is Read without a copy. It does not read the data.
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
	if r.Data, r.Loan, err = l.lend(f.pin, position, int(h.size), func([]byte) bool { return true }); err == nil {
		return r, nil
	}
	if errors.Is(err, mapped.ErrFault) {
		err = f.damaged()
	}
	return Lent{}, err
}
