// Package protocol_test holds a broker to its wire contract.
package protocol_test

import (
	"context"
	"log/slog"
	"testing"

	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/nameserver"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	brokerstub "github.com/perigeemq/perigee/proto/wire/broker"
	nameserverstub "github.com/perigeemq/perigee/proto/wire/nameserver"
	"github.com/perigeemq/perigee/tools/lab/internal/await"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

func TestMain(m *testing.M) { fixture.Main(m) }

// lone is a broker group of one, spoken to in bare RPCs, so that a test can send what no SDK would.
type lone struct {
	testing.TB
	config  broker.Config
	broker  *broker.Broker
	stub    brokerstub.Client
	cluster int32
}

// topic is what a test needs to address a queue.
type topic struct {
	*lone
	*wire.Topic
}

func startLone(t testing.TB, config broker.Config) *lone {
	t.Helper()
	pool := rpc.NewPool(rpc.ClientConfig{})
	config.Dir, config.Listen, config.PeerListen = t.TempDir(), "127.0.0.1:0", "127.0.0.1:0"
	config.Flush, config.Logger = "async", slog.New(slog.DiscardHandler)
	l := &lone{TB: t, config: config, stub: brokerstub.MustNewClient("broker", pool.Options()...)}
	routes := fixture.StartNameServer(t, nameserver.Config{})
	l.config.NameServers = []string{routes.Addr()}
	t.Cleanup(func() { pool.Close() })
	l.start()
	t.Cleanup(l.stop)
	routeStub := nameserverstub.MustNewClient("nameserver", pool.Options()...)
	await.Until(l, "the broker to register", func() bool {
		route, err := rpc.Call(t.Context(), routes.Addr(), routeStub.Route, &wire.RouteRequest{})
		if err == nil {
			l.cluster = route.Cluster.ID
		}
		return err == nil
	})
	return l
}

func (l *lone) start() {
	l.Helper()
	l.broker = fixture.Get(broker.Start(l.config))(l)
	await.Until(l, "the broker to take writes", func() bool { return l.status().Refusal == nil })
}

func (l *lone) stop() {
	if err := l.broker.Close(); err != nil {
		l.Error(err)
	}
}

func (l *lone) restart() {
	l.stop()
	l.start()
}

func call[Request, Response any](l *lone, method rpc.Method[Request, Response], request Request) (Response, error) {
	ctx, cancel := context.WithTimeout(context.Background(), fixture.Patience)
	defer cancel()
	return rpc.Call(ctx, l.broker.Addr(), method, request)
}

func (l *lone) status() *wire.BrokerStatus {
	return fixture.Get(call(l, l.stub.Status, &wire.Empty{}))(l)
}

func (l *lone) create(name string, queues int32) topic {
	l.Helper()
	change := fixture.Get(call(l, l.stub.CreateTopic, &wire.CreateTopicRequest{Name: name, Queues: queues, Groups: []string{"a"}}))(l)
	return topic{l, change.Topic}
}

func (l *lone) openProducer() int64 {
	return fixture.Get(call(l, l.stub.OpenProducer, &wire.OpenProducerRequest{ClusterID: l.cluster}))(l).Producer
}

func bodies(texts ...string) (messages []batch.Message) {
	for _, text := range texts {
		messages = append(messages, batch.Message{Body: []byte(text)})
	}
	return messages
}

// seal encodes messages for the topic, in an envelope whose other fields the caller chose.
func (t topic) seal(e batch.Envelope, codec batch.Codec, messages []batch.Message) []byte {
	var b batch.Builder
	b.Reset(make([]byte, batch.EnvelopeSize), 1)
	for i := range messages {
		b.Add(&messages[i])
	}
	sealed := b.Finish(codec)
	e.TopicID, e.LayoutEpoch = t.ID, t.Layout.Epoch
	e.Put(sealed)
	return sealed
}

func (l *lone) sendRaw(envelopes []byte) (*wire.SendResponse, error) {
	return call(l, l.stub.Send, &wire.SendRequest{ClusterID: l.cluster, Envelopes: envelopes})
}

// send returns the offset of one batch, or why it was refused.
func (t topic) send(e batch.Envelope, messages ...batch.Message) (offset int64, code errcode.Code) {
	t.Helper()
	result := fixture.Get(t.sendRaw(t.seal(e, batch.None, messages)))(t.TB).Results[0]
	if result.Failure != nil {
		return -1, errcode.Code(result.Failure.Code)
	}
	return result.Offset, 0
}

func (t topic) mustSend(messages ...batch.Message) {
	t.Helper()
	if _, code := t.send(batch.Envelope{}, messages...); code != 0 {
		t.Fatal(code)
	}
}

// pull returns the news of queue 0, or nil.
func (t topic) pull(offset, epoch int64, filter *wire.Filter) *wire.Pulled {
	t.Helper()
	response := fixture.Get(call(t.lone, t.stub.Pull, &wire.PullRequest{
		ClusterID: t.cluster, MaxBytes: 8 << 20, Cursors: []*wire.Cursor{{TopicID: t.ID, Offset: offset, Epoch: epoch}},
		Filters: []*wire.TopicFilter{{TopicID: t.ID, Filter: filter}},
	}))(t.TB)
	if len(response.Queues) == 0 {
		return nil
	}
	return response.Queues[0]
}

func (t topic) read() []string {
	if news := t.pull(0, 0, nil); news != nil {
		return t.bodiesOf(news.Batches...)
	}
	return nil
}

func (l *lone) bodiesOf(batches ...*wire.StoredBatch) (texts []string) {
	l.Helper()
	for _, stored := range batches {
		b := fixture.Get(batch.Validate(stored.Data, batch.HighestMaxBody))(l)
		for r := fixture.Get(b.Messages())(l); r.Next(); {
			texts = append(texts, string(r.Body))
		}
	}
	return texts
}
