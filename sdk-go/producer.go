package perigee

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
	"github.com/perigeemq/perigee/sdk-go/internal/parking"
	"github.com/perigeemq/perigee/sdk-go/internal/producer"
	"github.com/perigeemq/perigee/sdk-go/internal/requests"
)

// Compression is how a batch's headers and bodies are compressed. Its text is none, lz4 or zstd.
type Compression = batch.Codec

// The kinds of compression. A batch that would not shrink is sent as it is.
const (
	NoCompression Compression = batch.None
	LZ4           Compression = batch.LZ4
	Zstd          Compression = batch.Zstd
)

// ProducerConfig configures a Producer. The zero value is ready to use.
type ProducerConfig struct {
	// Compression is none by default. It costs processor time here, on the broker and in every consumer.
	Compression Compression
	// BufferBytes bounds the messages that have been accepted and have no result yet. When it is full, sends
	// wait. No broker group can take all of it from the others: an eighth is kept for them.
	// The default is 32 MiB, and the least 4 KiB. Memory in use can be two or three times as much.
	BufferBytes int
	// BatchBytes is the size at which a batch is full. A larger message travels alone. The default is
	// 512 KiB, and the range 1 KiB to 1 MiB.
	BatchBytes int
	// MaxInFlight bounds the requests in flight to one broker group. The default is 8, and the most 32.
	// They keep their order, also on one queue.
	MaxInFlight int
	// DeliveryTimeout is how long a batch is retried, from its first message. Then it fails, and so do the
	// batches behind it on its queue. The default is 30 s. Below a few seconds, sends fail during a failover.
	// Time spent waiting for a quota does not count.
	DeliveryTimeout time.Duration
	// RequestTimeout is how long one request may go unanswered before it is sent again. The default is 10 s.
	// A broker that is dead, paused or replaced is noticed sooner, so this matters only for a lost reply.
	RequestTimeout time.Duration
	// PreferAvailability lets messages leave a failing broker group that would otherwise wait for it. One with
	// a key then loses its place in its key's order. One without a key also leaves when its outcome has been
	// unknown for 3 s, and may then be stored twice.
	PreferAvailability bool
	// WaitWhenFull makes SendAsync wait for room where it would return ErrBufferFull. That suits a bulk load,
	// in which the messages for healthy broker groups may as well wait too.
	WaitWhenFull bool
	// Selector, if set, picks the queue of every message: it returns a number from 0 to queues-1. Such a
	// message waits for its queue as one with a key does. Selector runs on the sending goroutine.
	Selector func(m Message, queues int) int
	// Hooks are called before and after each send.
	Hooks ProducerHooks
}

func (c ProducerConfig) resolve() (producer.Config, error) {
	c.BufferBytes = cmp.Or(c.BufferBytes, 32<<20)
	c.BatchBytes = cmp.Or(c.BatchBytes, 512<<10)
	c.MaxInFlight = cmp.Or(c.MaxInFlight, 8)
	c.DeliveryTimeout = cmp.Or(c.DeliveryTimeout, 30*time.Second)
	c.RequestTimeout = cmp.Or(c.RequestTimeout, 10*time.Second)
	invalid := func(format string, args ...any) (producer.Config, error) {
		return producer.Config{}, errcode.New(errcode.InvalidArgument, "ProducerConfig."+format, args...)
	}
	switch {
	case c.Compression > Zstd:
		return invalid("Compression is %d; use NoCompression, LZ4 or Zstd", c.Compression)
	case c.BufferBytes < 4<<10:
		return invalid("BufferBytes is %d; it must be at least 4096", c.BufferBytes)
	case c.BatchBytes < 1<<10 || c.BatchBytes > 1<<20:
		return invalid("BatchBytes is %d; it must be from 1024 to 1048576", c.BatchBytes)
	case c.MaxInFlight < 1 || c.MaxInFlight > 32:
		return invalid("MaxInFlight is %d; it must be from 1 to 32", c.MaxInFlight)
	case c.DeliveryTimeout < time.Millisecond:
		return invalid("DeliveryTimeout is %v; it must be at least 1ms", c.DeliveryTimeout)
	case c.RequestTimeout < time.Millisecond:
		return invalid("RequestTimeout is %v; it must be at least 1ms", c.RequestTimeout)
	case c.PreferAvailability && c.Selector != nil:
		return invalid("PreferAvailability has no effect with a Selector; set only one")
	}
	return producer.Config{
		Compression: c.Compression, BufferBytes: c.BufferBytes, BatchBytes: c.BatchBytes, MaxInFlight: c.MaxInFlight,
		DeliveryTimeout: c.DeliveryTimeout, RequestTimeout: c.RequestTimeout, PreferAvailability: c.PreferAvailability, Selector: c.Selector,
		WaitWhenFull: c.WaitWhenFull,
	}, nil
}

// SendResult is what became of one message of a SendBatch.
//
//	Receipt
//	Err error
type SendResult = producer.Result

// Producer sends messages to any topic. It is safe for concurrent use, and sharing one makes larger batches.
//
// It sends at once while few requests are in flight, and gathers messages beyond that. It retries by itself, and
// a retry is stored once, with or without a key. Messages with one key are stored in the order in which they were
// accepted. A broker group that is down holds up only the messages that must go to it.
//
// A message that fails was not stored, unless its error matches ErrOutcomeUnknown.
type Producer struct {
	core      *producer.Producer
	parking   *parking.Sender
	requester *requests.Requester
	hooks     ProducerHooks
	// unheard is the first failure of a SendAsync without a callback. Hooks hide those from core.
	unheard atomic.Pointer[error]
}

// NewProducer returns a producer. It makes no call until the first send.
func (c *Client) NewProducer(config ProducerConfig) (*Producer, error) {
	resolved, err := config.resolve()
	if err != nil {
		return nil, err
	}
	select {
	case <-c.cluster.Done():
		return nil, ErrClosed
	default:
	}
	return &Producer{
		core: producer.New(c.cluster, resolved), parking: parking.NewSender(c.cluster, resolved),
		requester: requests.NewRequester(c.cluster), hooks: config.Hooks,
	}, nil
}

// Send returns once m is stored on a majority of its broker group. Concurrent calls share requests.
//
// If ctx ends first, the message is withdrawn where that is still possible. Otherwise it keeps its place in
// the order, and the error matches ErrOutcomeUnknown.
func (p *Producer) Send(ctx context.Context, m *Message) (Receipt, error) {
	if m == nil {
		return Receipt{}, message.ErrNil
	}
	if p.hooks.set() {
		return p.sendHooked(ctx, *m)
	}
	return p.core.Send(ctx, m)
}

// SendAsync copies m and returns. It waits, as long as ctx allows, only for the route of a topic that is
// new to the producer and for room in the buffer. It does not wait for room on a broker group that has been
// down for 5 s while another is healthy, but returns ErrBufferFull. To keep the key's order, send that message
// again before any later one of its key.
//
// If it returns nil, done is called exactly once with the result. Callbacks run one at a time, in order for
// each queue, on a goroutine of the producer's. They must not wait for the producer: to send, flush or close
// from one, start a goroutine. With a nil done, the next Flush or Close reports a failure.
func (p *Producer) SendAsync(ctx context.Context, m *Message, done func(Receipt, error)) error {
	if m == nil {
		return message.ErrNil
	}
	if p.hooks.set() {
		return p.sendAsyncHooked(ctx, *m, done)
	}
	return p.core.SendAsync(ctx, m, done)
}

// SendBatch sends messages in as few requests as it can, and waits as Send does. It is not atomic: there is
// always a result for each message, and the error is nil only if all were stored.
func (p *Producer) SendBatch(ctx context.Context, messages []Message) ([]SendResult, error) {
	if p.hooks.set() {
		return p.sendBatchHooked(ctx, messages)
	}
	return p.core.SendBatch(ctx, messages)
}

// Flush waits until every message accepted before it has its result and its callback has returned. It
// returns the first failure, since the last Flush, of a message that was sent without a callback.
func (p *Producer) Flush(ctx context.Context) error { return p.orUnheard(p.core.Flush(ctx)) }

// Close refuses further sends and flushes. If ctx ends first, what is left fails with ErrClosed. No callback
// runs after Close has returned. A Request that still waits then fails.
func (p *Producer) Close(ctx context.Context) error {
	defer p.parking.Close(ctx)
	defer p.requester.Close()
	return p.orUnheard(p.core.Close(ctx))
}
