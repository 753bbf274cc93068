package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/admin-console/workflow"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// patience says how long a command keeps a workflow going.
type patience struct {
	wait bool
	idle time.Duration
}

func patienceFlags(cmd *cobra.Command) *patience {
	p := new(patience)
	cmd.Flags().BoolVar(&p.wait, "wait", false, "stay until it is done, however long nothing moves")
	durationFlag(cmd.Flags(), &p.idle, "idle", 3*time.Second, "return when nothing has moved for this long")
	cmd.MarkFlagsMutuallyExclusive("wait", "idle")
	return p
}

// progress is where one step has left a workflow. Any change of it counts as a move.
type progress struct {
	done bool
	left int64
	next string
}

// drive repeats step until it is done, or patience ends. With --wait a failure is only noted.
func (a *app) drive(ctx context.Context, p *patience, step func() (progress, error)) error {
	var last progress
	for moved := time.Now(); ; {
		now, err := step()
		if err != nil {
			if !p.wait || ctx.Err() != nil || last == (progress{}) {
				return err
			}
			now = progress{next: "Trying again: " + err.Error()}
		}
		if now != last {
			moved = time.Now()
		}
		if now.done || !p.wait && time.Since(moved) >= p.idle {
			return nil
		}
		if now.next != last.next {
			a.note("%s", now.next)
		}
		last = now
		if err := sleep.For(ctx, 200*time.Millisecond); err != nil {
			return err
		}
	}
}

func remaining(groups []workflow.GroupStatus) (n int64) {
	for _, g := range groups {
		if !g.Done {
			n += g.Remaining
		}
	}
	return n
}

// each calls fn for every topic, with --timeout for each, and stops at the first failure.
func each[Result any](ctx context.Context, a *app, topics []string, fn func(context.Context, string) (Result, error)) (all []Result, err error) {
	for _, topic := range topics {
		request, cancel := a.bounded(ctx)
		result, err := fn(request, topic)
		cancel()
		if err != nil && len(topics) > 1 {
			err = fmt.Errorf("topic %s: %w", topic, err)
		}
		if err != nil {
			return nil, err
		}
		all = append(all, result)
	}
	return all, nil
}

// withRunner is withAdmin for a command that may run long: its context ends only at an interrupt.
func (a *app) withRunner(run func(ctx context.Context, client *admin.Client, runner *workflow.Runner, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		client, err := a.connectAdmin(cmd.Context())
		if err != nil {
			return err
		}
		defer client.Close()
		return run(cmd.Context(), client, workflow.New(client), args)
	}
}
