package native

import (
	"context"

	"github.com/perigeemq/perigee/broker/internal/core/groups"
	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
)

// topic fails unless this broker serves the cluster.
func (s *Service) topic(clusterID int32, id int64) (*topics.Topic, error) {
	if _, err := s.Reader.Leading(clusterID); err != nil {
		return nil, err
	}
	return s.Topics.Topic(id)
}

func (s *Service) QueueRanges(_ context.Context, req *wire.QueueRangesRequest) (*wire.QueueRangesResponse, error) {
	topic, err := s.topic(req.ClusterID, req.TopicID)
	if err != nil {
		return nil, err
	}
	response := &wire.QueueRangesResponse{Now: s.Log.Now().UnixMilli()}
	for _, q := range topic.Hosted {
		r, err := s.Reader.RangeOf(q)
		atTime := r.End
		if err == nil && req.Time != nil {
			atTime, err = s.Reader.OffsetAt(q, *req.Time)
		}
		if err != nil {
			return nil, err
		}
		response.Queues = append(response.Queues, &wire.QueueRange{
			Queue: q.ID, Start: int64(r.Start), End: int64(r.End), EndEpoch: int64(r.EndTerm), AtTime: int64(min(atTime, r.End)), Young: groups.Young(q),
		})
		response.LastDirectSend = max(response.LastDirectSend, q.LastDirectSend.Load())
	}
	return response, nil
}

func (s *Service) TopicTotals(_ context.Context, req *wire.TopicTotalsRequest) (*wire.TopicTotalsResponse, error) {
	if _, err := s.Reader.Leading(req.ClusterID); err != nil {
		return nil, err
	}
	return &wire.TopicTotalsResponse{Topics: s.Topics.Totals()}, nil
}

func (s *Service) Find(ctx context.Context, req *wire.FindRequest) (*wire.FindResponse, error) {
	topic, err := s.topic(req.ClusterID, req.TopicID)
	if err != nil {
		return nil, err
	}
	return s.lookUp(ctx, topic, func() (reading.Found, error) {
		return s.Reader.Find(ctx, topic, reading.Query{Key: req.Key, Since: req.Since, Until: req.Until, Limit: int(req.Limit)}, rpc.Reserve)
	})
}

func (s *Service) FindByID(ctx context.Context, req *wire.FindByIDRequest) (*wire.FindResponse, error) {
	topic, err := s.topic(req.ClusterID, req.TopicID)
	if err != nil {
		return nil, err
	}
	at, err := s.Reader.Locate(uint64(req.Ordinal))
	if at == nil || at.Topic == nil || at.Topic.ID != topic.ID || at.Term != replication.Term(req.Epoch) {
		return findResponse(reading.Found{}, err)
	}
	return s.lookUp(ctx, topic, func() (reading.Found, error) { return s.Reader.FindAt(ctx, at, rpc.Reserve) })
}

func findResponse(found reading.Found, err error) (*wire.FindResponse, error) {
	if err != nil {
		return nil, err
	}
	response := &wire.FindResponse{Truncated: found.Truncated}
	for _, match := range found.Matches {
		response.Found = append(response.Found, &wire.Found{Queue: match.Queue, Batch: new(storedBatch(&match.Batch))})
	}
	return response, nil
}
