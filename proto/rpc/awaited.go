package rpc

import (
	"context"
	"net"
)

// Awaited reports whether the caller of ctx's call may still read its reply. A caller says nothing while it waits, so
// anything that has come from it since is taken for its end. The answer costs a system call, and is for a handler that
// has waited long and is about to give something away. Outside a call it is true.
func Awaited(ctx context.Context) bool {
	call := servedCall(ctx)
	if call == nil {
		return true
	}
	switch socket := call.link.socket.(type) {
	case *net.TCPConn:
		return stillOpen(socket)
	case quieter:
		return socket.Quiet()
	}
	return true
}
