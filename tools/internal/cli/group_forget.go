package cli

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

type forgottenJSON struct {
	Group      string `json:"group"`
	Topic      string `json:"topic"`
	Generation int64  `json:"generation"`
	Reader     string `json:"member,omitempty"`
	Forgotten  bool   `json:"forgotten"`
	Unfinished int64  `json:"unfinished"`
}

func (a *app) groupForgetCommand() *cobra.Command {
	var spec admin.ForgetSpec
	cmd := &cobra.Command{
		Use:   "forget GROUP",
		Short: "End a group's subscription to one topic, and so its hold on the messages",
		Long: "Drops the group's offsets and retries in the topic, so that retention can delete what it has not finished. Its other\n" +
			"topics stay. No running member may read with those offsets. On a terminal it asks first.",
		Example: "  perigee group forget billing --topic orders --dry-run\n  perigee group forget caches --topic prices --member host-7",
		Args:    arguments(names.ConsumerGroup),
	}
	flags := cmd.Flags()
	flags.StringVar(&spec.Topic, "topic", "", "the `TOPIC` that the group is to give up")
	flags.StringVar(&spec.Reader, "member", "", "in a broadcast group, the `NAME` of the one member to forget")
	flags.BoolVar(&spec.DryRun, "dry-run", false, "only show what would be given up")
	yes := askFlag(cmd)
	_ = cmd.MarkFlagRequired("topic") // it exists
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if err := names.Topic.Check(spec.Topic); err != nil {
			return usageError{err}
		}
		return nil
	}
	cmd.RunE = a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
		spec.Group = args[0]
		a.noteOtherCluster(ctx, client, spec.Topic)
		subject := func(f admin.Forgotten) string {
			return fmt.Sprintf("the offsets of %s in topic %s (id %d), with %s that it has not finished",
				readerText(spec.Group, spec.Reader), spec.Topic, f.Generation, count(f.Unfinished, "message"))
		}
		if !spec.DryRun && a.asks(*yes) {
			plan := spec
			plan.DryRun = true
			planned, err := client.ForgetSubscription(ctx, plan)
			if err == nil {
				err = a.confirm(cmd.Context(), false, "give up "+subject(planned))
			}
			if err != nil {
				return err
			}
			spec.Generation = planned.Generation
		}

		ctx, cancel := a.bounded(cmd.Context())
		defer cancel()
		switch f, err := client.ForgetSubscription(ctx, spec); {
		case err != nil:
			return err
		case a.json:
			return a.printJSON(forgottenJSON{spec.Group, spec.Topic, f.Generation, spec.Reader, !spec.DryRun, f.Unfinished})
		case spec.DryRun:
			a.note("Nothing was changed. Without --dry-run, this gives up %s.", subject(f))
		default:
			a.note("Gave up %s. Retention may now delete them.", subject(f))
		}
		return nil
	})
	return cmd
}
