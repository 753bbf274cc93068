package rpc

import (
	"context"

	"github.com/bytedance/gopkg/lang/dirtmake"
)

// Loan is the pooled memory that a reply was read into. Not returning it is harmless.
type Loan struct {
	frame []byte
	// lent is set in its place if the reply is still where netpoll read it to.
	lent interface{ Release() error }
}

type loanKey struct{}

// Borrow returns a context with which one Call reads its reply into memory from the pool, recorded in loan.
func Borrow(ctx context.Context, loan *Loan) context.Context {
	return context.WithValue(ctx, loanKey{}, loan)
}

// Return gives the memory back. Nothing may refer to the reply's binary fields afterwards.
func (l *Loan) Return() {
	PutBuffer(l.frame)
	if l.lent != nil {
		_ = l.lent.Release() // it cannot fail
	}
	*l = Loan{}
}

// buffer returns size bytes, not zeroed, for a reply. Without a loan they are the garbage collector's.
func (l *Loan) buffer(size int) []byte {
	if l == nil {
		return dirtmake.Bytes(size, size)
	}
	l.frame = GetBuffer(size)[:size]
	return l.frame
}
