package rpc

import (
	"context"
	"net"

	"github.com/perigeemq/perigee/proto/frame"
)

// Caller is who a call says it is from.
type Caller struct {
	User, Secret string
	// Certified is set if the connection showed a client certificate that the server trusts.
	Certified bool
	Address   net.Addr
}

// Permit is what an authenticated caller may do.
type Permit interface {
	// Authorize is asked before the handler runs, and returns the handler's context. The request is the
	// method's one argument, such as a *wire.SendRequest.
	Authorize(ctx context.Context, method string, request frame.Struct) (context.Context, error)
}
