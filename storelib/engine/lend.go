package engine

import (
	"errors"

	"github.com/perigeemq/perigee/storelib/internal/commitlog"
)

// Loan keeps the bytes from [Engine.LendBatch] or [Engine.LendRecordUnverified] readable, from any goroutine, until
// Release. Appends, retention, Install, Truncate and Close do not wait for it. A file that retention
// removes keeps its disk space until its last loan ends.
//
// The holder must not change the bytes. If Truncate cuts the record, they may turn into zeros or into
// parts of later records, at any moment, so whoever receives them must check their checksum.
//
// The bytes are a mapping of the file. If the kernel evicts them during the loan and the device then
// fails, a system call that reads them gets EFAULT, and Go code faults: see [runtime/debug.SetPanicOnFault].
type Loan struct{ loan commitlog.Loan }

// Release ends the loan. Call it once, on one copy. It does nothing for the zero Loan.
func (l Loan) Release() { l.loan.Release() }

// LendBatch is ReadBatch without a copy: it verifies the batch where it lies. If the batch is not in
// memory, or may be in the archive, it returns nil data and no error, and the caller uses ReadBatch.
func (e *Engine) LendBatch(en Entry) (data []byte, loan Loan, err error) {
	return e.lendBatch(en, true)
}

func (e *Engine) lendBatch(en Entry, verify bool) (data []byte, loan Loan, err error) {
	if en.home != 0 {
		return nil, loan, nil
	}
	data, loan.loan, err = e.log.LendSealed(en.Position, int(en.Size), verify)
	if err != nil && errors.Is(err, ErrTrimmed) && e.ArchivedThrough() > 0 {
		return nil, loan, nil
	}
	return data, loan, export(err)
}

// LendBatchUnverified is LendBatch for a receiver that checks the batch's checksum itself. It does not read
// the bytes, and so finds no damage. To have damage named for Repair, read the batch again with ReadBatch.
func (e *Engine) LendBatchUnverified(en Entry) (data []byte, loan Loan, err error) {
	return e.lendBatch(en, false)
}

// LendRecordUnverified is Read without a copy, for a receiver that checks the data itself against checksum, its stored
// CRC-32C. If the data is not in memory it returns the header and the checksum with nil data and no error, and the
// caller uses Read.
func (e *Engine) LendRecordUnverified(index uint64) (h Header, checksum uint32, data []byte, loan Loan, err error) {
	r, err := e.log.Lend(index)
	return Header(r.Header), r.Checksum, r.Data, Loan{r.Loan}, export(err)
}
