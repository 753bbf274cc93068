// Package traffic makes the benchmark's messages, sends and reads them through any client, and checks them.
package traffic

import (
	"context"
	"time"
)

// Topic is where a job's messages go.
type Topic struct {
	Name   string
	Queues int
	Style  Style
	// WorkQueue says that one group of workers will share its messages, and that nobody else reads it.
	WorkQueue bool
}

// Style is what a system may tune a topic and its clients for.
type Style int

// The styles.
const (
	// Bulk wants the most messages a second, and allows waiting for a batch to fill.
	Bulk Style = iota
	// Prompt has someone waiting for each message.
	Prompt
)

// Job is the messages with the numbers [First, First+Messages).
type Job struct {
	Topic           Topic
	First, Messages int64
	Size            int
	// Keyed gives each message a key of its own, which picks its queue.
	Keyed bool
	// Cap, unless zero, is when a sender stops short. What it has begun by then is still acknowledged.
	Cap time.Duration
}

// Outcome is what a driver did.
type Outcome struct {
	// Messages counts those acknowledged, which are always the job's first, or those read.
	Messages int64
	// Elapsed ends with the last acknowledgement, or the last message read.
	Elapsed time.Duration
	// Tally is of the messages read.
	Tally Tally
	// Disordered counts the queues that were read in another order than that of Put. It is zero for a handler, and for
	// a client that promises no order.
	Disordered int
	// Latencies are by message number.
	Latencies []time.Duration
	// Late is the median of how long after it was due a paced message was given to the client. It is a part
	// of every latency.
	Late time.Duration
}

// Driver does a whole job at a time, so that it can live in another process and language. For a client
// written in Go, Loops is the Driver.
type Driver interface {
	// Send sends as fast as the client can.
	Send(ctx context.Context, job Job) (Outcome, error)
	// Call sends from several callers, each of which waits for its message's acknowledgement.
	Call(ctx context.Context, job Job, callers int) (Outcome, error)
	// Consume reads the topic from its start, and acknowledges nothing.
	Consume(ctx context.Context, job Job) (Outcome, error)
	// Relay sends one message each interval while it reads them, and times each from when it was due.
	// A body is the message's number in StampSize bytes, little-endian, and then the job's Size bytes.
	Relay(ctx context.Context, job Job, interval time.Duration) (Outcome, error)
}

// Handler is a Driver with a consumer that acknowledges each message.
type Handler interface {
	// Handle is Consume, until the servers know that every message is finished.
	Handle(ctx context.Context, job Job) (Outcome, error)
}

// StampSize is what Relay adds to a body.
const StampSize = 8

// Client is a system's own client library, in its fastest use.
type Client interface {
	Producer(ctx context.Context, job Job) (Producer, error)
	// Read delivers the topic's messages from its start, until deliver returns false.
	Read(ctx context.Context, topic Topic, deliver DeliverFrom) error
}

// Deliver takes a message, and says whether it wants more. It keeps nothing, and may be called concurrently.
type Deliver func(key, body []byte) (more bool)

// DeliverFrom is Deliver with the message's queue. The calls for one queue are made one at a time.
type DeliverFrom func(queue int, key, body []byte) (more bool)

// Producer sends to one topic. Keys and bodies stay valid and unchanged for good.
type Producer interface {
	// Put sends without waiting for the acknowledgement. One goroutine calls it, and then Flush.
	Put(ctx context.Context, key, body []byte) error
	// Flush returns nil once everything put is acknowledged.
	Flush(ctx context.Context) error
	// Call sends and waits. It is safe for concurrent use.
	Call(ctx context.Context, body []byte) error
	Close()
}
