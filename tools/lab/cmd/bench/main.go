// Command bench measures Perigee beside NATS JetStream, Kafka, RocketMQ and RabbitMQ. docs/benchmark.md has the method.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/tools/lab/bench"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
	"github.com/perigeemq/perigee/tools/lab/internal/outside"
	"github.com/perigeemq/perigee/tools/lab/internal/release"
)

type options struct {
	config             bench.Config
	systems, workloads []string
	volume, out        string
	release, checkout  string
	merge              []string
	publish, install   bool
}

func main() {
	var o options
	pflag.CommandLine.SortFlags = false
	pflag.StringSliceVar(&o.systems, "systems", []string{"perigee", "perigee-release", "nats", "kafka", "rocketmq", "rabbitmq"},
		"systems from above; kafka=burst+callers runs those in place of --workloads")
	pflag.StringVar(&o.release, "release", release.Commit, "the commit that is measured as perigee-release")
	pflag.StringSliceVar(&o.workloads, "workloads", []string{"short"}, "names from above, or their starts (burst is both sizes), or short, long or all")
	pflag.IntSliceVar(&o.config.Replicas, "replicas", []int{1, 3}, "sizes of cluster: 1, 3 or 5")
	pflag.IntVar(&o.config.Runs, "runs", 3, "recorded runs of each workload, from 1 to 100")
	pflag.StringVar(&o.volume, "volume", "1GiB", "bodies in a burst, from 1MiB to 16GiB")
	pflag.DurationVar(&o.config.Cap, "cap", 0, "when a sender stops short of its burst; 0 is never, which --publish requires")
	pflag.DurationVar(&o.config.Duration, "duration", 5*time.Second, "length of a run of callers and of latency, at most 10m")
	pflag.DurationVar(&o.config.WarmUp, "warm-up", 15*time.Second, "the longest that a JVM runs a workload unrecorded; 0 warms nothing")
	pflag.BoolVar(&o.config.Touch, "touch-memory", true, "use free memory just before each timing, which a virtual machine may have given back to its host")
	pflag.StringVar(&o.config.Dir, "dir", "", "directory on the disk to measure (default .bin/bench in the checkout)")
	pflag.StringVar(&o.out, "out", "", "write OUT.json, OUT.md and OUT.svg (default: named by the time, in .bin/bench)")
	pflag.StringVar(&o.config.Profiles, "profiles", "", "write CPU profiles of Perigee's client and brokers to this directory")
	pflag.BoolVar(&o.install, "install", false, "measure nothing; install and build the systems")
	pflag.StringSliceVar(&o.merge, "merge", nil, "measure nothing; render these JSON files as one")
	pflag.BoolVar(&o.publish, "publish", false, "with --merge, rewrite docs/benchmark.json, docs/benchmark.svg and the marked tables in README.md and docs/performance.md")
	pflag.Usage = func() {
		fmt.Fprintln(os.Stderr, "Measures Perigee beside its peers. The workloads (* is long):")
		for _, w := range bench.Workloads() {
			if w.Long {
				w.Name += " *"
			}
			fmt.Fprintf(os.Stderr, "  %-12s %s\n", w.Name, w.Summary)
		}
		fmt.Fprint(os.Stderr, "\nThe systems:")
		for _, s := range o.known() {
			fmt.Fprint(os.Stderr, " ", s.Name)
		}
		fmt.Fprintf(os.Stderr, "\n\nFlags:\n%s", pflag.CommandLine.FlagUsages())
	}
	pflag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	err := o.run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func (o *options) run(ctx context.Context) error {
	if err := errors.Join(o.check(), o.choose()); err != nil {
		return err
	}
	if err := o.makeDirs(ctx); err != nil {
		return err
	}
	if len(o.merge) > 0 {
		results, err := report.Merge(o.merge...)
		if err != nil {
			return err
		}
		return o.show(results)
	}
	if o.install {
		return o.installAll(ctx)
	}
	if slices.ContainsFunc(o.config.Entrants, func(e bench.Entrant) bool { return e.Isolated }) {
		if err := outside.Isolate(ctx, o.installAll); err != nil {
			return err
		}
	}
	o.config.Progress = os.Stderr
	o.config.Save = func(in *report.Invocation) error {
		return report.Results{Invocations: []*report.Invocation{in}}.Save(o.out)
	}
	in := bench.Run(ctx, o.config)
	if len(in.Series) == 0 {
		return errors.Join(ctx.Err(), errors.New("nothing was measured; see which systems and replicas each workload is for"))
	}
	if err := errors.Join(o.show(report.Results{Invocations: []*report.Invocation{in}}), ctx.Err()); err != nil {
		return err
	}
	if slices.ContainsFunc(in.Series, func(s *report.Series) bool { return s.Error != "" }) {
		return errors.New("some runs failed")
	}
	return nil
}

func (o *options) installAll(ctx context.Context) error {
	for _, e := range o.config.Entrants {
		if _, err := e.Install(ctx, o.config.Cache); err != nil {
			return fmt.Errorf("cannot install %s: %w", e.Name, err)
		}
	}
	return nil
}

func (o *options) show(results report.Results) error {
	fmt.Print("\n", results.Text())
	if err := results.Save(o.out); err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "\nwrote %s.json, .md and .svg\n", o.out)
	if !o.publish {
		return nil
	}
	paths, err := results.Publish(o.checkout)
	if err == nil {
		fmt.Fprintln(os.Stderr, "wrote", strings.Join(paths, ", "))
	}
	return err
}

func (o *options) check() (err error) {
	c := &o.config
	if c.Volume, err = units.ParseSize(o.volume); err != nil {
		return fmt.Errorf("--volume: %w", err)
	}
	slices.Sort(c.Replicas)
	c.Replicas = slices.Compact(c.Replicas)
	switch {
	case runtime.GOOS != "linux" && len(o.merge) == 0:
		return errors.New("the benchmark runs only on Linux")
	case o.publish && len(o.merge) == 0:
		return errors.New("--publish needs --merge, with the results to publish")
	case pflag.NArg() > 0:
		return fmt.Errorf("%q is not a flag; separate a list with commas", pflag.Arg(0))
	case c.Volume < 1<<20 || c.Volume > 16<<30:
		return fmt.Errorf("--volume is %s; use from 1MiB to 16GiB", o.volume)
	case c.Runs < 1 || c.Runs > 100:
		return fmt.Errorf("--runs is %d; use from 1 to 100", c.Runs)
	case slices.ContainsFunc(c.Replicas, func(n int) bool { return n != 1 && n != 3 && n != 5 }):
		return fmt.Errorf("--replicas is %v; use 1, 3 or 5", c.Replicas)
	case c.Cap != 0 && c.Cap < time.Millisecond:
		return errors.New("--cap must be 0, or 1ms or more")
	case c.Duration < time.Millisecond || c.Duration > 10*time.Minute:
		return errors.New("--duration must be from 1ms to 10m")
	case c.WarmUp < 0 || c.WarmUp > 10*time.Minute:
		return errors.New("--warm-up must be from 0 to 10m")
	}
	return nil
}

func (o *options) known() []systems.System {
	return append([]systems.System{systems.Perigee(o.config.Profiles != ""), systems.PerigeeRelease(o.release), systems.PerigeeRemoting(), systems.PerigeeGRPC()}, systems.Peers()...)
}

// choose makes the entrants. A system that is named twice runs the workloads of both.
func (o *options) choose() error {
	known := o.known()
	if _, err := workloadsNamed(o.workloads); err != nil {
		return err
	}
	wanted := make(map[string][]string)
	for _, choice := range o.systems {
		name, own, hasOwn := strings.Cut(choice, "=")
		if !slices.ContainsFunc(known, func(s systems.System) bool { return s.Name == name }) {
			return fmt.Errorf("there is no system %q; see --help", name)
		}
		names := o.workloads
		if hasOwn {
			names = strings.Split(own, "+")
		}
		wanted[name] = append(wanted[name], names...)
	}
	for _, system := range known {
		workloads, err := workloadsNamed(wanted[system.Name])
		if err != nil {
			return err
		}
		if len(workloads) > 0 {
			o.config.Entrants = append(o.config.Entrants, bench.Entrant{System: system, Workloads: workloads})
		}
	}
	return nil
}

func workloadsNamed(names []string) (workloads []bench.Workload, err error) {
	for _, name := range names {
		found := slices.DeleteFunc(bench.Workloads(), func(w bench.Workload) bool {
			return name != "all" && (name != "long" || !w.Long) && (name != "short" || w.Long) && !strings.HasPrefix(w.Name+"-", name+"-")
		})
		if len(found) == 0 {
			return nil, fmt.Errorf("there is no workload %q; see --help", name)
		}
		workloads = append(workloads, found...)
	}
	return workloads, nil
}

// makeDirs fills in the default directories, and makes all before any time is spent. The default for data is
// not the system's temporary directory, which is often memory.
func (o *options) makeDirs(ctx context.Context) (err error) {
	if o.checkout, err = systems.Checkout(ctx); err != nil {
		return err
	}
	bin := filepath.Join(o.checkout, ".bin")
	c := &o.config
	c.Cache = filepath.Join(bin, "peers")
	if c.Dir, err = filepath.Abs(cmp.Or(c.Dir, filepath.Join(bin, "bench"))); err != nil {
		return err
	}
	o.out = cmp.Or(strings.TrimSuffix(o.out, ".json"), filepath.Join(bin, "bench", time.Now().Format("20060102-150405")))
	if out, _ := filepath.Abs(o.out); out == filepath.Join(o.checkout, "docs", "benchmark") {
		return errors.New("--out would overwrite docs/benchmark.md; use --publish")
	}
	for _, dir := range []string{c.Cache, c.Dir, filepath.Dir(o.out), cmp.Or(c.Profiles, ".")} {
		err = errors.Join(err, os.MkdirAll(dir, 0o755))
	}
	return err
}
