package sharing

import (
	"errors"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// faultRest is how long a track that could not be read is left alone.
	faultRest = time.Second
	// crowdedRest is how often a track that has no room looks whether others have made some.
	crowdedRest = 100 * time.Millisecond
	// An ordered track is read in strides, which grow from shortStride while they yield too few keys that are free.
	shortStride = 256
	// sideScans is how many scans one dispatcher runs beside its rounds.
	sideScans = 4
)

// track is a queue or a lane as a dispatcher knows it.
type track struct {
	*queue
	id    consumers.TrackID
	stock consumers.Stock
	// These say which of the lists of its dispatcher and its feed have it, and gone that its queue has left.
	dirty, due, suspected, gone bool
	restUntil                   time.Time

	// keys is nil unless the group is ordered and the open messages have been read. version rises when it is forgotten.
	keys    *keys
	version int
	stride  int64
	// scanning is set while a scan runs beside the rounds, and scanned is what that has found.
	scanning bool
	scanned  *scan
}

func (t *track) forgetKeys() { t.keys, t.version = nil, t.version+1 }

func (t *track) newStep(kind groupstate.StepKind) *groupstate.Step {
	return consumers.NewStep(kind, t.id, t.stock.Placed)
}

// source returns what is stored of a track, which is nil for a lane that nothing has entered.
func (d *dispatcher) source(t *track) *topics.Queue {
	if t.id.Retry {
		return t.stored.Lane(d.name)
	}
	return t.stored
}

// asStored reports whether a track's next messages are given out without being read first. Those in a bucket are read, so
// that no receiver waits for a bucket that does not answer.
func (d *dispatcher) asStored(t *track) bool {
	return !t.id.Retry && t.feed.selector == nil && !d.kind.Ordered && !reading.Far(t.stored, t.stock.Waiting)
}

// mark notes that what the group has in a track may have changed.
func (d *dispatcher) mark(t *track) {
	if !t.dirty {
		t.dirty, d.dirty = true, append(d.dirty, t)
	}
}

func (d *dispatcher) restock() {
	for _, t := range d.dirty {
		stock, found := d.group.Stock(t.feed.topic, t.id)
		if stock.Withheld = stock.Withheld || !found; stock.Placed != t.stock.Placed {
			t.forgetKeys()
		}
		t.stock, t.dirty = stock, false
		if t.feed.offer(t); stock.Suspects > 0 && !t.suspected {
			t.suspected, t.feed.suspected = true, append(t.feed.suspected, t)
		}
	}
	clear(d.dirty)
	d.dirty = d.dirty[:0]
}

// fault is why a track could not be read.
type fault struct {
	consumers.TrackID
	err error
}

// rest has a track that could not be read left alone for a while.
func (t *track) rest(now time.Time, err error) {
	t.restUntil = now.Add(faultRest)
	t.feed.lastFault, t.feed.faultUntil = fault{t.id, err}, t.restUntil
}

// readable reports whether the messages that wait in a track can be had now, as far as is known.
func (d *dispatcher) readable(r *round, t *track) bool {
	if r.now.Before(t.restUntil) {
		d.wakeAt(t.restUntil)
		return false
	}
	q := d.source(t)
	if q == nil {
		return false
	}
	start, _ := q.Stored.Bounds()
	if t.stock.Waiting < int64(start) {
		t.feed.offer(t)
		return false
	}
	return true
}

// supply adds the steps by which a track comes to have about wanted messages ready, and returns how many it will have.
// again says that it may have more later, although its queue does not grow and no round touches it.
func (d *dispatcher) supply(r *round, t *track, wanted int64) (count int64, again bool) {
	q, stock := d.source(t), &t.stock
	if stock.Withheld || q == nil {
		return 0, false
	}
	if r.now.Before(t.restUntil) {
		d.wakeAt(t.restUntil)
		return 0, true
	}
	d.tellLosses(r, t)
	start, end := q.Stored.Bounds()
	switch {
	case stock.Unchecked != nil:
		d.check(r, t, q)
		return 0, true
	case stock.Waiting < int64(start) && t.feed.gapRoom <= 0:
		return 0, true
	case stock.Waiting < int64(start):
		t.feed.gapRoom--
		step := t.newStep(groupstate.StepKind_Drop)
		step.End, t.feed.working = int64(start), true
		r.addStep(step, t)
		return 0, true
	case d.kind.Ordered && !d.knowKeys(r, t, q, start):
		return stock.Ready, true
	}
	count = stock.Ready
	if t.keys != nil {
		count += int64(len(t.keys.freed))
	}
	if again = stock.Frontier < int64(end); again && count < wanted {
		count += d.admit(r, t, q, wanted-count, int64(end))
	}
	if t.keys != nil {
		count = stock.Ready + d.unblock(r, t)
		again = again || len(t.keys.freed) > 0
	}
	return count, again
}

// admit moves a track's frontier on towards end. It returns how many messages that makes ready, unless it is ordered.
func (d *dispatcher) admit(r *round, t *track, q *topics.Queue, wanted, end int64) int64 {
	stock := &t.stock
	if stock.Room == 0 {
		d.mark(t)
		d.wakeAt(r.now.Add(crowdedRest))
		return 0
	}
	step := t.newStep(groupstate.StepKind_Admit)
	step.First = stock.Frontier
	if d.asStored(t) {
		step.End = min(end, step.First+min(wanted, stock.Room))
		step.Ranges = []int64{step.First, step.End}
		r.addStep(step, t)
		return step.End - step.First
	}
	limit := wanted
	if t.keys != nil {
		limit = max(wanted, t.stride, shortStride)
	}
	job := &scan{purpose: admitting, ranges: []int64{stock.Frontier, end}, limit: min(limit, stock.Room, int64(r.scans))}
	found := d.scan(r, t, q, job)
	if found == nil {
		return 0
	}
	step.End, step.Ranges, step.Attempts = found.next, found.matches, found.attempts
	r.addStep(step, t)
	r.scans = max(r.scans-int(max(found.count, (found.next-step.First)/8)), 0)
	t.feed.working = t.feed.working || found.next < end && found.count < stock.Room
	if t.keys == nil {
		return found.count
	}
	freed := len(t.keys.freed)
	for _, m := range found.keyed {
		t.keys.add(m)
	}
	if t.stride = 0; int64(len(t.keys.freed)-freed) < wanted {
		t.stride = min(2*found.count, roundMessages)
	}
	return 0
}

// unblock makes ready the messages that have come to the front of their keys, and returns how many.
func (d *dispatcher) unblock(r *round, t *track) int64 {
	freed := t.keys.takeFreed(r.unblocks)
	if len(freed) == 0 {
		return 0
	}
	step := t.newStep(groupstate.StepKind_Unblock)
	for _, offset := range freed {
		step.Ranges = consumers.AppendRange(step.Ranges, offset, offset+1)
	}
	r.addStep(step, t)
	r.unblocks -= len(freed)
	return int64(len(freed))
}

// knowKeys reports whether the keys of a track's open messages are known, and has them read if not. The queue begins at
// start. A deleted message may have had any key, so none is known for as long as a worker has one.
func (d *dispatcher) knowKeys(r *round, t *track, q *topics.Queue, start uint64) bool {
	if t.keys == nil {
		job := &scan{purpose: indexing, start: start}
		if !t.scanning && t.scanned == nil {
			if t.stock.Held < int64(start) {
				return false
			}
			job.ranges, job.overruled = d.group.Open(t.id), d.group.Overruled(t.id)
		}
		found := d.scan(r, t, q, job)
		if found == nil {
			return false
		}
		t.keys = found.keys
	}
	if int64(len(t.keys.overruled)) != t.stock.Overruled {
		t.keys.letGo(d.group.Overruled(t.id))
	}
	return true
}

// check holds what a group finished before it was shared, or where a seek has put it, against the queue.
func (d *dispatcher) check(r *round, t *track, q *topics.Queue) {
	p := t.stock.Unchecked
	found := d.scan(r, t, q, &scan{purpose: checking, progress: p})
	if found == nil {
		return
	}
	step := t.newStep(groupstate.StepKind_Rewind)
	if step.First, t.feed.working = found.next, true; found.next < p.Offset {
		step.Gaps = append(step.Gaps, consumers.Stretch{TrackID: t.id, First: found.next, End: p.Offset}.Gap(wire.SharedGapCause_Lost))
	}
	r.addStep(step, t)
}

// scan returns what a job finds, or nil if that is not known yet. One that may take long runs beside the rounds.
func (d *dispatcher) scan(r *round, t *track, q *topics.Queue, job *scan) *scan {
	job.track, job.source, job.version, job.frontier, job.ordered = t, q, t.version, t.stock.Frontier, d.kind.Ordered
	if job.purpose == admitting && !t.id.Retry {
		job.selector = t.feed.selector
	}
	done := t.scanned
	switch t.scanned = nil; {
	case done != nil && done.answers(job):
		job = done
	case done != nil: // it is out of date, and the next round asks anew
		t.feed.working = true
		d.rouse()
		return nil
	case t.scanning, job.purpose == admitting && job.limit == 0, job.slow() && d.scanning == sideScans:
		t.feed.working = true
		return nil
	case job.slow():
		t.scanning, t.feed.working = true, true
		d.scanning++
		d.helpers.Go(func() {
			job.run(d.leadership.ctx, d.Reader)
			d.tell(func(in *inbox) { in.scanned = append(in.scanned, job) })
		})
		return nil
	default:
		job.run(d.leadership.ctx, d.Reader)
	}
	switch {
	case job.err == nil:
		return job
	case errors.Is(job.err, reading.ErrExpired):
		t.feed.working = true
		d.rouse()
	default:
		t.rest(r.now, job.err)
		d.wakeAt(t.restUntil)
		if len(t.feed.untold.Failures) < failuresKept {
			t.feed.untold.addFailure(t.id.TopicID, t.id.Queue, job.err)
		}
	}
	return nil
}

// tellLosses adds the step that has a receiver told of what was given up or purged, and has no offsets in the queue.
func (d *dispatcher) tellLosses(r *round, t *track) {
	if t.id.Retry {
		return
	}
	told := t.stock.Told
	var gaps []*wire.SharedGap
	for _, discard := range t.feed.topic.Discards {
		if discard.Queue != t.id.Queue || discard.Number <= t.stock.Told.Discard {
			continue
		}
		ranges := discard.Ranges
		if i := slices.IndexFunc(discard.Backlogs, func(b *wire.DiscardedBacklog) bool { return b.Group == d.name && b.Reader == "" }); i >= 0 {
			ranges = discard.Backlogs[i].Ranges
		} else if t.feed.subscription.Began >= discard.Before || t.stock.Offset > discard.Offset {
			continue
		}
		told.Discard = max(told.Discard, discard.Number)
		for _, lost := range ranges {
			gaps = append(gaps, &wire.SharedGap{TopicID: t.id.TopicID, Queue: lost.Queue, Cause: wire.SharedGapCause_Discarded, First: lost.First, End: lost.End})
		}
	}
	if purged := t.stock.PurgedRetries; told.PurgedRetries < purged {
		gaps = append(gaps, &wire.SharedGap{
			TopicID: t.id.TopicID, Queue: t.id.Queue, Retry: true, Cause: wire.SharedGapCause_PurgedRetries, First: told.PurgedRetries, End: purged,
		})
		told.PurgedRetries = purged
	}
	if told != t.stock.Told {
		step := t.newStep(groupstate.StepKind_Tell)
		step.First, step.End, step.Gaps, t.feed.working = told.Discard, told.PurgedRetries, gaps, true
		r.addStep(step, t)
	}
}
