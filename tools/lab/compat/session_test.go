package compat_test

import (
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	brokerstub "github.com/perigeemq/perigee/proto/wire/broker"
)

// The SDK never repeats a batch that was acknowledged, so a producer's session is driven by hand.

func (s *site) dial() (stub brokerstub.Client, clusterID int32) {
	s.t.Helper()
	pool := rpc.NewPool(rpc.ClientConfig{})
	s.t.Cleanup(func() { _ = pool.Close() })
	return brokerstub.MustNewClient("broker", pool.Options()...), get(s.admin.Identity(s.ctx))(s.t).ID
}

func (s *site) openSession(group string) (producer int64) {
	s.t.Helper()
	stub, clusterID := s.dial()
	return get(rpc.Call(s.ctx, s.brokers[group].Addr(), stub.OpenProducer, &wire.OpenProducerRequest{ClusterID: clusterID}))(s.t).Producer
}

// sendFirst sends a session's first batch to queue 0.
func (s *site) sendFirst(group, topic string, producer int64) (offset int64, err error) {
	s.t.Helper()
	var builder batch.Builder
	builder.Reset(make([]byte, batch.EnvelopeSize), 1)
	builder.Add(&batch.Message{Time: 1, Body: []byte("stored once")})
	sealed := builder.Finish(batch.None)
	(&batch.Envelope{TopicID: get(s.admin.Topic(s.ctx, topic))(s.t).Generation, Producer: producer}).Put(sealed)
	stub, clusterID := s.dial()
	result := get(rpc.Call(s.ctx, s.brokers[group].Addr(), stub.Send, &wire.SendRequest{ClusterID: clusterID, Envelopes: sealed}))(s.t).Results[0]
	if result.Failure != nil {
		return 0, errcode.From(result.Failure)
	}
	return result.Offset, nil
}
