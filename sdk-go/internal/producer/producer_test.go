//go:build unix

package producer

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/fake"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m,
		goleak.IgnoreAnyFunction("github.com/cloudwego/netpoll.(*defaultPoll).Wait"),
		goleak.IgnoreAnyFunction("github.com/cloudwego/kitex/pkg/loadbalance/lbcache.(*BalancerFactory).watcher"),
		goleak.IgnoreAnyFunction("github.com/cloudwego/kitex/pkg/utils.(*SharedTicker).Tick"))
}

// record is a stored message.
type record struct {
	queue     int32
	key, body string
}

// scripted is a broker that de-duplicates, and keeps what it stores in one list.
type scripted struct {
	wire.Broker
	// proceed, if set, holds each request until it yields; arrived is told first.
	proceed, arrived chan struct{}
	// discard makes it acknowledge without looking.
	discard bool

	mu       sync.Mutex
	requests int
	records  []record
	last     map[int32]batch.Envelope
	// fence is the lowest layout epoch that it accepts, and loseReplies how many more replies it withholds.
	fence       int32
	loseReplies int
	// session is the only one that is open. It expires after each lost reply if forgetful is set.
	session   int64
	forgetful bool
}

func (s *scripted) OpenProducer(context.Context, *wire.OpenProducerRequest) (*wire.ProducerSession, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.session++
	return &wire.ProducerSession{Producer: s.session}, nil
}

func (s *scripted) CloseProducer(context.Context, *wire.ProducerSession) (*wire.Empty, error) {
	return &wire.Empty{}, nil
}

func (s *scripted) Status(context.Context, *wire.Empty) (*wire.BrokerStatus, error) {
	return &wire.BrokerStatus{Group: "a", Role: "leader", Term: 1}, nil
}

func (s *scripted) Send(ctx context.Context, req *wire.SendRequest) (*wire.SendResponse, error) {
	rpc.Recycle(ctx)
	if s.proceed != nil {
		signal(s.arrived)
		select {
		case <-s.proceed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.requests++
	reply := new(wire.SendResponse)
	if s.discard {
		reply.Window = batch.MaxWindow
	}
	for rest := req.Envelopes; len(rest) > 0; {
		e, data, after, err := batch.NextEnvelope(rest)
		if err != nil {
			return nil, err
		}
		rest = after
		reply.Results = append(reply.Results, &wire.SendOutcome{Failure: errcode.ToWire(s.store(e, data))})
	}
	if s.loseReplies > 0 {
		if s.loseReplies--; s.forgetful {
			s.session++
		}
		return nil, errcode.New(errcode.OutcomeUnknown, "the reply is lost")
	}
	return reply, nil
}

func (s *scripted) store(e batch.Envelope, data []byte) error {
	if e.Producer != s.session {
		return errcode.New(errcode.SessionExpired, "expired")
	}
	if s.discard || s.last[e.Queue] == e {
		return nil
	}
	if e.LayoutEpoch < s.fence {
		return errcode.New(errcode.StaleLayout, "fenced")
	}
	b, err := batch.Validate(data, batch.DefaultMaxBody)
	if err != nil {
		return err
	}
	s.last[e.Queue] = e
	r, err := b.Messages()
	for err == nil && r.Next() {
		s.records = append(s.records, record{e.Queue, string(r.Key), string(r.Body)})
	}
	return err
}

func (s *scripted) stored() (records []record, requests int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.records), s.requests
}

func (s *scripted) bodies() (bodies []string) {
	records, _ := s.stored()
	for _, r := range records {
		bodies = append(bodies, r.body)
	}
	return bodies
}

func holding() *scripted {
	return &scripted{proceed: make(chan struct{}), arrived: make(chan struct{}, 1)}
}

// rig is a producer for topic t on one scripted broker.
type rig struct {
	*Producer
	nameServer *fake.NameServer
	// other is set only by twoGroups.
	group, other *wire.BrokerGroup
}

func newRig(t testing.TB, b *scripted, queues int, adjust func(*Config)) rig {
	b.last = make(map[int32]batch.Envelope)
	return rigFor(t, b, queues, adjust)
}

func rigFor(t testing.TB, b wire.Broker, queues int, adjust func(*Config)) rig {
	r := rig{nameServer: fake.StartNameServer(t), group: fake.Group("a", 1, fake.StartBroker(t, b).Addr)}
	r.nameServer.Publish(fake.Cluster(1, r.group), fake.Topic("t", 1, 1, queues, "a"))
	c, err := cluster.Connect(t.Context(), cluster.Config{NameServers: []string{r.nameServer.Addr}})
	must(t, err)
	config := Config{BufferBytes: 32 << 20, BatchBytes: 512 << 10, MaxInFlight: 4, DeliveryTimeout: time.Minute, RequestTimeout: time.Minute}
	if adjust != nil {
		adjust(&config)
	}
	r.Producer = New(c, config)
	t.Cleanup(func() {
		c.Close()
		<-r.stopped
		if r.buffered != 0 || r.batches != 0 {
			t.Errorf("a stopped producer holds %d bytes in %d batches", r.buffered, r.batches)
		}
	})
	return r
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func keyed(key, body string) *message.Message {
	return &message.Message{Topic: "t", Key: key, Body: []byte(body)}
}

// awaitBuffered waits until n messages are on the first queue.
func (r rig) awaitBuffered(n int) {
	for count := 0; count != n; runtime.Gosched() {
		r.mu.Lock()
		count = 0
		for b := r.topics["t"].queues[0].front; b != nil; b = b.next {
			count += b.count()
		}
		r.mu.Unlock()
	}
}

func TestGathersWhileARequestIsInFlight(t *testing.T) {
	b := holding()
	r := newRig(t, b, 8, func(c *Config) { c.MaxInFlight = 1 })
	must(t, r.SendAsync(t.Context(), keyed("first", ""), nil))
	<-b.arrived
	for i := range 500 {
		must(t, r.SendAsync(t.Context(), keyed(strconv.Itoa(i), ""), nil))
	}
	close(b.proceed)
	must(t, r.Flush(t.Context()))
	if records, requests := b.stored(); len(records) != 501 || requests != 2 {
		t.Errorf("%d messages in %d requests", len(records), requests)
	}
}

func TestFullBufferPushesBack(t *testing.T) {
	b := holding()
	r := newRig(t, b, 1, func(c *Config) { c.BufferBytes = 4096 })
	must(t, r.SendAsync(t.Context(), keyed("k", string(make([]byte, 5000))), nil))
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := r.SendAsync(ended, keyed("k", "refused"), nil); !errors.Is(err, context.Canceled) {
		t.Fatalf("a send to a full buffer returned %v", err)
	}
	close(b.proceed)
	must(t, r.SendAsync(t.Context(), keyed("k", "waited"), nil))
	must(t, r.Close(t.Context()))
	if got := b.bodies(); len(got) != 2 || got[1] != "waited" {
		t.Errorf("%d messages are stored", len(got))
	}
}

func TestCancelledSendDisturbsNobody(t *testing.T) {
	b := holding()
	r := newRig(t, b, 1, nil)
	ctx, cancel := context.WithCancel(t.Context())
	inFlight, waiting := make(chan error), make(chan error)
	send := func(body string, result chan error) {
		_, err := r.Send(ctx, keyed("k", body))
		result <- err
	}
	go send("in flight", inFlight)
	<-b.arrived
	must(t, r.SendAsync(t.Context(), keyed("k", "before"), nil))
	go send("withdrawn", waiting)
	r.awaitBuffered(3)
	must(t, r.SendAsync(t.Context(), keyed("k", "after"), nil))

	cancel()
	if err := <-inFlight; !errors.Is(err, context.Canceled) || !errors.Is(err, errcode.OutcomeUnknown) {
		t.Errorf("the send in flight returned %v", err)
	}
	if err := <-waiting; !errors.Is(err, context.Canceled) || errors.Is(err, errcode.OutcomeUnknown) {
		t.Errorf("the waiting send returned %v", err)
	}
	close(b.proceed)
	must(t, r.Flush(t.Context()))
	if got, want := b.bodies(), []string{"in flight", "before", "after"}; !slices.Equal(got, want) {
		t.Errorf("stored %q, want %q", got, want)
	}
}

func TestCallbacksAmongMessagesWithoutGetTheirOwnOffsets(t *testing.T) {
	b := holding()
	r := newRig(t, b, 1, func(c *Config) { c.MaxInFlight = 1 })
	must(t, r.SendAsync(t.Context(), keyed("k", "in flight"), nil))
	<-b.arrived
	var offsets []int64
	note := func(receipt message.Receipt, _ error) { offsets = append(offsets, receipt.Offset) }
	for _, done := range []func(message.Receipt, error){nil, nil, note, nil, note, nil} {
		must(t, r.SendAsync(t.Context(), keyed("k", ""), done))
	}
	close(b.proceed)
	must(t, r.Flush(t.Context()))
	if want := []int64{2, 4}; !slices.Equal(offsets, want) { // the scripted broker gives every batch offset zero
		t.Errorf("the callbacks got offsets %v, want %v", offsets, want)
	}
}

func TestFlushReportsAFailureThatNoCallbackHeard(t *testing.T) {
	note := func(message.Receipt, error) {}
	for name, c := range map[string]struct {
		first, second func(message.Receipt, error)
		unheard       bool
	}{"neither": {nil, nil, true}, "the first": {note, nil, true}, "the second": {nil, note, true}, "both": {note, note, false}} {
		r := newRig(t, holding(), 1, nil)
		r.mu.Lock()
		q, err := r.admit(t.Context(), keyed("k", ""), entry{done: c.first}, waitForRoom)
		must(t, err)
		_, err = r.admit(t.Context(), keyed("k", ""), entry{done: c.second}, waitForRoom)
		must(t, err)
		r.giveUp(q, errcode.New(errcode.TopicPaused, "paused"))
		r.mu.Unlock()
		if err := r.Flush(t.Context()); errors.Is(err, errcode.TopicPaused) != c.unheard {
			t.Errorf("with a callback for %s, Flush returned %v", name, err)
		}
	}
}

func TestCloseFailsWhatIsLeft(t *testing.T) {
	b := holding()
	r := newRig(t, b, 1, nil)
	var errs []error
	done := func(_ message.Receipt, err error) { errs = append(errs, err) }
	must(t, r.SendAsync(t.Context(), keyed("k", "in flight"), done))
	<-b.arrived
	must(t, r.SendAsync(t.Context(), keyed("k", "waiting"), done))
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := r.Close(ended); !errors.Is(err, context.Canceled) {
		t.Errorf("Close returned %v", err)
	}
	if len(errs) != 2 || !errors.Is(errs[0], errcode.OutcomeUnknown) || errors.Is(errs[1], errcode.OutcomeUnknown) || !errors.Is(errs[1], cluster.ErrClosed) {
		t.Errorf("the callbacks got %v", errs)
	}
	if err := r.SendAsync(t.Context(), keyed("k", ""), done); !errors.Is(err, cluster.ErrClosed) {
		t.Errorf("a send after Close returned %v", err)
	}
}

func TestExpiredSession(t *testing.T) {
	b := &scripted{forgetful: true}
	r := newRig(t, b, 1, nil)
	send := func(body string, before func()) error {
		b.mu.Lock()
		before()
		b.mu.Unlock()
		_, err := r.Send(t.Context(), keyed("k", body))
		return err
	}
	must(t, send("first", func() {}))
	must(t, send("a first attempt goes again", func() { b.session++ }))
	if err := send("a retry does not", func() { b.loseReplies = 1 }); !errors.Is(err, errcode.OutcomeUnknown) {
		t.Errorf("a retry under an expired session returned %v", err)
	}
	must(t, send("next", func() {}))
	if got, want := b.bodies(), []string{"first", "a first attempt goes again", "a retry does not", "next"}; !slices.Equal(got, want) {
		t.Errorf("stored %q, want %q", got, want)
	}
}

func TestPreferringAvailabilityABatchInFlightLeavesAPausedGroup(t *testing.T) {
	t.Parallel()
	b, paused := &scripted{}, holding()
	r := newRig(t, b, 1, func(c *Config) { c.RequestTimeout, c.PreferAvailability = time.Second, true })
	other := fake.Group("b", 1, fake.StartBroker(t, paused).Addr)
	r.nameServer.Publish(fake.Cluster(2, r.group, other), fake.Topic("t", 2, 1, 2, "a", "b"))
	for i := range 2 {
		_, err := r.Send(t.Context(), keyed("", strconv.Itoa(i)))
		must(t, err)
	}
	<-paused.arrived
	if got := b.bodies(); !slices.Equal(got, []string{"0", "1"}) {
		t.Errorf("the healthy group has %q", got)
	}
}

func TestExpansionKeepsEachKeysOrder(t *testing.T) {
	const keys, rounds, queues = 50, 400, 7
	b := &scripted{}
	r := newRig(t, b, 2, func(c *Config) { c.BatchBytes, c.BufferBytes, c.Compression = 1024, 64<<10, batch.LZ4 })
	acknowledged := 0
	for round := range rounds {
		switch round {
		case rounds / 2:
			b.mu.Lock()
			b.loseReplies = 3
			b.mu.Unlock()
		case rounds/2 + 40: // more than the buffer holds, so a reply has been lost by now
			b.mu.Lock()
			b.fence, b.loseReplies = 2, 3
			b.mu.Unlock()
			r.nameServer.Publish(fake.Cluster(2, r.group), fake.Topic("t", 1, 2, queues, "a"))
		}
		for key := range keys {
			must(t, r.SendAsync(t.Context(), keyed(strconv.Itoa(key), strconv.Itoa(round)), func(_ message.Receipt, err error) {
				if err == nil {
					acknowledged++
				}
			}))
		}
	}
	must(t, r.Flush(t.Context()))

	records, _ := b.stored()
	if acknowledged != keys*rounds || len(records) != keys*rounds {
		t.Fatalf("%d acknowledged and %d stored, of %d", acknowledged, len(records), keys*rounds)
	}
	next := make(map[string]int)
	for _, record := range records {
		if record.body != strconv.Itoa(next[record.key]) {
			t.Fatalf("key %s has %s where %d belongs", record.key, record.body, next[record.key])
		}
		if next[record.key]++; next[record.key] == rounds && int(record.queue) != routing.Slot(record.key, queues) {
			t.Errorf("key %s ends on queue %d", record.key, record.queue)
		}
	}
}

func TestManyQueuesNeedLittleMemory(t *testing.T) {
	const queues = 10_000
	b := holding()
	r := newRig(t, b, queues, nil)
	must(t, r.SendAsync(t.Context(), keyed("large", string(make([]byte, 400<<10))), nil))
	<-b.arrived
	for i := range 3 * queues {
		must(t, r.SendAsync(t.Context(), keyed(strconv.Itoa(i), "small"), nil))
	}
	r.mu.Lock()
	held := 0
	for _, q := range r.topics["t"].queues {
		if q.back != nil && !q.back.frozen {
			held += q.back.builder.Size() + q.back.builder.Room()
		}
	}
	r.mu.Unlock()
	if held > r.config.BufferBytes {
		t.Errorf("the open batches hold %d bytes", held)
	}
	close(b.proceed)
	must(t, r.Flush(t.Context()))
	if records, _ := b.stored(); len(records) != 3*queues+1 {
		t.Errorf("%d messages are stored", len(records))
	}
}

// The benchmarks include a broker, in this process, that receives the bytes and drops them.

func BenchmarkSendAsync(b *testing.B) {
	for _, c := range []struct{ size, keys, queues int }{{128, 0, 8}, {128, 1024, 8}, {1024, 0, 8}, {1024, 1 << 16, 8}, {1024, 1 << 16, 10_000}} {
		b.Run(fmt.Sprintf("%dB/keys=%d/queues=%d", c.size, c.keys, c.queues), func(b *testing.B) {
			r := newRig(b, &scripted{discard: true}, c.queues, nil)
			keys := make([]string, max(c.keys, 1))
			for i := range c.keys {
				keys[i] = strconv.Itoa(i)
			}
			ctx, body, acknowledged := b.Context(), make([]byte, c.size), 0
			done := func(message.Receipt, error) { acknowledged++ }
			b.SetBytes(int64(c.size))
			b.ReportAllocs()
			b.ResetTimer()
			for i := range b.N {
				if err := r.SendAsync(ctx, &message.Message{Topic: "t", Key: keys[i&(len(keys)-1)], Body: body}, done); err != nil {
					b.Fatal(err)
				}
			}
			if must(b, r.Flush(ctx)); acknowledged != b.N {
				b.Fatalf("%d of %d acknowledged", acknowledged, b.N)
			}
		})
	}
}

func BenchmarkSend(b *testing.B) {
	for _, callers := range []int{1, 256} {
		b.Run(fmt.Sprintf("callers=%d", callers), func(b *testing.B) {
			r := newRig(b, &scripted{discard: true}, 8, nil)
			var sent atomic.Int64
			var running sync.WaitGroup
			b.ReportAllocs()
			b.ResetTimer()
			for range callers {
				running.Go(func() {
					for m := keyed("", string(make([]byte, 128))); sent.Add(1) <= int64(b.N); {
						if _, err := r.Send(b.Context(), m); err != nil {
							b.Error(err)
							return
						}
					}
				})
			}
			running.Wait()
		})
	}
}
