package report

import (
	"encoding/json"
	"encoding/xml"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"
)

func series(row Row, replicas int, system string, rates ...int64) *Series {
	s := &Series{Key: Key{row, replicas, system}}
	for _, rate := range rates {
		s.Runs = append(s.Runs, Sample{Messages: rate, Size: 1024, Seconds: 1})
	}
	return s
}

func TestRatiosComeFromOneInvocation(t *testing.T) {
	var files []string
	for i, all := range [][]*Series{
		{series(Send1K, 1, perigee, 900, 350, 100), series(Send1K, 1, nats, 100), series(Send1K, 3, perigee, 350), series(Send1K, 3, nats, 100)},
		{series(Send1K, 1, perigee, 5000)},
		{series(Send1K, 1, kafka, 10)},
		{series(Send1K, 1, perigee, 1000), series(Send1K, 1, nats, 200)},
		{series(Send1K, 1, perigee, 90), series(Send1K, 1, nats, 30)},
	} {
		base := filepath.Join(t.TempDir(), "results")
		if err := (Results{Invocations: []*Invocation{{Started: time.Unix(int64(i), 0), Series: all}}}).Save(base); err != nil {
			t.Fatal(err)
		}
		files = append(files, base+".json")
	}
	slices.Reverse(files)
	merged, err := Merge(append(files, files[0])...)
	if err != nil || len(merged.Invocations) != 5 {
		t.Fatalf("merged %d invocations (%v)", len(merged.Invocations), err)
	}
	want := []Verdict{
		{Work: "Batched send, 1 KiB", Against: nats, Replicas: 1, Measured: "3.50× (3.00–5.00)", Bound: "≥ 4×", Met: false, MetIn: 1, Invocations: 3},
		{Work: "Batched send, 1 KiB", Against: nats, Replicas: 3, Measured: "3.50×", Bound: "≥ 3×", Met: true, MetIn: 1, Invocations: 1},
	}
	if got := merged.Verdicts(); !slices.Equal(got, want) {
		t.Fatalf("got %+v", got)
	}
	if table := merged.Markdown(); !strings.Contains(table, "| Batched send, 1 KiB | 1 | 675 (90.0–5000) | 3.50× (3.00–5.00) |") {
		t.Fatalf("the table lacks the median and the range of the invocations' medians:\n%s", table)
	}
}

func TestTheReleaseBoundsRatesAndTimes(t *testing.T) {
	timed := func(system string, p50, p99 float64) *Series {
		return &Series{Key: Key{Latency, 1, system}, Runs: []Sample{{P50Seconds: p50, P99Seconds: p99}}}
	}
	in := &Invocation{Series: []*Series{
		series(Sync, 1, perigee, 91), series(Sync, 1, release, 100), series(Sync, 3, perigee, 89), series(Sync, 3, release, 100),
		timed(perigee, 109, 111), timed(release, 100, 100), timed(nats, 109, 200), timed(natsSplit, 120, 112),
	}}
	var got []string
	for _, v := range (Results{Invocations: []*Invocation{in}}).Verdicts() {
		got = append(got, fmt.Sprint(v.Against, " ", v.Measured, " ", v.Met))
	}
	want := []string{
		"nats 1.00× false", "nats-split 0.991× true",
		"perigee-release 0.910× true", "perigee-release 0.890× false", "perigee-release 1.09× true", "perigee-release 1.11× false",
	}
	if !slices.Equal(got, want) {
		t.Fatalf("got %q", got)
	}
}

func TestBytesOnDiskAreHeldToTheirAims(t *testing.T) {
	in := &Invocation{Series: []*Series{
		{Key: Key{Written1K, 1, perigee}, Runs: []Sample{{Messages: 1000, Size: 1024, DeviceBytes: 1280_000}}},
		{Key: Key{WrittenSync, 1, perigee}, Runs: []Sample{{Messages: 1000, Size: 128, DeviceBytes: 8192_000}}},
	}}
	got := Results{Invocations: []*Invocation{in}}.Verdicts()
	if len(got) != 2 || got[0].Measured != "1.25 B" || got[0].Met || got[1].Measured != "8.00 KiB" || !got[1].Met {
		t.Fatalf("got %+v", got)
	}
}

func TestEveryFieldOfASampleIsSaved(t *testing.T) {
	var saved, read Sample
	fields := reflect.ValueOf(&saved).Elem()
	for i := range fields.NumField() {
		switch field := fields.Field(i); {
		case field.CanInt():
			field.SetInt(int64(i+1) * mib)
		case field.CanFloat():
			field.SetFloat(float64(i) + 0.25)
		default:
			field.SetBool(true)
		}
	}
	text, err := json.Marshal(saved)
	if err := errors.Join(err, json.Unmarshal(text, &read)); err != nil || read != saved {
		t.Fatalf("%+v became %s and %+v (%v)", saved, text, read, err)
	}
}

func TestFill(t *testing.T) {
	results := Results{Invocations: []*Invocation{{Series: []*Series{series(Sync, 1, perigee, 100), series(Sync, 1, nats, 20), series(Sync, 1, natsSplit, 30)}}}}
	const want = "a\n<!-- bench:rates -->\n\n| Work | Replicas | Perigee | NATS |\n|---|---|---|---|\n| Sync flush, 1 KiB | 1 | 100 | 30.0 |\n\n<!-- /bench -->\nb"
	for _, document := range []string{"a\n<!-- bench:rates -->stale<!-- /bench -->\nb", want} {
		if got, err := results.Fill(document); err != nil || got != want {
			t.Errorf("got %q (%v)", got, err)
		}
	}
	for _, document := range []string{"<!-- bench:nothing --><!-- /bench -->", "<!-- bench:rates --> prose", "<!-- bench:rates --> prose <!-- bench:aims --><!-- /bench -->"} {
		if got, err := results.Fill(document); err == nil {
			t.Errorf("%q became %q", document, got)
		}
	}
}

func TestSustainedIsHeldAgainstTheLowerRate(t *testing.T) {
	in := &Invocation{Series: []*Series{series(Sustained, 1, perigee, 90), series(Disk, 1, perigee, 400), series(Burst, 1, perigee, 100)}}
	if got := (Results{Invocations: []*Invocation{in}}).Verdicts(); len(got) != 1 || got[0].Measured != "0.900×" || !got[0].Met {
		t.Fatalf("got %+v", got)
	}
}

func TestTheBetterLayoutOfNATSCounts(t *testing.T) {
	in := &Invocation{Series: []*Series{
		series(Send128, 1, perigee, 100), series(Send128, 1, nats, 10), series(Send128, 1, natsSplit, 20),
		series(Send1K, 1, perigee, 100), series(Send1K, 1, nats, 10), series(Send1K, 1, natsSplit, 5),
	}}
	if got := (Results{Invocations: []*Invocation{in}}).Verdicts(); len(got) != 2 || got[0].Against != natsSplit || got[0].Met || got[1].Against != nats {
		t.Fatalf("got %+v", got)
	}
}

func TestAFailedPeerHasAReasonAndNoFigure(t *testing.T) {
	failed := series(Send128, 1, kafka, 777)
	failed.Error = "no <java>"
	results := Results{Invocations: []*Invocation{{Machine: "a <small> one", Series: []*Series{series(Send128, 1, perigee, 100), failed}}}}
	if verdicts := results.Verdicts(); len(verdicts) > 0 {
		t.Errorf("got %+v", verdicts)
	}
	if text := results.Text(); !strings.Contains(text, "no <java>") || strings.Contains(text+results.Chart(), "777") {
		t.Errorf("got\n%s", text)
	}
	if err := xml.Unmarshal([]byte(results.Chart()), new(struct{})); err != nil {
		t.Errorf("the chart is not XML: %v", err)
	}
}

func TestOnlyWholeBurstsArePublished(t *testing.T) {
	checkout := t.TempDir()
	if err := os.CopyFS(checkout, fstest.MapFS{"README.md": {}, "docs/performance.md": {}}); err != nil {
		t.Fatal(err)
	}
	s := series(Send128, 3, kafka, 100, 100)
	results := Results{Invocations: []*Invocation{{Series: []*Series{s}}}}
	for _, capped := range []bool{true, false} {
		s.Runs[1].Capped = capped
		_, err := results.Publish(checkout)
		_, missing := os.Stat(filepath.Join(checkout, Published))
		if (err != nil) != capped || (missing != nil) != capped {
			t.Errorf("with capped %t, Publish returned %v and Stat %v", capped, err, missing)
		}
	}
}

func TestOneClientOnBothServersHasATable(t *testing.T) {
	in := &Invocation{Series: []*Series{series(Consume1K, 3, perigeeGRPC, 300), series(Consume1K, 3, rocketMQProxy, 100), series(Consume1K, 3, perigee, 900)}}
	got, err := Results{Invocations: []*Invocation{in}}.Fill("<!-- bench:grpc --><!-- /bench -->")
	if err != nil || !strings.Contains(got, "| Consume a backlog, 1 KiB | 3 | 300 | 100 | 3.00× |") {
		t.Errorf("got %q (%v)", got, err)
	}
}
