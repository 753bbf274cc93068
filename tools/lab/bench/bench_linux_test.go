package bench

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

func tiny(t *testing.T, chosen []systems.System, workloads ...string) Config {
	// The command's own cache, so that nats-server is built once for a checkout.
	cache, err := filepath.Abs("../../../.bin/peers")
	if err != nil {
		t.Fatal(err)
	}
	return Config{
		Systems: chosen, Workloads: slices.DeleteFunc(Workloads(), func(w Workload) bool { return !slices.Contains(workloads, w.Name) }),
		Replicas: []int{1}, Runs: 1, Volume: 1 << 20, Cap: time.Minute, Duration: 100 * time.Millisecond,
		Cache: cache, Dir: t.TempDir(), Progress: t.Output(),
	}
}

func TestPerigeeBesideNATS(t *testing.T) {
	config := tiny(t, []systems.System{systems.Perigee(false), systems.NATS(systems.OneStream)}, "burst-128", "keyed-1k", "handle-1k", "callers", "latency")
	in := Run(t.Context(), config)
	for _, system := range config.Systems {
		for row, messages := range map[report.Row]int64{report.Send128: 8192, report.Consume128: 8192, report.Keyed1K: 1024, report.Handle1K: 1024, report.Latency: 1200} {
			s := in.At(report.Key{Row: row, Replicas: 1, System: system.Name})
			if s.Error != "" || len(s.Runs) != 1 || s.Runs[0].Messages != messages || s.Runs[0].AnonymousBytes == 0 {
				t.Errorf("got %+v", s)
			}
		}
	}
	// One for each row, but two for latency and one more for the heap.
	if verdicts := (report.Results{Invocations: []*report.Invocation{in}}).Verdicts(); len(verdicts) != 8 {
		t.Errorf("got %+v", verdicts)
	}
	if left, _ := os.ReadDir(config.Dir); len(left) > 0 {
		t.Errorf("%s is left", left[0])
	}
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
		system := systems.System{Name: "cheat", Install: func(ctx context.Context, cache string) (systems.Start, error) {
			start, err := systems.NATS(systems.OneStream).Install(ctx, cache)
			return func(ctx context.Context, setup systems.Setup) (systems.Cluster, error) {
				cluster, err := start(ctx, setup)
				return cheat{cluster, change}, err
			}, err
		}}
		requireFailed(t, Run(t.Context(), tiny(t, []systems.System{system}, "burst-128")), reason)
	}
}

func TestASystemThatCannotBeInstalledSaysWhy(t *testing.T) {
	system := systems.System{Name: "absent", Install: func(context.Context, string) (systems.Start, error) { return nil, errors.New("no JDK") }}
	requireFailed(t, Run(t.Context(), tiny(t, []systems.System{system}, "burst-128")), "no JDK")
}

func requireFailed(t *testing.T, in *report.Invocation, reason string) {
	t.Helper()
	if len(in.Series) != 2 {
		t.Fatalf("got %d series for send and consume", len(in.Series))
	}
	for _, s := range in.Series {
		if len(s.Runs) > 0 || !strings.Contains(s.Error, reason) {
			t.Errorf("want %q, got %+v", reason, s)
		}
	}
}
