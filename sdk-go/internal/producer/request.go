package producer

import (
	"context"
	"errors"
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
	// travelsAlone is the size from which copying a batch into a shared request costs more than a call.
	travelsAlone = 192 << 10
)

// request is one call's batches. A sender uses the same one again and again.
type request struct {
	parcels []parcel
	// oldest is when the oldest of them began.
	oldest time.Time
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
	if l.wantsSender(&p.config) {
		p.launch(l)
	}
	p.mu.Unlock()
	results, err := p.call(ctx, l, r)
	p.mu.Lock()

	l.stalled = false
	if err == nil {
		p.markHealthy(l)
	} else if ctx.Err() == nil {
		p.markFailed(l, err)
	}
	for i, parcel := range r.parcels {
		q := parcel.queue
		q.inFlight = false
		if err != nil {
			p.settle(q, err, false)
		} else if failure := results[i].Failure; failure != nil {
			p.settle(q, errcode.From(failure), true)
		} else {
			q.sequencer.settle(&l.session, 0, true)
			p.acknowledge(q, results[i])
		}
		q.offer()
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

// gather puts the front batches of the ready queues in flight, up to a request's worth.
func (r *request) gather(l *link) {
	r.parcels = r.parcels[:0]
	for size := 0; l.firstReady != nil && len(r.parcels) < batch.MaxEnvelopes; {
		q := l.firstReady
		if !q.sendable() {
			l.unlistFirst()
			continue
		}
		b := q.front
		if size > 0 && (size+b.size() > requestBytes || len(r.parcels) == 1 && size >= travelsAlone) {
			return
		}
		l.unlistFirst()
		if size == 0 || b.began.Before(r.oldest) {
			r.oldest = b.began
		}
		size += b.size()
		q.inFlight, b.frozen, q.topic.lastSize = true, true, b.size()
		n, topic := q.sequencer.number(&l.session), q.topic.route.Topic
		r.parcels = append(r.parcels, parcel{q, b, batch.Envelope{
			TopicID: topic.ID, LayoutEpoch: topic.Layout.Epoch, Queue: q.id,
			Producer: n.session, ProducerEpoch: n.epoch, Sequence: n.sequence,
		}})
	}
}

// call seals the batches and sends them. It runs without the lock.
func (p *Producer) call(ctx context.Context, l *link, r *request) ([]*wire.SendOutcome, error) {
	size := 0
	for _, parcel := range r.parcels {
		parcel.batch.seal(p.config.Compression)
		parcel.envelope.Put(parcel.batch.sealed)
		size += len(parcel.batch.sealed)
	}
	envelopes := r.parcels[0].batch.sealed
	if len(r.parcels) > 1 {
		envelopes = rpc.GetBuffer(size)
		defer rpc.PutBuffer(envelopes)
		for _, parcel := range r.parcels {
			envelopes = append(envelopes, parcel.batch.sealed...)
		}
	}
	r.wire = wire.SendRequest{ClusterID: l.clusterID, Envelopes: envelopes}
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
	return reply.Results, nil
}

// settle acts on a failed attempt at the front batch of q. own is as for sequencer.settle.
func (p *Producer) settle(q *queue, err error, own bool) {
	if !q.sequencer.uncertain {
		q.uncertainSince = time.Now()
	}
	if own {
		q.trouble = err
	}
	switch q.sequencer.settle(&q.link.session, errcode.Of(err), own) {
	case later:
		q.resting = own // when the whole request failed, the link pauses instead
		p.reconsider(q, time.Now())
	case reroute:
		q.topic.startMoving(err)
		q.topic.route.Cluster.Invalidate()
	case refused:
		if q.link.avoided {
			p.evacuate(q, time.Now())
		}
		p.giveUp(q, err)
	case stored, again:
	}
}
