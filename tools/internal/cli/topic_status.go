package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/admin-console/workflow"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

type changeJSON struct {
	Kind         string `json:"kind"`
	Step         string `json:"step"`
	Epoch        int    `json:"layout_epoch"`
	QueuesBefore int    `json:"queues_before"`
	QueuesAfter  int    `json:"queues_after"`
	Started      string `json:"started"`
	Ended        string `json:"ended,omitempty"`
	Reason       string `json:"reason,omitempty"`
}

func changeToJSON(c admin.Change) changeJSON {
	return changeJSON{string(c.Kind), string(c.Step), c.Epoch, c.QueuesBefore, c.QueuesAfter, formatTime(c.Started), formatTime(c.Ended), c.Reason}
}

func (c changeJSON) String() string {
	return fmt.Sprintf("%s from %d to %s, begun %s, %s", c.Kind, c.QueuesBefore, count(c.QueuesAfter, "queue"), c.Started, c.Step)
}

type workflowJSON struct {
	Topic     string      `json:"topic"`
	Queues    int         `json:"queues"`
	Phase     string      `json:"phase"`
	Abortable bool        `json:"abortable"`
	Change    *changeJSON `json:"change"`
	Groups    []drainJSON `json:"groups"`
	Parked    int64       `json:"parked"`
	Left      []leftJSON  `json:"left_behind,omitempty"`
	Next      string      `json:"next"`
	Error     string      `json:"error,omitempty"`
}

type drainJSON struct {
	Group     string `json:"group"`
	Ordered   bool   `json:"ordered"`
	Paused    bool   `json:"paused"`
	Members   int    `json:"members"`
	Remaining int64  `json:"remaining"`
	Done      bool   `json:"done"`
	// Estimate is null while nothing moves.
	Estimate *float64 `json:"estimate_seconds"`
}

func drainsToJSON(groups []workflow.GroupStatus) []drainJSON {
	out := make([]drainJSON, len(groups))
	for i, g := range groups {
		if out[i] = (drainJSON{Group: g.Name, Ordered: g.Ordered, Paused: g.Paused, Members: g.Members, Remaining: g.Remaining, Done: g.Done}); g.Rate > 0 {
			out[i].Estimate = new(g.Estimate.Seconds())
		}
	}
	return out
}

type leftJSON struct {
	Reason   workflow.Reason `json:"reason"`
	Messages int64           `json:"messages"`
	Holds    bool            `json:"holds"`
	Next     string          `json:"next"`
}

func leftToJSON(all []workflow.Left) []leftJSON {
	out := make([]leftJSON, len(all))
	for i, l := range all {
		out[i] = leftJSON(l)
	}
	return out
}

// printLeft prints a table, after an empty line, of what some topics would leave behind, if anything.
func (a *app) printLeft(byTopic map[string][]workflow.Left) error {
	maps.DeleteFunc(byTopic, func(_ string, all []workflow.Left) bool { return len(all) == 0 })
	if len(byTopic) == 0 {
		return nil
	}
	fmt.Fprintln(a.out)
	t := a.table("TOPIC", "LEFT-BEHIND", "MESSAGES", "NEXT")
	for _, topic := range slices.Sorted(maps.Keys(byTopic)) {
		for _, l := range byTopic[topic] {
			messages := strconv.FormatInt(l.Messages, 10)
			if l.Reason == workflow.ReasonUnknown {
				messages = "-"
			}
			t.row(topic, l.Reason, messages, l.Next)
		}
	}
	return t.end()
}

// heldUpBy counts the messages that hold a workflow up.
func heldUpBy(all []workflow.Left) (n int64) {
	for _, l := range all {
		if l.Holds {
			n += l.Messages
		}
	}
	return n
}

func statusToJSON(s workflow.Status) workflowJSON {
	out := workflowJSON{
		Topic: s.Topic.Name, Queues: len(s.Topic.Queues), Phase: string(s.Phase), Abortable: s.Abortable,
		Groups: drainsToJSON(s.Groups), Parked: s.Parked, Left: leftToJSON(s.Left), Next: s.Next,
	}
	if s.Phase != workflow.PhaseNone {
		out.Change = new(changeToJSON(s.Change))
	}
	if s.Incomplete != nil {
		out.Error = s.Incomplete.Error()
	}
	return out
}

func (a *app) printStatus(s workflow.Status) error {
	if a.json {
		return a.printJSON(statusToJSON(s))
	}
	t := a.table()
	t.row("Topic:", s.Topic.Name)
	if s.Phase != workflow.PhaseNone {
		change := changeToJSON(s.Change)
		change.Step = string(s.Phase) // the step does not tell draining from done
		t.row("Change:", change)
	}
	t.row("Phase:", s.Phase)
	t.row("Next:", s.Next)
	if err := errors.Join(t.end(), a.printLeft(map[string][]workflow.Left{s.Topic.Name: s.Left})); err != nil || len(s.Groups) == 0 {
		return err
	}
	fmt.Fprintln(a.out)
	t = a.table("GROUP", "ORDERED", "MEMBERS", "REMAINING", "ESTIMATE")
	for _, g := range s.Groups {
		ordered := "no"
		if g.Ordered {
			ordered = "yes"
		}
		t.row(g.Name, ordered, g.Members, figure(g.Remaining, s.Incomplete), estimate(g))
	}
	return t.end()
}

func estimate(g workflow.GroupStatus) string {
	switch {
	case g.Done && g.Remaining > 0:
		return "released"
	case g.Done:
		return "done"
	case g.Paused:
		return "paused"
	case g.Members == 0:
		return "no consumer"
	case g.Rate == 0:
		return "not moving"
	}
	return max(g.Estimate.Round(time.Second), time.Second).String()
}

// lookAgain is how long a status waits for the second look that an estimate takes: more than the time
// between a consumer's commits.
const lookAgain = 1200 * time.Millisecond

// measured returns the status of topics, with estimates for the groups that are draining.
func (a *app) measured(ctx context.Context, runner *workflow.Runner, topics []string) (all []workflow.Status, err error) {
	for look := 1; ; look++ {
		if all, err = each(ctx, a, topics, runner.Status); err != nil {
			return nil, err
		}
		draining := slices.ContainsFunc(all, func(s workflow.Status) bool {
			return slices.ContainsFunc(s.Groups, func(g workflow.GroupStatus) bool { return !g.Done && !g.Paused && g.Members > 0 })
		})
		if !draining || look == 2 {
			return all, nil
		}
		if err := sleep.For(ctx, lookAgain); err != nil {
			return nil, err
		}
	}
}

func (a *app) topicStatusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status TOPIC",
		Short: "Show a topic's last change, and what each group has left to drain",
		Args:  arguments(names.Topic),
		RunE: a.withRunner(func(ctx context.Context, _ *admin.Client, runner *workflow.Runner, args []string) error {
			all, err := a.measured(ctx, runner, args)
			if err != nil {
				return err
			}
			return errors.Join(a.printStatus(all[0]), all[0].Incomplete)
		}),
	}
}
