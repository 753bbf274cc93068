package systems

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

const (
	// natsFlow is the most messages that the server acknowledges at once in a fast batch, and natsWindow is how
	// many such acknowledgements may be outstanding.
	natsFlow   = 500
	natsWindow = 8
	// natsPrefetch is how many messages a consumer asks for ahead.
	natsPrefetch = 8192
	// A key travels as a header. As part of the subject it would cost the server an index entry.
	natsKeyHeader = "K"
)

type natsClient struct{ cluster *natsCluster }

func (c natsClient) Producer(ctx context.Context, job traffic.Job) (traffic.Producer, error) {
	stream, err := c.cluster.admin.Stream(ctx, job.Topic.Name)
	if err != nil {
		return nil, err
	}
	p := &natsProducer{}
	if p.js, err = c.cluster.dialLeader(stream.CachedInfo().Cluster); err != nil {
		return nil, err
	}
	for queue := range job.Topic.Queues {
		p.subjects = append(p.subjects, fmt.Sprintf("%s.%d", job.Topic.Name, queue))
	}
	if job.Keyed {
		p.next.Header = nats.Header{natsKeyHeader: {""}}
	}
	p.batch, err = jetstreamext.NewFastPublisher(p.js, jetstreamext.FastPublishFlowControl{Flow: natsFlow, MaxOutstandingAcks: natsWindow})
	if err != nil {
		p.Close()
	}
	return p, err
}

// natsProducer puts all of a job's messages in one fast batch. That does not hold a message back: each is
// stored and delivered as it arrives.
type natsProducer struct {
	js       jetstream.JetStream
	subjects []string
	turn     atomic.Uint64

	batch jetstreamext.FastPublisher
	next  nats.Msg
	put   uint64
}

func (p *natsProducer) Put(_ context.Context, key, body []byte) error {
	queue := p.put
	if key != nil {
		queue, p.next.Header[natsKeyHeader][0] = xxhash.Sum64(key), asString(key)
	}
	p.next.Subject, p.next.Data = p.subjects[queue%uint64(len(p.subjects))], body
	p.put++
	_, err := p.batch.AddMsg(&p.next)
	return err
}

func (p *natsProducer) Flush(ctx context.Context) error {
	ack, err := p.batch.Close(ctx)
	if err == nil && ack.BatchSize != p.put {
		return fmt.Errorf("%d of %d messages were acknowledged", ack.BatchSize, p.put)
	}
	return err
}

func (p *natsProducer) Call(ctx context.Context, body []byte) error {
	_, err := p.js.Publish(ctx, p.subjects[p.turn.Add(1)%uint64(len(p.subjects))], body)
	return err
}

func (p *natsProducer) Close() { p.js.Conn().Close() }

// Read uses what an ordered consumer is made of: no acks, one replica, state in memory. Making that here
// lets the client connect to the server that the consumer lands on.
func (c natsClient) Read(ctx context.Context, topic traffic.Topic, deliver traffic.Deliver) error {
	config := jetstream.ConsumerConfig{AckPolicy: jetstream.AckNonePolicy, Replicas: 1, MemoryStorage: true, InactiveThreshold: time.Minute}
	return c.consume(ctx, topic, config, deliver)
}

func (c natsClient) handle(ctx context.Context, topic traffic.Topic, deliver traffic.Deliver) error {
	config := jetstream.ConsumerConfig{Durable: "bench", AckPolicy: jetstream.AckExplicitPolicy, MaxAckPending: 2 * natsPrefetch, AckWait: patience}
	return c.consume(ctx, topic, config, deliver)
}

func (c natsClient) consume(ctx context.Context, topic traffic.Topic, config jetstream.ConsumerConfig, deliver traffic.Deliver) error {
	consumer, err := c.cluster.admin.CreateConsumer(ctx, topic.Name, config)
	if err != nil {
		return err
	}
	js, err := c.cluster.dialLeader(consumer.CachedInfo().Cluster)
	if err != nil {
		return err
	}
	defer js.Conn().Close()
	if consumer, err = js.Consumer(ctx, topic.Name, consumer.CachedInfo().Name); err != nil {
		return err
	}
	acks := config.AckPolicy == jetstream.AckExplicitPolicy
	enough := errors.New("enough")
	reading, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	subscription, err := consumer.Consume(func(m jetstream.Msg) {
		more := deliver(asBytes(m.Headers().Get(natsKeyHeader)), m.Data())
		if acks {
			if err := m.Ack(); err != nil {
				stop(err)
			}
		}
		if !more {
			stop(enough)
		}
	}, jetstream.PullMaxMessages(natsPrefetch))
	if err != nil {
		return err
	}
	defer subscription.Stop()
	<-reading.Done()
	if err := context.Cause(reading); !errors.Is(err, enough) {
		return err
	}
	if !acks {
		return nil
	}
	return await(ctx, "the last acks", func(ctx context.Context) error {
		info, err := consumer.Info(ctx)
		if err == nil && info.NumAckPending > 0 {
			return fmt.Errorf("%d are pending", info.NumAckPending)
		}
		return err
	})
}
