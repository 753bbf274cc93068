package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

const (
	memoryInterval = 100 * time.Millisecond
	countInterval  = 20 * time.Millisecond
	// countPatience is how long a count that is too low may stand still.
	countPatience = 3 * time.Second
	maxTouched    = 5 << 30
)

// run is one run of a workload.
type run struct {
	*session
	// number counts from 1, and is 0 for a warm-up.
	number int
	// last says that the cluster has no more to do.
	last              bool
	volume            int64
	timeCap, duration time.Duration
	// toWrite is about how much the replicas will store in the next timing.
	toWrite int64
	samples map[report.Row]report.Sample
}

// work is a method of traffic.Driver, or the like.
type work func(context.Context, traffic.Job) (traffic.Outcome, error)

func (r *run) nextTopic(queues int, style traffic.Style) traffic.Topic {
	r.topics++
	return traffic.Topic{Name: fmt.Sprintf("bench%d", r.topics), Queues: queues, Style: style}
}

// job makes a new topic, and a burst for it.
func (r *run) job(ctx context.Context, size, queues int, style traffic.Style) (traffic.Job, error) {
	topic := r.nextTopic(queues, style)
	return traffic.Job{Topic: topic, Messages: max(r.volume/int64(size), 1), Size: size, Cap: r.timeCap}, r.cluster.Create(ctx, topic)
}

// send measures a sender, and returns the part of the job that was acknowledged.
func (r *run) send(ctx context.Context, row report.Row, job traffic.Job, send work) (traffic.Job, error) {
	r.toWrite = job.Messages * int64(job.Size) * int64(r.setup.Replicas)
	if job.Topic.Style != traffic.Bulk {
		r.toWrite = min(r.toWrite, maxTouched/8)
	}
	outcome, err := r.observe(ctx, row, job, send)
	r.toWrite = 0
	job.Messages = outcome.Messages
	return job, err
}

// read measures a reader, and checks that the topic holds the job's messages and no others.
func (r *run) read(ctx context.Context, row report.Row, job traffic.Job, read work) error {
	if err := r.checkCount(ctx, job); err != nil {
		return err
	}
	outcome, err := r.observe(ctx, row, job, read)
	if err != nil {
		return err
	}
	return job.Check(outcome)
}

// readBack is read without the measuring.
func (r *run) readBack(ctx context.Context, job traffic.Job) error {
	outcome, err := r.cluster.Consume(ctx, job)
	if err != nil {
		return err
	}
	if job.Topic.Style == traffic.Prompt {
		outcome.Disordered = 0 // its callers sent at the same time
	}
	return errors.Join(job.Check(outcome), r.checkCount(ctx, job))
}

// verify is readBack up to the first recorded run, and checkCount in those that repeat it.
func (r *run) verify(ctx context.Context, job traffic.Job) error {
	if r.number > 1 {
		return r.checkCount(ctx, job)
	}
	return r.readBack(ctx, job)
}

// checkCount finds what a reader would stop short of, or wait for in vain. It waits while the count grows,
// since RocketMQ acknowledges a message before its queue has it.
func (r *run) checkCount(ctx context.Context, job traffic.Job) error {
	for highest, grew := int64(0), time.Now(); ; time.Sleep(countInterval) {
		stored, err := r.cluster.Stored(ctx, job.Topic)
		if err != nil || stored == job.Messages {
			return err
		}
		if stored > highest {
			highest, grew = stored, time.Now()
		}
		if stored > job.Messages || time.Since(grew) > countPatience {
			return fmt.Errorf("%d messages were acknowledged, and %d are stored", job.Messages, stored)
		}
	}
}

// observe does work on a settled cluster, and keeps its sample as row's.
func (r *run) observe(ctx context.Context, row report.Row, job traffic.Job, do work) (traffic.Outcome, error) {
	if err := errors.Join(r.collectGarbage(ctx), r.settle(ctx)); err != nil {
		return traffic.Outcome{}, err
	}
	if r.Touch && r.number > 0 {
		if err := host.Touch(min(r.toWrite+r.toWrite/2, maxTouched)); err != nil {
			return traffic.Outcome{}, err
		}
	}
	servers, client := r.cluster.Pids()
	stopProfiles, err := r.profile(ctx, row)
	if err != nil {
		return traffic.Outcome{}, err
	}
	// Looking takes a core for long enough to show in a 99th percentile.
	peaks := r.watchMemory(ctx, servers, job.Topic.Style == traffic.Bulk)
	before, err1 := r.usage(servers, client)
	outcome, err := do(ctx, job)
	after, err2 := r.usage(servers, client)

	sample := peaks()
	sample.Messages, sample.Size, sample.Seconds = outcome.Messages, job.Size, outcome.Elapsed.Seconds()
	sample.Capped = job.Cap > 0 && outcome.Messages < job.Messages
	sample.ServerCPUSeconds, sample.ClientCPUSeconds = (after.servers - before.servers).Seconds(), (after.client - before.client).Seconds()
	sample.CompilerCPUSeconds, sample.WaitingCPUSeconds = (after.compilers - before.compilers).Seconds(), (after.waiting - before.waiting).Seconds()
	sample.P50Seconds, sample.P99Seconds = percentiles(outcome.Latencies)
	sample.LateSeconds = outcome.Late.Seconds()
	r.samples[row] = sample
	return outcome, errors.Join(err, err1, err2, stopProfiles(ctx))
}

// usage is CPU time so far. The compilers' is a part of the servers' and the client's.
type usage struct{ servers, client, compilers, waiting time.Duration }

func (r *run) usage(servers []int, client int) (u usage, err error) {
	if r.system.JIT {
		u.compilers = host.CompilerCPU(r.ownPids()...)
	}
	u.waiting, _ = host.CPU(r.waiting(r.session)...) // one that has died fails in its own turn
	var err1, err2 error
	u.servers, err1 = host.CPU(servers...)
	u.client, err2 = host.CPU(client)
	return u, errors.Join(err1, err2)
}

// settle is the session's, but a warm-up does not wait: what it deletes soon enough is never written.
func (r *run) settle(ctx context.Context) error {
	if r.number == 0 {
		return ctx.Err()
	}
	return r.session.settle(ctx)
}

// watchMemory looks at the servers when peaks is called, and with meanwhile also until then.
func (r *run) watchMemory(ctx context.Context, servers []int, meanwhile bool) (peaks func() report.Sample) {
	var sample report.Sample
	look := func() {
		for _, pid := range servers {
			sample.AnonymousBytes = max(sample.AnonymousBytes, host.AnonymousBytes(pid))
		}
		if perigee, ok := r.cluster.(*systems.PerigeeCluster); ok {
			sample.HeapBytes = max(sample.HeapBytes, perigee.Heap(ctx))
		}
	}
	var ticks <-chan time.Time
	if meanwhile {
		ticks = time.Tick(memoryInterval)
	}
	stop := make(chan struct{})
	go func() {
		for {
			select {
			case <-ticks:
				look()
			case stop <- struct{}{}:
				return
			}
		}
	}()
	return func() report.Sample {
		<-stop
		look()
		return sample
	}
}

// percentiles returns p50 and p99 in seconds, by nearest rank.
func percentiles(times []time.Duration) (p50, p99 float64) {
	if len(times) == 0 {
		return 0, 0
	}
	sorted := slices.Sorted(slices.Values(times))
	at := func(percent int) float64 { return sorted[(len(sorted)*percent+99)/100-1].Seconds() }
	return at(50), at(99)
}
