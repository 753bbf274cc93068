package rpc

import "time"

// Limits bounds what a server's peers can make it hold. A zero field means its default.
type Limits struct {
	// Connections is the most that are open at once.
	Connections int
	// BytesInFlight bounds the requests being read or served, and the replies not yet written.
	BytesInFlight int64
	// IdleTimeout is how long a connection may go without a call.
	IdleTimeout time.Duration
}
