package parking

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

const (
	// A request is cut at whichever of these comes first. A larger message travels alone.
	requestCount = 1 << 12
	requestBytes = 1 << 20
	// Messages without a key avoid a broker group that has been silent for slowRequest, or failed lately.
	slowRequest = time.Second
	avoidance   = 10 * time.Second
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
}

// parcel is an encoded message. Sender.mu guards what follows index.
type parcel struct {
	wire.Parcel
	key   lineKey
	index int

	wait     *wait // nil once result is set
	inFlight bool
	result   Result
}

// wait is a caller's wait for its parcels.
type wait struct {
	since time.Time
	left  int
	done  chan struct{}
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

// send gives each parcel its result.
func (s *Sender) send(ctx context.Context, parcels []*parcel) {
	if len(parcels) == 0 {
		return
	}
	w := &wait{since: time.Now(), left: len(parcels), done: make(chan struct{})}
	s.mu.Lock()
	for _, p := range parcels {
		if p.wait = w; s.closed {
			p.finish(Result{Err: cluster.ErrClosed})
		} else {
			s.enqueue(p)
		}
	}
	s.mu.Unlock()
	select {
	case <-w.done:
		return
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, p := range parcels {
		if p.inFlight {
			p.finish(Result{Err: cluster.Uncertain(ctx.Err())})
		} else {
			p.finish(Result{Err: ctx.Err()})
		}
	}
	for _, l := range s.lines {
		l.waiting = slices.DeleteFunc(l.waiting, func(p *parcel) bool { return p.wait == nil })
	}
}

func (s *Sender) enqueue(p *parcel) {
	l := s.lines[p.key]
	if l == nil {
		l = &line{lineKey: p.key, writer: rand.Int64() | 1}
		s.lines[p.key] = l
	}
	if l.waiting = append(l.waiting, p); !l.running {
		l.running, l.sent = true, time.Now()
		s.workers.Go(func() { s.drain(l) })
	}
}

// drain sends a line's parcels until none is left.
func (s *Sender) drain(l *line) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(l.waiting) > 0 {
		parcels, request := l.next()
		s.mu.Unlock()
		ctx, cancel := context.WithTimeout(s.life, s.config.DeliveryTimeout)
		response, err := cluster.CallWith(ctx, l.group, s.policy(), s.stub.Park, request)
		cancel()
		s.mu.Lock()
		if err == nil {
			l.succeed(parcels, response)
		} else {
			s.fail(l, parcels, err)
		}
	}
	l.running, l.waiting = false, nil
}

func (l *line) next() ([]*parcel, *wire.ParkRequest) {
	l.sequence++
	l.sent = time.Now()
	request := &wire.ParkRequest{ClusterID: l.clusterID, Writer: l.writer, Sequence: l.sequence}
	size := 0
	for i, p := range l.waiting {
		if size += len(p.Message); i == requestCount || i > 0 && size > requestBytes {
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
	l.failed = time.Time{}
	id, failures := response.First, response.Failures
	for i, p := range parcels {
		switch {
		case len(failures) > 0 && int(failures[0].Item) == i && failures[0].Failure != nil:
			p.finish(Result{Err: errcode.From(failures[0].Failure)})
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
