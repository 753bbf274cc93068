package producer

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

const (
	// requestBytes bounds a request of several batches.
	requestBytes = 1 << 20
	// worthOwnPart is the size from which a batch goes to the socket from its own buffer.
	worthOwnPart = 16 << 10
)

// request is one call's batches. A sender uses the same one again and again.
type request struct {
	parcels []parcel
	// oldest is when the oldest of them began.
	oldest time.Time
	size   int      // before compression
	parts  [][]byte // of the envelopes
	wire   wire.SendRequest
}

// parcel is a batch in flight.
type parcel struct {
	queue    *queue
	batch    *pending
	envelope batch.Envelope
}

// exchange sends what is ready on l, whose session is open, and acts on the reply. It lets go of the lock
// for the call.
func (p *Producer) exchange(ctx context.Context, l *link, r *request) {
	if r.gather(l); len(r.parcels) == 0 {
		return
	}
	l.flyingBytes += r.size
	if p.wantsSender(l) {
		p.launch(l)
	}
	p.mu.Unlock()
	began := time.Now()
	reply, err := p.call(ctx, l, r)
	took := time.Since(began)
	p.mu.Lock()

	l.stalled, l.flyingBytes = false, l.flyingBytes-r.size
	if err == nil {
		p.markHealthy(l)
		l.trips.note(took)
		l.session.window = min(int(reply.Window), batch.MaxWindow)
	} else if ctx.Err() == nil {
		p.markFailed(l, err)
	}
	for i := range r.parcels {
		sent := &r.parcels[i]
		r.prefetchState(i)
		if err != nil {
			p.settle(sent, err, false)
		} else if result := reply.Results[i]; result.Failure != nil {
			p.settle(sent, errcode.From(result.Failure), true)
		} else {
			p.acknowledge(sent, result)
		}
		sent.queue.offer()
	}
	var tried *topic
	for _, parcel := range r.parcels {
		if t := parcel.queue.topic; t != tried && !t.moving.IsZero() && p.topics[t.name] == t {
			tried = t
			p.tryMove(t)
		}
	}
	if err != nil || tried != nil {
		p.launchAll() // messages may have moved to other groups
	}
	clear(r.parcels)
}

// gather puts the next batches of the ready queues in flight, up to a request's worth.
func (r *request) gather(l *link) {
	l.requests++
	r.parcels = r.parcels[:0]
	r.wire = wire.SendRequest{ClusterID: l.clusterID, After: r.wire.After[:0]}
	if l.session.window > 1 {
		r.wire.Token = l.session.id + l.requests
	}
	for r.size = 0; l.firstReady != nil && len(r.parcels) < batch.MaxEnvelopes; {
		q := l.firstReady
		q.prefetchSuccessors()
		b := q.next()
		if b == nil {
			l.unlistFirst()
			continue
		}
		if r.size > 0 && r.size+b.size() > requestBytes {
			return
		}
		l.unlistFirst()
		if since := q.topic.slow.since(b); r.size == 0 || since.Before(r.oldest) {
			r.oldest = since
		}
		r.size += b.size()
		r.take(q, b)
		q.offer()
	}
}

// take puts b, the next batch of q, in flight.
func (r *request) take(q *queue, b *pending) {
	if q.sequencer.lastIsFlying() && q.carrier != r.wire.Token && q.carrier != 0 && !slices.Contains(r.wire.After, q.carrier) {
		r.wire.After = append(r.wire.After, q.carrier)
	}
	q.carrier, b.frozen, q.topic.lastSize = r.wire.Token, true, b.size()
	if b == q.unfixed {
		q.unfixed = b.next
	}
	n, ahead := q.sequencer.number(&q.link.session)
	topic := q.topic.route.Topic
	r.parcels = append(r.parcels, parcel{q, b, batch.Envelope{
		TopicID: topic.ID, LayoutEpoch: topic.Layout.Epoch, Queue: q.id,
		Producer: n.session, ProducerEpoch: n.producerEpoch, Sequence: n.sequence, Ahead: uint8(ahead),
	}})
}

// call seals the batches and sends them. It runs without the lock.
func (p *Producer) call(ctx context.Context, l *link, r *request) (*wire.SendResponse, error) {
	r.parts = r.parts[:0]
	var copied []byte // the small batches, which cost less to copy than to pass one by one
	taken := 0
	for i := range r.parcels {
		sent := &r.parcels[i]
		r.prefetchBytes(i)
		sent.batch.seal(p.config.Compression)
		sealed := sent.batch.sealed
		sent.envelope.Put(sealed)
		if len(sealed) < worthOwnPart && len(r.parcels) > 1 {
			if copied == nil {
				copied = rpc.GetBuffer(r.size)
			}
			copied = append(copied, sealed...)
			continue
		}
		r.parts, taken = appendParts(r.parts, copied[taken:], sealed), len(copied)
	}
	defer rpc.PutBuffer(copied)
	r.parts = appendParts(r.parts, copied[taken:])
	defer clear(r.parts)
	ctx, r.wire.Envelopes = rpc.Join(ctx, r.parts)
	timeout := min(p.config.RequestTimeout, max(p.config.DeliveryTimeout-time.Since(r.oldest), tick))
	reply, err := cluster.Try(ctx, l.group, cluster.Policy{Timeout: timeout}, p.cluster.Broker.Send, &r.wire)
	r.wire.Envelopes = nil
	switch {
	case errors.Is(err, cluster.ErrClosed) && errcode.Of(err) != errcode.OutcomeUnknown:
		return nil, errcode.Wrap(errcode.Stopping, err)
	case err != nil:
		return nil, err
	case len(reply.Results) != len(r.parcels):
		return nil, errcode.New(errcode.OutcomeUnknown, "broker group %q gave %d results for %d batches", l.group.Name, len(reply.Results), len(r.parcels))
	}
	return reply, nil
}

func appendParts(parts [][]byte, more ...[]byte) [][]byte {
	for _, part := range more {
		if len(part) > 0 {
			parts = append(parts, part)
		}
	}
	return parts
}

// settle acts on a failed attempt at a batch. own is as for sequencer.fail.
func (p *Producer) settle(sent *parcel, err error, own bool) {
	q := sent.queue
	q.topic.inspected = time.Time{}
	if q.sequencer.uncertain == 0 {
		q.uncertainSince = time.Now()
	}
	if own && sent.batch == q.front {
		q.trouble = err
	}
	if own {
		p.noteRefusal(q, sent.batch, err)
	}
	verdict := q.sequencer.fail(&q.link.session, sent.envelope.Sequence, errcode.Of(err), own)
	q.findUnfixed()
	switch verdict {
	case later:
		q.resting = own // when the whole request failed, the link pauses instead
		p.reconsider(q, time.Now())
	case reroute:
		q.outdate(err)
	case refused:
		if errcode.Of(err) == errcode.TopicNotFound {
			// What waits behind the batches of unknown outcome was never sent, and may go to a new topic of the name.
			p.giveUpFixed(q, err)
			q.outdate(err)
			return
		}
		p.evacuate(q, time.Now())
		p.giveUp(q, err)
	case again:
	}
}

// outdate has q's topic look for its new route.
func (q *queue) outdate(why error) {
	q.topic.startMoving(why)
	q.topic.route.Cluster.Invalidate()
}
