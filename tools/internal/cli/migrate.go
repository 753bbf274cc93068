package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/admin-console/workflow"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

func (a *app) migrateCommand() *cobra.Command {
	var topic string
	release := a.releaseCommand(&topic)
	release.Flags().StringVar(&topic, "topic", "", "the migrating topic")
	_ = release.MarkFlagRequired("topic")
	cmd := noun("migrate", "Move topics to another cluster, keeping each key in order",
		a.migrateStartCommand(), a.migrateStatusCommand(), a.migrateResumeCommand(), a.migrateAbortCommand(), release, a.migrateForgetCommand())
	cmd.Long = "Move topics to another cluster. For each of these commands, --nameserver is the old cluster."
	return cmd
}

// discarding is a migration's --discard.
type discarding struct{ set, yes *bool }

func discardFlags(cmd *cobra.Command) discarding {
	return discarding{
		cmd.Flags().Bool("discard", false, "give up the messages that no group has read, that are kept for ever, or that a group has stopped reading"),
		cmd.Flags().BoolP("yes", "y", false, "with --discard on a terminal, do not ask first"),
	}
}

// confirmDiscard asks only on a terminal. In a script the flag is the operator's word.
func (a *app) confirmDiscard(ctx context.Context, d discarding, topics []string) error {
	skip := !*d.set || len(topics) == 0 || !a.asks(*d.yes)
	return a.confirm(ctx, skip, "give up the unread messages that the old cluster has of "+count(len(topics), "topic")+", and those that are kept for ever")
}

// chosen returns the topic named, or else all that are wanted.
func (a *app) chosen(ctx context.Context, client *admin.Client, named string, wanted func(admin.Topic) bool) (list []string, err error) {
	if named != "" {
		return []string{named}, nil
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	topics, err := client.Topics(ctx)
	for _, topic := range topics {
		if wanted(topic) {
			list = append(list, topic.Name)
		}
	}
	return list, err
}

func (a *app) migrateStartCommand() *cobra.Command {
	request := workflow.Request{Kind: admin.ChangeMigrate}
	var dryRun, all bool
	cmd := &cobra.Command{
		Use:     "start",
		Short:   "Create topics on another cluster, and switch their clients to it",
		Example: "  perigee migrate start --all --to-nameserver new.example:7870 --wait",
		Args:    arguments(),
	}
	topic, p, discard := topicFlag(cmd, "the topic to migrate"), patienceFlags(cmd), discardFlags(cmd)
	cmd.Flags().BoolVar(&all, "all", false, "migrate every topic")
	cmd.Flags().StringSliceVar(&request.NameServers, "to-nameserver", nil, "the new cluster's NameServers as the applications reach them, as `HOST:PORT[,...]`")
	cmd.Flags().IntVar(&request.Queues, "queues", 0, "number of queues on the new cluster (default: as many as now)")
	cmd.Flags().BoolVar(&dryRun, "dry-run", false, "print the plan, and change nothing")
	cmd.MarkFlagsOneRequired("topic", "all")
	cmd.MarkFlagsMutuallyExclusive("topic", "all")
	_ = cmd.MarkFlagRequired("to-nameserver")
	checkTopic := cmd.PreRunE
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
		if !all && !cmd.Flags().Changed("topic") {
			return usagef("give either --topic or --all")
		}
		return errors.Join(checkAddresses("to-nameserver", request.NameServers), checkTopic(cmd, args), checkQueues(cmd, request.Queues))
	}
	cmd.RunE = a.withRunner(func(ctx context.Context, client *admin.Client, runner *workflow.Runner, _ []string) error {
		topics, err := a.chosen(ctx, client, *topic, func(t admin.Topic) bool { return t.Successor == nil || !t.Successor.Finished })
		if err != nil {
			return err
		}
		// Every topic is planned before any is touched.
		request.Discard = *discard.set
		plans, err := each(ctx, a, topics, func(ctx context.Context, name string) (workflow.Plan, error) {
			request.Topic = name
			return runner.Plan(ctx, request)
		})
		if err != nil {
			return err
		}
		if dryRun {
			return a.printPlans(plans)
		}
		if err := a.confirmDiscard(ctx, discard, topics); err != nil {
			return err
		}
		next := 0
		if _, err := each(ctx, a, topics, func(ctx context.Context, _ string) (workflow.Status, error) {
			next++
			return runner.Start(ctx, plans[next-1].Request)
		}); err != nil {
			if next > 1 {
				a.note("The migration of %s has begun, and goes on. See: perigee migrate status", count(next-1, "topic"))
			}
			return err
		}
		return a.driveMigrations(ctx, runner, topics, p, request.Discard)
	})
	return cmd
}

func (a *app) printPlans(plans []workflow.Plan) error {
	list := []planJSON{}
	for _, plan := range plans {
		if list = append(list, planToJSON(plan)); !a.json {
			if err := a.printPlan(plan); err != nil {
				return err
			}
		}
	}
	if a.json {
		return a.printJSON(list)
	}
	return nil
}

func (a *app) driveMigrations(ctx context.Context, runner *workflow.Runner, topics []string, p *patience, discard bool) error {
	open, step := slices.Clone(topics), runner.Resume
	if discard {
		step = runner.Discard
	}
	err := a.drive(ctx, p, func() (now progress, _ error) {
		all, err := each(ctx, a, open, step)
		if err != nil {
			return now, err
		}
		open = open[:0]
		for _, s := range all {
			if workflow.Migrating(s.Topic) {
				if open, now.left = append(open, s.Topic.Name), now.left+1+remaining(s.Groups)+s.Parked+heldUpBy(s.Left); now.next == "" {
					now.next = s.Topic.Name + ": " + s.Next
				}
			}
		}
		now.done = len(open) == 0
		return now, nil
	})
	if err != nil {
		return err
	}
	all, err := each(ctx, a, topics, runner.Status)
	if err == nil {
		err = a.printMigrations(ctx, runner, all)
	}
	if len(open) > 0 {
		a.note("Not finished, so keep the old cluster running. Next: perigee migrate resume --wait")
	}
	return err
}

type migrationsJSON struct {
	Topics    []workflowJSON `json:"topics"`
	SwitchOff switchOffJSON  `json:"switch_off"`
}

type switchOffJSON struct {
	Ready       bool       `json:"ready"`
	NotBefore   string     `json:"not_before,omitempty"`
	Staying     []string   `json:"not_migrated,omitempty"`
	Migrating   []string   `json:"migrating,omitempty"`
	Holding     []string   `json:"holding,omitempty"`
	NameServers [][]string `json:"new_nameservers,omitempty"`
	Next        string     `json:"next"`
}

// printMigrations also fails if some status is incomplete.
func (a *app) printMigrations(ctx context.Context, runner *workflow.Runner, all []workflow.Status) (incomplete error) {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	h, err := runner.Handover(ctx)
	if err != nil {
		return err
	}
	out := migrationsJSON{[]workflowJSON{}, switchOffJSON{h.Ready, formatTime(h.NotBefore), h.Staying, h.Migrating, h.Holding, h.Clusters, h.Next}}
	incomplete = h.Incomplete
	for _, s := range all {
		if s.Incomplete != nil {
			incomplete = s.Incomplete
		}
		if out.Topics = append(out.Topics, statusToJSON(s)); !a.json {
			if err := a.printStatus(s); err != nil {
				return err
			}
			fmt.Fprintln(a.out)
		}
	}
	if a.json {
		return errors.Join(a.printJSON(out), incomplete)
	}
	fmt.Fprintln(a.out, escape(h.Next))
	return incomplete
}

// migrationsCommand makes a command for one topic, or by default all that are wanted.
func (a *app) migrationsCommand(verb, summary string, wanted func(admin.Topic) bool, run func(context.Context, *workflow.Runner, []string) error) *cobra.Command {
	cmd := &cobra.Command{Use: verb, Short: summary, Args: arguments()}
	topic := topicFlag(cmd, "only this topic")
	cmd.RunE = a.withRunner(func(ctx context.Context, client *admin.Client, runner *workflow.Runner, _ []string) error {
		topics, err := a.chosen(ctx, client, *topic, wanted)
		if err != nil {
			return err
		}
		return run(ctx, runner, topics)
	})
	return cmd
}

func (a *app) migrateStatusCommand() *cobra.Command {
	begun := func(t admin.Topic) bool { return workflow.Migrating(t) || t.Successor != nil }
	return a.migrationsCommand("status", "Show what is left, and whether the old cluster can be switched off", begun,
		func(ctx context.Context, runner *workflow.Runner, topics []string) error {
			all, err := a.measured(ctx, runner, topics)
			if err != nil {
				return err
			}
			return a.printMigrations(ctx, runner, all)
		})
}

func (a *app) migrateResumeCommand() *cobra.Command {
	var p *patience
	var discard discarding
	// A migration that has finished may still have something to give up.
	due := func(t admin.Topic) bool { return workflow.Migrating(t) || *discard.set && t.Successor != nil }
	cmd := a.migrationsCommand("resume", "Go on with the migrations under way", due,
		func(ctx context.Context, runner *workflow.Runner, topics []string) error {
			if err := a.confirmDiscard(ctx, discard, topics); err != nil {
				return err
			}
			return a.driveMigrations(ctx, runner, topics, p, *discard.set)
		})
	p, discard = patienceFlags(cmd), discardFlags(cmd)
	return cmd
}

func (a *app) migrateAbortCommand() *cobra.Command {
	abortable := func(t admin.Topic) bool { return workflow.Migrating(t) && t.Successor == nil }
	return a.migrationsCommand("abort", "Take back the migrations that have not yet closed their old queues", abortable,
		func(ctx context.Context, runner *workflow.Runner, topics []string) error {
			if len(topics) == 0 {
				return errors.New("no migration can be aborted; one that has closed its old queues can only be finished. See `perigee migrate status`")
			}
			all, err := each(ctx, a, topics, runner.Abort)
			if err != nil {
				return err
			}
			return a.printMigrations(ctx, runner, all)
		})
}
