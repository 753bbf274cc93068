// Command simulate runs clusters and their clients under seeded faults, in memory and in virtual time, and checks
// what the clients saw. docs/simulator.md describes it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/perigeemq/perigee/proto/safeguard"
	"github.com/perigeemq/perigee/tools/lab/internal/faults"
	"github.com/perigeemq/perigee/tools/lab/internal/simulation"
	"github.com/perigeemq/perigee/tools/lab/internal/workload"
)

const (
	defaultFaults   = 100
	defaultDuration = 5 * time.Minute
)

// options are the flags.
type options struct {
	// each is the configuration of every run, but for its Seed and Dir.
	each             simulation.Config
	first            uint64
	seeds, total     int
	duration         time.Duration
	parallel, again  int
	dir              string
	keep, safeguards bool
}

func main() {
	simulation.BeWorker()
	o, err := parseFlags()
	if err != nil {
		fmt.Fprintln(os.Stderr, "simulate:", err)
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	run := hunt
	if o.safeguards {
		run = checkSafeguards
	}
	passed, err := run(ctx, o)
	if stop(); err != nil {
		fmt.Fprintln(os.Stderr, "simulate:", err)
	}
	if err != nil || !passed {
		os.Exit(1)
	}
}

func parseFlags() (o options, err error) {
	flag.Uint64Var(&o.first, "seed", 0, "the first seed; the others follow it (default: a random one)")
	flag.IntVar(&o.seeds, "seeds", 0, "stop after this many seeds")
	flag.IntVar(&o.total, "total", 0, "start no seed once this many faults are done")
	flag.DurationVar(&o.duration, "duration", 0, "start no seed after this long (default 5m, unless -seeds or -total is given)")
	flag.IntVar(&o.each.Faults, "faults", defaultFaults, "faults for each seed")
	flag.Func("only", fmt.Sprintf("comma-separated kinds of fault, out of %v (default all)", faults.Kinds()), func(text string) error {
		kinds, err := faults.ParseKinds(text)
		o.each.Only = append(o.each.Only, kinds...)
		return err
	})
	flag.TextVar(&o.each.Uses, "uses", o.each.Uses, fmt.Sprintf("comma-separated additions to the workload, out of %v (default: five by the seed)", workload.AllUses))
	flag.Func("without", fmt.Sprintf("take out one safeguard, out of %v", safeguard.All()), func(text string) error {
		if o.each.Without = safeguard.Name(text); !slices.Contains(safeguard.All(), o.each.Without) {
			return fmt.Errorf("there is no safeguard %q", text)
		}
		return nil
	})
	flag.BoolVar(&o.safeguards, "safeguards", false, "take out each safeguard in turn, and fail unless that shows a violation within the limits")
	flag.IntVar(&o.again, "runs", 1, "run each seed up to this many times, until it shows a violation")
	flag.IntVar(&o.parallel, "parallel", runtime.GOMAXPROCS(0), "how many seeds to run at a time")
	flag.StringVar(&o.dir, "dir", os.TempDir(), "where to make the directory for logs")
	flag.BoolVar(&o.keep, "keep", false, "keep the logs of seeds without a violation too")
	flag.BoolVar(&o.each.Debug, "debug", false, "log at the debug level")
	flag.BoolVar(&o.each.Profile, "profile", false, "write cpu.prof beside each seed's logs, and keep them")
	flag.Parse()
	switch {
	case flag.NArg() > 0:
		return o, fmt.Errorf("it takes only flags, not %q", flag.Arg(0))
	case min(o.each.Faults, o.again, o.parallel) < 1:
		return o, errors.New("-faults, -runs and -parallel must be positive")
	case o.safeguards && o.each.Without != "":
		return o, errors.New("give -safeguards or -without, not both")
	case min(o.seeds, o.total) < 0 || o.duration < 0:
		return o, errors.New("-seeds, -total and -duration must not be negative")
	}
	if o.first == 0 {
		o.first = 1 + rand.Uint64N(1e9)
	}
	if o.seeds == 0 && o.total == 0 && o.duration == 0 {
		o.duration = defaultDuration
	}
	o.keep = o.keep || o.each.Profile
	return o, nil
}
