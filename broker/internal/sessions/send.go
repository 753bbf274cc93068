package sessions

import (
	"errors"

	"github.com/perigeemq/perigee/broker/internal/records"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
)

func (t *Table) send(e replication.Entry) (*wire.SendResponse, error) {
	var results []wire.SendOutcome
	for rest := e.Data; len(rest) > 0; {
		envelope, data, after, err := batch.NextEnvelope(rest)
		if err != nil {
			return nil, err
		}
		rest = after
		result, err := t.store(e, &envelope, data)
		if refusal, ok := errors.AsType[*errcode.Error](err); ok {
			result.Failure = errcode.ToWire(refusal)
		} else if err != nil {
			return nil, err
		}
		results = append(results, result)
	}
	response := &wire.SendResponse{Results: make([]*wire.SendOutcome, len(results))}
	for i := range results {
		response.Results[i] = &results[i]
	}
	return response, nil
}

// store appends one batch, unless it is a repeat or out of turn.
func (t *Table) store(e replication.Entry, envelope *batch.Envelope, data []byte) (wire.SendOutcome, error) {
	key := queueKey{envelope.TopicID, envelope.Queue}
	var s *session
	var w *window
	var first *records.LastBatch // of which this is a repeat
	if envelope.Producer != 0 {
		element := t.byProducer[envelope.Producer]
		if element == nil {
			return wire.SendOutcome{}, errcode.New(errcode.SessionExpired, "the producer's session has expired")
		}
		t.byIdleness.MoveToBack(element)
		s = element.Value.(*session)
		s.active, w = e.Time, s.queues[key]
		if envelope.Ahead > 0 && (e.Feature < feature.Windows || envelope.Ahead >= batch.MaxWindow) {
			return wire.SendOutcome{}, errcode.New(errcode.OutOfSequence, "the batch is behind %d others, which is beyond the group's window", envelope.Ahead)
		}
		// Before the layout's checks: a batch that was stored stays stored, whatever has changed since.
		if first = w.find(envelope); first != nil && deduplicate {
			return resultOf(first), nil
		}
	}
	b, err := batch.ParseVerified(data)
	if err != nil {
		return wire.SendOutcome{}, err
	}
	q, err := t.topics.Destination(envelope, b.Keyed())
	if err != nil {
		return wire.SendOutcome{}, err
	}
	if s != nil && first == nil {
		if err := w.checkTurn(envelope); err != nil {
			return wire.SendOutcome{}, err
		}
	}
	entry, err := t.topics.Append(q, e, data)
	if err != nil {
		return wire.SendOutcome{}, err
	}
	stored := records.LastBatch{
		TopicID: key.topicID, Queue: key.queue,
		ProducerEpoch: int32(envelope.ProducerEpoch), Sequence: int64(envelope.Sequence),
		Offset: int64(entry.Offset), Ordinal: int64(entry.Ordinal), Epoch: int64(e.Term), Time: e.Time,
	}
	if s != nil && first == nil {
		t.remember(s, w, &stored, int(envelope.Ahead))
	}
	return resultOf(&stored), nil
}

func resultOf(b *records.LastBatch) wire.SendOutcome {
	return wire.SendOutcome{Offset: b.Offset, Ordinal: b.Ordinal, Epoch: b.Epoch, Time: b.Time}
}
