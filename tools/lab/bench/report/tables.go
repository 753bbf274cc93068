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
	var out strings.Builder
	for _, t := range []table{r.figures(), verdictTable(r.Verdicts())} {
		if len(t) == 1 {
			continue
		}
		w := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
		for _, cells := range t {
			fmt.Fprintln(w, strings.Join(cells, "\t"))
		}
		w.Flush()
		out.WriteString("\n")
	}
	return out.String() + r.noteList()
}

// Markdown renders every section that has figures, each between the marks that Fill looks for.
func (r Results) Markdown() string {
	var out strings.Builder
	for _, s := range sections {
		if text := s.render(r); text != "" {
			fmt.Fprintf(&out, "## %s\n\n%s\n\n", s.title, marked(s.name, text))
		}
	}
	return out.String()
}

// markdown is empty for a table without rows.
func (t table) markdown() string {
	if len(t) < 2 {
		return ""
	}
	var out strings.Builder
	for i, cells := range t {
		fmt.Fprintf(&out, "| %s |\n", strings.Join(cells, " | "))
		if i == 0 {
			fmt.Fprintf(&out, "%s|\n", strings.Repeat("|---", len(cells)))
		}
	}
	return out.String()
}

func (r Results) figures() table {
	t := table{{"Work", "Replicas", "System", "Median (range)", "Runs", "Server µs/msg", "Client µs/msg", "Memory MiB", "Heap MiB"}}
	for _, key := range r.keys() {
		for _, m := range key.Row.info().metrics {
			runs := strconv.Itoa(len(r.runs(key)))
			if r.capped(key) {
				runs += ", capped"
			}
			t = append(t, []string{
				m.label(key.Row), strconv.Itoa(key.Replicas), key.System, r.cell(m, key, " "+m.unit), runs,
				figure(r.over(serverCPU, key).median), figure(r.over(clientCPU, key).median),
				figure(r.over(anonymous, key).high), figure(r.over(heap, key).high),
			})
		}
	}
	return t
}

// cell is empty for what did not run.
func (r Results) cell(m metric, key Key, unit string) string {
	if v := r.over(m, key); v.median > 0 {
		return v.in(unit)
	}
	if slices.ContainsFunc(r.all(key), func(s *Series) bool { return s.Error != "" }) {
		return "failed"
	}
	return ""
}

func verdictTable(verdicts []Verdict) table {
	t := table{{"Perigee in", "Replicas", "Against", "Measured", "Aim", "Result"}}
	for _, v := range verdicts {
		result := "MISSED"
		if v.Met {
			result = "met"
		}
		if v.MetIn > 0 && v.MetIn < v.Invocations {
			result += fmt.Sprintf(" (%d of %d met it)", v.MetIn, v.Invocations)
		}
		t = append(t, []string{v.Work, strconv.Itoa(v.Replicas), v.Against, v.Measured, v.Bound, result})
	}
	return t
}

func (r Results) noteList() string {
	var out strings.Builder
	for _, note := range r.notes() {
		fmt.Fprintf(&out, "- %s\n", note)
	}
	return out.String()
}

// disturbances say how far the benchmark itself is in each system's figures, as the worst of its rows.
func (r Results) disturbances(system string) (parts []string) {
	for _, m := range []metric{
		{"the systems that waited took %s%% of a core", "", true, func(s Sample) float64 { return 100 * per(s.WaitingCPUSeconds, s.Seconds) }},
		{"compiling was %s%% of its CPU time", "", true, compiling.of},
		{"the pacer's median delay was %s µs", "", true, func(s Sample) float64 { return s.LateSeconds * 1e6 }},
	} {
		worst := 0.0
		for _, key := range r.keys() {
			if key.System == system {
				worst = max(worst, r.over(m, key).median)
			}
		}
		if worst > 0 {
			parts = append(parts, fmt.Sprintf(m.name, figure(worst)))
		}
	}
	return parts
}

func (r Results) notes() (notes []string) {
	add := func(format string, args ...any) {
		if note := fmt.Sprintf(format, args...); !slices.Contains(notes, note) {
			notes = append(notes, note)
		}
	}
	for i, in := range r.Invocations {
		add("Invocation %d: %s, %.0f s, on %s. A burst is %s.",
			i+1, in.Started.UTC().Format("2006-01-02 15:04 MST"), in.Seconds, in.Machine, units.Size(in.Volume))
		if in.CapSeconds > 0 {
			add("In invocation %d a capped sender stopped after %g s.", i+1, in.CapSeconds)
		}
		if !in.Touched {
			add("Invocation %d did not touch free memory before its timings.", i+1)
		}
	}
	for _, in := range r.Invocations {
		for _, s := range in.Systems {
			add("%s %s: %s.", s.Name, s.Version, s.Notes)
			if s.Acknowledges != "" {
				add("%s acknowledges a send when %s.", s.Name, s.Acknowledges)
			}
			if parts := r.disturbances(s.Name); len(parts) > 0 {
				add("In the worst rows of %s, %s.", s.Name, strings.Join(parts, "; "))
			}
		}
	}
	for i, in := range r.Invocations {
		for _, s := range in.Series {
			if s.Error != "" {
				add("%s with %s failed in invocation %d: %.600q", s.System, replicaCount(s.Replicas), i+1, s.Error)
			}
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
