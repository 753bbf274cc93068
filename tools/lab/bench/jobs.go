package bench

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

// The workloads in this file use a cluster as a job queue, or as several teams do.

const (
	// A worker is there for jobsEach messages, and takes jobTime for one.
	jobsEach, jobTime = 40, 50 * time.Millisecond
	// requestInterval is between requests: 1,000 a second.
	requestInterval = time.Millisecond
)

// workQueue makes a topic for shared consumption, and a job of some messages for it.
func (r *run) workQueue(ctx context.Context, size, queues int, messages int64) (traffic.Job, error) {
	job := traffic.Job{Topic: r.nextTopic(queues, traffic.Bulk), Messages: messages, Size: size}
	job.Topic.WorkQueue = true
	return job, r.cluster.Create(ctx, job.Topic)
}

// shared has the backlog of handle, so that the two can be compared.
func shared(size int, row report.Row) part {
	return part{rows: []report.Row{row}, run: func(ctx context.Context, r *run) error {
		sharer, ok := r.cluster.(systems.Sharer)
		if !ok {
			return errors.New("the system has no work queue")
		}
		job, err := r.workQueue(ctx, size, queues, max(r.volume/large, 1))
		if err != nil {
			return err
		}
		return r.fillAndFinish(ctx, row, job, sharer, sharer.Share)
	}}
}

func inFlight(messages int64, row report.Row) part {
	return part{rows: []report.Row{row}, run: func(ctx context.Context, r *run) error {
		job, err := r.workQueue(ctx, small, 1, messages)
		if err != nil {
			return err
		}
		return r.fillAndFinish(ctx, row, job, r.perigee(), r.perigee().Hold)
	}}
}

func (r *run) fillAndFinish(ctx context.Context, row report.Row, job traffic.Job, sharer systems.Sharer, consume work) error {
	if _, err := r.cluster.Send(ctx, job); err != nil {
		return err
	}
	if err := r.read(ctx, row, job, consume); err != nil {
		return err
	}
	return checkFinished(ctx, sharer, job.Topic)
}

// checkFinished requires that the servers have heard every acknowledgement. It waits while they count down, since
// NATS deletes a message after it has taken its acknowledgement.
func checkFinished(ctx context.Context, sharer systems.Sharer, topic traffic.Topic) error {
	for last, fell := int64(0), time.Now(); ; time.Sleep(countInterval) {
		left, err := sharer.Unfinished(ctx, topic)
		if err != nil || left == 0 {
			return err
		}
		if left != last {
			last, fell = left, time.Now()
		}
		if time.Since(fell) > countPatience {
			return fmt.Errorf("every message was consumed, and the servers count %d as unfinished", left)
		}
	}
}

func workers(count int, row report.Row) part {
	return part{rows: []report.Row{row}, run: func(ctx context.Context, r *run) error {
		job, err := r.workQueue(ctx, small, 1, int64(count)*jobsEach)
		if err != nil {
			return err
		}
		outcome, err := r.observe(ctx, row, job, func(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
			return r.perigee().Work(ctx, job, count, jobTime)
		})
		if err != nil {
			return err
		}
		return errors.Join(job.Check(outcome), r.checkCount(ctx, job), checkFinished(ctx, r.perigee(), job.Topic))
	}}
}

func requests(ctx context.Context, r *run) error {
	if err := r.relay(ctx, report.OneWay, requestInterval, r.cluster.Relay); err != nil {
		return err
	}
	job, leadIn, err := r.timedJob(ctx, small, requestInterval)
	if err != nil {
		return err
	}
	if _, err = r.observe(ctx, report.Request, job, after(leadIn, requestInterval, r.perigee().Ask)); err != nil {
		return err
	}
	return r.checkCount(ctx, job)
}

// quota's flood fills its producer's buffer at once, and goes on until the other tenant has finished.
func quota(ctx context.Context, r *run) error {
	if err := r.relay(ctx, report.Unflooded, interval, r.cluster.Relay); err != nil {
		return err
	}
	flood, err := r.job(ctx, large, queues, traffic.Bulk)
	if err != nil {
		return err
	}
	flood.Cap = r.duration + r.duration/5
	flood.Messages = int64(10 * report.TenantQuota * flood.Cap.Seconds() / large)
	limit := admin.QuotaChange{SendRate: new(int64(report.TenantQuota))}
	if _, err := r.perigee().Admin.SetQuota(ctx, admin.QuotaTarget{Topic: flood.Topic.Name}, limit); err != nil {
		return err
	}
	var sent traffic.Outcome
	err = r.relay(ctx, report.BesideFlood, interval, func(ctx context.Context, job traffic.Job, interval time.Duration) (traffic.Outcome, error) {
		flooded := make(chan error)
		go func() {
			var err error
			sent, err = r.perigee().SendApart(ctx, flood)
			flooded <- err
		}()
		outcome, err := r.cluster.Relay(ctx, job, interval)
		return outcome, errors.Join(err, <-flooded)
	})
	if err != nil {
		return err
	}
	flood.Messages = sent.Messages
	r.samples[report.Flood] = report.Sample{Messages: sent.Messages, Size: large, Seconds: sent.Elapsed.Seconds()}
	return r.verify(ctx, flood)
}
