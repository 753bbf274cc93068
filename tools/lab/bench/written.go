package bench

import (
	"context"
	"errors"
	"fmt"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

// loneSends is enough that what is written once, or by the clock, adds little to each.
const loneSends = 1000

// countWritten calls do, which returns the job that it has stored, and keeps as row's sample what each replica
// had the disk write meanwhile. Without a block device to ask, the row has no sample.
func (r *run) countWritten(ctx context.Context, row report.Row, do func() (traffic.Job, error)) error {
	servers, _ := r.cluster.Pids()
	count := func() (device, dirtied int64, err error) {
		if err := r.settle(ctx); err != nil {
			return 0, 0, err
		}
		device, err = host.DeviceWritten(r.Dir)
		return device, host.Dirtied(servers...), err
	}
	deviceBefore, dirtiedBefore, err := count()
	if errors.Is(err, host.ErrNoDevice) {
		_, err = do()
		return err
	}
	if err != nil {
		return err
	}
	job, err := do()
	if err != nil {
		return err
	}
	device, dirtied, err := count()
	replicas := int64(r.setup.Replicas)
	r.samples[row] = report.Sample{
		Messages: job.Messages, Size: job.Size,
		DeviceBytes: (device - deviceBefore) / replicas, DirtiedBytes: (dirtied - dirtiedBefore) / replicas,
	}
	return err
}

// loneSync sends one message at a time, so that each has a flush of its own.
func loneSync(ctx context.Context, r *run) error {
	job, err := r.job(ctx, small, queues, traffic.Prompt)
	if err != nil {
		return err
	}
	job.Messages, job.Cap = min(job.Messages, loneSends), r.duration
	err = r.countWritten(ctx, report.WrittenSync, func() (traffic.Job, error) {
		outcome, err := r.cluster.Call(ctx, job, 1)
		if job.Messages = outcome.Messages; err == nil && job.Messages == 0 {
			err = fmt.Errorf("nothing was sent in %v", job.Cap)
		}
		return job, err
	})
	if err != nil {
		return err
	}
	return r.verify(ctx, job)
}
