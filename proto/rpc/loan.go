package rpc

import (
	"context"

	"github.com/bytedance/gopkg/lang/dirtmake"
)

// Loan is the pooled memory that a reply was read into. Not returning it is harmless.
type Loan struct{ frame []byte }

type loanKey struct{}

// Borrow returns a context with which one Call reads its reply into memory from the pool, recorded in loan.
func Borrow(ctx context.Context, loan *Loan) context.Context {
	return context.WithValue(ctx, loanKey{}, loan)
}

// Return gives the memory back. Nothing may refer to the reply's binary fields afterwards.
func (l *Loan) Return() {
	PutBuffer(l.frame)
	l.frame = nil
}

// replyBuffer returns size bytes, not zeroed, for the reply to the call of ctx.
func replyBuffer(ctx context.Context, size int) []byte {
	if loan, ok := ctx.Value(loanKey{}).(*Loan); ok {
		loan.frame = GetBuffer(size)[:size]
		return loan.frame
	}
	return dirtmake.Bytes(size, size)
}
