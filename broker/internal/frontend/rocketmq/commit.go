package rocketmq

import (
	"context"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/broker/internal/core/schedule"
	"github.com/perigeemq/perigee/broker/internal/core/sending"
	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/record"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
)

const parkedHandle = record.ParkedHandle

// destination is the open queue that takes a bundle.
type destination struct {
	topicID int64
	group   string
	queue   int32
	// number is the client's for the queue.
	number int
}

// destinationOf prefers the broker group that the client chose, and for a topic that has left it picks another.
// Either way one number always gives one queue of a layout, so a producer's order is kept within the layout.
func destinationOf(topic *topics.Topic, group string, number int) destination {
	if number < len(topic.Hosted) && !topic.Retired(topic.Hosted[number].ID) {
		return destination{topic.ID, group, topic.Hosted[number].ID, number}
	}
	queues := remoting.QueuesOf(topic.Topic, group)
	if open, ok := queues.Destination(number); ok {
		return destination{topic.ID, group, queues.IDs[open], open}
	}
	slot := topic.Layout.Slots[number%len(topic.Layout.Slots)]
	number, _ = remoting.QueuesOf(topic.Topic, slot.Group).Number(slot.Queue)
	return destination{topic.ID, slot.Group, slot.Queue, number}
}

// commitSends stores one round at a time until the adapter closes. What arrives meanwhile makes the next, so
// a lone send does not wait for company.
func (a *Adapter) commitSends() {
	var (
		w           = a.newWriter()
		group       = a.Topics.Group()
		round, here []*bundle
	)
	for a.ctx.Err() == nil {
		if round = a.intake.take(round[:0]); len(round) == 0 {
			select {
			case <-a.intake.filled:
			case <-a.ctx.Done():
			}
			continue
		}
		here = here[:0]
		for _, b := range round {
			topic := a.Topics.Named(b.topic)
			if topic != nil {
				b.to = destinationOf(topic, group, b.number)
			}
			if !a.divert(b, b.to.group != group) {
				here = append(here, b)
			}
		}
		for _, b := range w.store(a.ctx, a.peers.local, here) {
			if elsewhere(b.err) {
				a.divert(b, true)
			} else {
				b.fail(b.err)
			}
		}
	}
}

// elsewhere reports whether a bundle was not stored, and may well be in a moment or on another broker.
func elsewhere(err error) bool {
	switch errcode.Of(err) {
	case errcode.NotLeader, errcode.Stopping, errcode.Unreachable, errcode.StaleLayout, errcode.TopicNotReady, errcode.NotHome, errcode.NoHome:
		return true
	}
	return false
}

func (b *bundle) fail(err error) {
	for i := range b.waiters {
		b.waiters[i].reply.Fail(err)
	}
	// It is not released: after an unknown outcome the log may still be reading it.
}

// writer stores rounds, one at a time.
type writer struct {
	*Adapter
	// id and sequence are those of its requests to park.
	id, sequence int64

	failed   []*bundle
	answered []*remoting.Conn
	ids      []byte
}

func (a *Adapter) newWriter() *writer { return &writer{Adapter: a, id: chance.ID()} }

// store takes bundles whose destinations are on the broker group that to leads. It answers and releases those
// that are stored, and returns the others, which are valid until the next call.
func (w *writer) store(ctx context.Context, to leader, round []*bundle) (failed []*bundle) {
	w.failed = w.failed[:0]
	head, _ := w.Topics.Head()
	var parked []*bundle
	if slices.ContainsFunc(round, (*bundle).parked) {
		parked = slices.DeleteFunc(slices.Clone(round), func(b *bundle) bool { return !b.parked() })
		round = slices.DeleteFunc(slices.Clone(round), (*bundle).parked)
	}
	if len(round) > 0 {
		w.send(ctx, to, head.ClusterID, round)
		w.flush()
	}
	// A timer belongs to the user of the call that parks it.
	slices.SortStableFunc(parked, func(x, y *bundle) int { return strings.Compare(x.caller.user, y.caller.user) })
	for len(parked) > 0 {
		first, n := parked[0].caller, 1
		for n < len(parked) && parked[n].caller.user == first.user {
			n++
		}
		w.park(ctx, to, first.user, parked[:n])
		parked = parked[n:]
		w.flush()
	}
	return w.failed
}

func (w *writer) send(ctx context.Context, to leader, clusterID int32, round []*bundle) {
	size := 0
	for _, b := range round {
		// Without a layout epoch or a session: the client knows of neither.
		envelope := batch.Envelope{TopicID: b.to.topicID, Queue: b.to.queue}
		envelope.Put(b.sealed)
		size += len(b.sealed)
	}
	envelopes, joined := round[0].sealed, []byte(nil)
	if len(round) > 1 {
		joined = rpc.GetBuffer(size)
		for _, b := range round {
			joined = append(joined, b.sealed...)
		}
		envelopes = joined
	}
	outcomes, err := to.Append(ctx, sending.Request{ClusterID: clusterID, Envelopes: envelopes, Built: true, From: origins(round)})
	if err == nil {
		rpc.PutBuffer(joined)
		if len(outcomes) != len(round) {
			err = errcode.New(errcode.Internal, "the leader gave %d results for %d batches", len(outcomes), len(round))
		}
	}
	for i, b := range round {
		switch {
		case err != nil:
			w.refuse(b, err)
		case outcomes[i].Failure != nil:
			w.refuse(b, errcode.From(outcomes[i].Failure))
		default:
			w.answer(b, outcomes[i].Ordinal, outcomes[i].Offset)
		}
	}
}

// origins implements sending.Origins.
type origins []*bundle

// Origin names a host only if all the sends of the bundle came from it.
func (round origins) Origin(i int) sending.Origin {
	b := round[i]
	host := b.waiters[0].reply.Conn().Host()
	if slices.ContainsFunc(b.waiters, func(w waiter) bool { return w.reply.Conn().Host() != host }) {
		host = ""
	}
	return sending.Origin{User: b.caller.user, Host: host, Protocol: "rocketmq"}
}

func (w *writer) park(ctx context.Context, to leader, user string, round []*bundle) {
	w.sequence++
	request := &schedule.Parking{Writer: w.id, Sequence: w.sequence, User: user}
	for _, b := range round {
		request.Parcels = append(request.Parcels, &wire.Parcel{
			TopicID: b.to.topicID, Queue: b.to.queue, Due: b.due, ProducerGroup: b.producerGroup, Message: b.sealed[batch.EnvelopeSize:],
		})
	}
	result, err := to.Park(ctx, request)
	for i, b := range round {
		switch {
		case err != nil:
			w.refuse(b, err)
		case len(result.Refused) > 0 && result.Refused[0].Item == i:
			w.refuse(b, result.Refused[0].Err)
			result.Refused = result.Refused[1:]
		default:
			// A client ends a transaction by the handle and the offset that it was given, so those hold its id.
			var term int64
			if b.producerGroup != "" {
				term = result.First.Epoch
			} else {
				b.recallHandle = w.handleOf(b, b.sealed[batch.EnvelopeSize:], result.First)
			}
			w.answer(b, parkedHandle|result.First.Number, term)
			result.First.Number++
		}
	}
}

func (w *writer) refuse(b *bundle, err error) {
	b.err = err
	w.failed = append(w.failed, b)
}

// answer queues the replies of a bundle that has been stored, given those of its first message.
func (w *writer) answer(b *bundle, handle, offset int64) {
	storeAddress := w.StoreAddress
	if b.to.group != w.Topics.Group() {
		storeAddress = record.StoreAddress{} // here the ordinal would find another message
	}
	for i := range b.waiters {
		waiter := &b.waiters[i]
		w.ids = storeAddress.AppendIDs(w.ids[:0], handle, int(waiter.count))
		fields := [...]remoting.Field{
			remoting.Text("msgId", alias(w.ids)), remoting.Int("queueId", int64(b.to.number)), remoting.Int("queueOffset", offset),
			remoting.Text("TRACE_ON", "true"), {},
		}
		response := remoting.Response{Fields: fields[:3]}
		if waiter.traceable {
			response.Fields = fields[:4]
		}
		if b.recallHandle != "" {
			response.Fields = append(response.Fields, remoting.Text("recallHandle", b.recallHandle))
		}
		waiter.reply.Queue(&response)
		if conn := waiter.reply.Conn(); len(w.answered) == 0 || w.answered[len(w.answered)-1] != conn {
			w.answered = append(w.answered, conn)
		}
		handle, offset = handle+int64(waiter.count), offset+int64(waiter.count)
	}
	b.release()
}

// flush gives each connection its replies of a round in one write.
func (w *writer) flush() {
	for _, conn := range w.answered {
		conn.Flush()
	}
	clear(w.answered)
	w.answered = w.answered[:0]
}
