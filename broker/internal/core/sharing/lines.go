package sharing

import (
	"container/list"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/errcode"
)

// This file has the receives that wait for messages. Each sleeps on a channel of its own,
// so one message wakes one of them.

// receiver is a Receive in a dispatcher's hands, until done is closed.
type receiver struct {
	*Receive
	// identity is a hash of its Receiver.
	identity int64
	// impatient says that it is not to wait for new messages.
	impatient bool
	// gone is set by its own goroutine, once nobody will read the answer.
	gone atomic.Bool

	// room is how many messages it can take, and places where it stands in line.
	room   int64
	places []placeInLine
	// ask is its part of the round that is being planned, and asked how many messages that is for.
	ask   *groupstate.Ask
	asked int64

	done     chan struct{}
	answered bool
	Notices
	kind   consumers.Kind
	leased []consumers.Leased
	err    error
}

// probes reports whether w only wants to know that there are messages.
func (w *receiver) probes() bool { return w.Messages == 0 }

type placeInLine struct {
	feed    *feed
	queue   int32
	element *list.Element
}

// line is the receivers that wait for one queue of a topic, or for any, in the order in which they came.
type line struct {
	takers, probes list.List
	// demand is the room of all.
	demand int64
}

func (l *line) listOf(w *receiver) *list.List {
	if w.probes() {
		return &l.probes
	}
	return &l.takers
}

// each visits the takers and then the probes, for as long as visit wants more. Visit may answer the one that it has.
func (l *line) each(visit func(*receiver) (more bool)) {
	if l != nil && eachOf(&l.takers, visit) {
		eachOf(&l.probes, visit)
	}
}

func eachOf(receivers *list.List, visit func(*receiver) bool) (all bool) {
	for e := receivers.Front(); e != nil; {
		w, _ := e.Value.(*receiver)
		if e = e.Next(); !visit(w) {
			return false
		}
	}
	return true
}

// enlist puts a receiver in line, unless its answer is known.
func (d *dispatcher) enlist(w *receiver) {
	if holder := w.Client.Instance; w.Request != 0 {
		if earlier := d.waiting[holder][w.Request]; earlier != nil {
			d.answer(earlier)
		}
		if live, void := d.group.Held(holder, w.Request); len(live)+len(void) > 0 {
			w.leased = slices.DeleteFunc(live, func(l consumers.Leased) bool {
				return !slices.ContainsFunc(w.Sources, func(s Source) bool { return s.TopicID == l.TopicID })
			})
			d.answer(w)
			return
		}
		if d.waiting[holder] == nil {
			d.waiting[holder] = make(map[int64]*receiver)
		}
		d.waiting[holder][w.Request] = w
	}
	w.room = max(int64(w.Messages), 1)
	if size := d.messageBytes.Load(); size > 0 {
		w.room = min(w.room, max(int64(w.pageBytes())/size, 1))
	}
	for _, source := range w.Sources {
		f, err := d.feedOf(source.TopicID)
		if err == nil && source.Queue != AnyQueue && f.queues[source.Queue] == nil {
			_, err = d.Topics.Queue(source.TopicID, source.Queue)
			if err == nil {
				err = errcode.New(errcode.TopicNotReady, "queue %d has only just come to this broker group; try again", source.Queue)
			}
		}
		if err != nil {
			w.addFailure(source.TopicID, source.Queue, err)
			continue
		}
		if w.impatient && w.probes() && time.Now().Before(f.faultUntil) {
			w.addFailure(source.TopicID, f.lastFault.Queue, f.lastFault.err)
		}
		l := f.lines[source.Queue]
		if l == nil {
			l = new(line)
			f.lines[source.Queue] = l
		}
		l.demand += w.room
		w.places = append(w.places, placeInLine{f, source.Queue, l.listOf(w).PushBack(w)})
	}
	if len(w.places) == 0 {
		w.err = errcode.From(w.Failures[0].Failure)
		d.answer(w)
	} else if w.impatient || len(w.Failures) > 0 {
		d.impatient = append(d.impatient, w)
	}
}

// answer ends a receiver's wait, unless that is done.
func (d *dispatcher) answer(w *receiver) {
	if w.answered {
		return
	}
	for _, at := range w.places {
		f := at.feed
		l := f.lines[at.queue]
		l.listOf(w).Remove(at.element)
		if l.demand -= w.room; l.demand == 0 {
			delete(f.lines, at.queue)
		}
		if w.err == nil && !w.gone.Load() {
			d.notify(f, w)
		}
	}
	if own := d.waiting[w.Client.Instance]; own[w.Request] == w {
		if delete(own, w.Request); len(own) == 0 {
			delete(d.waiting, w.Client.Instance)
		}
	}
	w.answered, w.kind = true, d.kind
	close(w.done)
}

// dismiss answers those who get nothing in this round, if there is something to tell them or they are not to wait.
func (d *dispatcher) dismiss() {
	for _, f := range d.feeds {
		if len(f.untold.Gaps)+len(f.untold.Failures) == 0 {
			continue
		}
		for _, id := range slices.Sorted(maps.Keys(f.lines)) {
			f.lines[id].each(func(w *receiver) bool {
				if w.ask == nil {
					d.answer(w)
				}
				return false
			})
			break
		}
	}
	d.impatient = slices.DeleteFunc(d.impatient, func(w *receiver) bool {
		if w.ask == nil && !slices.ContainsFunc(w.places, func(at placeInLine) bool { return at.feed.working }) {
			d.answer(w)
		}
		return w.answered
	})
}
