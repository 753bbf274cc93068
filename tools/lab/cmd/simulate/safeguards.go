package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/perigeemq/perigee/proto/safeguard"
	"github.com/perigeemq/perigee/tools/lab/internal/simulation"
)

// checkSafeguards takes out each safeguard in turn, and reports whether the lack of each one showed as a violation.
func checkSafeguards(ctx context.Context, o options) (passed bool, err error) {
	unproven := 0
	for _, name := range safeguard.All() {
		proven, err := checkSafeguard(ctx, o, name)
		if err != nil {
			return false, err
		}
		if !proven {
			unproven++
		}
	}
	fmt.Printf("%d safeguards taken out, %d of them unnoticed\n", len(safeguard.All()), unproven)
	return unproven == 0, nil
}

// checkSafeguard looks for a seed that shows a violation without the safeguard, and none with it.
func checkSafeguard(ctx context.Context, o options, name safeguard.Name) (proven bool, err error) {
	var found *simulation.Outcome
	s := &sweep{options: o, heard: func(_ simulation.Config, o *simulation.Outcome) bool {
		if found == nil && len(o.Violations) > 0 {
			found = o
		}
		return found == nil
	}}
	s.each.Without = name
	if err := s.run(ctx); err != nil {
		return false, err
	}
	if found == nil {
		fmt.Printf("without %s: no violation in %d faults\n", name, s.faults)
		return false, nil
	}
	fmt.Printf("without %s: seed %d (%v), within %d faults: %.200s\n", name, found.Seed, found.Shape, s.faults, found.Violations[0].Error())
	control := o.each
	control.Seed, control.Dir = found.Seed, filepath.Join(s.logs, "control")
	outcome, err := simulation.Run(ctx, control)
	if err == nil && len(outcome.Violations) > 0 {
		fmt.Print("That proves nothing, since with it too ", simulation.Report(control, outcome))
		return false, nil
	}
	if o.keep {
		fmt.Println("  The logs are in", s.logs)
		return err == nil, err
	}
	return err == nil, errors.Join(err, os.RemoveAll(s.logs))
}
