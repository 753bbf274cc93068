package cli

import (
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/perigeemq/perigee/proto/names"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

type consumeOptions struct {
	subscription               perigee.Subscription
	group                      string
	ordered, shared, broadcast bool
	// orderGiven and sharingGiven are set if the flags say whether the group is ordered, and whether it is shared.
	orderGiven, sharingGiven bool
	anyOrder                 bool
	invisible                time.Duration
	max                      int
	idle                     time.Duration

	// program is nil without --exec.
	program     *program
	concurrency int
	execTimeout time.Duration
}

func (a *app) consumeCommand() *cobra.Command {
	var (
		o           consumeOptions
		programName string
	)
	cmd := &cobra.Command{
		Use:   "consume TOPIC",
		Short: "Print a topic's messages, one a line, or run a program for each",
		Long: `Prints each body, or with --json each whole message, until --max, --idle or an interrupt stops it.
With --group it commits exactly what it printed, so the next run goes on from there.
Each key's messages come in the order sent, also from a topic that has been expanded, moved or migrated.
If several members share a group, that takes --ordered.

With --exec it runs a program for each message instead, with no shell. The program's arguments follow --.
It gets the body on its standard input, and PERIGEE_MESSAGE_KEY, _ID, _ATTEMPT and others in its
environment. Exit code 0 finishes the message, and anything else has it tried again later.

POSITION is earliest, latest, a time in RFC 3339, a duration ago such as 15m, QUEUE:OFFSET, id:ID, or
key:KEY (that key's first message). The last three concern one queue.`,
		Example: `  perigee consume orders --idle 2s
  perigee consume orders --group billing --max 100 --json
  perigee consume orders --from 15m --where "region = 'eu' AND total > 100"
  perigee consume jobs --group workers --shared --concurrency 4 --exec python3 -- work.py`,
		Args: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("exec") && cmd.ArgsLenAtDash() >= 0 {
				args = args[:cmd.ArgsLenAtDash()]
			}
			return arguments(names.Topic)(cmd, args)
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			flags := cmd.Flags()
			err := o.check(flags)
			if err == nil && flags.Changed("exec") {
				o.program, err = findProgram(programName, args[1:])
			}
			if err != nil {
				return err
			}
			o.subscription.Topic, o.orderGiven = args[0], o.anyOrder || flags.Changed("ordered")
			o.sharingGiven = flags.Changed("shared")
			return a.consume(cmd.Context(), o)
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&o.group, "group", "", "read as a member of this consumer `group`, and commit")
	positionFlag(flags, &o.subscription.From, "from", "where to start; with --group, only if the group is new (default earliest)")
	flags.IntVar(&o.max, "max", 0, "stop after `N` messages")
	durationFlag(flags, &o.idle, "idle", 0, "stop when no message has come for this long; fail if some are left that cannot be read")
	flags.BoolVar(&o.ordered, "ordered", false, "read as an ordered group, which keeps each key's order among all its members (default: as the group is)")
	flags.BoolVar(&o.anyOrder, "any-order", false, "read the queues that a topic has gained without waiting for the older ones")
	flags.BoolVar(&o.shared, "shared", false, "read as a shared group, whose members take single messages from any queue (default: as the group is)")
	durationFlag(flags, &o.invisible, "invisible", 0, "in a shared group, how long this member's messages stay away if it dies (default: the broker's consumer_lease)")
	filterFlags(flags, &o.subscription.Tags, &o.subscription.Where)
	flags.StringVar(&programName, "exec", "", "run this `PROGRAM` for each message; needs --group")
	flags.IntVar(&o.concurrency, "concurrency", 1, "with --exec, run up to `N` programs at once")
	durationFlag(flags, &o.execTimeout, "exec-timeout", 15*time.Minute, "with --exec, stop a program that runs longer, and count that as a failure")
	return cmd
}

// maxPrograms bounds --concurrency. Each running program takes a thread.
const maxPrograms = 1000

func (o *consumeOptions) check(flags *pflag.FlagSet) error {
	if err := names.ConsumerGroup.Check(o.group); err != nil && flags.Changed("group") {
		return usageError{err}
	}
	switch {
	case flags.Changed("max") && o.max < 1:
		return usagef("--max is %d; give 1 or more, or leave it out for no limit", o.max)
	case flags.Changed("idle") && o.idle == 0:
		return usagef("--idle is zero; give a time such as 2s, or leave it out to wait without end")
	case o.ordered && o.anyOrder:
		return usagef("--ordered and --any-order contradict each other; give one")
	case o.group == "" && (o.shared || flags.Changed("invisible")):
		return usagef("--shared and --invisible need --group")
	case flags.Changed("invisible") && (o.invisible < perigee.MinInvisible || o.invisible > perigee.MaxInvisible):
		return usagef("--invisible is %v; it must be from %v to %v", o.invisible, perigee.MinInvisible, perigee.MaxInvisible)
	case o.group == "" && flags.Changed("exec"):
		return usagef("--exec needs --group, which keeps what is finished and what is to be tried again")
	case !flags.Changed("exec") && (flags.Changed("concurrency") || flags.Changed("exec-timeout")):
		return usagef("--concurrency and --exec-timeout need --exec")
	case o.concurrency < 1 || o.concurrency > maxPrograms:
		return usagef("--concurrency is %d; it must be from 1 to %d", o.concurrency, maxPrograms)
	case o.execTimeout < time.Millisecond:
		return usagef("--exec-timeout is %v; it must be 1ms or more", o.execTimeout)
	}
	return nil
}
