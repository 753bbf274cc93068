package engine

// LendBatchUnverified is LendBatch for a receiver that checks the batch's checksum itself. It does not read
// the bytes, and so finds no damage. To have damage named for Repair, read the batch again with ReadBatch.
func (e *Engine) LendBatchUnverified(en Entry) (data []byte, loan Loan, err error) {
	data, loan.loan, err = e.log.LendUnverified(en.Position, int(en.Size))
	return data, loan, export(err)
}
