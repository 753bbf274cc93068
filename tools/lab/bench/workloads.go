package bench

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

const (
	small, large = 128, 1024
	queues       = 8
	keyedQueues  = 64
	manyQueues   = 2000
	callerCount  = 256
	// interval is between messages that are timed one by one: 10,000 a second.
	interval = 100 * time.Microsecond
)

// Workload is an experiment that gives one or more rows.
type Workload struct {
	Name, Summary string
	// Long marks those that need minutes, or tens of bursts of disk.
	Long bool

	parts []part
	// only names the systems that take part; the default is all.
	only             []string
	sync, oneReplica bool
}

// part is what a system does in one turn. The parts of a workload take turns as systems do.
type part struct {
	run  func(context.Context, *run) error
	rows []report.Row
}

func (w Workload) suits(system string, replicas int) bool {
	return (w.only == nil || slices.Contains(w.only, system)) && (!w.oneReplica || replicas == 1)
}

// Workloads returns all, in the order in which they run.
func Workloads() []Workload {
	one := func(run func(context.Context, *run) error, rows ...report.Row) []part { return []part{{run, rows}} }
	perigee := []string{"perigee", "perigee-release"}
	acknowledgers := append([]string{"nats", "nats-split", "nats-async", "perigee-grpc", "rocketmq-proxy"}, perigee...)
	present := perigee[:1]
	sharers := append([]string{"nats", "nats-split"}, present...)
	// The workloads for many queues have keys, since without them whole batches rotate and most queues get none.
	return []Workload{
		{Name: "burst-128", Summary: "batched send, then consume the backlog; and the bytes that reach the disk", parts: []part{burst(small, report.Send128, report.Consume128, report.Written128)}},
		{Name: "burst-1k", Summary: "the same with 1 KiB", parts: []part{burst(large, report.Send1K, report.Consume1K, report.Written1K)}},
		{Name: "callers", Summary: "256 callers, each waiting for its own send", parts: one(callers, report.Callers)},
		{Name: "latency", Summary: "send to receive at 10,000 messages a second", parts: one(latency, report.Latency)},
		{Name: "keyed-128", Summary: "batched send with distinct keys to 64 queues", parts: []part{keyed(small, keyedQueues, report.Keyed128)}},
		{Name: "keyed-1k", Summary: "the same with 1 KiB", parts: []part{keyed(large, keyedQueues, report.Keyed1K)}},
		{Name: "handle-128", Summary: "consume and acknowledge (Perigee, NATS and the gRPC client)", only: acknowledgers, parts: one(handle(small, report.Handle128), report.Handle128)},
		{Name: "handle-1k", Summary: "the same with 1 KiB", only: acknowledgers, parts: one(handle(large, report.Handle1K), report.Handle1K)},
		{Name: "shared-128", Summary: "consume and acknowledge as a work queue (Perigee and NATS)", only: sharers, parts: []part{shared(small, report.Shared128)}},
		{Name: "shared-1k", Summary: "the same with 1 KiB", only: sharers, parts: []part{shared(large, report.Shared1K)}},
		{Name: "workers", Summary: "1,000 workers on one queue, in turn with 100 (Perigee)", only: present, parts: []part{workers(100, report.Workers100), workers(1000, report.Workers1000)}},
		{Name: "in-flight", Summary: "a million messages in flight, in turn with 100,000 (Perigee)", only: present, parts: []part{inFlight(100_000, report.InFlight100K), inFlight(1_000_000, report.InFlight1M)}},
		{Name: "request", Summary: "a request and its reply, beside one send to receive (Perigee)", only: present, parts: one(requests, report.OneWay, report.Request)},
		{Name: "quota", Summary: "a tenant that floods past its quota, and another beside it (Perigee)", only: present, parts: one(quota, report.Unflooded, report.BesideFlood, report.Flood)},
		{Name: "queues-10k", Summary: "10,000 active queues, in turn with 8 (Perigee)", only: perigee, parts: []part{keyed(large, queues, report.Queues8), keyed(large, 10_000, report.Queues10K)}},
		{Name: "sync", Summary: "batched send, acknowledged from disk", sync: true, parts: one(syncBurst, report.Sync)},
		{Name: "lone-sync", Summary: "the bytes that reach the disk for one synced send of 128 B (Perigee)", sync: true, only: perigee, parts: one(loneSync, report.WrittenSync)},
		{Name: "queues-2k", Summary: "2,000 active queues (Perigee and Kafka)", only: append([]string{"kafka"}, perigee...), parts: one(activeQueues, report.Queues2K)},
		{Name: "queues-50k", Summary: "50,000 active queues (Perigee)", Long: true, only: perigee, parts: []part{keyed(large, 50_000, report.Queues50K)}},
		{Name: "sustained", Summary: "10 bursts without a pause, beside the disk's own rate (Perigee)", Long: true, only: perigee, parts: one(sustained, report.Disk, report.Burst, report.Sustained)},
		{Name: "cold", Summary: "sends beside a reader of an evicted backlog (Perigee)", Long: true, only: perigee, parts: one(cold, report.Quiet, report.BesideCold, report.ColdRead)},
		{Name: "growth", Summary: "heap, restart and look-up with 2 and 20 bursts stored (Perigee, one replica)", Long: true, only: perigee, oneReplica: true, parts: one(growth, report.Small, report.Large)},
	}
}

// burst counts what is written until the backlog has been read, so that what a server writes late is in it.
func burst(size int, sendRow, consumeRow, writtenRow report.Row) part {
	return part{rows: []report.Row{sendRow, consumeRow, writtenRow}, run: func(ctx context.Context, r *run) error {
		job, err := r.job(ctx, size, queues, traffic.Bulk)
		if err != nil {
			return err
		}
		return r.countWritten(ctx, writtenRow, func() (traffic.Job, error) {
			job, err := r.send(ctx, sendRow, job, r.cluster.Send)
			if err != nil {
				return job, err
			}
			return job, r.read(ctx, consumeRow, job, r.cluster.Consume)
		})
	}}
}

func keyed(size, queues int, row report.Row) part {
	return part{rows: []report.Row{row}, run: func(ctx context.Context, r *run) error {
		job, err := r.job(ctx, size, queues, traffic.Bulk)
		if err != nil {
			return err
		}
		job.Keyed = true
		return r.sendAndCheck(ctx, row, job, r.cluster.Send)
	}}
}

// activeQueues sends an eighth of a burst first, so that no queue's first write is timed.
func activeQueues(ctx context.Context, r *run) error {
	count := manyQueues
	if r.number == 0 {
		count = keyedQueues // Kafka would spend a warm-up on making partitions and deleting them
	}
	began := time.Now()
	timed, err := r.job(ctx, large, count, traffic.Bulk)
	if err != nil {
		return err
	}
	made := time.Since(began)
	timed.Keyed = true
	all := timed
	all.Messages /= 8
	leadIn, err := r.cluster.Send(ctx, all)
	if err != nil {
		return err
	}
	if r.number > 0 {
		r.logf("made %d queues in %.1f s, and first sent to them for %.1f s", count, made.Seconds(), leadIn.Elapsed.Seconds())
	}
	timed.First = leadIn.Messages
	if timed, err = r.send(ctx, report.Queues2K, timed, r.cluster.Send); err != nil {
		return err
	}
	all.Messages = timed.First + timed.Messages
	return r.verify(ctx, all)
}

func syncBurst(ctx context.Context, r *run) error {
	job, err := r.job(ctx, large, queues, traffic.Bulk)
	if err != nil {
		return err
	}
	return r.sendAndCheck(ctx, report.Sync, job, r.cluster.Send)
}

func (r *run) sendAndCheck(ctx context.Context, row report.Row, job traffic.Job, send work) error {
	job, err := r.send(ctx, row, job, send)
	if err != nil {
		return err
	}
	return r.verify(ctx, job)
}

// handle's backlog is a million messages for each GiB of the volume, whatever their size. A reader has no time
// cap, since only a whole job can be checked.
func handle(size int, row report.Row) func(context.Context, *run) error {
	return func(ctx context.Context, r *run) error {
		job, err := r.job(ctx, size, queues, traffic.Bulk)
		if err != nil {
			return err
		}
		job.Messages, job.Cap = max(r.volume/large, 1), 0
		if _, err := r.cluster.Send(ctx, job); err != nil {
			return err
		}
		handler, ok := r.cluster.(traffic.Handler)
		if !ok {
			return errors.New("the system has no consumer that acknowledges")
		}
		return r.read(ctx, row, job, handler.Handle)
	}
}

func callers(ctx context.Context, r *run) error {
	job, err := r.job(ctx, small, queues, traffic.Prompt)
	if err != nil {
		return err
	}
	job.Cap = r.duration
	err = r.sendAndCheck(ctx, report.Callers, job, func(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
		return r.cluster.Call(ctx, job, callerCount)
	})
	sample := r.samples[report.Callers]
	sample.Capped = false // it is meant to end by time
	r.samples[report.Callers] = sample
	return err
}

// timedJob makes a topic, and a job that fills the run's duration at one message each interval. A fifth more
// come first and are not counted, since they wait for connections and subscriptions.
func (r *run) timedJob(ctx context.Context, size int, interval time.Duration) (job traffic.Job, leadIn int64, err error) {
	job, err = r.job(ctx, size, queues, traffic.Prompt)
	counted := max(int64(r.duration/interval), 1)
	job.Messages, job.Cap = counted+counted/5, 0
	return job, counted / 5, err
}

// paced is work that sends one message each interval.
type paced func(ctx context.Context, job traffic.Job, interval time.Duration) (traffic.Outcome, error)

// after leaves the lead-in out of the latencies.
func after(leadIn int64, interval time.Duration, do paced) work {
	return func(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
		outcome, err := do(ctx, job, interval)
		if err == nil {
			outcome.Latencies = outcome.Latencies[leadIn:]
		}
		return outcome, err
	}
}

func latency(ctx context.Context, r *run) error {
	return r.relay(ctx, report.Latency, interval, r.cluster.Relay)
}

// relay measures what is like traffic.Driver's Relay.
func (r *run) relay(ctx context.Context, row report.Row, interval time.Duration, relay paced) error {
	job, leadIn, err := r.timedJob(ctx, small-traffic.StampSize, interval)
	if err != nil {
		return err
	}
	outcome, err := r.observe(ctx, row, job, after(leadIn, interval, relay))
	if err != nil {
		return err
	}
	return errors.Join(job.Check(outcome), r.checkCount(ctx, job))
}
