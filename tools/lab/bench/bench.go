// Package bench measures Perigee beside other message queues. docs/benchmark.md has the method.
//
// A workload is written once, against systems.Cluster. Package traffic makes and checks its messages, and
// package report holds the figures against the targets.
package bench

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
)

// Config selects what to measure. No field has a default.
type Config struct {
	Entrants []Entrant
	Replicas []int
	Runs     int
	// Volume is the bytes of bodies in a burst. Every workload's size follows from it.
	Volume int64
	// Touch has the memory that a sender is about to fill used first, by host.Touch.
	Touch bool
	// Cap, unless zero, is when a sender stops short of a burst.
	Cap time.Duration
	// Duration is the length of the workloads that go by time.
	Duration time.Duration
	// WarmUp is the longest that a JVM runs a workload unrecorded. With zero, no system is warmed.
	WarmUp time.Duration
	// Cache keeps what was installed. Dir is on the disk to be measured, and is left as it was found.
	Cache, Dir string
	// Profiles, if set, is the directory for CPU profiles of Perigee's client and brokers.
	Profiles string
	// Progress must be safe for concurrent use.
	Progress io.Writer
	// Save, if set, is given the results so far after each turn that adds to them.
	Save func(*report.Invocation) error
}

// Entrant is a system, and the workloads that it runs if they suit it.
type Entrant struct {
	systems.System
	Workloads []Workload
}

// Run measures the entrants, which take turns. What fails is recorded in its series, and the rest goes on. If
// ctx ends, it returns what it has.
func Run(ctx context.Context, config Config) *report.Invocation {
	in := &report.Invocation{Started: time.Now(), Machine: host.Describe(), Volume: config.Volume, Touched: config.Touch, CapSeconds: config.Cap.Seconds()}
	// Everything is installed first, so that no build falls between two measurements.
	var starts []systems.Start
	for _, e := range config.Entrants {
		in.Systems = append(in.Systems, report.System{Name: e.Name, Version: e.Version, Acknowledges: e.Acknowledges, Notes: e.Notes})
		fmt.Fprintf(config.Progress, "installing %s %s\n", e.Name, e.Version)
		start, err := e.Install(ctx, config.Cache)
		if err != nil {
			fmt.Fprintf(config.Progress, "cannot install %s: %v\n", e.Name, err)
			start = func(context.Context, systems.Setup) (systems.Cluster, error) {
				return nil, fmt.Errorf("installing: %w", err)
			}
		}
		starts = append(starts, start)
	}
	for _, replicas := range config.Replicas {
		st := &stage{Config: config, in: in}
		for i, e := range config.Entrants {
			s := &session{stage: st, system: e.System, start: starts[i], setup: systems.Setup{Replicas: replicas}}
			for _, w := range e.Workloads {
				if w.suits(e.Name, replicas) {
					s.left = append(s.left, w.Name)
				}
			}
			st.sessions = append(st.sessions, s)
		}
		st.run(ctx)
	}
	in.Seconds = time.Since(in.Started).Seconds()
	return in
}

// stage is the clusters that have as many replicas. They exist together, and one at a time is at work.
type stage struct {
	Config
	in       *report.Invocation
	sessions []*session
}

func (st *stage) run(ctx context.Context) {
	for _, s := range st.sessions {
		defer s.stop()
	}
	for _, w := range Workloads() {
		sessions := slices.DeleteFunc(slices.Clone(st.sessions), func(s *session) bool { return !slices.Contains(s.left, w.Name) })
		if len(sessions) == 0 || ctx.Err() != nil {
			continue
		}
		// They start together, since a start is partly waiting.
		var opening sync.WaitGroup
		for _, s := range sessions {
			opening.Go(func() { s.prepare(ctx, w.sync) })
		}
		opening.Wait()
		for _, s := range sessions {
			s.pause()
		}
		st.measure(ctx, w, sessions)
	}
}

// save keeps a later failure or interruption from losing what has been measured.
func (st *stage) save() {
	if st.in.Seconds = time.Since(st.in.Started).Seconds(); st.Save != nil {
		if err := st.Save(st.in); err != nil {
			fmt.Fprintf(st.Progress, "cannot save the results so far: %v\n", err)
		}
	}
}

// turn is one system's run of one part of a workload.
type turn struct {
	*session
	part part
}

func (st *stage) measure(ctx context.Context, w Workload, sessions []*session) {
	var turns []turn
	for _, s := range sessions {
		for _, p := range w.parts {
			turns = append(turns, turn{s, p})
		}
	}
	// Whoever fails has no more turns in this workload.
	take := func(turns []turn, do func(turn) error) {
		for _, t := range turns {
			if !slices.Contains(t.left, w.Name) || ctx.Err() != nil {
				continue
			}
			if err := t.takeTurn(ctx, func() error { return do(t) }); err != nil && ctx.Err() == nil {
				t.fail(w, err)
			}
		}
	}
	if st.WarmUp > 0 {
		cold := slices.DeleteFunc(slices.Clone(turns), func(t turn) bool { return t.system.Fresh })
		take(cold, func(t turn) error { return t.warmUp(ctx, t.part) })
	}
	// The first place is drawn, so that a few runs in each of several invocations favour nobody either.
	first := rand.IntN(len(turns))
	for i := range st.Runs {
		at := (first + i) % len(turns)
		take(slices.Concat(turns[at:], turns[:at]), func(t turn) error {
			last := i+1 == st.Runs && len(t.left) == 1 && len(w.parts) == 1
			return t.record(ctx, t.part, i+1, last)
		})
	}
	for _, s := range sessions {
		if s.finish(w); len(s.left) == 0 {
			s.stop()
		}
	}
}

// waiting returns the processes of all but one session.
func (st *stage) waiting(but *session) (pids []int) {
	for _, s := range st.sessions {
		if s != but && s.cluster != nil {
			pids = append(pids, s.ownPids()...)
		}
	}
	return pids
}
