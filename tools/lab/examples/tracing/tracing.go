// Package tracing is an example, to copy, of the SDK's hooks. It carries OpenTelemetry's trace context from a
// producer to its consumers in a message's headers.
//
//	hooks := tracing.Hooks{Tracer: otel.Tracer("shop"), Propagator: propagation.TraceContext{}}
//	producer, err := client.NewProducer(perigee.ProducerConfig{Hooks: hooks.Producer()})
//	config := perigee.ConsumerConfig{Group: "billing", Subscriptions: subscriptions, Hooks: hooks.Consumer()}
package tracing

import (
	"context"
	"slices"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

// Hooks makes the hooks of both sides.
type Hooks struct {
	Tracer     trace.Tracer
	Propagator propagation.TextMapPropagator
}

// Producer gives each send a span, and writes that span's context into the message.
func (h Hooks) Producer() perigee.ProducerHooks {
	return perigee.ProducerHooks{
		BeforeSend: func(ctx context.Context, m *perigee.Message) context.Context {
			ctx, _ = h.Tracer.Start(ctx, "send "+m.Topic, trace.WithSpanKind(trace.SpanKindProducer), about(m.Topic))
			h.Propagator.Inject(ctx, carrier{m})
			return ctx
		},
		AfterSend: func(ctx context.Context, _ string, _ perigee.Receipt, err error) {
			span := trace.SpanFromContext(ctx)
			fail(span, err)
			span.End()
		},
	}
}

// Consumer gives each call of a handler a span, as a child of the send's. A poll returns messages of many
// traces, so its span links to their sends instead.
func (h Hooks) Consumer() perigee.ConsumerHooks {
	return perigee.ConsumerHooks{
		AroundHandler: func(ctx context.Context, m *perigee.Received, handler func(context.Context, *perigee.Received) error) error {
			ctx, span := h.Tracer.Start(h.Extract(ctx, m), "process "+m.Topic, trace.WithSpanKind(trace.SpanKindConsumer), about(m.Topic))
			defer span.End()
			err := handler(ctx, m)
			fail(span, err)
			return err
		},
		OnPoll: func(ctx context.Context, messages []perigee.Received, err error) {
			_, span := h.Tracer.Start(ctx, "receive", trace.WithSpanKind(trace.SpanKindClient))
			defer span.End()
			for i := range messages {
				span.AddLink(trace.LinkFromContext(h.Extract(context.Background(), &messages[i])))
			}
			fail(span, err)
		},
	}
}

// Extract returns ctx with the trace of m, for an application that polls and starts its own spans.
func (h Hooks) Extract(ctx context.Context, m *perigee.Received) context.Context {
	return h.Propagator.Extract(ctx, carrier{&m.Message})
}

func about(topic string) trace.SpanStartOption {
	return trace.WithAttributes(attribute.String("messaging.system", "perigee"), attribute.String("messaging.destination.name", topic))
}

func fail(span trace.Span, err error) {
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
	}
}

// carrier is a message's headers as a propagation.TextMapCarrier.
type carrier struct{ *perigee.Message }

func (c carrier) Get(name string) string {
	for _, header := range c.Headers {
		if header.Name == name {
			return header.Value
		}
	}
	return ""
}

// Set replaces a header, which a message that is passed on already has.
func (c carrier) Set(name, value string) {
	c.Headers = slices.DeleteFunc(c.Headers, func(header perigee.Header) bool { return header.Name == name })
	c.Headers = append(c.Headers, perigee.Header{Name: name, Value: value})
}

func (c carrier) Keys() (names []string) {
	for _, header := range c.Headers {
		names = append(names, header.Name)
	}
	return names
}
