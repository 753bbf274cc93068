package report

import (
	"encoding/xml"
	"path/filepath"
	"slices"
	"strings"
	"testing"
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
	} {
		base := filepath.Join(t.TempDir(), "results")
		if err := (Results{[]*Invocation{{Started: time.Unix(int64(i), 0), Series: all}}}).Save(base); err != nil {
			t.Fatal(err)
		}
		files = append(files, base+".json")
	}
	slices.Reverse(files)
	merged, err := Merge(append(files, files[0])...)
	if err != nil || len(merged.Invocations) != 3 {
		t.Fatalf("merged %d invocations (%v)", len(merged.Invocations), err)
	}
	want := []Verdict{
		{Work: "Batched send, 1 KiB", Against: nats, Replicas: 1, Measured: "3.50×", Bound: "≥ 4×", Met: false, Invocation: 1},
		{Work: "Batched send, 1 KiB", Against: nats, Replicas: 3, Measured: "3.50×", Bound: "≥ 3×", Met: true, Invocation: 1},
	}
	if got := merged.Verdicts(); !slices.Equal(got, want) {
		t.Fatalf("got %+v", got)
	}
	if table := merged.Markdown(); !strings.Contains(table, "| 1 | perigee | 5000 msg/s |") {
		t.Fatalf("the table lacks the latest figure:\n%s", table)
	}
}

func TestSustainedIsHeldAgainstTheLowerRate(t *testing.T) {
	in := &Invocation{Series: []*Series{series(Sustained, 1, perigee, 90), series(Disk, 1, perigee, 400), series(Burst, 1, perigee, 100)}}
	if got := (Results{[]*Invocation{in}}).Verdicts(); len(got) != 1 || got[0].Measured != "0.900×" || !got[0].Met {
		t.Fatalf("got %+v", got)
	}
}

func TestTheBetterLayoutOfNATSCounts(t *testing.T) {
	in := &Invocation{Series: []*Series{
		series(Send128, 1, perigee, 100), series(Send128, 1, nats, 10), series(Send128, 1, natsSplit, 20),
		series(Send1K, 1, perigee, 100), series(Send1K, 1, nats, 10), series(Send1K, 1, natsSplit, 5),
	}}
	if got := (Results{[]*Invocation{in}}).Verdicts(); len(got) != 2 || got[0].Against != natsSplit || got[0].Met || got[1].Against != nats {
		t.Fatalf("got %+v", got)
	}
}

func TestAFailedPeerHasAReasonAndNoFigure(t *testing.T) {
	failed := series(Send128, 1, kafka, 777)
	failed.Error = "no <java>"
	results := Results{[]*Invocation{{Machine: "a <small> one", Series: []*Series{series(Send128, 1, perigee, 100), failed}}}}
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
