// Package bench measures Perigee beside other message queues. docs/performance.md has the method.
//
// A workload is written once, against systems.Cluster. Package traffic makes and checks its messages, and
// package report holds the figures against the targets.
package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
)

// Config selects what to measure. No field has a default.
type Config struct {
	Systems   []systems.System
	Workloads []Workload
	Replicas  []int
	Runs      int
	// Volume is the bytes of bodies in a burst. Every workload's size follows from it.
	Volume int64
	// Backed is what the caller has given to host.KeepBacked. It is only recorded.
	Backed int64
	// Cap is when a sender stops short of a burst.
	Cap time.Duration
	// Duration is the length of the workloads that go by time.
	Duration time.Duration
	// WarmUp is how long a JVM runs each workload unrecorded. With zero, no system is warmed.
	WarmUp time.Duration
	// Cache keeps what was installed. Dir is on the disk to be measured, and is left as it was found.
	Cache, Dir string
	// Profiles, if set, is the directory for CPU profiles of Perigee's client and brokers.
	Profiles string
	Progress io.Writer
}

// Run measures one cluster at a time. What fails is recorded in its series, and the rest goes on. If ctx
// ends, it returns what it has.
func Run(ctx context.Context, config Config) *report.Invocation {
	in := &report.Invocation{Started: time.Now(), Machine: host.Describe(), Volume: config.Volume, Backed: config.Backed, CapSeconds: config.Cap.Seconds()}
	// Everything is installed first, so that no build falls between two measurements.
	starts := make(map[string]systems.Start)
	for _, system := range config.Systems {
		in.Systems = append(in.Systems, report.System{Name: system.Name, Version: system.Version, Notes: system.Notes})
		fmt.Fprintf(config.Progress, "installing %s %s\n", system.Name, system.Version)
		start, err := system.Install(ctx, config.Cache)
		if err != nil {
			fmt.Fprintf(config.Progress, "cannot install %s: %v\n", system.Name, err)
			start = func(context.Context, systems.Setup) (systems.Cluster, error) {
				return nil, fmt.Errorf("installing: %w", err)
			}
		}
		starts[system.Name] = start
	}
	for _, replicas := range config.Replicas {
		for _, sync := range []bool{false, true} {
			for _, system := range config.Systems {
				s := session{Config: config, system: system, start: starts[system.Name], in: in, setup: systems.Setup{Replicas: replicas, Sync: sync}}
				s.run(ctx)
			}
		}
	}
	in.Seconds = time.Since(in.Started).Seconds()
	return in
}

// session is the workloads that share a cluster.
type session struct {
	Config
	system  systems.System
	start   systems.Start
	setup   systems.Setup
	in      *report.Invocation
	cluster systems.Cluster // nil before the first workload, and after one that failed
	topics  int
}

func (s *session) run(ctx context.Context) {
	defer s.stop()
	var cannotStart error
	for _, w := range s.Workloads {
		if !w.suits(s.system.Name, s.setup) {
			continue
		}
		if s.cluster == nil && cannotStart == nil {
			cannotStart = s.open(ctx)
		}
		err := cannotStart
		if err == nil {
			err = s.measure(ctx, w)
		}
		if ctx.Err() != nil || errors.Is(err, systems.ErrNoSuchMode) {
			return
		}
		if err != nil {
			s.logf("%s FAILED: %.600q", w.Name, err)
			for _, row := range w.rows {
				series := s.series(row)
				series.Runs, series.Error = nil, err.Error()
			}
			s.keepLogs()
			s.stop()
		}
	}
}

func (s *session) open(ctx context.Context) (err error) {
	if s.setup.Dir, err = os.MkdirTemp(s.Dir, s.system.Name+"-data"); err != nil {
		return err
	}
	began := time.Now()
	cluster, err := s.start(ctx, s.setup)
	if err != nil {
		return fmt.Errorf("starting: %w", err)
	}
	s.cluster = cluster
	s.logf("started in %.1f s", time.Since(began).Seconds())
	if !s.system.JIT || s.WarmUp == 0 {
		return nil
	}
	// A burst is too few requests to get the code around each request compiled.
	return s.warmUp(ctx, callers, 3*s.WarmUp)
}

func (s *session) stop() {
	if s.cluster != nil {
		s.cluster.Close()
	}
	if err := os.RemoveAll(s.setup.Dir); err != nil {
		s.logf("%v", err)
	}
	s.cluster, s.setup.Dir = nil, ""
}

// keepLogs moves the servers' logs out of the way of stop.
func (s *session) keepLogs() {
	logs, _ := filepath.Glob(filepath.Join(s.setup.Dir, "*.log"))
	if s.setup.Dir == "" || len(logs) == 0 {
		return
	}
	dir := s.setup.Dir + "-logs"
	err := os.Mkdir(dir, 0o755)
	for _, log := range logs {
		err = errors.Join(err, os.Rename(log, filepath.Join(dir, filepath.Base(log))))
	}
	if err == nil {
		s.logf("the servers' logs are in %s", dir)
	}
}

func (s *session) measure(ctx context.Context, w Workload) error {
	if s.WarmUp > 0 && !slices.Equal(w.only, perigeeAlone) {
		if err := s.warmUp(ctx, w.run, s.WarmUp); err != nil {
			return err
		}
	}
	for i := range s.Runs {
		began := time.Now()
		r := &run{volume: s.Volume, timeCap: s.Cap, duration: s.Duration, number: i + 1}
		if err := s.once(ctx, w.run, r); err != nil {
			return err
		}
		summary := ""
		for _, row := range w.rows {
			sample := r.samples[row]
			series := s.series(row)
			series.Runs = append(series.Runs, sample)
			summary += fmt.Sprintf("; %s %s", row, sample.Headline(row))
		}
		s.logf("%s, run %d took %.1f s%s", w.Name, i+1, time.Since(began).Seconds(), summary)
	}
	return nil
}

// warmUp repeats unrecorded runs on a JVM for about as long as length. A compiled system gets one short run.
func (s *session) warmUp(ctx context.Context, work func(context.Context, *run) error, length time.Duration) error {
	for end := time.Now().Add(length); ; {
		r := &run{volume: s.Volume, timeCap: length, duration: length}
		if !s.system.JIT {
			r = &run{volume: s.Volume / 16, timeCap: length / 16, duration: length / 16}
		}
		if err := s.once(ctx, work, r); err != nil {
			return fmt.Errorf("warming up: %w", err)
		}
		if !s.system.JIT || time.Now().After(end) {
			return nil
		}
	}
}

// once does a run, and leaves the cluster empty.
func (s *session) once(ctx context.Context, work func(context.Context, *run) error, r *run) error {
	r.session, r.samples = s, make(map[report.Row]report.Sample)
	if err := work(ctx, r); err != nil {
		return err
	}
	return s.cluster.Clear(ctx)
}

func (s *session) series(row report.Row) *report.Series {
	return s.in.At(report.Key{Row: row, Replicas: s.setup.Replicas, System: s.system.Name})
}

func (s *session) logf(format string, args ...any) {
	fmt.Fprintf(s.Progress, "%4.0fs %s ×%d: %s\n", time.Since(s.in.Started).Seconds(), s.system.Name, s.setup.Replicas, fmt.Sprintf(format, args...))
}
