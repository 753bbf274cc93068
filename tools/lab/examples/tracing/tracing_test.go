package tracing_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/examples/tracing"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// rig is a cluster with the topic "orders", and both kinds of producer with tracing hooks.
type rig struct {
	tracing.Hooks
	spans        *tracetest.SpanRecorder
	cluster      *perigeetest.Cluster
	client       *perigee.Client
	producer     *perigee.Producer
	transactions *perigee.TransactionProducer
}

func newRig(t *testing.T) (context.Context, *rig) {
	t.Parallel()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), 2*time.Minute)
	t.Cleanup(cancel)
	r := &rig{spans: tracetest.NewSpanRecorder(), cluster: perigeetest.Start(t, perigeetest.Config{})}
	r.Hooks = tracing.Hooks{Tracer: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(r.spans)).Tracer("test"), Propagator: propagation.TraceContext{}}
	r.cluster.CreateTopic(t, "orders", 2)
	r.client = r.cluster.Connect(t)
	config := perigee.ProducerConfig{Hooks: r.Producer()}
	var err error
	r.producer, err = r.client.NewProducer(config)
	must(t, err)
	r.transactions, err = r.client.NewTransactionProducer(perigee.TransactionConfig{
		Group: "shop", Producer: config,
		Check: func(context.Context, *perigee.Transaction) (perigee.Verdict, error) { return perigee.Committed, nil },
	})
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(r.producer.Close(ctx), r.transactions.Close(ctx))) })
	return ctx, r
}

// ways is every way to send. Each returns once the message has its result.
var ways = map[string]func(context.Context, *rig, *perigee.Message) error{
	"Send": func(ctx context.Context, r *rig, m *perigee.Message) error {
		_, err := r.producer.Send(ctx, m)
		return err
	},
	"SendAsync": func(ctx context.Context, r *rig, m *perigee.Message) error {
		done := make(chan error, 1)
		if err := r.producer.SendAsync(ctx, m, func(_ perigee.Receipt, err error) { done <- err }); err != nil {
			return err
		}
		return <-done
	},
	"SendAsync without a callback": func(ctx context.Context, r *rig, m *perigee.Message) error {
		return errors.Join(r.producer.SendAsync(ctx, m, nil), r.producer.Flush(ctx))
	},
	"SendBatch": func(ctx context.Context, r *rig, m *perigee.Message) error {
		_, err := r.producer.SendBatch(ctx, []perigee.Message{*m})
		return err
	},
	"SendAt": func(ctx context.Context, r *rig, m *perigee.Message) error {
		_, err := r.producer.SendAt(ctx, m, time.Now())
		return err
	},
	"SendBatchAt": func(ctx context.Context, r *rig, m *perigee.Message) error {
		_, err := r.producer.SendBatchAt(ctx, []perigee.DelayedMessage{{Message: *m, At: time.Now()}})
		return err
	},
	"Transact": func(ctx context.Context, r *rig, m *perigee.Message) error {
		return r.transactions.Transact(ctx, m, func(context.Context, perigee.TransactionID) error { return nil })
	},
}

// children returns the ended spans under parent.
func (r *rig) children(parent trace.SpanContext) []sdktrace.ReadOnlySpan {
	return slices.DeleteFunc(r.spans.Ended(), func(s sdktrace.ReadOnlySpan) bool {
		return s.Parent().SpanID() != parent.SpanID() || s.SpanContext().TraceID() != parent.TraceID()
	})
}

// send sends in a trace of its own, and returns the span of the send.
func (r *rig) send(ctx context.Context, t *testing.T, way string, m *perigee.Message) (sdktrace.ReadOnlySpan, error) {
	t.Helper()
	ctx, root := r.Tracer.Start(ctx, way)
	defer root.End()
	err := ways[way](ctx, r, m)
	spans := r.children(root.SpanContext())
	if len(spans) != 1 || spans[0].Name() != "send "+m.Topic {
		t.Fatalf("%s ended %d spans, with the error %v", way, len(spans), err)
	}
	return spans[0], err
}

func TestAConsumersSpanHasTheProducersTrace(t *testing.T) {
	ctx, r := newRig(t)
	sends := make(map[string]trace.SpanContext)
	for way := range ways {
		// A message that is passed on has the header of an earlier trace.
		headers := []perigee.Header{{Name: "traceparent", Value: "earlier"}, {Name: "way", Value: way}}
		m := &perigee.Message{Topic: "orders", Body: []byte(way), Headers: slices.Clone(headers)}
		span, err := r.send(ctx, t, way, m)
		must(t, err)
		if sends[way] = span.SpanContext(); !slices.Equal(m.Headers, headers) {
			t.Errorf("%s changed the application's headers to %v", way, m.Headers)
		}
	}

	config := perigee.ConsumerConfig{
		Group: "billing", Subscriptions: []perigee.Subscription{{Topic: "orders", From: perigee.Earliest()}}, Hooks: r.Consumer(),
	}
	handled := make(chan struct{}, 100)
	handler, err := r.client.Handle(ctx, perigee.HandlerConfig{ConsumerConfig: config, RetryDelays: []time.Duration{time.Millisecond}},
		func(ctx context.Context, m *perigee.Received) error {
			if got, want := trace.SpanContextFromContext(ctx).TraceID(), sends[string(m.Body)].TraceID(); got != want {
				t.Errorf("the handler of %s is in trace %s, want %s", m.Body, got, want)
			}
			if m.Attempt == 1 {
				return errors.New("not yet")
			}
			handled <- struct{}{}
			return nil
		})
	must(t, err)
	for range ways {
		select {
		case <-handled:
		case <-ctx.Done():
			t.Fatal("a message was not handled")
		}
	}
	must(t, handler.Close(ctx))
	for way, send := range sends {
		var outcomes []codes.Code
		for _, span := range r.children(send) {
			outcomes = append(outcomes, span.Status().Code)
		}
		if !slices.Equal(outcomes, []codes.Code{codes.Error, codes.Unset}) {
			t.Errorf("the spans under %s ended as %v, want a failure and its retry", way, outcomes)
		}
	}

	config.Group = ""
	consumer, err := r.client.NewConsumer(ctx, config)
	must(t, err)
	defer consumer.Close(ctx)
	for left := len(ways); left > 0; {
		messages, err := consumer.Poll(ctx, 0)
		must(t, err)
		left -= len(messages)
		spans := r.spans.Ended()
		links := spans[len(spans)-1].Links()
		for i, m := range messages {
			if len(links) != len(messages) || links[i].SpanContext.SpanID() != sends[string(m.Body)].SpanID() {
				t.Fatalf("the poll that returned %s has the links %v", m.Body, links)
			}
		}
	}
}

func TestAFailedSendEndsItsSpanAndIsReported(t *testing.T) {
	ctx, r := newRig(t)
	_, err := r.producer.Send(ctx, &perigee.Message{Topic: "orders"})
	must(t, err)
	// The producer learns of the pause only from the broker, so this failure comes after SendAsync has returned.
	must(t, r.cluster.Admin(t).PauseTopic(ctx, "orders"))
	span, err := r.send(ctx, t, "SendAsync without a callback", &perigee.Message{Topic: "orders"})
	if !errors.Is(err, perigee.ErrTopicPaused) || span.Status().Code != codes.Error {
		t.Errorf("Flush returned %v, and the span ended as %v", err, span.Status())
	}
	must(t, r.producer.Flush(ctx))

	for way := range ways {
		span, err := r.send(ctx, t, way, &perigee.Message{Topic: "orders", Headers: []perigee.Header{{Name: "perigee.reserved"}}})
		if !errors.Is(err, perigee.ErrInvalidArgument) || span.Status().Code != codes.Error {
			t.Errorf("%s returned %v, and its span ended as %v", way, err, span.Status())
		}
	}
}
