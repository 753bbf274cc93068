package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
)

const (
	// A system is idle once it uses less than a quarter of a core for settleInterval.
	settleInterval = 30 * time.Millisecond
	settleLimit    = 5 * time.Second
	// JVMs are warm once their compilers take less than warmShare of their CPU time in a round.
	warmShare = 0.05
	warmRound = 2 * time.Second
	// compiledWarmUp is the longest that a system without a JVM sends unrecorded.
	compiledWarmUp = 300 * time.Millisecond
)

// session is one system's part in a stage. Between its turns its cluster is empty, idle, and paused if it can be.
type session struct {
	*stage
	system systems.System
	start  systems.Start
	setup  systems.Setup
	// left names the workloads that it has neither finished nor failed.
	left []string

	cluster     systems.Cluster // nil after a failure, until the next turn
	cannotStart error
	// opened says that the cluster has had the warm-up that comes before all others.
	opened bool
	topics int
}

// prepare gives the session a cluster that acknowledges from disk, or one that does not.
func (s *session) prepare(ctx context.Context, sync bool) {
	if switcher, ok := s.cluster.(systems.Switcher); ok {
		switcher.SetSync(sync)
	} else if sync != s.setup.Sync {
		s.stop()
	}
	s.setup.Sync = sync
	s.open(ctx)
}

// open starts a cluster, unless there is one or none can be had.
func (s *session) open(ctx context.Context) {
	if s.cluster != nil || s.cannotStart != nil {
		return
	}
	if s.setup.Dir, s.cannotStart = os.MkdirTemp(s.Dir, s.system.Name+"-data"); s.cannotStart != nil {
		return
	}
	began := time.Now()
	cluster, err := s.start(ctx, s.setup)
	switch {
	case errors.Is(err, systems.ErrNoSuchMode):
		s.left = nil
	case err != nil:
		s.cannotStart = fmt.Errorf("starting: %w", err)
	default:
		s.cluster, s.opened = cluster, false
		s.logf("started in %.1f s", time.Since(began).Seconds())
	}
}

func (s *session) pause() {
	if p, ok := s.cluster.(systems.Pauser); ok {
		p.Pause()
	}
}

// takeTurn calls do with a running cluster, which do must leave clear or stop. The system then pays for what it has
// left the machine to do.
func (s *session) takeTurn(ctx context.Context, do func() error) error {
	if s.open(ctx); s.cannotStart != nil {
		return s.cannotStart
	}
	if p, ok := s.cluster.(systems.Pauser); ok {
		p.Resume()
	}
	if err := do(); err != nil {
		return err
	}
	if s.cluster == nil {
		return host.Sync(s.Dir)
	}
	defer s.pause()
	return s.settle(ctx)
}

// settle keeps what came before from being paid for by what comes next: writeback, deletions, a follower that
// is catching up, an index that is being built, a compiler at work.
func (s *session) settle(ctx context.Context) error {
	pids := s.ownPids()
	for deadline := time.Now().Add(settleLimit); ; {
		err1 := host.Sync(s.Dir)
		before, err2 := host.CPU(pids...)
		time.Sleep(settleInterval)
		after, err3 := host.CPU(pids...)
		if err := errors.Join(err1, err2, err3, ctx.Err()); err != nil || after-before < settleInterval/4 || time.Now().After(deadline) {
			return errors.Join(err, host.Sync(s.Dir))
		}
	}
}

// collectGarbage does so in the Go clients.
func (s *session) collectGarbage(ctx context.Context) error {
	runtime.GC()
	if perigee, ok := s.cluster.(*systems.PerigeeCluster); ok {
		return perigee.CollectGarbage(ctx)
	}
	return nil
}

// ownPids are the servers, and the client unless that is this process.
func (s *session) ownPids() []int {
	servers, client := s.cluster.Pids()
	if client == os.Getpid() {
		return servers
	}
	return append(servers, client)
}

func (s *session) finish(w Workload) {
	s.left = slices.DeleteFunc(s.left, func(name string) bool { return name == w.Name })
}

// fail takes the workload's figures away, and ends the cluster.
func (s *session) fail(w Workload, err error) {
	s.logf("%s FAILED: %.600q", w.Name, err)
	for _, p := range w.parts {
		for _, row := range p.rows {
			series := s.series(row)
			series.Runs, series.Error = nil, err.Error()
		}
	}
	s.save()
	s.finish(w)
	s.keepLogs()
	s.stop()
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

// record does a run that counts. After the last it ends the cluster, which is quicker than clearing it.
func (s *session) record(ctx context.Context, p part, number int, last bool) error {
	began := time.Now()
	r := &run{volume: s.Volume, timeCap: s.Cap, duration: s.Duration, number: number, last: last}
	if err := s.once(ctx, p.run, r); err != nil {
		return err
	}
	summary := ""
	for _, row := range p.rows {
		if sample, ok := r.samples[row]; ok {
			series := s.series(row)
			series.Runs = append(series.Runs, sample)
			summary += fmt.Sprintf("; %s %s", row, sample.Headline(row))
		}
	}
	s.logf("run %d took %.1f s%s", number, time.Since(began).Seconds(), summary)
	s.save()
	return nil
}

// warmUp does unrecorded runs. A compiled system gets one short one.
func (s *session) warmUp(ctx context.Context, p part) (err error) {
	if !s.system.JIT {
		err = s.once(ctx, p.run, &run{volume: s.Volume / 16, timeCap: compiledWarmUp, duration: s.Duration / 16})
	} else {
		// A burst is too few requests to get the code around each request compiled.
		if !s.opened {
			s.opened, err = true, s.warmJVMs(ctx, "calls", callers, 3*s.WarmUp)
		}
		if err == nil {
			err = s.warmJVMs(ctx, string(p.rows[0]), p.run, s.WarmUp)
		}
	}
	if err != nil {
		return fmt.Errorf("warming up: %w", err)
	}
	return nil
}

// warmJVMs repeats work until the compilers have little left to do, or for about as long as limit.
func (s *session) warmJVMs(ctx context.Context, what string, work func(context.Context, *run) error, limit time.Duration) error {
	round := min(warmRound, limit)
	for began := time.Now(); ; {
		var share float64
		// The share is taken before the cluster is cleared, which may replace its processes.
		err := s.once(ctx, func(ctx context.Context, r *run) error {
			pids := s.ownPids()
			compiled := host.CompilerCPU(pids...)
			before, err1 := host.CPU(pids...)
			err2 := work(ctx, r)
			after, err3 := host.CPU(pids...)
			share = float64(host.CompilerCPU(pids...)-compiled) / float64(after-before)
			return errors.Join(err1, err2, err3)
		}, &run{volume: s.Volume, timeCap: round, duration: round})
		if err != nil {
			return err
		}
		if share < warmShare || time.Since(began) > limit {
			s.logf("warmed with %s for %.1f s; at the end compiling was %.0f%% of its CPU time", what, time.Since(began).Seconds(), 100*share)
			return nil
		}
	}
}

// once does a run, and leaves the cluster empty or stopped.
func (s *session) once(ctx context.Context, work func(context.Context, *run) error, r *run) error {
	r.session, r.samples = s, make(map[report.Row]report.Sample)
	if err := work(ctx, r); err != nil {
		return err
	}
	// Clearing fresh servers is ending them, and also finds one that has crashed.
	if r.last && !s.system.Fresh {
		s.stop()
		return nil
	}
	return s.cluster.Clear(ctx)
}

func (s *session) series(row report.Row) *report.Series {
	return s.in.At(report.Key{Row: row, Replicas: s.setup.Replicas, System: s.system.Name})
}

func (s *session) logf(format string, args ...any) {
	fmt.Fprintf(s.Progress, "%4.0fs %s ×%d: %s\n", time.Since(s.in.Started).Seconds(), s.system.Name, s.setup.Replicas, fmt.Sprintf(format, args...))
}
