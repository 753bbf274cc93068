package consumer

import (
	"time"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

// window is how many messages of one stream may be begun and unfinished. It keeps the finished spans
// between them within what a commit carries. Neighbours that are sure to finish together count as one.
const window = maxSpans / 2

// task is a message on its way through a handler.
type task struct {
	stream  *stream
	batch   *opened
	message *message.Received
	// key and attempt are the message's, out of the handler's reach.
	key     string
	attempt int
	// excused counts those of its attempts that ended with a member's death, which the retry policy leaves out.
	excused int
	offset  int64
	span    span
	// unsettled is a hand-back of unknown outcome. It is repeated in place of the handler until a broker answers.
	unsettled *wire.HandBackRequest
	// The rest counts only within a call. followed is set if the call also has the next task of the key.
	followed, settled bool
	// rides is set if the message just before it is in the same call, which may be an earlier owner's. The two will be
	// finished together, so this one adds no span to a commit, and does not count against the window.
	rides    bool
	solitude *solitude
	// pins is the batch that its message lies in, if that is no longer counted.
	pins *opened
}

// again returns t as it is to wait for another call, in place of t.
func (t task) again() task {
	if t.followed, t.settled, t.rides, t.solitude = false, false, false, nil; t.pins != nil && !t.stream.stopped {
		t.detach()
	}
	return t
}

// retry is a task that has failed and is retried in place.
type retry struct {
	task    task
	failure wire.Failing
	timer   *time.Timer // nil once the task is due again
}

// streamTasks decides which message of a stream a handler gets next.
type streamTasks struct {
	// due are begun tasks whose turn has come.
	due []task
	// lines has, in ordered mode, an entry for each key with an unfinished task: the tasks behind that one.
	lines   map[string][]task
	failing map[int64]*retry
	// aside are those that an earlier owner keeps.
	aside []task
	// unfinished counts begun tasks. listed places the stream in dispatcher.busy.
	unfinished int
	listed     bool
	// riding counts the tasks with rides set. The last task to join a call ends at lastEnd, and lastCall numbers that call.
	riding   int
	lastEnd  int64
	lastCall uint64
}

// hasRoom reports whether another task may be begun. A search must be able to announce each.
func (s *stream) hasRoom() bool {
	return s.tasks.unfinished < window || s.tasks.unfinished-s.tasks.riding < window && !s.searching()
}

// nextTask returns a task that may run now, if the stream has one.
func (s *stream) nextTask(ordered bool) (t task, ok bool, err error) {
	q := &s.tasks
	if len(q.due) > 0 {
		t, q.due[0] = q.due[0], task{}
		if len(q.due) == 1 {
			q.due = q.due[:0] // keeps the memory, for a line of one key
		} else {
			q.due = q.due[1:]
		}
		return t, true, nil
	}
	for s.hasRoom() && s.hasFresh() {
		if s.head == nil {
			if !s.mayOpen() {
				break
			}
			if err := s.open(); err != nil {
				return t, false, err
			}
			continue
		}
		head := s.head
		m := &head.messages[head.taken]
		t = task{stream: s, batch: head, message: m, key: m.Key, attempt: m.Attempt, offset: head.offsets[head.taken]}
		if t.span = head.take(1); head.taken == len(head.messages) {
			s.head = nil
		}
		q.unfinished++
		if !ordered {
			return t, true, nil
		}
		if line, busy := q.lines[t.key]; busy {
			q.lines[t.key] = append(line, t)
			continue
		}
		if q.lines == nil {
			q.lines = make(map[string][]task)
		}
		q.lines[t.key] = nil
		return t, true, nil
	}
	return t, false, nil
}

// hasTask reports whether nextTask is worth calling.
func (s *stream) hasTask() bool {
	return len(s.tasks.due) > 0 || s.hasRoom() && s.hasFresh()
}

// finishTask records that t needs no more delivery, and lets the next task of its key run.
func (s *stream) finishTask(t *task, ordered bool) {
	if t.unsettled != nil {
		delete(s.holding.unsettled, t.unsettled)
	}
	s.finish(t.span)
	if s.stopped {
		return
	}
	q := &s.tasks
	if t.batch.unfinished--; t.batch.unfinished == 0 {
		s.closeChunk(t.batch)
	}
	q.unfinished--
	if len(q.failing) > 0 {
		delete(q.failing, t.offset)
	}
	if !ordered {
		return
	}
	if line := q.lines[t.key]; len(line) > 0 {
		if !t.followed {
			q.due = append(q.due, line[0])
		}
		line[0], q.lines[t.key] = task{}, line[1:]
	} else {
		delete(q.lines, t.key)
	}
}

func (q *streamTasks) firstFailing() (first *wire.Failing) {
	for _, r := range q.failing {
		if first == nil || r.failure.Offset < first.Offset {
			first = &r.failure
		}
	}
	return first
}

// drop forgets the tasks that are not running. They stay unfinished, for the queue's next owner.
func (q *streamTasks) drop() {
	for _, r := range q.failing {
		if r.timer != nil {
			r.timer.Stop()
		}
	}
	*q = streamTasks{}
}
