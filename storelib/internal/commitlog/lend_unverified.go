package commitlog

// LendUnverified lends a range without reading it. It returns nil and no error if the range is not in memory.
func (l *Log) LendUnverified(position int64, size int) ([]byte, Loan, error) {
	p, err := l.pinRange(position, size)
	if err != nil {
		return nil, Loan{}, err
	}
	defer l.unpin(p)
	if !p.inMemory(position, size) {
		return nil, Loan{}, nil
	}
	return l.lend(p, position, size, func([]byte) bool { return true })
}
