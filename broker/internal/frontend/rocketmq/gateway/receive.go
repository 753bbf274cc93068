package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/grpc"
	"github.com/perigeemq/perigee/broker/internal/gen/grpcwire"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

const (
	// perCall is the most messages that the SDK receives or settles in one call.
	perCall     = 1000
	replyBytes  = 1 << 20
	longestPoll = time.Minute
	// replyTime is left for a reply before the call's deadline.
	replyTime = 500 * time.Millisecond
	topicPoll = 200 * time.Millisecond

	// A handle is one of these and the SDK's token. A new invisible time is a push consumer's way to say that it
	// has failed, and a simple consumer's to ask for more time.
	pushHandle, simpleHandle = "p", "s"
)

func (g *Gateway) receive(ctx context.Context, c *grpc.Call) error {
	var r grpcwire.ReceiveMessageRequest
	if err := c.Read(ctx, &r); err != nil {
		return err
	}
	request, err := receiveRequest(&r)
	if err != nil {
		return err
	}
	until := time.Now().Add(request.Wait)
	if deadline, ok := ctx.Deadline(); ok && until.After(deadline.Add(-replyTime)) {
		until = deadline.Add(-replyTime)
	}
	m, err := g.join(ctx, c, request)
	for g.yetToBeMade(ctx, err) {
		if time.Until(until) < topicPoll || sleep.For(ctx, topicPoll) != nil {
			return writeDeliveries(ctx, c, &r, nil)
		}
		m, err = g.join(ctx, c, request)
	}
	if err != nil {
		return err
	}
	return g.as(ctx, c, func(ctx context.Context, c caller) error {
		// The client repeats an attempt whose reply it did not get.
		giveBack(ctx, c.sdk.SDK, m.takeAttempt(r.GetAttemptId()))
		if r.AutoRenew && g.renewed.Load() >= maxRenewed {
			return errcode.New(errcode.Busy, "push consumers hold %d messages through this broker, which is the limit", maxRenewed)
		}
		if r.AutoRenew && request.Max > 0 {
			request.Max = m.pace(ctx, request.Max, until)
		}
		request.Wait, request.Subscription.From, request.OnGap = max(time.Until(until), 0), m.from, m.onGap
		deliveries, err := c.sdk.SDK.Receive(ctx, request)
		if err != nil {
			return err
		}
		tokens := make([]string, len(deliveries))
		for i := range deliveries {
			tokens[i] = deliveries[i].Token
		}
		if r.AutoRenew && !m.keep(r.GetAttemptId(), tokens) {
			giveBack(ctx, c.sdk.SDK, tokens) // the client has left meanwhile
			deliveries = nil
		}
		if err = writeDeliveries(ctx, c.Call, &r, deliveries); err != nil {
			m.forget(tokens)
			giveBack(ctx, c.sdk.SDK, tokens)
		}
		return err
	})
}

func receiveRequest(r *grpcwire.ReceiveMessageRequest) (request perigee.ReceiveRequest, err error) {
	topic, badTopic := topicOf(r.MessageQueue.GetTopic())
	group, badGroup := groupOf(r.Group)
	request = perigee.ReceiveRequest{
		Group: group, Subscription: perigee.Subscription{Topic: topic}, Max: min(int(r.BatchSize), perCall), MaxBytes: replyBytes,
		Wait: pollingTime, Invisible: renewedFor,
	}
	if r.LongPollingTimeout != nil {
		request.Wait = min(r.LongPollingTimeout.AsDuration(), longestPoll)
	}
	if !r.AutoRenew {
		request.Invisible, err = invisibleTime(r.InvisibleDuration)
	}
	if text := strings.TrimSpace(r.FilterExpression.GetExpression()); r.FilterExpression.GetType() == grpcwire.FilterType_SQL && text != "*" {
		request.Subscription.Where = text
	} else {
		request.Subscription.Tags = filter.TagsOf(text)
	}
	return request, cmp.Or(badTopic, badGroup, err)
}

func invisibleTime(given *durationpb.Duration) (time.Duration, error) {
	d := given.AsDuration()
	if given == nil || d < 0 || d > perigee.MaxInvisible {
		return 0, grpc.Illegal(grpcwire.Code_ILLEGAL_INVISIBLE_TIME, "the invisible time is %v; it must be given, and %v at most", d, perigee.MaxInvisible)
	}
	return max(d, perigee.MinInvisible), nil
}

func writeDeliveries(ctx context.Context, c *grpc.Call, r *grpcwire.ReceiveMessageRequest, deliveries []perigee.Delivery) error {
	status, kind := grpc.StatusOf(nil), simpleHandle
	if len(deliveries) == 0 {
		status = &grpcwire.Status{Code: grpcwire.Code_MESSAGE_NOT_FOUND, Message: "no new message"}
	}
	if r.AutoRenew {
		kind = pushHandle
	}
	frames := []proto.Message{&grpcwire.ReceiveMessageResponse{Content: &grpcwire.ReceiveMessageResponse_Status{Status: status}}}
	for i := range deliveries {
		m := outgoing(&deliveries[i].Received, c.Language)
		m.Topic, m.SystemProperties.ReceiptHandle = r.MessageQueue.Topic, new(kind+deliveries[i].Token)
		m.SystemProperties.InvisibleDuration = r.InvisibleDuration
		frames = append(frames, &grpcwire.ReceiveMessageResponse{Content: &grpcwire.ReceiveMessageResponse_Message{Message: m}})
	}
	// Without this frame, Python's push consumer drops the messages.
	sent := &grpcwire.ReceiveMessageResponse_DeliveryTimestamp{DeliveryTimestamp: timestamppb.Now()}
	return c.Write(ctx, append(frames, &grpcwire.ReceiveMessageResponse{Content: sent})...)
}

// giveBack goes on after ctx has ended. What it cannot give back returns when its lease ends.
func giveBack(ctx context.Context, client *perigee.Client, tokens []string) {
	for some := range slices.Chunk(tokens, perCall) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
		_, _ = client.GiveBack(ctx, some...)
		cancel()
	}
}

// settling is one of the SDK's calls that settle.
type settling func(ctx context.Context, tokens ...string) ([]error, error)

// settle returns a result for each handle, and ends the renewal of those that it has settled.
func (g *Gateway) settle(ctx context.Context, c caller, key memberKey, how settling, handles ...string) (results []error) {
	for some := range slices.Chunk(handles, perCall) {
		tokens := make([]string, len(some))
		for i, handle := range some {
			tokens[i] = handle[min(len(handle), len(pushHandle)):]
		}
		errs, _ := how(ctx, tokens...)
		var over []string
		for i, err := range errs {
			// A push consumer repeats an acknowledgement every second, unless the handle is said to be bad.
			gone := slices.ContainsFunc(handleErrors, func(code errcode.Code) bool { return errors.Is(err, code) })
			if gone {
				err = grpc.As(grpcwire.Code_INVALID_RECEIPT_HANDLE, err)
			}
			if results = append(results, err); err == nil || gone {
				over = append(over, tokens[i])
			}
		}
		if m := g.memberOf(c.Call, key); m != nil {
			m.forget(over)
		}
	}
	return results
}

var handleErrors = []errcode.Code{errcode.InvalidArgument, errcode.LeaseLost, errcode.GroupNotFound, errcode.TopicNotFound}

func keyOf(group, topic *grpcwire.Resource) memberKey {
	return memberKey{group.GetName(), topic.GetName()}
}

func failing(client *perigee.Client, cause error) settling {
	return func(ctx context.Context, tokens ...string) ([]error, error) {
		return client.Fail(ctx, cause, tokens...)
	}
}

func (g *Gateway) acknowledge(ctx context.Context, c caller, r *grpcwire.AckMessageRequest) (proto.Message, error) {
	if len(r.Entries) == 0 {
		return nil, errcode.New(errcode.InvalidArgument, "the request has no entry")
	}
	handles, entries := make([]string, len(r.Entries)), make([]*grpcwire.AckMessageResultEntry, len(r.Entries))
	for i, entry := range r.Entries {
		handles[i] = entry.ReceiptHandle
	}
	for i, err := range g.settle(ctx, c, keyOf(r.Group, r.Topic), c.sdk.SDK.Acknowledge, handles...) {
		entries[i] = &grpcwire.AckMessageResultEntry{MessageId: r.Entries[i].MessageId, ReceiptHandle: handles[i], Status: grpc.StatusOf(err)}
	}
	return &grpcwire.AckMessageResponse{Status: overall(len(entries), func(i int) *grpcwire.Status { return entries[i].Status }), Entries: entries}, nil
}

var errListener = errors.New("the listener of a gRPC push consumer failed")

func (g *Gateway) changeInvisible(ctx context.Context, c caller, r *grpcwire.ChangeInvisibleDurationRequest) (proto.Message, error) {
	how := failing(c.sdk.SDK, perigee.RetryAfter(min(max(r.InvisibleDuration.AsDuration(), time.Millisecond), 24*time.Hour), errListener))
	if !strings.HasPrefix(r.ReceiptHandle, pushHandle) {
		invisible, err := invisibleTime(r.InvisibleDuration)
		if err != nil {
			return nil, err
		}
		how = func(ctx context.Context, tokens ...string) ([]error, error) {
			return c.sdk.SDK.Extend(ctx, invisible, tokens...)
		}
	}
	err := g.settle(ctx, c, keyOf(r.Group, r.Topic), how, r.ReceiptHandle)[0]
	// Clients take the handle from a refusal too.
	return &grpcwire.ChangeInvisibleDurationResponse{Status: grpc.StatusOf(err), ReceiptHandle: r.ReceiptHandle}, nil
}

func (g *Gateway) forwardDead(ctx context.Context, c caller, r *grpcwire.ForwardMessageToDeadLetterQueueRequest) (proto.Message, error) {
	cause := perigee.GiveUp(fmt.Errorf("%w %d times", errListener, r.DeliveryAttempt))
	err := g.settle(ctx, c, keyOf(r.Group, r.Topic), failing(c.sdk.SDK, cause), r.ReceiptHandle)[0]
	if errors.Is(err, errcode.LeaseLost) {
		err = nil // it is delivered again, and the client would repeat this call for ever
	}
	return done(), err
}
