package e2e_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/perigeemq/perigee/broker"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

// sendBench is a cluster with a topic named t, and a producer.
type sendBench struct{ *fixture.Cluster }

func newSendBench(t *testing.T, cluster perigeetest.Config, queues int, config perigee.ProducerConfig) *sendBench {
	t.Parallel()
	servers := perigeetest.Start(t, cluster)
	servers.CreateTopic(t, "t", queues)
	b := &sendBench{fixture.Attach(t, servers)}
	b.Producer = b.NewProducer(b.Client, config)
	return b
}

func (b *sendBench) trySend(key, body string) (perigee.Receipt, error) {
	return b.Producer.Send(b.Context(), &perigee.Message{Topic: "t", Key: key, Body: []byte(body)})
}

func (b *sendBench) wantBodies(want ...string) {
	b.Helper()
	if got := fixture.Bodies(b.Stored("t")); !slices.Equal(got, want) {
		b.Fatalf("the topic holds %q, want %q", got, want)
	}
}

// wantFailure checks the kind of an error, its words, and that it does not claim an unknown outcome.
func (b *sendBench) wantFailure(err, kind error, words string) {
	b.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) || errors.Is(err, perigee.ErrOutcomeUnknown) {
		b.Fatalf("got %v; want a certain %v that says %q", err, kind, words)
	}
}

// sendSequences sends 0 to rounds-1 under each of several keys, calls meanwhile before each round, and
// checks that each message is stored once, in order, where its receipt says.
func (b *sendBench) sendSequences(rounds int, meanwhile func(round int)) {
	b.Helper()
	const keys = 10
	receipts := make(map[string]perigee.Receipt)
	for round := range rounds {
		meanwhile(round)
		for key := range keys {
			name := fmt.Sprintf("%d/%d", key, round)
			m := &perigee.Message{Topic: "t", Key: strconv.Itoa(key), Body: []byte(strconv.Itoa(round))}
			b.Must(b.Producer.SendAsync(b.Context(), m, func(receipt perigee.Receipt, err error) {
				if receipts[name] = receipt; err != nil {
					b.Errorf("message %s: %v", name, err)
				}
			}))
		}
	}
	b.Must(b.Producer.Flush(b.Context()))
	stored, next := b.Stored("t"), make(map[string]int)
	for _, m := range stored {
		if string(m.Body) != strconv.Itoa(next[m.Key]) {
			b.Fatalf("key %s has %s where %d belongs", m.Key, m.Body, next[m.Key])
		}
		if receipt := receipts[m.Key+"/"+string(m.Body)]; receipt != m.Receipt {
			b.Fatalf("a message acknowledged as %+v is stored as %+v", receipt, m.Receipt)
		}
		next[m.Key]++
	}
	if len(stored) != keys*rounds {
		b.Fatalf("%d messages are stored, of %d", len(stored), keys*rounds)
	}
}

func TestProducerRoundTripsEveryKindOfData(t *testing.T) {
	b := newSendBench(t, perigeetest.Config{Groups: 2}, 4, perigee.ProducerConfig{})
	everyByte := make([]byte, 256)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	messages := []perigee.Message{
		{Topic: "t"},
		{Topic: "t", Key: "\x00\xff", Body: everyByte},
		{
			Topic: "t", Key: "注文-४२", Tag: "طلب", LookupKeys: []string{"заказ", "🛰"}, Time: time.UnixMilli(1e12), Body: []byte("γειά σου\r\n"),
			Headers: []perigee.Header{{Name: "名前", Value: ""}, {Name: "名前", Value: "\x00"}},
		},
		{Topic: "t", Key: "repetitive", Body: bytes.Repeat([]byte("again "), 50_000)},
		{Topic: "t", Key: "largest", Body: bytes.Repeat(everyByte, 4<<20/256)},
	}
	for _, compression := range []perigee.Compression{perigee.NoCompression, perigee.LZ4, perigee.Zstd} {
		results, err := b.NewProducer(b.Client, perigee.ProducerConfig{Compression: compression}).SendBatch(t.Context(), messages)
		b.Must(err)
		for i, want := range messages {
			matches, err := b.Operator.FindByID(t.Context(), "t", results[i].ID)
			if b.Must(err); len(matches.Messages) != 1 {
				t.Fatalf("%v: message %d is found %d times", compression, i, len(matches.Messages))
			}
			got := matches.Messages[0]
			if got.Key != want.Key || got.Tag != want.Tag || !bytes.Equal(got.Body, want.Body) || !slices.Equal(got.LookupKeys, want.LookupKeys) ||
				!slices.Equal(got.Headers, want.Headers) || got.Receipt != results[i].Receipt || got.Time.IsZero() ||
				!want.Time.IsZero() && !got.Time.Equal(want.Time) {
				t.Errorf("%v: message %d came back as %.300v", compression, i, fmt.Sprint(got))
			}
		}
	}
}

func TestProducerRefusesWhatIsOverALimit(t *testing.T) {
	b := newSendBench(t, perigeetest.Config{Broker: func(c *broker.Config) { c.MaxBody = 1000 }}, 1, perigee.ProducerConfig{})
	for _, c := range []struct {
		message perigee.Message
		kind    error
		words   string
	}{
		{perigee.Message{Topic: "t", Body: make([]byte, 1001)}, perigee.ErrTooLarge, "max_body"},
		{perigee.Message{Topic: "t", Key: strings.Repeat("k", 1025)}, perigee.ErrTooLarge, "key"},
		{perigee.Message{Topic: "t", Headers: []perigee.Header{{Name: "perigee.attempt"}}}, perigee.ErrInvalidArgument, "reserved"},
		{perigee.Message{Topic: "../x"}, perigee.ErrInvalidArgument, "topic name"},
		{perigee.Message{}, perigee.ErrInvalidArgument, "empty"},
		{perigee.Message{Topic: "missing"}, perigee.ErrTopicNotFound, "no such topic"},
	} {
		_, err := b.Producer.Send(t.Context(), &c.message)
		b.wantFailure(err, c.kind, c.words)
	}
	_, err := b.Producer.Send(t.Context(), nil)
	b.wantFailure(err, perigee.ErrInvalidArgument, "nil")
	b.wantFailure(b.Producer.SendAsync(t.Context(), nil, nil), perigee.ErrInvalidArgument, "nil")

	results, err := b.Producer.SendBatch(t.Context(), []perigee.Message{
		{Topic: "t", Body: []byte("before")}, {Topic: "t", Body: make([]byte, 1001)}, {Topic: "t", Body: []byte("after")},
	})
	b.wantFailure(err, perigee.ErrTooLarge, "index 1")
	if results[0].Err != nil || results[1].Err == nil || results[2].Err != nil {
		t.Errorf("results %+v", results)
	}
	b.wantBodies("before", "after")

	for _, config := range []perigee.ProducerConfig{{BufferBytes: -1}, {BatchBytes: 2 << 20}, {MaxInFlight: 33}, {Compression: 9}, {DeliveryTimeout: -1}} {
		_, err := b.Client.NewProducer(config)
		b.wantFailure(err, perigee.ErrInvalidArgument, "ProducerConfig.")
	}
}

func TestProducerRotatesOrAsksTheSelector(t *testing.T) {
	b := newSendBench(t, perigeetest.Config{Groups: 2}, 4, perigee.ProducerConfig{})
	var queues []int
	for range 4 {
		queues = append(queues, b.Send("t", "", "").Queue)
	}
	if slices.Sort(queues); !slices.Equal(queues, []int{0, 1, 2, 3}) {
		t.Errorf("messages without a key went to queues %v", queues)
	}

	b.Producer = b.NewProducer(b.Client, perigee.ProducerConfig{Selector: func(m perigee.Message, _ int) int { return len(m.Body) }})
	if queue := b.Send("t", "key", "abc").Queue; queue != 3 {
		t.Errorf("the Selector chose queue 3, and got %d", queue)
	}
	_, err := b.trySend("", "abcd")
	b.wantFailure(err, perigee.ErrInvalidArgument, "Selector")
}

func TestProducerIsSharedByBlockingCallers(t *testing.T) {
	const callers, each = 64, 30
	b := newSendBench(t, perigeetest.Config{Groups: 2}, 8, perigee.ProducerConfig{})
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() {
			for i := range each {
				// Half of the callers are so impatient that many of their sends are cancelled on the way.
				ctx, cancel := context.WithTimeout(t.Context(), []time.Duration{time.Minute, time.Duration(i) * 50 * time.Microsecond}[caller%2])
				_, err := b.Producer.Send(ctx, &perigee.Message{Topic: "t", Key: strconv.Itoa(caller), Body: []byte{byte(i)}})
				if cancel(); err != nil && caller%2 == 0 {
					t.Error(err)
				}
			}
		})
	}
	running.Wait()
	b.Must(b.Producer.Close(t.Context()))
	bodies := make(map[string][]byte)
	for _, m := range b.Stored("t") {
		if sofar := bodies[m.Key]; len(sofar) > 0 && sofar[len(sofar)-1] >= m.Body[0] {
			t.Fatalf("caller %s has %d after %v", m.Key, m.Body[0], sofar)
		}
		bodies[m.Key] = append(bodies[m.Key], m.Body[0])
	}
	for caller := 0; caller < callers; caller += 2 {
		if got := bodies[strconv.Itoa(caller)]; len(got) != each {
			t.Errorf("caller %d has %v", caller, got)
		}
	}
}

func TestProducerFollowsADeletedTopicToItsSuccessor(t *testing.T) {
	b := newSendBench(t, perigeetest.Config{Groups: 2}, 2, perigee.ProducerConfig{})
	b.Send("t", "k", "first life")
	b.Must(b.Operator.DeleteTopic(t.Context(), "t"))
	b.CreateTopic(t, "t", 3)
	if receipt := b.Send("t", "k", "second life"); receipt.Offset != 0 {
		t.Errorf("the successor starts at offset %d", receipt.Offset)
	}
	b.wantBodies("second life")

	b.Must(b.Operator.DeleteTopic(t.Context(), "t"))
	for range 2 {
		_, err := b.trySend("k", "too late")
		b.wantFailure(err, perigee.ErrTopicNotFound, "no such topic")
	}
}

func TestProducerCreatesATopicWhereAllowed(t *testing.T) {
	b := newSendBench(t, perigeetest.Config{Groups: 2, Broker: func(c *broker.Config) { c.AutoCreateTopics = true }}, 1, perigee.ProducerConfig{})
	for _, body := range []string{"by a first send", "by a running producer"} {
		b.Must(b.Operator.DeleteTopic(t.Context(), "t"))
		b.Send("t", "k", body)
		b.wantBodies(body)
	}
}
