package driver

import (
	"context"
	"errors"
	"sync"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

// sdkClient is the SDK with its default settings.
type sdkClient struct{ client *perigee.Client }

// Group is the consumer group of every job that has one.
const Group = "bench"

func (c sdkClient) Producer(_ context.Context, job traffic.Job) (traffic.Producer, error) {
	return c.producer(job)
}

func (c sdkClient) producer(job traffic.Job) (*sdkProducer, error) {
	p, err := c.client.NewProducer(perigee.ProducerConfig{})
	return &sdkProducer{Producer: p, next: perigee.Message{Topic: job.Topic.Name}}, err
}

func (c sdkClient) Read(ctx context.Context, topic traffic.Topic, deliver traffic.DeliverFrom) error {
	consumer, err := c.client.NewConsumer(ctx, perigee.ConsumerConfig{Subscriptions: []perigee.Subscription{{Topic: topic.Name}}})
	if err != nil {
		return err
	}
	for {
		messages, err := consumer.Poll(ctx, 0)
		if err != nil {
			return errors.Join(err, consumer.Close(ctx))
		}
		for i := range messages {
			if !deliver(messages[i].Queue, traffic.AsBytes(messages[i].Key), messages[i].Body) {
				return consumer.Close(ctx)
			}
		}
	}
}

func handlerConfig(topic traffic.Topic) perigee.HandlerConfig {
	return perigee.HandlerConfig{ConsumerConfig: perigee.ConsumerConfig{Group: Group, Subscriptions: []perigee.Subscription{{Topic: topic.Name}}}}
}

func (c sdkClient) handle(ctx context.Context, config perigee.HandlerConfig, deliver traffic.Deliver) error {
	enough := make(chan struct{})
	finish := sync.OnceFunc(func() { close(enough) })
	consumer, err := c.client.Handle(ctx, config, func(_ context.Context, m *perigee.Received) error {
		if !deliver(traffic.AsBytes(m.Key), m.Body) {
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

type sdkProducer struct {
	*perigee.Producer
	next perigee.Message // Put's
}

func (p *sdkProducer) Put(ctx context.Context, key, body []byte) error {
	p.next.Key, p.next.Body = traffic.AsString(key), body
	return p.SendAsync(ctx, &p.next, nil)
}

func (p *sdkProducer) Call(ctx context.Context, body []byte) error {
	_, err := p.Send(ctx, &perigee.Message{Topic: p.next.Topic, Body: body})
	return err
}

// Close gives up at once on what is left, which is nothing unless the job has failed.
func (p *sdkProducer) Close() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = p.Producer.Close(ctx)
}
