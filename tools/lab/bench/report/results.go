// Package report keeps the benchmark's results, holds them against the targets, and renders them.
package report

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"time"
)

// Results are one or more invocations, oldest first.
type Results struct {
	Invocations []*Invocation `json:"invocations"`
}

// Invocation is one run of the command. Only its own series may be compared with each other.
type Invocation struct {
	Started time.Time `json:"started"`
	Seconds float64   `json:"seconds"`
	Machine string    `json:"machine"`
	// Backed is how much free memory was kept from going back to a virtual machine's host.
	Backed int64 `json:"backed_bytes"`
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
	Notes   string `json:"notes"`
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

// Sample is one run. Zero means not measured.
type Sample struct {
	Messages int64   `json:"messages,omitempty"`
	Size     int     `json:"body_bytes,omitempty"`
	Seconds  float64 `json:"seconds,omitempty"`
	// Capped says that the sender stopped at the time cap, with less than the volume.
	Capped bool `json:"capped,omitempty"`
	// The CPU time is the whole run's, and that of the servers is the sum of all.
	ServerCPUSeconds float64 `json:"server_cpu_seconds,omitempty"`
	ClientCPUSeconds float64 `json:"client_cpu_seconds,omitempty"`
	// The memory is the peak of the largest server.
	AnonymousBytes int64 `json:"anonymous_bytes,omitempty"`
	HeapBytes      int64 `json:"heap_bytes,omitempty"`

	P50Seconds     float64 `json:"p50_seconds,omitempty"`
	P99Seconds     float64 `json:"p99_seconds,omitempty"`
	RestartSeconds float64 `json:"restart_seconds,omitempty"`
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
		var r Results
		if err := json.Unmarshal(text, &r); err != nil {
			return Results{}, fmt.Errorf("%s is not a file of results: %w", path, err)
		}
		if len(r.Invocations) == 0 || slices.ContainsFunc(r.Invocations, func(in *Invocation) bool { return in == nil || slices.Contains(in.Series, nil) }) {
			return Results{}, fmt.Errorf("%s holds no results", path)
		}
		merged.Invocations = append(merged.Invocations, r.Invocations...)
	}
	slices.SortStableFunc(merged.Invocations, func(a, b *Invocation) int { return a.Started.Compare(b.Started) })
	merged.Invocations = slices.CompactFunc(merged.Invocations, func(a, b *Invocation) bool { return a.Started.Equal(b.Started) })
	return merged, nil
}

// Save writes base.json, base.md and base.svg.
func (r Results) Save(base string) error {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	for extension, content := range map[string]string{".json": string(text) + "\n", ".md": r.Markdown(), ".svg": r.Chart()} {
		if err := os.WriteFile(base+extension, []byte(content), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// shown is a series and the number of its invocation, from 1.
type shown struct {
	*Series
	invocation int
}

// latest returns the latest series of each row, number of replicas and system, in that order.
func (r Results) latest() []shown {
	var all []shown
	for i, in := range slices.Backward(r.Invocations) {
		for _, s := range in.Series {
			if !slices.ContainsFunc(all, func(other shown) bool { return other.Key == s.Key }) {
				all = append(all, shown{s, i + 1})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b shown) int {
		return cmp.Or(cmp.Compare(a.Row.rank(), b.Row.rank()), cmp.Compare(a.Replicas, b.Replicas),
			cmp.Compare(slices.Index(systemOrder, a.System), slices.Index(systemOrder, b.System)))
	})
	return all
}
