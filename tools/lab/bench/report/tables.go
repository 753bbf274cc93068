package report

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/perigeemq/perigee/internal/units"
)

// table is a heading and its rows.
type table [][]string

// Text renders the results for a terminal.
func (r Results) Text() string {
	return r.render(func(out *strings.Builder, t table) {
		w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
		for _, cells := range t {
			fmt.Fprintln(w, strings.Join(cells, "\t"))
		}
		w.Flush()
	})
}

// Markdown renders the results for a document.
func (r Results) Markdown() string {
	return r.render(func(out *strings.Builder, t table) {
		for i, cells := range t {
			fmt.Fprintf(out, "| %s |\n", strings.Join(cells, " | "))
			if i == 0 {
				fmt.Fprintf(out, "%s|\n", strings.Repeat("|---", len(cells)))
			}
		}
	})
}

func (r Results) render(write func(*strings.Builder, table)) string {
	var out strings.Builder
	for _, t := range []table{r.figures(), r.verdicts()} {
		if len(t) == 1 {
			continue
		}
		if len(r.Invocations) == 1 { // the last column says which
			for i := range t {
				t[i] = t[i][:len(t[i])-1]
			}
		}
		write(&out, t)
		out.WriteString("\n")
	}
	for _, note := range r.notes() {
		fmt.Fprintf(&out, "- %s\n", note)
	}
	return out.String()
}

func (r Results) figures() table {
	t := table{{"Work", "Replicas", "System", "Median", "Range", "Runs", "Server µs/msg", "Client µs/msg", "Memory MiB", "Heap MiB", "Invocation"}}
	for _, s := range r.latest() {
		for _, m := range s.Row.info().metrics {
			v := m.over(s.Series)
			median, span, runs := figure(v.median)+" "+m.unit, figure(v.low)+"–"+figure(v.high), strconv.Itoa(len(s.Runs))
			if s.capped() {
				runs += ", capped"
			}
			if s.Error != "" {
				median, span, runs = "failed", "-", "-"
			}
			t = append(t, []string{
				m.label(s.Row), strconv.Itoa(s.Replicas), s.System, median, span, runs,
				figure(serverCPU.over(s.Series).median), figure(clientCPU.over(s.Series).median),
				figure(anonymous.over(s.Series).high), figure(heap.over(s.Series).high), strconv.Itoa(s.invocation),
			})
		}
	}
	return t
}

func (s *Series) capped() bool {
	return slices.ContainsFunc(s.Runs, func(run Sample) bool { return run.Capped })
}

func (r Results) verdicts() table {
	t := table{{"Perigee in", "Replicas", "Against", "Measured", "Target", "Result", "Invocation"}}
	for _, v := range r.Verdicts() {
		result := "MISSED"
		if v.Met {
			result = "met"
		}
		t = append(t, []string{v.Work, strconv.Itoa(v.Replicas), v.Against, v.Measured, v.Bound, result, strconv.Itoa(v.Invocation)})
	}
	return t
}

func (r Results) notes() (notes []string) {
	add := func(format string, args ...any) {
		if note := fmt.Sprintf(format, args...); !slices.Contains(notes, note) {
			notes = append(notes, note)
		}
	}
	for i, in := range r.Invocations {
		add("Invocation %d: %s, %.0f s, on %s. A burst is %s; a capped sender stopped after %g s.",
			i+1, in.Started.UTC().Format("2006-01-02 15:04 MST"), in.Seconds, in.Machine, units.Size(in.Volume), in.CapSeconds)
		if in.Backed > 0 {
			add("Invocation %d kept %s of free memory backed.", i+1, units.Size(in.Backed))
		}
	}
	for _, in := range r.Invocations {
		for _, s := range in.Systems {
			add("%s %s: %s.", s.Name, s.Version, s.Notes)
		}
	}
	for _, s := range r.latest() {
		if s.Error != "" {
			add("%s with %s failed: %.600q", s.System, replicaCount(s.Replicas), s.Error)
		}
	}
	return notes
}

func replicaCount(n int) string {
	if n == 1 {
		return "1 replica"
	}
	return fmt.Sprintf("%d replicas", n)
}
