package systems

import (
	"context"
	"errors"
	"sync"
	"unsafe"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

// Keys are bytes to one client and strings to another. These two spare the latter a copy that is the
// benchmark's and not the client's; nobody changes a key.
func asString(key []byte) string { return unsafe.String(unsafe.SliceData(key), len(key)) }
func asBytes(key string) []byte  { return unsafe.Slice(unsafe.StringData(key), len(key)) }

type perigeeClient struct{ client *perigee.Client }

func (c perigeeClient) Producer(_ context.Context, job traffic.Job) (traffic.Producer, error) {
	p, err := c.client.NewProducer(perigee.ProducerConfig{})
	return &perigeeProducer{Producer: p, next: perigee.Message{Topic: job.Topic.Name}}, err
}

func (c perigeeClient) Read(ctx context.Context, topic traffic.Topic, deliver traffic.Deliver) error {
	consumer, err := c.client.NewConsumer(ctx, perigee.ConsumerConfig{Subscriptions: []perigee.Subscription{{Topic: topic.Name}}, ReuseMemory: true})
	if err != nil {
		return err
	}
	for {
		messages, err := consumer.Poll(ctx, 0)
		if err != nil {
			return errors.Join(err, consumer.Close(ctx))
		}
		for i := range messages {
			if !deliver(asBytes(messages[i].Key), messages[i].Body) {
				return consumer.Close(ctx)
			}
		}
	}
}

func (c perigeeClient) handle(ctx context.Context, topic traffic.Topic, deliver traffic.Deliver) error {
	enough := make(chan struct{})
	finish := sync.OnceFunc(func() { close(enough) })
	config := perigee.ConsumerConfig{Group: "bench", Subscriptions: []perigee.Subscription{{Topic: topic.Name}}}
	consumer, err := c.client.Handle(ctx, perigee.HandlerConfig{ConsumerConfig: config}, func(_ context.Context, m *perigee.Received) error {
		if !deliver(asBytes(m.Key), m.Body) {
			finish()
		}
		return nil
	})
	if err != nil {
		return err
	}
	select {
	case <-enough:
	case <-consumer.Done():
		err = consumer.Err()
	case <-ctx.Done():
		err = ctx.Err()
	}
	return errors.Join(err, consumer.Close(ctx))
}

type perigeeProducer struct {
	*perigee.Producer
	next perigee.Message // Put's
}

func (p *perigeeProducer) Put(ctx context.Context, key, body []byte) error {
	p.next.Key, p.next.Body = asString(key), body
	return p.SendAsync(ctx, &p.next, nil)
}

func (p *perigeeProducer) Call(ctx context.Context, body []byte) error {
	_, err := p.Send(ctx, &perigee.Message{Topic: p.next.Topic, Body: body})
	return err
}

// Close gives up at once on what is left, which is nothing unless the job has failed.
func (p *perigeeProducer) Close() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = p.Producer.Close(ctx)
}
