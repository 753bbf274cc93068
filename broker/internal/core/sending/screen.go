package sending

import (
	"context"

	"github.com/perigeemq/perigee/internal/crc"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

// screen keeps from the log whatever no queue would take. It compacts envelopes and returns what is left.
// refused is nil if that is all. Otherwise it has an outcome for each envelope, which is nil for those that are left.
func (s *Sender) screen(ctx context.Context, req *Request) (good []byte, refused []*wire.SendOutcome, err error) {
	envelopes, kept := req.Envelopes, 0
	for at, count := 0, 0; at < len(envelopes); count++ {
		if count == batch.MaxEnvelopes {
			return nil, nil, errcode.New(errcode.TooLarge, "a send has more than %d batches", batch.MaxEnvelopes)
		}
		envelope, data, _, err := batch.NextEnvelope(envelopes[at:])
		if err != nil {
			return nil, nil, err
		}
		end := at + batch.EnvelopeSize + len(data)
		if err = s.check(&envelope, data, req); err == nil && envelope.Producer == 0 && req.From != nil {
			s.sign(ctx, envelope, envelopes[at:end], req.From.Origin(count))
		}
		switch {
		case err != nil:
			if refused == nil {
				refused = make([]*wire.SendOutcome, count)
			}
			refused = append(refused, &wire.SendOutcome{Failure: errcode.ToWire(err)})
		case refused != nil:
			refused = append(refused, nil)
			kept += copy(envelopes[kept:], envelopes[at:end])
		default:
			kept = end
		}
		at = end
	}
	return envelopes[:kept], refused, nil
}

// check leaves fences and pauses to the state machine, which first looks for a repeat.
func (s *Sender) check(envelope *batch.Envelope, data []byte, req *Request) error {
	if req.Gate != nil {
		if err := req.Gate.Admit(*envelope, len(data)); err != nil {
			return err
		}
	}
	topic, err := s.Topics.Routed(envelope)
	if err != nil {
		return err
	}
	if envelope.LayoutEpoch == 0 {
		topic.Queue(envelope.Queue).LastDirectSend.Store(s.Log.Now().UnixMilli())
	}
	if !req.Built {
		if _, err = batch.Validate(data, s.MaxBody); err != nil {
			return err
		}
	}
	return s.Disk.AdmitTo(envelope.TopicID, len(data))
}

// checksumOf gets that of screened envelopes from their batches' own, unless the batches are too small to gain by it.
func checksumOf(envelopes []byte) engine.Checksum {
	var sum uint32
	for rest := envelopes; len(rest) > 0; {
		_, data, next, err := batch.NextEnvelope(rest)
		if err != nil || len(data) < crc.WorthJoining && len(rest) == len(envelopes) {
			return engine.Checksum{}
		}
		sum, rest = crc.Join(crc.Update(sum, rest[:batch.EnvelopeSize]), data, crc.Sealed), next
	}
	return engine.KnownChecksum(envelopes, sum)
}
