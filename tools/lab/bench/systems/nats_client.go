package systems

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

const (
	// natsFlow is the most messages that the server acknowledges at once in a fast batch. natsWindow is how many
	// such acknowledgements may be outstanding for a topic, though never fewer than two for a stream.
	natsFlow   = 500
	natsWindow = 8
	// natsPrefetch is how many of a topic's messages are asked for ahead, though never fewer than natsFlow
	// for a stream.
	natsPrefetch = 8192
	// A key travels as a header. As part of the subject it would cost the server an index entry.
	natsKeyHeader = "K"
)

type natsClient struct{ cluster *natsCluster }

// natsConns are connections by server. Going straight to the server that leads a stream or a consumer spares
// each message a hop.
type natsConns map[string]jetstream.JetStream

func (conns natsConns) leader(c *natsCluster, info *jetstream.ClusterInfo) (jetstream.JetStream, error) {
	server := "n1"
	if len(c.addresses) > 1 {
		if info == nil || c.addresses[info.Leader] == "" {
			return nil, fmt.Errorf("no server leads: %+v", info)
		}
		server = info.Leader
	}
	if conns[server] == nil {
		js, err := dialNATS(c.addresses[server])
		if err != nil {
			return nil, err
		}
		conns[server] = js
	}
	return conns[server], nil
}

func (conns natsConns) Close() {
	for _, js := range conns {
		js.Conn().Close()
	}
}

// natsProducer puts all of a stream's messages in one fast batch. That does not hold a message back: each is
// stored and delivered as it arrives.
type natsProducer struct {
	natsConns
	streams  []*natsStream
	subjects []string // by queue
	turn     atomic.Int64
	next     nats.Msg // Put's
	put      int
}

type natsStream struct {
	js    jetstream.JetStream
	batch jetstreamext.FastPublisher
	put   uint64
}

func (c natsClient) Producer(ctx context.Context, job traffic.Job) (traffic.Producer, error) {
	p := &natsProducer{natsConns: natsConns{}}
	names := c.cluster.streamsOf(job.Topic)
	for _, name := range names {
		stream, err := p.open(ctx, c.cluster, name, max(natsWindow/len(names), 2))
		if err != nil {
			p.Close()
			return nil, err
		}
		p.streams = append(p.streams, stream)
	}
	for queue := range job.Topic.Queues {
		p.subjects = append(p.subjects, fmt.Sprintf("%s.%d", names[queue%len(names)], queue))
	}
	if job.Keyed {
		p.next.Header = nats.Header{natsKeyHeader: {""}}
	}
	return p, nil
}

func (p *natsProducer) open(ctx context.Context, c *natsCluster, name string, window int) (*natsStream, error) {
	stream, err := c.admin.Stream(ctx, name)
	if err != nil {
		return nil, err
	}
	js, err := p.leader(c, stream.CachedInfo().Cluster)
	if err != nil {
		return nil, err
	}
	batch, err := jetstreamext.NewFastPublisher(js, jetstreamext.FastPublishFlowControl{Flow: natsFlow, MaxOutstandingAcks: uint16(window)})
	return &natsStream{js: js, batch: batch}, err
}

func (p *natsProducer) Put(_ context.Context, key, body []byte) error {
	queue := p.put / natsFlow % len(p.subjects)
	if key != nil {
		queue, p.next.Header[natsKeyHeader][0] = int(xxhash.Sum64(key)%uint64(len(p.subjects))), traffic.AsString(key)
	}
	stream := p.streams[queue%len(p.streams)]
	p.next.Subject, p.next.Data = p.subjects[queue], body
	p.put++
	stream.put++
	_, err := stream.batch.AddMsg(&p.next)
	return err
}

func (p *natsProducer) Flush(ctx context.Context) error {
	for _, stream := range p.streams {
		if stream.put == 0 {
			continue
		}
		ack, err := stream.batch.Close(ctx)
		if err != nil {
			return err
		}
		if ack.BatchSize != stream.put {
			return fmt.Errorf("%d of %d messages were acknowledged", ack.BatchSize, stream.put)
		}
	}
	return nil
}

func (p *natsProducer) Call(ctx context.Context, body []byte) error {
	queue := int(p.turn.Add(1)) / natsFlow % len(p.subjects)
	_, err := p.streams[queue%len(p.streams)].js.Publish(ctx, p.subjects[queue], body)
	return err
}

// Read uses what an ordered consumer is made of: no acks, one replica, state in memory. Making that here
// lets the client connect to the server that the consumer lands on.
func (c natsClient) Read(ctx context.Context, topic traffic.Topic, deliver traffic.DeliverFrom) error {
	config := jetstream.ConsumerConfig{AckPolicy: jetstream.AckNonePolicy, Replicas: 1, MemoryStorage: true, InactiveThreshold: time.Minute}
	return c.consume(ctx, topic, config, deliver)
}

func (c natsClient) handle(ctx context.Context, topic traffic.Topic, deliver traffic.Deliver) error {
	config := jetstream.ConsumerConfig{Durable: "bench", AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: 2 * natsPrefetch, AckWait: patience}
	return c.consume(ctx, topic, config, func(_ int, key, body []byte) bool { return deliver(key, body) })
}

func (c natsClient) consume(ctx context.Context, topic traffic.Topic, config jetstream.ConsumerConfig, deliver traffic.DeliverFrom) error {
	acks := config.AckPolicy == jetstream.AckExplicitPolicy
	enough := errors.New("enough")
	reading, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	handler := func(m jetstream.Msg) {
		// The ack goes first, so that none is still to come once another stream has delivered the last message.
		if acks {
			if err := m.Ack(); err != nil {
				stop(err)
			}
		}
		subject := m.Subject()
		queue, _ := strconv.Atoi(subject[strings.LastIndexByte(subject, '.')+1:]) // the producer made it
		if !deliver(queue, traffic.AsBytes(m.Headers().Get(natsKeyHeader)), m.Data()) {
			stop(enough)
		}
	}
	conns := natsConns{}
	defer conns.Close()
	streams := c.cluster.streamsOf(topic)
	var consumers []jetstream.Consumer
	for _, stream := range streams {
		consumer, err := c.createConsumer(ctx, conns, stream, config)
		if err != nil {
			return err
		}
		subscription, err := consumer.Consume(handler, jetstream.PullMaxMessages(max(natsPrefetch/len(streams), natsFlow)))
		if err != nil {
			return err
		}
		defer subscription.Stop()
		consumers = append(consumers, consumer)
	}
	<-reading.Done()
	if err := context.Cause(reading); !errors.Is(err, enough) {
		return err
	}
	return await(ctx, "the last acks", func(ctx context.Context) error {
		for ; acks && len(consumers) > 0; consumers = consumers[1:] {
			info, err := consumers[0].Info(ctx)
			if err != nil {
				return err
			}
			if info.NumAckPending > 0 {
				return fmt.Errorf("%d are pending", info.NumAckPending)
			}
		}
		return nil
	})
}

func (c natsClient) createConsumer(ctx context.Context, conns natsConns, stream string, config jetstream.ConsumerConfig) (jetstream.Consumer, error) {
	consumer, err := c.cluster.admin.CreateConsumer(ctx, stream, config)
	if err != nil {
		return nil, err
	}
	js, err := conns.leader(c.cluster, consumer.CachedInfo().Cluster)
	if err != nil {
		return nil, err
	}
	return js.Consumer(ctx, stream, consumer.CachedInfo().Name)
}
