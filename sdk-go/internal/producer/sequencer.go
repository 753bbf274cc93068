package producer

import "github.com/perigeemq/perigee/proto/errcode"

// session is a producer's session with one broker group.
type session struct {
	// id is zero while none is open.
	id int64
	// epochs is the highest producer epoch that any queue has taken. Drawing them from one counter means
	// that a sequencer can be thrown away, and its successor on the same queue still never repeats a pair.
	epochs uint32
}

// numbers are what a broker de-duplicates a batch by.
type numbers struct {
	session  int64
	epoch    uint32
	sequence uint64
}

// sequencer numbers the batches of one queue, one at a time, and says what each answer means for the
// batch at the front. It has no clock and no I/O. The zero value is ready.
type sequencer struct {
	// next belongs to the front batch. A zero epoch means that a new one must be drawn.
	next numbers
	// uncertain is set while an attempt at the front batch may have been stored, or may yet be.
	uncertain bool
}

// verdict is what to do with the front batch after an attempt.
type verdict int

const (
	// stored: acknowledge it.
	stored verdict = iota
	// again: send it again at once.
	again
	// later: send it again after a pause.
	later
	// reroute: it is not stored here and never will be; find the topic's new route.
	reroute
	// refused: give it up.
	refused
)

// number returns the numbers for an attempt at the front batch. s must be open.
func (q *sequencer) number(s *session) numbers {
	// An uncertain batch keeps even an expired session: under any other, it could be stored twice.
	if q.next.epoch == 0 || q.next.session != s.id && !q.uncertain {
		s.epochs = max(s.epochs+1, 1)
		q.next = numbers{session: s.id, epoch: s.epochs}
	}
	return q.next
}

// settle takes the answer to an attempt: zero if the batch is stored. own says that the answer is the
// batch's own result, which a broker gives after looking for a repeat, and not the whole request's.
func (q *sequencer) settle(s *session, code errcode.Code, own bool) verdict {
	switch {
	case code == 0:
		q.next.sequence++
		q.uncertain = false
		return stored
	case code.Uncertain():
		q.uncertain = true
		return later
	}
	switch code {
	case errcode.SessionExpired, errcode.StaleProducerEpoch: // the latter only when the epochs wrap around
		if s.id == q.next.session {
			s.id = 0
		}
		if q.uncertain {
			return refused
		}
		return again
	case errcode.OutOfSequence:
		// The group has lost its tail, and any earlier attempt with it.
		q.next.epoch = 0
		return again
	case errcode.StaleLayout:
		if q.uncertain && !own {
			return later
		}
		// It is no repeat, and a fence is never lifted, so no attempt still on its way can be stored.
		q.release()
		return reroute
	case errcode.TopicNotFound, errcode.WrongCluster:
		if q.uncertain {
			return refused
		}
		return reroute
	case errcode.DiskFull:
		// It seldom passes within a deadline, so only a batch that has something to find out waits.
		if !q.uncertain {
			return refused
		}
	}
	if code.Retriable() {
		return later
	}
	return refused
}

// release parts the front batch from its numbers, because it is given up, moved or changed. It reports
// whether the batch may have been stored all the same.
func (q *sequencer) release() (uncertain bool) {
	uncertain = q.uncertain
	*q = sequencer{}
	return uncertain
}
