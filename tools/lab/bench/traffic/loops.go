package traffic

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
)

// patience is how long a reader may get nothing before the rest counts as missing.
const patience = 30 * time.Second

// Loops is the Driver for a Client.
type Loops struct{ Client Client }

// Send implements Driver.
func (l Loops) Send(ctx context.Context, job Job) (Outcome, error) {
	p, err := l.Client.Producer(ctx, job)
	if err != nil {
		return Outcome{}, err
	}
	defer p.Close()
	var keys keyMaker
	var sent int64
	noise := Noise()
	start := time.Now()
	for ; sent < job.Messages; sent++ {
		if sent%256 == 255 && (job.over(start) || ctx.Err() != nil) {
			break
		}
		var key []byte
		if job.Keyed {
			key = keys.key(job.First + sent)
		}
		if err := p.Put(ctx, key, cut(noise, job.First+sent, job.Size)); err != nil {
			return Outcome{}, err
		}
	}
	err = p.Flush(ctx)
	return Outcome{Messages: sent, Elapsed: time.Since(start)}, err
}

func (j Job) over(start time.Time) bool { return j.Cap > 0 && time.Since(start) > j.Cap }

// Call implements Driver.
func (l Loops) Call(ctx context.Context, job Job, callers int) (Outcome, error) {
	p, err := l.Client.Producer(ctx, job)
	if err != nil {
		return Outcome{}, err
	}
	defer p.Close()
	var taken atomic.Int64
	var over atomic.Bool // cheaper than a look at the clock for each call
	noise := Noise()
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	if job.Cap > 0 {
		defer time.AfterFunc(job.Cap, func() { over.Store(true) }).Stop()
	}
	for range callers {
		group.Go(func() error {
			// With one context for all, a client that waits on it would have its callers contend for a channel.
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			for !over.Load() {
				i := taken.Add(1) - 1
				if i >= job.Messages {
					break
				}
				if err := p.Call(ctx, cut(noise, job.First+i, job.Size)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	err = group.Wait()
	return Outcome{Messages: min(taken.Load(), job.Messages), Elapsed: time.Since(start)}, err
}

// Consume implements Driver.
func (l Loops) Consume(ctx context.Context, job Job) (Outcome, error) {
	r := reading{job: job, order: newOrder(job)}
	start := time.Now()
	err := r.run(ctx, func(ctx context.Context) error { return l.Client.Read(ctx, job.Topic, r.deliverFrom) })
	return r.outcome(r.end.Sub(start)), err
}

// Handle implements Handler with a handle that is like Client.Read, but acknowledges each message before it returns.
func Handle(ctx context.Context, job Job, handle func(context.Context, Topic, Deliver) error) (Outcome, error) {
	r := reading{job: job}
	start := time.Now()
	err := r.run(ctx, func(ctx context.Context) error { return handle(ctx, job.Topic, r.deliver) })
	return r.outcome(time.Since(start)), err
}

// Relay implements Driver.
func (l Loops) Relay(ctx context.Context, job Job, interval time.Duration) (Outcome, error) {
	p, err := l.Client.Producer(ctx, job)
	if err != nil {
		return Outcome{}, err
	}
	defer p.Close()
	size := int64(StampSize + job.Size)
	bodies := make([]byte, 0, job.Messages*size)
	for i := range job.Messages {
		bodies = append(binary.LittleEndian.AppendUint64(bodies, uint64(i)), Body(job.First+i, job.Size)...)
	}
	latencies := make([]time.Duration, job.Messages)
	r := reading{job: job, order: newOrder(job)}
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	deliver := func(queue int, key, body []byte) bool {
		// A body without a sound stamp is tallied whole, which fails the check.
		if len(body) >= StampSize {
			if i := binary.LittleEndian.Uint64(body); i < uint64(job.Messages) {
				latencies[i], body = time.Since(start)-time.Duration(i)*interval, body[StampSize:]
			}
		}
		return r.deliverFrom(queue, key, body)
	}
	group.Go(func() error {
		return r.run(ctx, func(ctx context.Context) error { return l.Client.Read(ctx, job.Topic, deliver) })
	})
	var late []time.Duration
	group.Go(func() (err error) {
		late, err = pace(ctx, start, interval, job.Messages, func(i int64) error { return p.Put(ctx, nil, bodies[i*size:(i+1)*size]) })
		return errors.Join(err, p.Flush(ctx))
	})
	err = group.Wait()
	outcome := r.outcome(r.end.Sub(start))
	outcome.Latencies, outcome.Late = latencies, median(late)
	return outcome, err
}

// Trickle sends one message each interval until the job is done or stop is closed. Its latencies run from
// when a message was due to its acknowledgement.
func (l Loops) Trickle(ctx context.Context, job Job, interval time.Duration, stop <-chan struct{}) (Outcome, error) {
	p, err := l.Client.Producer(ctx, job)
	if err != nil {
		return Outcome{}, err
	}
	defer p.Close()
	latencies := make([]time.Duration, job.Messages)
	stopped := errors.New("stopped")
	var sent int64
	calls, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	late, err := pace(ctx, start, interval, job.Messages, func(i int64) error {
		calls.Go(func() error {
			err := p.Call(ctx, Body(job.First+i, job.Size))
			latencies[i] = time.Since(start) - time.Duration(i)*interval
			return err
		})
		sent++
		select {
		case <-stop:
			return stopped
		default:
			return nil
		}
	})
	if errors.Is(err, stopped) {
		err = nil
	}
	err = errors.Join(calls.Wait(), err)
	return Outcome{Messages: sent, Elapsed: time.Since(start), Latencies: latencies[:sent], Late: median(late)}, err
}

// pace calls send(i) at start + i*interval, or as soon after as it can, and returns how late each call
// was. It sleeps in between.
func pace(ctx context.Context, start time.Time, interval time.Duration, count int64, send func(i int64) error) ([]time.Duration, error) {
	timer, err := host.NewTimer()
	if err != nil {
		return nil, err
	}
	defer timer.Close()
	late := make([]time.Duration, 0, count)
	for i := int64(0); i < count && err == nil; i++ {
		due := time.Duration(i) * interval
		if err = errors.Join(ctx.Err(), timer.Sleep(due-time.Since(start))); err == nil {
			late = append(late, time.Since(start)-due)
			err = send(i)
		}
	}
	return late, err
}

func median(times []time.Duration) time.Duration {
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[len(times)/2]
}

// reading tallies messages until it has as many as its job.
type reading struct {
	job   Job
	order *order // nil for a handler
	tally atomic.Uint64
	end   time.Time // set by the delivery that completes the job
}

func (r *reading) deliverFrom(queue int, key, body []byte) bool {
	r.order.add(queue, body)
	return r.deliver(key, body)
}

func (r *reading) deliver(key, body []byte) bool {
	count := Tally(r.tally.Add(uint64(TallyOf(key, body)))).Count()
	if count == r.job.Messages {
		r.end = time.Now()
	}
	return count < r.job.Messages
}

func (r *reading) run(ctx context.Context, read func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan error)
	go func() { done <- read(ctx) }()
	for last := Tally(0); ; {
		select {
		case err := <-done:
			return err
		case <-time.After(patience):
		}
		now := Tally(r.tally.Load())
		if now == last {
			cancel()
			return errors.Join(fmt.Errorf("read back %d of %d messages, and then nothing for %v", now.Count(), r.job.Messages, patience), <-done)
		}
		last = now
	}
}

func (r *reading) outcome(elapsed time.Duration) Outcome {
	tally := Tally(r.tally.Load())
	outcome := Outcome{Messages: tally.Count(), Tally: tally, Elapsed: elapsed}
	if r.order != nil {
		outcome.Disordered = r.order.disordered()
	}
	return outcome
}
