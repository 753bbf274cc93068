package schedule

import (
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// maxParts fits in a shipment, which the messages of one key must share.
	maxParts = 1000
	// maxCompoundSlack is by how much the messages of a transaction together may be larger than one body. With
	// commandBytes it is under batch.Slack.
	maxCompoundSlack = 256 << 10
	// takeOver is how long a commit has to deliver its messages itself, before they fire as timers do.
	takeOver = time.Second
)

// compoundOf checks the messages of a compound transaction, and returns what its label is to say of them.
func (s *Service) compoundOf(parcel *wire.Parcel, topic *topics.Topic, req *Parking, now time.Time) (*parked.Compound, error) {
	parts := parcel.Compound.Parts
	if parcel.ProducerGroup == "" || len(parcel.Message) > 0 {
		return nil, errcode.New(errcode.InvalidArgument, "a parcel with a compound has a producer group, and no message of its own")
	}
	if err := checkCount("messages of a transaction", len(parts), maxParts); err != nil {
		return nil, err
	}
	data := parcel.Compound.Messages
	if size, limit := max(batch.PlainSize(data), len(data)), s.MaxBody+maxCompoundSlack; size > limit {
		return nil, errcode.New(errcode.TooLarge, "the messages of a transaction have %d bytes, and the limit is %d (the broker's max_body setting and 256 KiB)", size, limit)
	}
	b, err := batch.Validate(data, s.MaxBody)
	if err != nil {
		return nil, err
	}
	if b.Count != len(parts) {
		return nil, errcode.New(errcode.InvalidArgument, "a transaction has %d messages and %d parts", b.Count, len(parts))
	}
	firstKey := string(parked.KeyOf(data))
	if err := s.checkRouted(topic, parcel.Queue, firstKey); err != nil {
		return nil, err
	}
	c := &parked.Compound{Owner: req.User}
	for directory := b.Directory(); directory.Next(); {
		asked := parts[directory.Index]
		part := &schedulestate.Part{Queue: asked.Queue}
		if asked.Queue < 0 && len(directory.Key) == 0 {
			part.Queue = slotFor(topic.Layout, parcel.Queue, firstKey).Queue
		}
		if asked.Due > 0 {
			part.Due = dueOf(&wire.Parcel{Due: asked.Due, Relative: asked.Relative}, req.WriterTime, now.UnixMilli())
		}
		if err := checkDue(part.Due, now); err != nil {
			return nil, err
		}
		c.Parts = append(c.Parts, part)
	}
	return c, nil
}

// duesOf returns when each message of a compound transaction enters, and nil for any other label.
func duesOf(l *parked.Label) (dues []int64) {
	if !l.IsCompound() {
		return nil
	}
	c, _ := l.Compound() // the label's checksum vouches for it
	for _, part := range c.Parts {
		dues = append(dues, part.Due)
	}
	return dues
}

// unfolding returns the proposal that commits a compound transaction.
func (s *Service) unfolding(id uint64, r *parked.Record) (p replication.Proposal, err error) {
	c, err := r.Compound()
	if err != nil {
		return p, err
	}
	messages, err := messagesOf(r.Message)
	if err != nil {
		return p, err
	}
	if len(messages) != len(c.Parts) {
		return p, errcode.New(errcode.MalformedBatch, "a stored transaction has %d messages and %d parts", len(messages), len(c.Parts))
	}
	// Messages that must keep their order share a record, which enters whole.
	type sequence struct {
		queue int32
		key   string
	}
	var (
		now                = s.Log.Now()
		immediate, delayed []parked.Record
		members            [][]batch.Message // of each immediate record
		index              = make(map[sequence]int)
	)
	for i, part := range c.Parts {
		label := parked.Label{Kind: parked.Timer, TopicID: r.TopicID, Queue: part.Queue, Time: r.Time, Due: part.Due}
		if part.Due > 0 {
			label.SetOwner(c.Owner)
			delayed = append(delayed, parked.Record{Label: label, Message: batchOf(messages[i])})
			continue
		}
		in := sequence{queue: part.Queue}
		if part.Queue < 0 {
			in.key = messages[i].Key
		}
		at, known := index[in]
		if !known {
			label.Group, label.Time, label.Due = r.Group, now.UnixMilli(), now.Add(takeOver).UnixMilli()
			at, index[in] = len(immediate), len(immediate)
			immediate, members = append(immediate, parked.Record{Label: label}), append(members, nil)
		}
		members[at] = append(members[at], messages[i])
	}
	for i := range immediate {
		immediate[i].Message = batchOf(members[i]...)
	}
	return parked.Unfold(r.Set(), id, immediate, delayed), nil
}

// seeThrough waits until the messages of committed transactions are in their queues, but for the delayed ones. Where
// they are not, it gives the outcome an error.
func (s *Service) seeThrough(ctx context.Context, term replication.Term, ids []*wire.ParkedID, outcomes []outcome) {
	var (
		records []*wire.ParkedID
		whose   []int
	)
	for i, o := range outcomes {
		if o.fate == parked.Delivered {
			underWay := s.Store.UnderWay(uint64(ids[i].Number))
			records, whose = append(records, underWay...), append(whose, slices.Repeat([]int{i}, len(underWay))...)
		}
	}
	if len(records) == 0 {
		return
	}
	entered, err := s.settleEach(ctx, term, records, parked.Deliver, func(l *parked.Label) bool { return l.Set().Committed() })
	for i, owner := range whose {
		failure := err
		if failure == nil {
			failure = entered[i].err
		}
		if failure != nil {
			outcomes[owner].err = errcode.New(errcode.OutcomeUnknown, "the transaction is committed, and some of its messages have yet to enter their queues: %v", failure)
		}
	}
}
