package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

type offsetMoveJSON struct {
	Queue          int    `json:"queue"`
	Reader         string `json:"member,omitempty"`
	Before         int64  `json:"before"`
	After          int64  `json:"after"`
	FinishedAhead  int64  `json:"finished_ahead,omitempty"`
	FinishedPassed int64  `json:"finished_passed,omitempty"`
}

func (a *app) groupSeekCommand() *cobra.Command {
	var spec admin.SeekSpec
	cmd := &cobra.Command{
		Use: "seek GROUP", Short: "Move a group's offsets in a topic, while it runs or not",
		Long: "On a terminal it says what that delivers again and passes over, and asks first. It then passes over nothing that has\narrived since.",
		Example: `  perigee group seek billing --topic orders --to 15m --dry-run
  perigee group seek billing --topic orders --to earliest`,
		Args: arguments(names.ConsumerGroup),
	}
	yes := askFlag(cmd)
	cmd.RunE = a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
		spec.Group = args[0]
		a.noteOtherCluster(ctx, client, spec.Topic)
		if !spec.DryRun && a.asks(*yes) {
			plan, err := client.PlanSeek(ctx, spec)
			if err != nil {
				return err
			}
			again, skipped := countMoves(plan.Moves)
			action := fmt.Sprintf("make %s read %s of topic %s again, and pass over %s", readerText(spec.Group, spec.Reader), again, spec.Topic, skipped)
			if retries := retriesThatStay(ctx, client, spec); retries != "" {
				action += ". " + retries
			}
			if err := a.confirm(cmd.Context(), false, action); err != nil {
				return err
			}
			spec.Planned = &plan
		}

		ctx, cancel := a.bounded(cmd.Context())
		defer cancel()
		moves, err := client.SeekGroup(ctx, spec)
		if err != nil {
			return err
		}
		err = a.printMoves(spec, moves)
		if retries := retriesThatStay(ctx, client, spec); retries != "" {
			a.note("%s.", retries)
		}
		return err
	})
	flags := cmd.Flags()
	flags.StringVar(&spec.Topic, "topic", "", "the `TOPIC` in which to move")
	positionFlag(flags, &spec.To, "to",
		"earliest, latest, a time, a duration ago, or in one queue QUEUE:OFFSET, id:ID or key:KEY")
	flags.StringVar(&spec.Reader, "member", "", "in a broadcast group, the `NAME` of the one member to move")
	flags.BoolVar(&spec.DryRun, "dry-run", false, "only show what would move")
	_, _ = cmd.MarkFlagRequired("topic"), cmd.MarkFlagRequired("to") // both exist
	return cmd
}

// countMoves says how many messages a seek delivers again, and how many it passes over.
func countMoves(moves []admin.OffsetMove) (again, skipped string) {
	var back, on int64
	for _, m := range moves {
		back, on = back+m.Replayed(), on+m.Skipped()
	}
	return count(back, "message"), count(on, "message")
}

// retriesThatStay returns a sentence, without its full stop, about the retries that a seek leaves. It is empty if there are none.
func retriesThatStay(ctx context.Context, client *admin.Client, spec admin.SeekSpec) string {
	const stay = "A seek leaves retries alone, so "
	d, err := client.DescribeGroup(ctx, spec.Group)
	if err != nil || d.WaitingRetries == nil {
		return stay + "any that are under way still arrive"
	}
	var due int64
	whose := ""
	for _, q := range d.Queues {
		if q.Topic != spec.Topic {
			whose = " in all of the group's topics"
		} else if spec.Reader == "" || q.Reader == spec.Reader {
			due += q.RetryLag
		}
	}
	if due+*d.WaitingRetries == 0 {
		return ""
	}
	return fmt.Sprintf(stay+"these still arrive: %s due, and %d not yet due%s", count(due, "retry"), *d.WaitingRetries, whose)
}

func (a *app) printMoves(spec admin.SeekSpec, moves []admin.OffsetMove) error {
	if a.json {
		list := make([]offsetMoveJSON, len(moves))
		for i, m := range moves {
			list[i] = offsetMoveJSON(m)
		}
		return a.printJSON(list)
	}
	again, skipped := countMoves(moves)
	t := a.table("TOPIC", "QUEUE", "BEFORE", "AFTER", "CHANGE")
	for _, m := range moves {
		t.row(topicAndReader(spec.Topic, m.Reader), m.Queue, m.Before, m.After, fmt.Sprintf("%+d", m.After-m.Before))
	}
	err := t.end()
	if len(moves) > 0 && isBefore(spec.To, moves[0]) {
		a.note("The messages before offset %d are gone, so that is as far back as the group can go.", moves[0].After)
	}
	if spec.DryRun {
		a.note("Nothing has moved. Without --dry-run, the group would read %s again and pass over %s.", again, skipped)
	} else {
		a.note("The group reads %s again and passes over %s.", again, skipped)
	}
	return err
}

// isBefore reports whether a position names an offset before the one that a move ends at.
func isBefore(to perigee.Position, m admin.OffsetMove) bool {
	var queue int
	var offset int64
	_, err := fmt.Sscanf(to.String()+"\n", "%d:%d\n", &queue, &offset)
	return err == nil && queue == m.Queue && offset < m.After
}

func (a *app) groupPauseCommand(verb, summary string, call func(*admin.Client, context.Context, string) error, paused bool) *cobra.Command {
	return &cobra.Command{
		Use: verb + " GROUP", Short: summary, Args: arguments(names.ConsumerGroup),
		RunE: a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
			switch err := call(client, ctx, args[0]); {
			case err != nil:
				return err
			case a.json:
				return a.printJSON(struct {
					Name   string `json:"name"`
					Paused bool   `json:"paused"`
				}{args[0], paused})
			case paused:
				a.note("Paused group %s. To go on: perigee group resume %s", args[0], shellWord(args[0]))
			default:
				a.note("Resumed group %s.", args[0])
			}
			return nil
		}),
	}
}

func (a *app) groupSkipCommand() *cobra.Command {
	var (
		spec   admin.SkipSpec
		offset int64
	)
	cmd := &cobra.Command{
		Use: "skip GROUP", Short: "Make a dead letter of a message that holds up a group",
		Long: `Make a dead letter of a message that an ordered group keeps retrying, so that its key goes on.
If only one queue has such a message, no flag is needed. On a terminal it then names the message, and asks first.

A message is either skipped or delivered. If a member has already been given it, the command fails and
says so, and makes no dead letter.`,
		Args: arguments(names.ConsumerGroup),
	}
	flags := cmd.Flags()
	flags.StringVar(&spec.Topic, "topic", "", "the message's `TOPIC`")
	flags.IntVar(&spec.Queue, "queue", 0, "the message's `QUEUE`")
	flags.Int64Var(&offset, "offset", 0, "the message's `OFFSET`, to skip one that is not reported as failing; needs --topic and --queue")
	flags.StringVar(&spec.Reader, "member", "", "in a broadcast group, the `NAME` of the member that is held up")
	flags.BoolVar(&spec.OnlyFailing, "only-failing", false, "with --offset, do nothing if that message has been skipped, or no longer fails")
	yes := askFlag(cmd)
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if flags.Changed("offset") && (spec.Topic == "" || !flags.Changed("queue") || offset < 0) {
			return usagef("--offset needs --topic and --queue, and must not be negative")
		}
		return nil
	}
	cmd.RunE = a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
		if spec.Group = args[0]; flags.Changed("offset") {
			spec.Offset = &offset
		} else if err := a.chooseFailing(ctx, cmd, client, &spec, *yes); err != nil {
			return err
		}
		ctx, cancel := a.bounded(cmd.Context())
		defer cancel()
		skipped, err := client.Skip(ctx, spec)
		switch {
		case err != nil:
			return err
		case a.json:
			return a.printJSON(struct {
				Topic      string `json:"topic"`
				Queue      int    `json:"queue"`
				Offset     int64  `json:"offset"`
				Retry      bool   `json:"retry"`
				DeadLetter bool   `json:"dead_letter"`
			}{spec.Topic, spec.Queue, skipped.Offset, skipped.Retry, !skipped.Expired})
		case skipped.Expired:
			a.note("Skipped offset %d of queue %d of %s. Retention had deleted it, so there is no dead letter.", skipped.Offset, spec.Queue, spec.Topic)
		case skipped.Retry:
			a.note("Skipped a retry in queue %d of %s. To see it: perigee dlq list %s", spec.Queue, spec.Topic, shellWord(spec.Group))
		default:
			a.note("Skipped offset %d of queue %d of %s. It is a dead letter, and will not be delivered. To see it: perigee dlq list %s", skipped.Offset, spec.Queue, spec.Topic, shellWord(spec.Group))
		}
		return nil
	})
	return cmd
}

// chooseFailing completes spec with the one failing message that fits what it has, and on a terminal asks about that.
func (a *app) chooseFailing(ctx context.Context, cmd *cobra.Command, client *admin.Client, spec *admin.SkipSpec, yes bool) error {
	hasQueue := cmd.Flags().Changed("queue")
	d, err := client.DescribeGroup(ctx, spec.Group)
	if err != nil {
		return err
	}
	failing := slices.DeleteFunc(d.Queues, func(q admin.GroupQueue) bool {
		return q.Failing == nil || spec.Topic != "" && q.Topic != spec.Topic || hasQueue && q.Queue != spec.Queue || spec.Reader != "" && q.Reader != spec.Reader
	})
	switch {
	case len(failing) == 1:
		q := failing[0]
		spec.Topic, spec.Queue, spec.Reader, spec.Offset, spec.OnlyFailing = q.Topic, q.Queue, q.Reader, &q.Failing.Offset, true
		return a.confirm(cmd.Context(), !a.asks(yes), fmt.Sprintf("make a dead letter of offset %d of queue %d of %s, which has failed %s with %.200q",
			q.Failing.Offset, q.Queue, q.Topic, count(q.Failing.Attempts, "time"), q.Failing.Error))
	case len(failing) > 1:
		return fmt.Errorf("a message is failing in each of %d queues; choose one with --topic and --queue, as `perigee group describe %s` shows", len(failing), shellWord(spec.Group))
	case d.Incomplete != nil:
		return d.Incomplete
	}
	return errcode.New(errcode.MessageNotFound, "no member of group %s reports such a failing message; to skip one all the same, give --topic, --queue and --offset", spec.Group)
}

func (a *app) groupDeleteCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "delete GROUP", Short: "Delete the offsets and settings of a group that has no members", Args: arguments(names.ConsumerGroup)}
	yes := yesFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if err := a.confirm(cmd.Context(), *yes, fmt.Sprintf("delete consumer group %q and its offsets", args[0])); err != nil {
			return err
		}
		return a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
			a.noteOtherClusterOfGroup(ctx, client, args[0])
			if err := client.DeleteGroup(ctx, args[0]); err != nil {
				return err
			}
			if a.json {
				return a.printJSON(struct {
					Name    string `json:"name"`
					Deleted bool   `json:"deleted"`
				}{args[0], true})
			}
			a.note("Deleted group %s.", args[0])
			return nil
		})(cmd, args)
	}
	return cmd
}
