package groups

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/storelib/engine"
)

const (
	// gatherTime is how long commits are gathered. Unleased clients commit with every pull, so this is what bounds their
	// entries in the log. A leader that fails takes that much progress with it, which is delivered again.
	gatherTime = 100 * time.Millisecond
	// marksPerCommand keeps a command within a few megabytes.
	marksPerCommand = 4096
)

// Position returns where an unleased client stands in a queue, with the commits that are still being gathered.
func (s *Service) Position(c consumers.Client, topic *topics.Topic, q *topics.Queue) (consumers.Position, error) {
	// Before the table is read, since a mark moves from here to there.
	var mark *groupstate.Mark
	if pending := s.marks.get(markKeyOf(c, q, false)); pending != nil {
		mark = &pending.Mark
	}
	return s.Table.Position(c, topic, q, mark)
}

// Mark is the commit of an unleased client, and has its offset in a queue stored soon. It does nothing if the queue is
// sought after at was taken.
func (s *Service) Mark(c consumers.Client, topic *topics.Topic, q *topics.Queue, at consumers.Position, offset int64) (*Storing, error) {
	if _, end := q.Stored.Bounds(); offset < 0 || offset > int64(end) {
		return nil, errcode.New(errcode.InvalidArgument, "offset %d is outside queue %d of topic %s, which ends at %d", offset, q.ID, topic.Name, end)
	}
	key := markKeyOf(c, q, false)
	if !at.Subscribed || !at.Unplaced && offset == at.Offset && at.Version == topic.Version && at.By == c.Instance {
		if pending := s.marks.get(key); pending != nil {
			return pending.storing, nil
		}
		return nil, nil
	}
	mark := groupstate.Mark{Offset: offset, Sought: at.Sought, Instance: c.Instance, TopicVersion: topic.Version}
	if at.Unplaced && s.Log.Feature() >= feature.TopicRetention {
		mark.Began = &offset
	}
	return s.marks.put(key, q, mark), nil
}

// Retries is Position for a group's lanes. It leaves out those that have nothing unfinished.
func (s *Service) Retries(c consumers.Client) (consumers.Retries, error) {
	s.marks.lanes.RLock()
	defer s.marks.lanes.RUnlock()
	return s.retries(c)
}

// retries is Retries for a caller that holds marks.lanes.
func (s *Service) retries(c consumers.Client) (consumers.Retries, error) {
	r, err := s.Table.Retries(c)
	for i := range r.Lanes {
		lane := &r.Lanes[i]
		if pending := s.marks.get(markKeyOf(c, lane.Queue, true)); pending != nil && pending.Sought == r.Sought {
			lane.Offset = max(lane.Offset, pending.Offset)
		}
	}
	r.Lanes = slices.DeleteFunc(r.Lanes, func(lane consumers.Lane) bool {
		_, end := lane.Stored.Bounds()
		return lane.Offset >= int64(end)
	})
	return r, err
}

// MarkLanes is Mark for some lanes of a Retries that had the stamp sought. Each offset must lie within its lane. A client's
// commits are served side by side, so one that another has overtaken moves no lane back.
func (s *Service) MarkLanes(c consumers.Client, sought int64, offsets map[*engine.Queue]int64) (storing *Storing, err error) {
	if len(offsets) == 0 {
		return nil, nil
	}
	s.marks.lanes.Lock()
	defer s.marks.lanes.Unlock()
	now, err := s.retries(c)
	if err != nil || now.Sought != sought {
		return nil, err
	}
	for _, lane := range now.Lanes {
		if offset := offsets[lane.Stored.Queue]; offset > lane.Offset {
			storing = s.marks.put(markKeyOf(c, lane.Queue, true), lane.Queue, groupstate.Mark{Offset: offset, Sought: sought})
		}
	}
	return storing, nil
}

// Storing is some commits on their way to the log. Nil stands for those that are there.
type Storing struct {
	done chan struct{}
	err  error
}

// Wait returns once they are stored, or cannot be.
func (s *Storing) Wait(ctx context.Context) error {
	if s == nil {
		return nil
	}
	select {
	case <-s.done:
		return s.err
	case <-ctx.Done():
		return errcode.New(errcode.OutcomeUnknown, "the offset has not been stored yet")
	}
}

type markKey struct {
	group, reader string
	topicID       int64
	queue         int32
	retries       bool
}

func markKeyOf(c consumers.Client, q *topics.Queue, retries bool) markKey {
	return markKey{c.Group, c.Reader(), q.TopicID, q.ID, retries}
}

// pendingMark does not change.
type pendingMark struct {
	groupstate.Mark
	queue   *topics.Queue
	storing *Storing
}

// marks is the commits that are not yet in the table: the latest for each offset that the table has or may gain.
type marks struct {
	waiting chan struct{} // holds a token while there are any
	// lanes makes one step of reading the table and then pending, since a mark moves from here to there. It is
	// taken before mu.
	lanes sync.RWMutex

	mu      sync.Mutex
	pending map[markKey]*pendingMark
	next    *Storing
}

func newMarks() *marks {
	return &marks{waiting: make(chan struct{}, 1), pending: make(map[markKey]*pendingMark), next: &Storing{done: make(chan struct{})}}
}

func (ms *marks) get(key markKey) *pendingMark {
	ms.mu.Lock()
	defer ms.mu.Unlock()
	return ms.pending[key]
}

func (ms *marks) put(key markKey, q *topics.Queue, m groupstate.Mark) *Storing {
	m.Group, m.Reader, m.TopicID, m.Queue, m.Retries = key.group, key.reader, key.topicID, key.queue, key.retries
	ms.mu.Lock()
	defer ms.mu.Unlock()
	if earlier := ms.pending[key]; earlier != nil && earlier.Began != nil && earlier.Sought == m.Sought {
		m.Began = earlier.Began
	}
	ms.pending[key] = &pendingMark{m, q, ms.next}
	select {
	case ms.waiting <- struct{}{}:
	default:
	}
	return ms.next
}

// settle gives store what is pending, and forgets it afterwards.
func (ms *marks) settle(store func([]*pendingMark) error) {
	ms.mu.Lock()
	taken, storing := slices.Collect(maps.Values(ms.pending)), ms.next
	ms.next = &Storing{done: make(chan struct{})}
	ms.mu.Unlock()

	storing.err = store(taken)

	ms.lanes.Lock()
	ms.mu.Lock()
	maps.DeleteFunc(ms.pending, func(_ markKey, m *pendingMark) bool { return m.storing == storing })
	ms.mu.Unlock()
	ms.lanes.Unlock()
	close(storing.done)
}

// storeMarks commits what is gathered, for one term. What is left of another term may be older than what a
// leader in between has stored, so it is dropped. Clients repeat their commits.
func (s *Service) storeMarks(ctx context.Context, term replication.Term) {
	drop := func([]*pendingMark) error {
		return errcode.New(errcode.NotLeader, "the leader changed before the offset was stored")
	}
	s.marks.settle(drop)
	defer s.marks.settle(drop)
	for {
		select {
		case <-s.marks.waiting:
		case <-ctx.Done():
			return
		}
		if sleep.For(ctx, gatherTime) != nil {
			return
		}
		s.marks.settle(func(taken []*pendingMark) error { return s.proposeMarks(ctx, term, taken) })
	}
}

func (s *Service) proposeMarks(ctx context.Context, term replication.Term, taken []*pendingMark) error {
	for some := range slices.Chunk(taken, marksPerCommand) {
		var data groupstate.Marks
		for _, pending := range some {
			m := pending.Mark
			// Without its term an offset only cannot be checked after a lost tail. Pulls report the fault.
			m.Term, _ = s.termBefore(pending.queue, m.Offset)
			data.Marks = append(data.Marks, &m)
		}
		proposal := command.New(consumers.MarkOffsets, &data)
		proposal.Term = term
		if err := command.Commit(ctx, s.Log, proposal); err != nil {
			return err
		}
	}
	return nil
}

// MarkLetters is the commit of an unleased client that reads the dead letters of a group. Its own group must exist.
func (s *Service) MarkLetters(ctx context.Context, c consumers.Client, of string, next int64) error {
	if err := s.Log.Raise(ctx, feature.LetterOffsets); err != nil {
		return err
	}
	mark := &groupstate.LettersMark{Group: c.Group, Offset: &groupstate.LettersOffset{Of: of, Next: next}}
	return command.Commit(ctx, s.Log, command.New(consumers.MarkOffsets, &groupstate.Marks{Letters: mark}))
}
