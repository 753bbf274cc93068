package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/bench/host"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

// The workloads in this file are for Perigee alone.

const (
	// A restarted broker reads the tail of its log, so that much must follow a backlog for it to stay cold.
	coldPadding = 32 << 20
	// A backlog is cold if at most one in this many of its pages is cached.
	coldShare = 50
	lookUps   = 200
	restarts  = 3
)

func (r *run) perigee() *systems.PerigeeCluster { return r.cluster.(*systems.PerigeeCluster) }

// segmentFlag makes a segment one burst long, which is the default for the default volume.
func (r *run) segmentFlag() string { return fmt.Sprintf("--segment-size=%d", r.volume) }

func sustained(ctx context.Context, r *run) error {
	if err := r.settle(ctx); err != nil {
		return err
	}
	if r.Touch {
		if err := host.Touch(min(4*r.volume, maxTouched)); err != nil {
			return err
		}
	}
	took, err := host.TimeDisk(r.setup.Dir, traffic.Noise()[:1<<20], 4*r.volume)
	if err != nil {
		return err
	}
	r.samples[report.Disk] = report.Sample{Messages: 4 * r.volume / large, Size: large, Seconds: took.Seconds() * float64(r.setup.Replicas)}
	job, err := r.job(ctx, large, queues, traffic.Bulk)
	if err != nil {
		return err
	}
	if err := r.sendAndCheck(ctx, report.Burst, job, r.cluster.Send); err != nil {
		return err
	}

	if err := r.perigee().Renew(ctx, r.segmentFlag(), fmt.Sprintf("--retention-bytes=%d", 3*r.volume)); err != nil {
		return err
	}
	// The last burst has a topic of its own: retention leaves that whole, so it can be read back.
	head, err1 := r.job(ctx, large, queues, traffic.Bulk)
	tail, err2 := r.job(ctx, large, queues, traffic.Bulk)
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	head.Messages, head.Cap, tail.Cap = 9*head.Messages, 0, 0
	r.toWrite = 4 * r.volume * int64(r.setup.Replicas) // later segments take the memory of deleted ones
	_, err = r.observe(ctx, report.Sustained, head, func(ctx context.Context, _ traffic.Job) (traffic.Outcome, error) {
		start := time.Now()
		for _, job := range []traffic.Job{head, tail} {
			if _, err := r.cluster.Send(ctx, job); err != nil {
				return traffic.Outcome{}, err
			}
		}
		err := host.Sync(r.setup.Dir)
		return traffic.Outcome{Messages: head.Messages + tail.Messages, Elapsed: time.Since(start)}, err
	})
	if err != nil {
		return err
	}
	description, err := r.perigee().Admin.DescribeTopic(ctx, head.Topic.Name)
	if err == nil && !slices.ContainsFunc(description.Ranges, func(q admin.QueueRange) bool { return q.Start > 0 }) {
		err = errors.New("retention deleted nothing during the run")
	}
	return errors.Join(err, r.checkCount(ctx, head), r.readBack(ctx, tail))
}

func cold(ctx context.Context, r *run) (err error) {
	backlog, err1 := r.job(ctx, large, queues, traffic.Bulk)
	padding, err2 := r.job(ctx, large, queues, traffic.Bulk)
	quiet, leadIn, err3 := r.timedJob(ctx, small, interval)
	beside, _, err4 := r.timedJob(ctx, small, interval)
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		return err
	}
	backlog.Messages, backlog.Cap, padding.Messages, padding.Cap = 2*backlog.Messages, 0, coldPadding/large, 0
	for _, job := range []traffic.Job{backlog, padding} {
		if _, err := r.cluster.Send(ctx, job); err != nil {
			return err
		}
	}
	// The kernel does not evict what a running broker has mapped.
	var held []func() error
	defer func() {
		for _, release := range held {
			err = errors.Join(err, release())
		}
	}()
	_, err = r.perigee().Restart(ctx, func(dir string) error {
		if err := evict(dir); err != nil || !r.Touch {
			return err
		}
		// Left free, the evicted memory would be handed to the machine's host all through both timings.
		release, err := host.Hold(backlog.Messages * large)
		if err == nil {
			held = append(held, release)
		}
		return err
	})
	if err != nil {
		return err
	}
	err = r.sendAndCheck(ctx, report.Quiet, quiet, after(leadIn, interval, r.perigee().Trickle))
	if err != nil {
		return err
	}
	for _, dir := range r.perigee().DataDirs() {
		if err := checkCold(dir, backlog.Messages*large); err != nil {
			return err
		}
	}

	var read traffic.Outcome
	beside.Messages = int64(2 * time.Minute / interval) // the reader ends it long before
	err = r.sendAndCheck(ctx, report.BesideCold, beside, func(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
		var readErr error
		done := make(chan struct{})
		time.AfterFunc(time.Duration(leadIn)*interval, func() {
			defer close(done)
			read, readErr = r.cluster.Consume(ctx, backlog)
			readErr = errors.Join(readErr, r.perigee().StopTrickle(ctx))
		})
		outcome, err := r.perigee().Trickle(ctx, job, interval)
		<-done
		outcome.Latencies = outcome.Latencies[min(int(leadIn), len(outcome.Latencies)):]
		return outcome, errors.Join(err, readErr)
	})
	if err != nil {
		return err
	}
	r.samples[report.ColdRead] = report.Sample{Messages: read.Messages, Size: large, Seconds: read.Elapsed.Seconds()}
	return backlog.Check(read)
}

// segments returns the files of a broker's commit log, oldest first.
func segments(dir string) (paths []string, err error) {
	err = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && filepath.Base(filepath.Dir(path)) == "commitlog" && segmentName.MatchString(entry.Name()) {
			paths = append(paths, path)
		}
		return err
	})
	return paths, err
}

var segmentName = regexp.MustCompile(`^\d+$`)

func evict(dir string) error {
	paths, err := segments(dir)
	for _, path := range paths {
		err = errors.Join(err, host.Evict(path))
	}
	return err
}

// checkCold fails unless the first size bytes of a broker's log are out of the page cache.
func checkCold(dir string, size int64) error {
	paths, err := segments(dir)
	if err != nil {
		return err
	}
	cached, left := int64(0), size
	for _, path := range paths {
		info, err := os.Stat(path)
		if err != nil {
			return err
		}
		if n := min(left, info.Size()); n > 0 {
			more, err := host.Cached(path, n)
			if err != nil {
				return err
			}
			cached, left = cached+more, left-n
		}
	}
	switch {
	case left > 0:
		return fmt.Errorf("the commit log in %s is shorter than the backlog", dir)
	case cached > size/coldShare:
		return fmt.Errorf("the backlog is not cold: mincore finds %d of its %d bytes cached", cached, size)
	}
	return nil
}

func growth(ctx context.Context, r *run) error {
	if err := r.perigee().Renew(ctx, r.segmentFlag()); err != nil {
		return err
	}
	all, err := r.job(ctx, large, queues, traffic.Bulk)
	if err != nil {
		return err
	}
	burst := all.Messages
	all.Messages, all.Keyed, all.Cap = 0, true, 0
	for _, step := range []struct {
		row    report.Row
		bursts int64
	}{{report.Small, 2}, {report.Large, 20}} {
		more := all
		more.First, more.Messages = all.Messages, step.bursts*burst-all.Messages
		if _, err := r.cluster.Send(ctx, more); err != nil {
			return err
		}
		all.Messages += more.Messages
		if err := r.restartAndLookUp(ctx, step.row, all); err != nil {
			return err
		}
	}
	return r.readBack(ctx, all)
}

// restartAndLookUp takes the heap after a restart, so that it is the store's and not that of batches in flight.
func (r *run) restartAndLookUp(ctx context.Context, row report.Row, job traffic.Job) error {
	var times []time.Duration
	for range restarts {
		if err := r.settle(ctx); err != nil {
			return err
		}
		took, err := r.perigee().Restart(ctx, func(string) error { return nil })
		if err != nil {
			return err
		}
		times = append(times, took)
	}
	if _, err := r.observe(ctx, row, job, r.lookUp); err != nil {
		return err
	}
	sample := r.samples[row]
	sample.RestartSeconds, _ = percentiles(times)
	r.samples[row] = sample
	return nil
}

func (r *run) lookUp(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	outcome := traffic.Outcome{Messages: lookUps}
	for range lookUps {
		i := rand.Int64N(job.Messages)
		key := string(traffic.AppendKey(nil, i))
		start := time.Now()
		found, err := r.perigee().Admin.Find(ctx, admin.Query{Topic: job.Topic.Name, Key: key})
		took := time.Since(start)
		if err != nil {
			return outcome, err
		}
		if len(found.Messages) != 1 || !bytes.Equal(found.Messages[0].Body, traffic.Body(i, job.Size)) {
			return outcome, fmt.Errorf("key %s finds %d messages, and not just its own", key, len(found.Messages))
		}
		outcome.Elapsed, outcome.Latencies = outcome.Elapsed+took, append(outcome.Latencies, took)
	}
	return outcome, nil
}
