package trial

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/tools/lab/internal/faults"
	"github.com/perigeemq/perigee/tools/lab/internal/history"
	"github.com/perigeemq/perigee/tools/lab/internal/replicas"
)

// Result is the verdict on a trial, and how much it rests on.
type Result struct {
	Seed            uint64              `json:"seed"`
	Shape           Shape               `json:"shape"`
	Seconds         float64             `json:"seconds"`
	SlowestRecovery float64             `json:"slowest_recovery_seconds"`
	Faults          map[faults.Kind]int `json:"faults"`
	Struck          map[string]int      `json:"stages_struck,omitempty"`
	Archive         Archive             `json:"archive,omitzero"`
	Tally           history.Tally       `json:"tally"`
	Violations      []history.Violation `json:"violations,omitempty"`
	Dir             string              `json:"-"`
}

// FaultCount is the sum of Faults.
func (r *Result) FaultCount() (count int) {
	for _, n := range r.Faults {
		count += n
	}
	return count
}

// Has reports whether there is a violation of a kind.
func (r *Result) Has(kind history.Kind) bool {
	return slices.ContainsFunc(r.Violations, func(v history.Violation) bool { return v.Kind == kind })
}

// Report returns all that is needed to look into the violations.
func (r *Result) Report() string {
	schedule, err := os.ReadFile(filepath.Join(r.Dir, journalName))
	if err != nil {
		schedule = []byte(err.Error() + "\n")
	}
	var b strings.Builder
	fmt.Fprintf(&b, "The schedule of seed %d:\n%s\nSeed %d (%v) broke a promise:\n", r.Seed, schedule, r.Seed, r.Shape)
	for _, v := range r.Violations {
		fmt.Fprintf(&b, "  %v\n", v)
	}
	fmt.Fprintf(&b, "The logs, the data and the history are in %s\n", r.Dir)
	return b.String()
}

func (t *Trial) finish(ctx context.Context, result *Result) error {
	if err := t.Settle(ctx); err != nil {
		return err
	}
	if t.config.Shape.Upgrading {
		limited, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		if err := errors.Join(t.FinishUpgrade(limited), t.Settle(ctx)); err != nil {
			return err
		}
	}
	t.Note("the faults are over")
	if t.config.Shape.Archiving {
		if err := t.Await(ctx, t.archiving); err != nil {
			return err
		}
	}
	t.Load.StopSending()
	// Only leaders serve, so each replica leads once: its queues are derived separately, and may be wrong by themselves.
	for turn := range len(t.Cluster.Brokers(t.Cluster.Groups[0])) {
		if err := t.lead(ctx, turn); err != nil {
			return err
		}
		if err := t.checkHistory(ctx, result); err != nil || len(result.Violations) > 0 {
			return err
		}
	}
	if err := t.compareReplicas(ctx, result); err != nil || !t.config.Shape.Archiving {
		return err
	}
	return t.countArchive(result)
}

// lead makes the nth replica of each group its leader.
func (t *Trial) lead(ctx context.Context, n int) error {
	for _, group := range t.Cluster.Groups {
		brokers := t.Cluster.Brokers(group)
		if err := t.MakeLeader(ctx, brokers[n%len(brokers)]); err != nil {
			return err
		}
	}
	return nil
}

// checkHistory checks until nothing is missing that could still come, or patience ends. It is renewed while all that is
// missing is owed by ordered shared groups, and each of those is advancing.
func (t *Trial) checkHistory(ctx context.Context, result *Result) error {
	var h *history.History
	pause := 200 * time.Millisecond
	advancing := false
	check := func() error {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		recently := time.Now().Add(-longestStall)
		latest, err := t.Load.History(ctx)
		if err != nil {
			return err
		}
		h, t.last = latest, latest
		result.Tally, result.Violations = h.Tally(), history.Check(h)
		advancing = !slices.ContainsFunc(result.Violations, func(v history.Violation) bool { return v.Advanced.Before(recently) })
		certain := slices.DeleteFunc(slices.Clone(result.Violations), func(v history.Violation) bool { return v.Pending })
		if len(result.Violations) == 0 || len(certain) > 0 {
			result.Violations = certain // the others have not been waited for
			return nil
		}
		_ = sleep.For(ctx, pause) // a check costs too much to repeat at once
		pause = min(pause*3/2, patience/10)
		return result.Violations[0]
	}
	err := t.Await(ctx, check)
	for advancing && errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		t.Note("an ordered shared group is behind, and advancing")
		advancing = false
		err = t.Await(ctx, check)
	}
	if len(result.Violations) == 0 {
		return err
	}
	text, err := json.MarshalIndent(h, "", " ")
	return errors.Join(err, os.WriteFile(filepath.Join(t.config.Dir, "history.json"), text, 0o644))
}

func (t *Trial) compareReplicas(ctx context.Context, result *Result) error {
	limited, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var groups []replicas.Group
	for _, name := range t.Cluster.Groups {
		_, status, err := t.Cluster.AwaitLeader(limited, name)
		if err != nil {
			return err
		}
		g := replicas.Group{Committed: uint64(status.AppliedIndex)}
		for _, b := range t.Cluster.Brokers(name) {
			g.Replicas = append(g.Replicas, replicas.Replica{Name: b.Name, Store: b.Disk, Flipped: b.Flipped()})
		}
		groups = append(groups, g)
	}
	if err := t.Cluster.AwaitHealthy(limited); err != nil {
		return err
	}
	t.Note("stopping the brokers")
	t.Cluster.StopBrokers()
	for _, g := range groups {
		violations, err := replicas.Compare(ctx, g)
		if err != nil {
			return err
		}
		result.Violations = append(result.Violations, violations...)
	}
	return nil
}
