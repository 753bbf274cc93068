package gateway

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/grpc"
	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/record"
	"github.com/perigeemq/perigee/broker/internal/gen/grpcwire"
	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// What RocketMQ's proxy tells its clients.
const (
	sendAttempts    = 3
	consumeAttempts = 17
	delayLevels     = 18
	pollingTime     = 20 * time.Second
)

// receiveBatch is the most that a push consumer asks for at once. See pace.
const receiveBatch = 256

// stream is a client's Telemetry call.
type stream struct {
	// checkers has those of the topics that it sends to. The gateway's lock guards it.
	checkers map[string]*checker

	writing sync.Mutex
	call    *grpc.Call // nil once it has ended
}

func (s *stream) write(ctx context.Context, command *grpcwire.TelemetryCommand) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.call == nil {
		return io.ErrClosedPipe
	}
	return s.call.Write(ctx, command)
}

func (g *Gateway) telemetry(ctx context.Context, c *grpc.Call) error {
	s, client := &stream{call: c, checkers: make(map[string]*checker)}, clientOf(c)
	g.mu.Lock()
	g.streams[client] = s
	g.mu.Unlock()
	defer g.endStream(client, s)
	for {
		var command grpcwire.TelemetryCommand
		if err := c.Read(ctx, &command); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		settings := command.GetSettings()
		if settings == nil {
			continue
		}
		err := g.complete(ctx, c, s, settings)
		reply := &grpcwire.TelemetryCommand{Status: grpc.StatusOf(err)}
		if err == nil {
			reply.Command = command.Command
		} else {
			g.Logger.Warn("refused the settings of a gRPC client", "client", c.Client, "user", c.User, "error", err)
		}
		if err := s.write(ctx, reply); err != nil {
			return err
		}
	}
}

func (g *Gateway) endStream(client clientKey, s *stream) {
	g.mu.Lock()
	if g.streams[client] == s {
		delete(g.streams, client)
	}
	for _, k := range s.checkers {
		delete(k.streams, s)
		g.letGo(k)
	}
	g.mu.Unlock()
	s.writing.Lock()
	defer s.writing.Unlock()
	s.call = nil
}

// complete fills in the settings that are the server's to choose.
func (g *Gateway) complete(ctx context.Context, c *grpc.Call, s *stream, settings *grpcwire.Settings) error {
	settings.Metric = &grpcwire.Metric{}
	switch kind := settings.GetClientType(); {
	case kind == grpcwire.ClientType_PRODUCER && settings.GetPublishing() != nil:
		publishing := settings.GetPublishing()
		publishing.MaxBodySize, publishing.ValidateMessageType = int32(g.MaxBody), true
		settings.BackoffPolicy = &grpcwire.RetryPolicy{MaxAttempts: sendAttempts, Strategy: &grpcwire.RetryPolicy_ExponentialBackoff{
			ExponentialBackoff: &grpcwire.ExponentialBackoff{Initial: durationpb.New(10 * time.Millisecond), Max: durationpb.New(time.Second), Multiplier: 2},
		}}
		for _, topic := range publishing.Topics {
			if c.User.MayTopic(auth.Send, topic.Name) {
				g.answerFor(s, checkerKey{clientOf(c).login, topic.Name})
			}
		}
		return nil
	case (kind == grpcwire.ClientType_PUSH_CONSUMER || kind == grpcwire.ClientType_SIMPLE_CONSUMER) && settings.GetSubscription() != nil:
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		return g.as(ctx, c, func(ctx context.Context, c caller) error { return completeConsumer(ctx, c, settings) })
	}
	return grpc.Illegal(grpcwire.Code_UNRECOGNIZED_CLIENT_TYPE, "Perigee serves producers, simple consumers and push consumers")
}

func completeConsumer(ctx context.Context, c caller, settings *grpcwire.Settings) error {
	subscription := settings.GetSubscription()
	name, err := groupOf(subscription.Group)
	if err != nil {
		return err
	}
	group, err := describeGroup(ctx, c.sdk.Admin, name)
	if err != nil {
		return err
	}
	subscription.Fifo, subscription.ReceiveBatchSize = &group.Ordered, new(int32(receiveBatch))
	if subscription.LongPollingTimeout == nil || settings.GetClientType() == grpcwire.ClientType_PUSH_CONSUMER {
		subscription.LongPollingTimeout = durationpb.New(pollingTime)
	}
	backoff := &grpcwire.CustomizedBackoff{}
	for _, delay := range group.Settings.RetryDelays {
		backoff.Next = append(backoff.Next, durationpb.New(delay))
	}
	for level := int64(1); level <= delayLevels && len(group.Settings.RetryDelays) == 0; level++ {
		backoff.Next = append(backoff.Next, durationpb.New(record.LevelDelay(level)))
	}
	settings.BackoffPolicy = &grpcwire.RetryPolicy{MaxAttempts: consumeAttempts, Strategy: &grpcwire.RetryPolicy_CustomizedBackoff{CustomizedBackoff: backoff}}
	if retries := group.Settings.MaxRetries; retries != nil {
		settings.BackoffPolicy.MaxAttempts = int32(min(*retries, 1<<30) + 1)
	}
	return nil
}

// describeGroup takes a group that does not exist for a plain one, which its first receive makes.
func describeGroup(ctx context.Context, client *admin.Client, name string) (admin.GroupDescription, error) {
	group, err := client.DescribeGroup(ctx, name)
	if errors.Is(err, errcode.GroupNotFound) {
		return admin.GroupDescription{}, nil
	}
	return group, err
}
