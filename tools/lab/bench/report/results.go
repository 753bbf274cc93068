// Package report keeps the benchmark's results, holds them against the targets, and renders them.
package report

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

// Results are one or more invocations, oldest first.
type Results struct {
	// Columns name the numbers of a run in the JSON.
	Columns     []string      `json:"columns"`
	Invocations []*Invocation `json:"invocations"`
}

// Invocation is one run of the command. Only its own series may be compared with each other.
type Invocation struct {
	Started time.Time `json:"started"`
	Seconds float64   `json:"seconds"`
	Machine string    `json:"machine"`
	// Touched says that free memory was used just before each timing, to get it back from a virtual machine's host.
	Touched bool `json:"touched"`
	// Volume is the bytes of bodies in a burst, and CapSeconds is when a sender stops short of it.
	Volume     int64     `json:"volume_bytes"`
	CapSeconds float64   `json:"cap_seconds"`
	Systems    []System  `json:"systems"`
	Series     []*Series `json:"series"`
}

// System says what was measured.
type System struct {
	Name    string `json:"name"`
	Version string `json:"version"`
	// Acknowledges is when a send is acknowledged, in the rows that are not synced.
	Acknowledges string `json:"acknowledges,omitempty"`
	Notes        string `json:"notes"`
}

// Key names a series.
type Key struct {
	Row      Row    `json:"row"`
	Replicas int    `json:"replicas"`
	System   string `json:"system"`
}

// Series is the runs of one row on one cluster. If any failed, it has no figures.
type Series struct {
	Key
	Runs  []Sample `json:"runs,omitempty"`
	Error string   `json:"error,omitempty"`
}

// At returns the series of a key, and adds it if need be.
func (in *Invocation) At(key Key) *Series {
	s := in.find(key)
	if s == nil {
		s = &Series{Key: key}
		in.Series = append(in.Series, s)
	}
	return s
}

func (in *Invocation) find(key Key) *Series {
	if i := slices.IndexFunc(in.Series, func(s *Series) bool { return s.Key == key }); i >= 0 {
		return in.Series[i]
	}
	return nil
}

// Merge reads files of results, and returns their invocations together.
func Merge(paths ...string) (Results, error) {
	var merged Results
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return Results{}, err
		}
		r, err := parse(text)
		if err != nil {
			return Results{}, fmt.Errorf("%s is not a file of results: %w", path, err)
		}
		merged.Invocations = append(merged.Invocations, r.Invocations...)
	}
	slices.SortStableFunc(merged.Invocations, func(a, b *Invocation) int { return a.Started.Compare(b.Started) })
	merged.Invocations = slices.CompactFunc(merged.Invocations, func(a, b *Invocation) bool { return a.Started.Equal(b.Started) })
	return merged, nil
}

func parse(text []byte) (r Results, err error) {
	if err := json.Unmarshal(text, &r); err != nil {
		return r, err
	}
	if len(r.Invocations) == 0 || slices.ContainsFunc(r.Invocations, func(in *Invocation) bool { return in == nil || slices.Contains(in.Series, nil) }) {
		return r, errors.New("it holds none")
	}
	if known := columnNames(); len(r.Columns) == 0 || len(r.Columns) > len(known) || !slices.Equal(r.Columns, known[:len(r.Columns)]) {
		return r, fmt.Errorf("it has the columns %v, and this build knows %v", r.Columns, known)
	}
	return r, nil
}

// JSON is what Merge reads. A series takes one line.
func (r Results) JSON() (string, error) {
	r.Columns = columnNames()
	text, err := json.Marshal(r)
	return strings.NewReplacer(`{"started"`, "\n\n"+`{"started"`, `{"name"`, "\n"+`{"name"`, `{"row"`, "\n"+`{"row"`).Replace(string(text)) + "\n", err
}

// Save writes base.json, base.md and base.svg. Each is replaced whole or not at all.
func (r Results) Save(base string) error {
	text, err := r.JSON()
	if err != nil {
		return err
	}
	for extension, content := range map[string]string{".json": text, ".md": r.Markdown(), ".svg": r.Chart()} {
		path := base + extension
		if err := os.WriteFile(path+".new", []byte(content), 0o644); err != nil {
			return err
		}
		if err := os.Rename(path+".new", path); err != nil {
			return err
		}
	}
	return nil
}

// keys returns that of every series once, in the order of the tables.
func (r Results) keys() (keys []Key) {
	for _, in := range r.Invocations {
		for _, s := range in.Series {
			keys = append(keys, s.Key)
		}
	}
	slices.SortFunc(keys, func(a, b Key) int {
		return cmp.Or(cmp.Compare(a.Row.rank(), b.Row.rank()), cmp.Compare(a.Row, b.Row), cmp.Compare(a.Replicas, b.Replicas),
			cmp.Compare(slices.Index(systemOrder, a.System), slices.Index(systemOrder, b.System)), cmp.Compare(a.System, b.System))
	})
	return slices.Compact(keys)
}

// replicas returns the sizes of cluster that were measured, from the smallest.
func (r Results) replicas() (sizes []int) {
	for _, key := range r.keys() {
		sizes = append(sizes, key.Replicas)
	}
	slices.Sort(sizes)
	return slices.Compact(sizes)
}

// all returns the series of a key, one from each invocation that has it.
func (r Results) all(key Key) (series []*Series) {
	for _, in := range r.Invocations {
		if s := in.find(key); s != nil {
			series = append(series, s)
		}
	}
	return series
}

// runs returns those of a key in every invocation.
func (r Results) runs(key Key) (runs []Sample) {
	for _, s := range r.all(key) {
		if s.Error == "" {
			runs = append(runs, s.Runs...)
		}
	}
	return runs
}

func (r Results) capped(key Key) bool {
	return slices.ContainsFunc(r.runs(key), func(run Sample) bool { return run.Capped })
}

// over is a metric over the medians of the invocations that have figures for a key. If only one has, it is
// over that one's runs.
func (r Results) over(m metric, key Key) spread {
	var medians []float64
	var last spread
	for _, s := range r.all(key) {
		if v := m.over(s); v.median > 0 {
			medians, last = append(medians, v.median), v
		}
	}
	if len(medians) < 2 {
		return last
	}
	return spreadOf(medians)
}

// better returns the key for the better way of running its system, going by all invocations.
func (r Results) better(m metric, key Key) Key {
	other := Key{key.Row, key.Replicas, otherWay[key.System]}
	if m.beats(r.over(m, other).median, r.over(m, key).median) {
		return other
	}
	return key
}
