package parked

import (
	"errors"
	"fmt"
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/timeline"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/storelib/engine"
)

// The commands of command.Schedule. The data of each is the size of a Thrift struct, that struct, and
// the records or batches that it speaks of.
const (
	commandPark uint8 = 80 + iota
	commandSettle
	commandCopy
	commandDispatch
	commandConclude
	commandAccept
	commandUnfold // from feature.CompoundTransactions
)

var errCommand = errors.New("malformed command")

func newProposal(number uint8, head frame.Struct, tailSize int) replication.Proposal {
	encoded := frame.Marshal(head)
	data := le.AppendUint32(make([]byte, 0, 4+len(encoded)+tailSize), uint32(len(encoded)))
	return replication.Proposal{Command: number, Data: append(data, encoded...)}
}

func recordsProposal(number uint8, head frame.Struct, records []Record) replication.Proposal {
	size := 0
	for i := range records {
		size += records[i].Size()
	}
	p := newProposal(number, head, size)
	for i := range records {
		p.Data = records[i].appendTo(p.Data)
	}
	return p
}

func splitCommand(data []byte, head frame.Struct) (tail []byte, err error) {
	if len(data) < 4 || uint64(le.Uint32(data)) > uint64(len(data)-4) {
		return nil, errCommand
	}
	end := 4 + int(le.Uint32(data))
	return data[end:], frame.Unmarshal(data[4:end], head)
}

func (s *Store) Apply(e replication.Entry) (reply frame.Struct, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.forwarding.prune(s.pending, e.Time)
	switch e.Command {
	case commandPark:
		reply, err = s.park(e)
	case commandSettle:
		reply, err = s.settle(e)
	case commandCopy:
		err = s.copyForward(e)
	case commandDispatch:
		err = s.dispatch(e)
	case commandConclude:
		err = s.conclude(e)
	case commandAccept:
		reply, err = s.accept(e)
	case commandUnfold:
		err = s.unfold(e)
	default:
		return nil, command.Unknown(e)
	}
	if err != nil {
		return nil, fmt.Errorf("command %d at index %d: %w", e.Command, e.Index, err)
	}
	return reply, nil
}

func (*Store) LastCommand() uint8 { return commandUnfold }

// Park returns the proposal that parks records. Its reply is a *schedulestate.Parked: this one's, or that of
// the writer's earlier request with the same sequence.
func Park(head *schedulestate.Park, records []Record) replication.Proposal {
	return recordsProposal(commandPark, head, records)
}

// LastParked returns the reply to a writer's last request if that had this sequence, or nil.
func (s *Store) LastParked(writer, sequence int64) *schedulestate.Parked {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := s.writers.get(writer); last != nil && last.Sequence == sequence {
		return last.Parked
	}
	return nil
}

func (s *Store) park(e replication.Entry) (*schedulestate.Parked, error) {
	var head schedulestate.Park
	tail, err := splitCommand(e.Data, &head)
	if err != nil {
		return nil, err
	}
	records, err := parseRecords(tail)
	if err != nil || len(head.Tokens) > 0 && len(head.Tokens) != len(records) {
		return nil, errCommand
	}
	s.writers.expire(e.Time)
	switch last := s.writers.get(head.Writer); {
	case last != nil && head.Sequence == last.Sequence:
		return last.Parked, nil
	case last != nil && head.Sequence < last.Sequence:
		return nil, errcode.New(errcode.OutOfSequence, "the request has sequence %d, and %d has been seen", head.Sequence, last.Sequence)
	case last == nil && head.Writer != 0 && len(s.writers.byID) >= maxWriters:
		return nil, errcode.New(errcode.LimitReached,
			"%d producers have sent delayed or transactional messages within %v; keep producers open and share them", maxWriters, writerMemory)
	}

	_, first := s.rows.Bounds()
	end, position := first, e.Position+int64(len(e.Data)-len(tail))
	for i := range records {
		r := &records[i]
		if len(head.Tokens) == 0 || s.tokens.add(head.Tokens[i]) {
			if err := s.file(e, position, &r.Label); err != nil {
				return nil, err
			}
			// A topic that was deleted since the leader looked takes its messages with it.
			if _, err := s.topics.Topic(r.TopicID); err == nil {
				s.admit(r.Set(), end, r)
			}
			end++
		}
		position += int64(r.Size())
	}
	if end > first {
		s.noteIssued(termIDs{e.Term, first, end})
	}
	parked := &schedulestate.Parked{Term: int64(e.Term), First: int64(first), Refused: head.Refused}
	if head.Writer != 0 {
		s.writers.put(&schedulestate.Writer{ID: head.Writer, Sequence: head.Sequence, Time: e.Time, Parked: parked})
	}
	return parked, nil
}

// admitAll files and admits the records that make up the tail of an entry. It returns the id of the first.
func (s *Store) admitAll(e replication.Entry, tail []byte, records []Record, setOf func(*Label) Set) (first uint64, err error) {
	_, first = s.rows.Bounds()
	id, position := first, e.Position+int64(len(e.Data)-len(tail))
	for i := range records {
		r := &records[i]
		if err := s.file(e, position, &r.Label); err != nil {
			return 0, err
		}
		s.admit(setOf(&r.Label), id, r)
		id, position = id+1, position+int64(r.Size())
	}
	s.noteIssued(termIDs{e.Term, first, id})
	return first, nil
}

// admit makes a record that has been filed pending.
func (s *Store) admit(set Set, id uint64, r *Record) {
	s.add(set, id)
	s.schedule(timeline.Entry{Due: r.Due, ID: id})
	if set == Timers(set.TopicID) {
		s.keys.add(set.TopicID, KeyOf(r.Message), id)
	}
}

// file gives the next row to the record at a position. The row covers only the label, so that it can be
// read alone.
func (s *Store) file(e replication.Entry, position int64, label *Label) error {
	_, err := s.rows.Append(engine.Batch{Position: position, Size: uint32(label.size()), Count: 1, Time: e.Time, Term: uint64(e.Term)})
	return err
}

// Action is what a Settlement does. Withdraw cancels a timer, rolls a transaction back or drops a dead letter. Expire
// drops what has been kept long enough, and Abandon leaves an open transaction to the operator.
type Action = schedulestate.Action

const (
	Deliver  = schedulestate.Action_Deliver
	Withdraw = schedulestate.Action_Withdraw
	Expire   = schedulestate.Action_Expire
	Abandon  = schedulestate.Action_Abandon
)

// Settlement takes messages out of their set. It has no effect unless all of them are still in it and
// unclaimed, the entry's time has reached NotBefore and, for a delivery, the layout is still the same and
// not being fenced. Fate tells the proposer what came of it.
type Settlement struct {
	Action    Action
	Set       Set
	IDs       []uint64
	NotBefore int64

	// For Deliver: a batch of the messages, and its queue. Retries and dead letters enter the group's lane.
	Batch       []byte
	Queue       int32
	LayoutEpoch routing.LayoutEpoch
	// Owner, which may be empty, is that of all the timers.
	Owner string
}

// Settle returns the proposal of some settlements. Its reply is a *schedulestate.Settled.
func Settle(settlements []Settlement) replication.Proposal {
	var head schedulestate.Settle
	size := 0
	for _, s := range settlements {
		head.Settlements = append(head.Settlements, &schedulestate.Settlement{
			Action: s.Action, Set: s.Set.name(), Ids: signed(s.IDs), NotBefore: s.NotBefore,
			LayoutEpoch: int32(s.LayoutEpoch), Queue: s.Queue, Size: int32(len(s.Batch)),
		})
		if size += len(s.Batch); s.Owner != "" {
			head.Settlements[len(head.Settlements)-1].Owner = &s.Owner
		}
	}
	p := newProposal(commandSettle, &head, size)
	for _, s := range settlements {
		p.Data = append(p.Data, s.Batch...)
	}
	return p
}

func signed(ids []uint64) []int64 {
	out := make([]int64, len(ids))
	for i, id := range ids {
		out[i] = int64(id)
	}
	return out
}

func (s Set) name() *schedulestate.SetName {
	return &schedulestate.SetName{Kind: int8(s.Kind), Group: s.Group, TopicID: s.TopicID}
}

func setNamed(name *schedulestate.SetName) (set Set, ok bool) {
	if name == nil || Kind(name.Kind) < Timer || Kind(name.Kind) > Abandoned {
		return set, false
	}
	return Set{Kind(name.Kind), name.Group, name.TopicID}, true
}

func (s *Store) settle(e replication.Entry) (*schedulestate.Settled, error) {
	var head schedulestate.Settle
	tail, err := splitCommand(e.Data, &head)
	if err != nil {
		return nil, err
	}
	settled := &schedulestate.Settled{Applied: make([]bool, len(head.Settlements))}
	for i, settlement := range head.Settlements {
		set, ok := setNamed(settlement.Set)
		if !ok || settlement.Size < 0 || int(settlement.Size) > len(tail) || settlement.Action < Deliver || settlement.Action > Abandon {
			return nil, errCommand
		}
		batch := tail[:settlement.Size]
		tail = tail[settlement.Size:]
		if e.Time < settlement.NotBefore || !s.holdsEachOnce(set, settlement.Ids) {
			continue
		}
		if settlement.Action == Deliver {
			if delivered, err := s.deliver(e, set, settlement, batch); err != nil {
				return nil, err
			} else if !delivered {
				continue
			}
		}
		for _, id := range settlement.Ids {
			s.release(set, uint64(id), settlement.Action, e.Time)
		}
		settled.Applied[i] = true
	}
	if s.cluttered() || s.keysCluttered() {
		signal(s.chores)
	}
	return settled, nil
}

func (s *state) holdsEachOnce(set Set, ids []int64) bool {
	slices.Sort(ids)
	for i, id := range ids {
		if !s.holds(set, uint64(id)) || s.claimed.Contains(uint64(id)) || i > 0 && ids[i-1] == id {
			return false
		}
	}
	return len(ids) > 0
}

func (s *Store) deliver(e replication.Entry, set Set, settlement *schedulestate.Settlement, batch []byte) (bool, error) {
	topic, err := s.topics.Topic(set.TopicID)
	if err != nil {
		return false, fmt.Errorf("messages are pending for topic %d, which does not exist", set.TopicID)
	}
	if !admits(topic, settlement.Queue, routing.LayoutEpoch(settlement.LayoutEpoch)) {
		return false, nil
	}
	return true, s.enter(e, set, topic.Queue(settlement.Queue), batch, settlement.GetOwner())
}

func (s *state) release(set Set, id uint64, action Action, now int64) {
	s.remove(set, id)
	switch {
	case action == Abandon:
		s.add(Set{Abandoned, set.Group, set.TopicID}, id)
	case action == Withdraw:
		s.decisions.add(set, id, Withdrawn, now)
	case action == Deliver && set.Kind != Timer && set.Kind != Retry:
		s.decisions.add(set, id, Delivered, now)
	}
}
