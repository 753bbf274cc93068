package parking

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cloudwego/kitex/client/callopt"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

const (
	// A request is cut at whichever of these comes first. A larger message travels alone.
	requestCount = 1 << 12
	requestBytes = 1 << 20
	// Messages without a key avoid a broker group that has been silent for slowRequest, or failed lately.
	slowRequest = 500 * time.Millisecond
	avoidance   = 10 * time.Second
	// watchInterval is how often parcels that wait are looked at.
	watchInterval = 100 * time.Millisecond
)

type lineKey struct {
	group     *cluster.Group
	clusterID int32
}

// line is the parcels for one broker group. Sender.mu guards it.
type line struct {
	lineKey
	writer, sequence int64
	waiting          []*parcel
	running          bool
	// sent is when the request in flight left, and failed is when one last failed.
	sent, failed time.Time
	// reconsidered keeps many callers from each going through waiting.
	reconsidered time.Time
	retry        cluster.Retry
	slow         slowdown
}

// parcel is an encoded message. Once it is sent, Sender.mu guards it.
type parcel struct {
	wire.Parcel
	index int
	// free is the route of a message that may go to any of its queues, and otherwise nil.
	free *cluster.Route

	key      lineKey
	wait     *wait // nil once result is set
	inFlight bool
	result   Result
}

// wait is a caller's wait for its parcels.
type wait struct {
	parcels []*parcel
	since   time.Time
	left    int
	done    chan struct{}
}

func (p *parcel) finish(result Result) {
	w := p.wait
	if w == nil {
		return
	}
	p.wait, p.result = nil, result
	if w.left--; w.left == 0 {
		close(w.done)
	}
}

func (l *line) troubled() bool {
	return l != nil && (l.running && time.Since(l.sent) > slowRequest || time.Since(l.failed) < avoidance)
}

// start puts parcels on their lines.
func (s *Sender) start(parcels []*parcel) *wait {
	w := &wait{parcels: parcels, since: time.Now(), left: len(parcels), done: make(chan struct{})}
	if len(parcels) == 0 {
		close(w.done)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range parcels {
		if p.wait = w; s.closed {
			p.finish(Result{Err: cluster.ErrClosed})
		} else {
			s.enqueue(p)
		}
	}
	return w
}

// await gives each parcel of w its result, and returns true. If impatient, it returns false instead once all
// that are left wait for broker groups in trouble.
func (s *Sender) await(ctx context.Context, w *wait, impatient bool) bool {
	for {
		select {
		case <-w.done:
			return true
		case <-ctx.Done():
			s.withdraw(w, ctx.Err())
			return true
		case <-time.After(watchInterval):
			if stuck := s.inspect(w); stuck && impatient {
				return false
			}
		}
	}
}

// inspect reconsiders the lines that w waits for, and reports whether all of them are in trouble.
func (s *Sender) inspect(w *wait) (stuck bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	stuck = true
	for _, p := range w.parcels {
		if p.wait != nil {
			s.reconsider(s.lines[p.key])
			stuck = stuck && s.lines[p.key].troubled()
		}
	}
	return stuck
}

// withdraw ends the wait of a caller whose context has ended.
func (s *Sender) withdraw(w *wait, ended error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range w.parcels {
		if p.wait == nil {
			continue
		}
		err := cmp.Or(s.lines[p.key].retry.Err(), ended)
		if p.inFlight {
			err = cluster.Uncertain(cluster.WithCause(err, ended))
		} else {
			err = cluster.WithCause(notSent(err), ended)
		}
		p.finish(Result{Err: err})
	}
	for _, l := range s.lines {
		l.waiting = slices.DeleteFunc(l.waiting, func(p *parcel) bool { return p.wait == nil })
	}
}

func (s *Sender) enqueue(p *parcel) {
	l := s.lines[p.key]
	if l == nil {
		l = &line{lineKey: p.key, writer: chance.ID()}
		s.lines[p.key] = l
	}
	if l.waiting = append(l.waiting, p); !l.running {
		l.running, l.sent = true, time.Now()
		s.workers.Go(func() { s.drain(l) })
	}
}

// reconsider takes off a line that is in trouble the parcels that can go elsewhere, or have waited as long as any may.
func (s *Sender) reconsider(l *line) {
	now := time.Now()
	if now.Sub(l.reconsidered) < watchInterval/2 || !l.troubled() {
		return
	}
	l.reconsidered = now
	noWayOut := make(map[*cluster.Route]bool)
	l.waiting = slices.DeleteFunc(l.waiting, func(p *parcel) bool {
		if now.Sub(p.wait.since) >= s.config.DeliveryTimeout {
			p.finish(Result{Err: cluster.WithCause(l.explain(), context.DeadlineExceeded)})
			return true
		}
		if p.free == nil || noWayOut[p.free] || s.closed {
			return false
		}
		slot, found := s.nextSlot(p.free)
		if noWayOut[p.free] = !found; !found || slot.Group == l.group {
			return false
		}
		p.key.group, p.Queue = slot.Group, slot.Queue
		s.enqueue(p)
		return true
	})
}

// explain says why parcels that were never stored are still on l.
func (l *line) explain() error {
	if err := l.retry.Err(); err != nil {
		return notSent(err)
	}
	return fmt.Errorf("broker group %q has not answered yet", l.group.Name)
}

// drain sends a line's parcels until none is left.
func (s *Sender) drain(l *line) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(l.waiting) > 0 {
		count, bytes := s.arrange(l)
		if count == 0 {
			continue
		}
		parcels, request := l.next(count, bytes)
		s.mu.Unlock()
		response, err := s.deliver(l, request)
		s.mu.Lock()
		switch code := errcode.Of(err); {
		case err == nil:
			l.succeed(parcels, response)
		case code == errcode.Busy && errcode.RetryAfter(err) > 0 && s.life.Err() == nil:
			l.noteRefusal(parcels, err)
		case cluster.Passing(code) && s.life.Err() == nil:
			s.putBack(l, parcels, err)
		default:
			s.fail(l, parcels, err)
		}
	}
	l.running, l.waiting = false, nil
}

// deliver makes one attempt at a request. If that has an unknown outcome it goes on, for only the same broker group
// can tell. It runs without the lock.
func (s *Sender) deliver(l *line, request *wire.ParkRequest) (*wire.ParkResponse, error) {
	ctx, cancel := context.WithTimeout(s.life, s.config.DeliveryTimeout)
	defer cancel()
	response, err := cluster.Try(ctx, l.group, s.policy(), s.park, request)
	if errcode.Of(err) != errcode.OutcomeUnknown {
		return response, err
	}
	s.mu.Lock()
	l.failed = time.Now()
	l.retry.Failed(err)
	s.mu.Unlock()
	if ctx.Err() == nil {
		if response, err = cluster.CallWith(ctx, l.group, s.policy(), s.park, request); err == nil {
			return response, nil
		}
	}
	return nil, cluster.Uncertain(cluster.WithCause(err, ctx.Err()))
}

// putBack returns to l the parcels of a request that had no effect, and lets go of the lock for a pause.
func (s *Sender) putBack(l *line, parcels []*parcel, err error) {
	for _, p := range parcels {
		p.inFlight = false
	}
	l.waiting = append(slices.DeleteFunc(parcels, func(p *parcel) bool { return p.wait == nil }), l.waiting...)
	pause := l.retry.Failed(err)
	if pause == 0 { // it has only named another leader
		return
	}
	l.failed = time.Now()
	s.reconsider(l)
	s.mu.Unlock()
	_ = sleep.For(s.life, pause)
	s.mu.Lock()
}

// park makes one attempt. It sends the present time each time, since the broker would take an old one for a slow clock.
func (s *Sender) park(ctx context.Context, request *wire.ParkRequest, options ...callopt.Option) (*wire.ParkResponse, error) {
	request.WriterTime = time.Now().UnixMilli()
	return s.cluster.Schedule.Park(ctx, request, options...)
}

func (l *line) next(mostParcels, mostBytes int) ([]*parcel, *wire.ParkRequest) {
	l.sequence++
	l.sent = time.Now()
	request := &wire.ParkRequest{ClusterID: l.clusterID, Writer: l.writer, Sequence: l.sequence}
	size := 0
	for i, p := range l.waiting {
		if size += p.size(); i == mostParcels || i > 0 && size > mostBytes {
			break
		}
		p.inFlight, request.Parcels = true, append(request.Parcels, &p.Parcel)
	}
	count := len(request.Parcels)
	parcels := slices.Clone(l.waiting[:count])
	l.waiting = slices.Delete(l.waiting, 0, count)
	return parcels, request
}

func (l *line) succeed(parcels []*parcel, response *wire.ParkResponse) {
	l.failed, l.retry = time.Time{}, cluster.Retry{}
	id, failures := response.First, response.Failures
	for i, p := range parcels {
		switch {
		case len(failures) > 0 && int(failures[0].Item) == i && failures[0].Failure != nil:
			p.finish(Result{Err: p.refusal(failures[0].Failure)})
			failures = failures[1:]
		case id == nil:
			p.finish(Result{Err: errcode.New(errcode.OutcomeUnknown, "the broker's reply has no id")})
		default:
			p.finish(Result{ID: NewID(l.clusterID, l.group, id)})
			id.Number++
		}
	}
}

// fail ends a request's parcels, and those behind them that have waited as long as any may.
func (s *Sender) fail(l *line, parcels []*parcel, err error) {
	l.failed = time.Now()
	if errors.Is(err, errcode.Internal) {
		err = cluster.Uncertain(err)
	}
	closed := s.life.Err() != nil
	if closed {
		err = cluster.WithCause(err, cluster.ErrClosed)
	}
	for _, p := range parcels {
		p.finish(Result{Err: err})
	}
	behind := notSent(err)
	if closed {
		behind = cluster.ErrClosed
	}
	l.waiting = slices.DeleteFunc(l.waiting, func(p *parcel) bool {
		if closed || time.Since(p.wait.since) >= s.config.DeliveryTimeout {
			p.finish(Result{Err: behind})
		}
		return p.wait == nil
	})
}
