package bench

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

const (
	memoryInterval = 50 * time.Millisecond
	// Servers are settled once they use less than a quarter of a core for settleInterval.
	settleInterval = 100 * time.Millisecond
	settleLimit    = 5 * time.Second
	// countPatience is how long a count that is too low may stand still.
	countPatience = 3 * time.Second
)

// run is one run of a workload.
type run struct {
	*session
	// number counts from 1, and is 0 for a warm-up.
	number            int
	volume            int64
	timeCap, duration time.Duration
	samples           map[report.Row]report.Sample
}

// work is a method of traffic.Driver, or the like.
type work func(context.Context, traffic.Job) (traffic.Outcome, error)

// job makes a new topic, and a burst for it.
func (r *run) job(ctx context.Context, size, queues int, style traffic.Style) (traffic.Job, error) {
	r.topics++
	topic := traffic.Topic{Name: fmt.Sprintf("bench%d", r.topics), Queues: queues, Style: style}
	return traffic.Job{Topic: topic, Messages: max(r.volume/int64(size), 1), Size: size, Cap: r.timeCap}, r.cluster.Create(ctx, topic)
}

// send measures a sender, and returns the part of the job that was acknowledged.
func (r *run) send(ctx context.Context, row report.Row, job traffic.Job, send work) (traffic.Job, error) {
	outcome, err := r.observe(ctx, row, job, send)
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
	return job.Check(outcome.Tally)
}

// readBack is read without the measuring.
func (r *run) readBack(ctx context.Context, job traffic.Job) error {
	outcome, err := r.cluster.Consume(ctx, job)
	if err != nil {
		return err
	}
	return errors.Join(job.Check(outcome.Tally), r.checkCount(ctx, job))
}

// checkCount finds what a reader would stop short of, or wait for in vain. It waits while the count grows,
// since RocketMQ acknowledges a message before its queue has it.
func (r *run) checkCount(ctx context.Context, job traffic.Job) error {
	for highest, grew := int64(0), time.Now(); ; time.Sleep(settleInterval) {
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
	if err := r.settle(ctx); err != nil {
		return traffic.Outcome{}, err
	}
	servers, client := r.cluster.Pids()
	stopProfiles, err := r.profile(row)
	if err != nil {
		return traffic.Outcome{}, err
	}
	peaks := r.watchMemory(ctx, servers)
	serversBefore, err1 := host.CPU(servers...)
	clientBefore, err2 := host.CPU(client)
	outcome, err := do(ctx, job)
	serversAfter, err3 := host.CPU(servers...)
	clientAfter, err4 := host.CPU(client)

	sample := peaks()
	sample.Messages, sample.Size, sample.Seconds = outcome.Messages, job.Size, outcome.Elapsed.Seconds()
	sample.Capped = job.Cap > 0 && outcome.Messages < job.Messages
	sample.ServerCPUSeconds, sample.ClientCPUSeconds = (serversAfter - serversBefore).Seconds(), (clientAfter - clientBefore).Seconds()
	sample.P50Seconds, sample.P99Seconds = percentiles(outcome.Latencies)
	r.samples[row] = sample
	return outcome, errors.Join(err, err1, err2, err3, err4, stopProfiles(ctx))
}

// settle keeps what came before from being paid for by what comes next: writeback, a follower that is catching
// up, an index that is being built, the client's garbage.
func (r *run) settle(ctx context.Context) error {
	runtime.GC()
	servers, _ := r.cluster.Pids()
	for deadline := time.Now().Add(settleLimit); ; {
		before, err1 := host.CPU(servers...)
		err2 := host.Sync(r.setup.Dir)
		time.Sleep(settleInterval)
		after, err3 := host.CPU(servers...)
		if err := errors.Join(err1, err2, err3, ctx.Err()); err != nil || after-before < settleInterval/4 || time.Now().After(deadline) || r.number == 0 {
			return err
		}
	}
}

// watchMemory samples the servers until peaks is called.
func (r *run) watchMemory(ctx context.Context, servers []int) (peaks func() report.Sample) {
	var sample report.Sample
	look := func() {
		for _, pid := range servers {
			sample.AnonymousBytes = max(sample.AnonymousBytes, host.AnonymousBytes(pid))
		}
		if perigee, ok := r.cluster.(*systems.PerigeeCluster); ok {
			sample.HeapBytes = max(sample.HeapBytes, perigee.Heap(ctx))
		}
	}
	stop := make(chan struct{})
	go func() {
		for {
			select {
			case <-time.After(memoryInterval):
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
