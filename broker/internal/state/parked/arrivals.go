package parked

import (
	"cmp"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/routing"
)

// This file is the receiving end of the outbox. A refusal is logged too: an earlier attempt may be on its
// way, and the sender takes the messages elsewhere once it hears no.

// maxSenders bounds the broker groups whose last shipment is remembered. Time erases none, so that a
// sender may be down for as long as it likes.
const maxSenders = 1 << 12

// Receipt is what came of a sender's last shipment. Its Refusal is an errcode.Code, or zero.
type Receipt = schedulestate.Receipt

// Delivery is a batch for one queue.
type Delivery struct {
	Queue int32
	Batch []byte
}

// The reply to each of these proposals is a *Receipt: this one, or that of an earlier attempt.

// Refuse returns the proposal that turns a shipment down.
func Refuse(r Receipt, why errcode.Code) replication.Proposal {
	r.Refusal = int32(why)
	return newProposal(commandAccept, &schedulestate.Accept{Receipt: &r}, 0)
}

// AcceptDeliveries returns the proposal that appends a shipment's messages, if the layout still holds.
func AcceptDeliveries(r Receipt, set Set, layoutEpoch routing.LayoutEpoch, deliveries []Delivery) replication.Proposal {
	head, size := &schedulestate.Accept{Receipt: &r, Set: set.name(), LayoutEpoch: int32(layoutEpoch)}, 0
	for _, d := range deliveries {
		head.Deliveries, size = append(head.Deliveries, &schedulestate.Delivery{Queue: d.Queue, Size: int32(len(d.Batch))}), size+len(d.Batch)
	}
	p := newProposal(commandAccept, head, size)
	for _, d := range deliveries {
		p.Data = append(p.Data, d.Batch...)
	}
	return p
}

// AcceptRecords returns the proposal that parks a shipment's messages, if the layout still holds. Origins
// is empty, or has one for each record.
func AcceptRecords(r Receipt, set Set, layoutEpoch routing.LayoutEpoch, records []Record, origins []Origin) replication.Proposal {
	return recordsProposal(commandAccept, &schedulestate.Accept{Receipt: &r, Set: set.name(), LayoutEpoch: int32(layoutEpoch), Aliases: aliasesOf(origins)}, records)
}

func compareReceipts(a, b *Receipt) int {
	return cmp.Or(cmp.Compare(a.Term, b.Term), cmp.Compare(a.Index, b.Index))
}

// Received returns the receipt of a shipment if it is its sender's last, or nil.
func (s *Store) Received(r Receipt) *Receipt {
	s.mu.Lock()
	defer s.mu.Unlock()
	if i := s.lastFrom(r.Sender); i >= 0 && compareReceipts(s.receipts[i], &r) == 0 {
		return s.receipts[i]
	}
	return nil
}

func (s *state) lastFrom(sender int64) int {
	return slices.IndexFunc(s.receipts, func(r *Receipt) bool { return r.Sender == sender })
}

func (s *Store) accept(e replication.Entry) (*Receipt, error) {
	var head schedulestate.Accept
	tail, err := splitCommand(e.Data, &head)
	if err != nil || head.Receipt == nil {
		return nil, cmp.Or(err, errCommand)
	}
	r := head.Receipt
	if i := s.lastFrom(r.Sender); i >= 0 {
		switch order := compareReceipts(r, s.receipts[i]); {
		case order == 0:
			return s.receipts[i], nil
		case order < 0:
			return nil, errcode.New(errcode.OutOfSequence, "a later shipment of that sender has been seen")
		}
		s.receipts = slices.Delete(s.receipts, i, i+1)
	} else if len(s.receipts) == maxSenders {
		s.receipts = slices.Delete(s.receipts, 0, 1)
	}
	if r.Refusal == 0 {
		refusal, err := s.unload(e, &head, tail)
		if err != nil {
			return nil, err
		}
		r.Refusal = int32(refusal)
	}
	s.receipts = append(s.receipts, r)
	return r, nil
}

// unload stores all of a shipment, or nothing and says why.
func (s *Store) unload(e replication.Entry, head *schedulestate.Accept, tail []byte) (errcode.Code, error) {
	set, ok := setNamed(head.Set)
	if !ok {
		return 0, errCommand
	}
	topic, err := s.topics.Topic(set.TopicID)
	if err != nil {
		return errcode.Of(err), nil
	}
	layoutEpoch := routing.LayoutEpoch(head.LayoutEpoch)
	closed := func(d *schedulestate.Delivery) bool { return !admits(topic, d.Queue, layoutEpoch) }
	if topic.LayoutEpoch() != layoutEpoch || topic.Fencing() || slices.ContainsFunc(head.Deliveries, closed) {
		return errcode.StaleLayout, nil
	}
	if len(head.Deliveries) == 0 {
		return 0, s.adopt(e, set, head.Aliases, tail)
	}
	for _, d := range head.Deliveries {
		if d.Size < 0 || int(d.Size) > len(tail) {
			return 0, errCommand
		}
		if err := s.enter(e, set, topic.Queue(d.Queue), tail[:d.Size], ""); err != nil {
			return 0, err
		}
		tail = tail[d.Size:]
	}
	return 0, nil
}

// adopt parks the records that were carried here.
func (s *Store) adopt(e replication.Entry, set Set, aliases []*schedulestate.Alias, tail []byte) error {
	records, err := parseRecords(tail)
	if err != nil || len(records) == 0 {
		return errCommand
	}
	first, err := s.admitAll(e, tail, records, func(*Label) Set { return set })
	if err != nil {
		return err
	}
	return s.forwarding.arrive(aliases, first, e.Time)
}

// admits reports whether a queue takes a parked message that was routed by a layout.
func admits(topic *topics.Topic, queue int32, layoutEpoch routing.LayoutEpoch) bool {
	return topic.Queue(queue) != nil && topic.LayoutEpoch() == layoutEpoch && topic.Admits(queue, layoutEpoch, true) == nil
}

// enter appends a batch to q, or to the lane beside it if the set is one consumer group's.
func (s *Store) enter(e replication.Entry, set Set, q *topics.Queue, batch []byte, owner string) (err error) {
	if set.Kind == Retry || set.Kind == DeadLetter {
		if q, err = s.topics.OpenLane(q, set.Group); err != nil {
			return err
		}
	}
	stored, err := s.topics.Append(q, e, batch)
	if err == nil && q.LaneName() == "" && s.OnEnter != nil {
		s.OnEnter(e, q.TopicID, stored.Ordinal, owner)
	}
	return err
}
