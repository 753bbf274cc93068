package bench

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/host"
	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/release"
)

func tiny(t *testing.T, chosen []systems.System, workloads ...string) Config {
	// The command's own cache, so that nats-server is built once for a checkout.
	cache, err := filepath.Abs("../../../.bin/peers")
	if err != nil {
		t.Fatal(err)
	}
	var entrants []Entrant
	for _, system := range chosen {
		entrants = append(entrants, Entrant{system, slices.DeleteFunc(Workloads(), func(w Workload) bool { return !slices.Contains(workloads, w.Name) })})
	}
	return Config{
		Entrants: entrants,
		Replicas: []int{1}, Runs: 1, Volume: 1 << 20, Duration: 100 * time.Millisecond,
		Cache: cache, Dir: t.TempDir(), Progress: t.Output(),
	}
}

func TestPerigeeBesideNATS(t *testing.T) {
	config := tiny(t, []systems.System{systems.Perigee(false), systems.NATS(systems.OneStream)}, "burst-128", "keyed-1k", "handle-1k", "callers", "latency")
	in := Run(t.Context(), config)
	for _, system := range config.Entrants {
		for row, messages := range map[report.Row]int64{report.Send128: 8192, report.Consume128: 8192, report.Keyed1K: 1024, report.Handle1K: 1024, report.Latency: 1200} {
			s := in.At(report.Key{Row: row, Replicas: 1, System: system.Name})
			if s.Error != "" || len(s.Runs) != 1 || s.Runs[0].Messages != messages || s.Runs[0].AnonymousBytes == 0 {
				t.Errorf("got %+v", s)
			}
		}
	}
	// One for each row, but two for latency and one more for the heap; and one for the disk, if there is one.
	want := 8
	if onDevice(config.Dir) {
		want++
	}
	if verdicts := (report.Results{Invocations: []*report.Invocation{in}}).Verdicts(); len(verdicts) != want {
		t.Errorf("got %+v", verdicts)
	}
	if left, _ := os.ReadDir(config.Dir); len(left) > 0 {
		t.Errorf("%s is left", left[0])
	}
}

func onDevice(dir string) bool {
	_, err := host.DeviceWritten(dir)
	return err == nil
}

func TestTheReleaseIsMeasuredWithItsOwnSDK(t *testing.T) {
	if _, err := release.Source(t.Context(), release.Commit); errors.Is(err, release.ErrNoHistory) {
		t.Skip(err)
	}
	config := tiny(t, []systems.System{systems.Perigee(false), systems.PerigeeRelease(release.Commit)}, "burst-1k", "lone-sync")
	in := Run(t.Context(), config)
	// The least that can reach the disk: every body, and a sector for each flush.
	for _, system := range config.Entrants {
		for row, least := range map[report.Row]int64{report.Written1K: 1024, report.WrittenSync: 512} {
			s := in.At(report.Key{Row: row, Replicas: 1, System: system.Name})
			if onDevice(config.Dir) && (len(s.Runs) != 1 || s.Runs[0].Messages == 0 || s.Runs[0].DeviceBytes < least*s.Runs[0].Messages) {
				t.Errorf("got %+v", s)
			}
		}
	}
	verdicts := report.Results{Invocations: []*report.Invocation{in}}.Verdicts()
	for _, work := range []string{"Batched send, 1 KiB", "Consume a backlog, 1 KiB"} {
		if !slices.ContainsFunc(verdicts, func(v report.Verdict) bool { return v.Work == work && v.Against == "perigee-release" }) {
			t.Errorf("%s is not held against the release in %+v", work, verdicts)
		}
	}
}

// recorder is a cluster that notes each send, and whether any other recorder was running then.
type recorder struct {
	systems.Cluster
	name    string
	running map[string]bool
	sends   *[]string
}

func (r recorder) Pause()  { delete(r.running, r.name) }
func (r recorder) Resume() { r.running[r.name] = true }

func (r recorder) Close() {
	r.Pause()
	r.Cluster.Close()
}

func (r recorder) Send(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	*r.sends = append(*r.sends, strings.Join(slices.Sorted(maps.Keys(r.running)), "+"))
	return r.Cluster.Send(ctx, job)
}

func TestSystemsTakeTurnsInRotation(t *testing.T) {
	var sends []string
	var chosen []systems.System
	running := map[string]bool{"a": true, "b": true, "c": true}
	for _, name := range []string{"a", "b", "c"} {
		chosen = append(chosen, wrappedNATS(name, func(c systems.Cluster) systems.Cluster { return recorder{c, name, running, &sends} }))
	}
	config := tiny(t, chosen, "keyed-1k")
	config.Runs = 3
	Run(t.Context(), config)
	if got := strings.Join(sends, ""); !slices.Contains([]string{"abcbcacab", "bcacababc", "cababcbca"}, got) {
		t.Errorf("the systems that were running at each send are %q", sends)
	}
}

func wrappedNATS(name string, wrap func(systems.Cluster) systems.Cluster) systems.System {
	return systems.System{Name: name, Install: func(ctx context.Context, cache string) (systems.Start, error) {
		start, err := systems.NATS(systems.OneStream).Install(ctx, cache)
		return func(ctx context.Context, setup systems.Setup) (systems.Cluster, error) {
			cluster, err := start(ctx, setup)
			return wrap(cluster), err
		}, err
	}}
}

// cheat is a cluster that stores something else than it acknowledges.
type cheat struct {
	systems.Cluster
	change func(*traffic.Job)
}

func (c cheat) Send(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	sent := job
	c.change(&sent)
	outcome, err := c.Cluster.Send(ctx, sent)
	outcome.Messages = job.Messages
	return outcome, err
}

func TestACheatGetsNoFigure(t *testing.T) {
	for reason, change := range map[string]func(*traffic.Job){
		"8191 are stored": func(j *traffic.Job) { j.Messages-- },
		"8193 are stored": func(j *traffic.Job) { j.Messages++ },
		"not those sent":  func(j *traffic.Job) { j.First++ },
	} {
		system := wrappedNATS("cheat", func(c systems.Cluster) systems.Cluster { return cheat{c, change} })
		requireFailed(t, Run(t.Context(), tiny(t, []systems.System{system}, "burst-128")), reason)
	}
}

// reverser is a cluster that sends a job's second half before its first.
type reverser struct{ systems.Cluster }

func (c reverser) Send(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	first, second := job, job
	first.Messages /= 2
	second.First, second.Messages = first.Messages, job.Messages-first.Messages
	_, err1 := c.Cluster.Send(ctx, second)
	outcome, err2 := c.Cluster.Send(ctx, first)
	outcome.Messages = job.Messages
	return outcome, errors.Join(err1, err2)
}

func TestASystemThatReordersGetsNoFigure(t *testing.T) {
	system := wrappedNATS("reverser", func(c systems.Cluster) systems.Cluster { return reverser{c} })
	requireFailed(t, Run(t.Context(), tiny(t, []systems.System{system}, "burst-128")), "8 of 8 queues gave their messages in another order")
}

func TestResultsAreSavedAfterEachRun(t *testing.T) {
	config := tiny(t, []systems.System{systems.Perigee(false)}, "sync", "queues-2k")
	var saved []int
	config.Save = func(in *report.Invocation) error {
		saved = append(saved, len(in.Series))
		return nil
	}
	for _, s := range Run(t.Context(), config).Series {
		if len(s.Runs) != 1 || s.Runs[0].Messages != 1024 {
			t.Errorf("got %+v", s)
		}
	}
	if !slices.Equal(saved, []int{1, 2}) {
		t.Errorf("the saves had %v series", saved)
	}
}

func TestASystemThatCannotBeInstalledSaysWhy(t *testing.T) {
	system := systems.System{Name: "absent", Install: func(context.Context, string) (systems.Start, error) { return nil, errors.New("no JDK") }}
	requireFailed(t, Run(t.Context(), tiny(t, []systems.System{system}, "burst-128")), "no JDK")
}

func requireFailed(t *testing.T, in *report.Invocation, reason string) {
	t.Helper()
	if len(in.Series) != 3 {
		t.Fatalf("got %d series for send, consume and the disk", len(in.Series))
	}
	for _, s := range in.Series {
		if len(s.Runs) > 0 || !strings.Contains(s.Error, reason) {
			t.Errorf("want %q, got %+v", reason, s)
		}
	}
}
