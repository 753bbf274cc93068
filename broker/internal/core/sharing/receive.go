package sharing

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	maxReceive      = 1 << 16
	maxSources      = 256
	maxReceiveBytes = 8 << 20
	// DefaultBytes is what a receive gets that names no size.
	DefaultBytes = 1 << 20
	// searchPatience is how long a receive that does not wait for new messages waits for those that are being looked for.
	searchPatience = 5 * time.Second
	// surelyAwaited is how long a receive may have waited without a look at whether its caller is still there.
	surelyAwaited = 2 * time.Millisecond
)

var errGone = errcode.New(errcode.Stopping, "the receive was given up")

// AnyQueue is the Queue of a Source that takes messages from all of a topic's queues here.
const AnyQueue int32 = -1

// Source is where a receiver wants messages from. A queue comes with the group's lane beside it.
type Source struct {
	TopicID int64
	Queue   int32
	// Filter, unless nil, must be the group's.
	Filter *wire.Filter
}

// Receive asks for messages of a shared group.
type Receive struct {
	// Client has an Instance if it is a member, whose leases last as long as it does.
	Client  consumers.Client
	Sources []Source
	// Messages is how many there is room for. Zero leases nothing, and only asks whether there are any. Bytes is a soft
	// limit, and zero means 1 MiB.
	Messages, Bytes int
	Wait            time.Duration
	// Invisible is how long the leases of a non-member last. Zero means the group's time.
	Invisible time.Duration
	// Request, MaxRetries, Busy and Receiver are as in a wire.ReceiveRequest.
	Request    int64
	MaxRetries *int32
	Busy       bool
	Receiver   string

	// The rest may be nil. Gone is closed when nobody waits for the answer any more, Holding is called before the call
	// waits for new messages, and Reserve bounds the memory of the answer. Awaited is for a front end that hears of a
	// caller's end only if it asks.
	Gone    <-chan struct{}
	Awaited func(context.Context) bool
	Holding func(context.Context) error
	Reserve reading.Reserve
}

func (r *Receive) pageBytes() int { return min(cmp.Or(r.Bytes, DefaultBytes), maxReceiveBytes) }

func (r *Receive) maxRetries() int32 {
	if r.MaxRetries == nil {
		return -1
	}
	return *r.MaxRetries
}

func (r *Receive) check() error {
	switch {
	case len(r.Sources) == 0 || len(r.Sources) > maxSources:
		return errcode.New(errcode.InvalidArgument, "a receive names from 1 to %d topics or queues, not %d", maxSources, len(r.Sources))
	case r.Messages < 0 || r.Messages > maxReceive || r.Bytes < 0:
		return errcode.New(errcode.InvalidArgument, "a receive asks for up to %d messages, and for no negative number of bytes", maxReceive)
	case r.MaxRetries != nil && *r.MaxRetries < 0:
		return errcode.New(errcode.InvalidArgument, "the most retries are %d; use 0 or more", *r.MaxRetries)
	case r.Client.Instance != 0 && r.Messages > 0 && r.Request <= 0:
		return errcode.New(errcode.InvalidArgument, "a member numbers its receives from 1")
	}
	for i, source := range r.Sources {
		if source.Queue < AnyQueue || slices.ContainsFunc(r.Sources[:i], func(other Source) bool {
			return other.TopicID == source.TopicID && (other.Queue == source.Queue || min(other.Queue, source.Queue) == AnyQueue)
		}) {
			return errcode.New(errcode.InvalidArgument, "a receive names each queue once, by a number that is not negative")
		}
	}
	if r.Invisible != 0 && r.Client.Instance == 0 {
		return consumers.CheckInvisible(r.Invisible)
	}
	return nil
}

// Notices is what a receiver is told beside its messages. The fields are those of a wire.ReceiveResponse.
type Notices struct {
	Gaps      []*wire.SharedGap
	Failures  []*wire.QueueFailure
	Drain     time.Duration
	Available bool
}

func (n *Notices) addFailure(topicID int64, queue int32, err error) {
	n.Failures = append(n.Failures, &wire.QueueFailure{TopicID: topicID, Queue: queue, Failure: errcode.ToWire(err)})
}

// Delivery is what a receive got of one track.
type Delivery struct {
	Track consumers.TrackID
	// Ranges are in order, and Batches hold their messages and no others.
	Ranges  []consumers.Leased
	Batches []reading.Batch
	// End is where the queue or lane ends.
	End int64
}

// Received is the answer to a Receive, and owns the memory of its batches until Reset. It must not be copied.
type Received struct {
	Deliveries []Delivery
	Notices
	// Alone says that the one message was under a lease that expired.
	Alone bool
	// Invisible is how long the leases of a non-member last.
	Invisible time.Duration
	Kind      consumers.Kind

	page reading.Page
}

// Reset empties r for another call. Nothing may refer to its batches afterwards.
func (r *Received) Reset() {
	r.page.Reset()
	r.Deliveries, r.Notices, r.Alone = reading.Emptied(r.Deliveries), Notices{}, false
}

// Receive leases messages, and reads them into an empty Received, which is to be Reset also after an error. It returns
// once it has messages or notices, or when the wait is over.
func (s *Service) Receive(ctx context.Context, r *Receive, into *Received) error {
	call := *r
	if err := s.prepare(&call); err != nil {
		return err
	}
	into.Invisible = call.Invisible
	for deadline := time.Now().Add(r.Wait); ; call.Wait = time.Until(deadline) {
		w := &receiver{Receive: new(call), impatient: call.Wait <= 0, done: make(chan struct{})}
		if call.Receiver != "" {
			w.identity = int64(xxhash.Sum64String(call.Receiver))
		}
		began := time.Now()
		d, err := s.await(ctx, w)
		if err != nil {
			return err
		}
		// A worker that died while it waited must not take messages with it.
		if w.gone.Load() || call.Awaited != nil && len(w.leased)+len(w.Gaps) > 0 && time.Since(began) > surelyAwaited && !call.Awaited(ctx) {
			d.tell(func(in *inbox) { in.untold = append(in.untold, w.Gaps...) })
			return cmp.Or(s.giveBack(context.WithoutCancel(ctx), call.Client.Group, w.leased, nil), error(errGone))
		}
		into.Notices, into.Kind = w.Notices, w.kind
		if len(w.leased) == 0 {
			return nil
		}
		// If all that it was leased has been deleted since, it asks again.
		if err := d.read(ctx, w, into); err != nil || len(into.Deliveries)+len(into.Gaps)+len(into.Failures) > 0 {
			return err
		}
	}
}

// prepare refuses a call that cannot be served, and fills in its defaults.
func (s *Service) prepare(r *Receive) error {
	if err := r.check(); err != nil {
		return err
	}
	group := s.Table.Sharing(r.Client.Group)
	kind, _, err := group.Watch()
	if r.Client.Instance == 0 {
		r.Invisible = cmp.Or(r.Invisible, kind.Invisible())
	} else if r.Invisible = 0; group.Holding(r.Client.Instance, 0).Member {
		err = s.Table.JudgeMember(r.Client)
	} else {
		err = consumers.ErrNoMember(r.Client.Group)
	}
	for _, source := range r.Sources {
		if source.Filter != nil && err == nil {
			if subscription, missing := group.Subscription(source.TopicID); missing == nil {
				err = group.CheckFilter(source.TopicID, subscription, source.Filter)
			}
		}
		if r.Client.Instance == 0 && err == nil {
			group.NoteStranger(source.TopicID, s.Log.Now().UnixMilli())
		}
	}
	if r.Reserve == nil {
		r.Reserve = reading.Unbounded
	}
	return err
}

// await has a receiver stand in line until it is answered.
func (s *Service) await(ctx context.Context, w *receiver) (*dispatcher, error) {
	patience := searchPatience
	if !w.impatient {
		// A call that cannot be held may still have what is there.
		if err := s.Reader.Held.Hold(); err != nil {
			return s.awaitBriefly(ctx, w, err)
		}
		defer s.Reader.Held.Release()
		if patience = w.Wait; w.Holding != nil {
			if err := w.Holding(ctx); err != nil {
				return s.awaitBriefly(ctx, w, err)
			}
		}
	}
	d, err := s.post(w.Client.Group, func(in *inbox) { in.arrived = append(in.arrived, w) })
	if err != nil {
		return nil, err
	}
	timer := time.NewTimer(patience)
	defer timer.Stop()
	select {
	case <-w.done:
		return d, w.err
	case <-timer.C:
	case <-w.Gone:
		w.gone.Store(true)
	case <-ctx.Done():
		w.gone.Store(true)
	}
	d.tell(func(in *inbox) { in.withdrawn = append(in.withdrawn, w) })
	<-w.done
	return d, w.err
}

// awaitBriefly is await without a wait for new messages. If there are none, it fails with refusal.
func (s *Service) awaitBriefly(ctx context.Context, w *receiver, refusal error) (*dispatcher, error) {
	w.impatient = true
	d, err := s.await(ctx, w)
	if err == nil && len(w.leased)+len(w.Gaps)+len(w.Failures) == 0 && !w.Available && w.Drain == 0 {
		err = refusal
	}
	return d, err
}

// read fills in the messages that a receiver was leased, and gives back those that it has no room for or cannot have. It
// runs on the receiver's goroutine.
func (d *dispatcher) read(ctx context.Context, w *receiver, into *Received) error {
	leased := w.leased
	slices.SortFunc(leased, func(a, b consumers.Leased) int { return cmp.Or(a.Compare(b.TrackID), cmp.Compare(a.First, b.First)) })
	into.page.Begin(w.pageBytes(), w.Reserve)
	var (
		unread     []consumers.Leased
		unreadable []fault
		refusal    error
	)
	for len(leased) > 0 {
		id, n := leased[0].TrackID, 1
		for n < len(leased) && leased[n].TrackID == id {
			n++
		}
		delivery, rest, err := d.readTrack(ctx, &into.page, leased[:n:n])
		if leased, unread = leased[n:], append(unread, rest...); len(delivery.Ranges) > 0 {
			into.Deliveries, into.Alone = append(into.Deliveries, delivery), delivery.Ranges[0].Alone
		}
		switch {
		case err == nil || errors.Is(err, reading.ErrExpired):
		case reading.Crowded(err) || ctx.Err() != nil:
			refusal = err
		default:
			unreadable = append(unreadable, fault{id, err})
			into.addFailure(id.TopicID, id.Queue, err)
		}
	}
	d.noteSizes(into)
	if err := d.giveBack(context.WithoutCancel(ctx), d.name, unread, unreadable); len(into.Deliveries) == 0 {
		return cmp.Or(refusal, err)
	}
	return nil
}

// readTrack takes ranges of one track, and also returns what it has not read of them.
func (d *dispatcher) readTrack(ctx context.Context, page *reading.Page, leased []consumers.Leased) (Delivery, []consumers.Leased, error) {
	delivery := Delivery{Track: leased[0].TrackID}
	q, err := d.Topics.Queue(delivery.Track.TopicID, delivery.Track.Queue)
	if err != nil {
		return delivery, leased, err
	}
	if delivery.Track.Retry {
		q = q.Lane(d.name)
	}
	var ranges []int64
	for _, l := range leased {
		ranges = consumers.AppendRange(ranges, l.First, l.End)
	}
	_, end := q.Stored.Bounds()
	batches, until, err := d.Reader.ReadRanges(ctx, page, q, ranges, d.gate)
	delivery.Batches, delivery.End = batches, int64(end)
	var rest []consumers.Leased
	for _, l := range leased {
		if read := l; read.First < until {
			read.End = min(read.End, until)
			delivery.Ranges = append(delivery.Ranges, read)
		}
		if l.End > until {
			l.First = max(l.First, until)
			rest = append(rest, l)
		}
	}
	return delivery, rest, err
}

// noteSizes has the next receivers leased about as many messages as they have room for.
func (d *dispatcher) noteSizes(got *Received) {
	var messages int64
	for _, delivery := range got.Deliveries {
		for _, l := range delivery.Ranges {
			messages += l.End - l.First
		}
	}
	if messages > 0 {
		size := int64(got.page.Used()) / messages
		d.messageBytes.Store(size + size/8 + 1)
	}
}
