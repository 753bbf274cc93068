package cli

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

// letterAction is what resend and drop differ in.
type letterAction struct {
	settle func(*admin.Client, context.Context, admin.DeadLetterBox, []admin.DeadLetterID) ([]admin.DeadLetterResult, error)
	// verb and done are for dead letters, and the other two for transactions.
	verb, done, transactionVerb, transactionDone string
	destructive                                  bool
}

func (a *app) dlqResendCommand() *cobra.Command {
	return a.settleCommand(&cobra.Command{
		Use:   "resend GROUP",
		Short: "Deliver dead letters to their group again",
		Long: `Resends those named by --id, or else all. They reach this group only, as a first attempt, and leave the
dead-letter queue. With --transactions it commits them, so that every group gets them.`,
		Example: "  perigee dlq resend billing\n  perigee dlq resend billing --topic orders",
	}, letterAction{(*admin.Client).ResendDeadLetters, "resend", "resent", "commit", "committed", false})
}

func (a *app) dlqDropCommand() *cobra.Command {
	return a.settleCommand(&cobra.Command{
		Use:   "drop GROUP",
		Short: "Discard dead letters",
		Long:  "Discards those named by --id, or else all. With --transactions it rolls them back.",
	}, letterAction{(*admin.Client).DropDeadLetters, "drop", "dropped", "roll back", "rolled back", true})
}

func (a *app) settleCommand(cmd *cobra.Command, action letterAction) *cobra.Command {
	var named []string
	var ids []admin.DeadLetterID
	cmd.Flags().StringSliceVar(&named, "id", nil, "only these dead letters, as `ID[,...]`")
	yes := yesFlag(cmd)
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if flags := cmd.Flags(); flags.Changed("id") && flags.Changed("topic") {
			return usagef("give either --id or --topic")
		}
		seen := make(map[admin.DeadLetterID]bool)
		for _, text := range named {
			id, err := admin.ParseDeadLetterID(text)
			if err != nil {
				return usageError{err}
			}
			if !seen[id] {
				seen[id], ids = true, append(ids, id)
			}
		}
		return nil
	}
	return a.letterCommand(cmd, func(ctx context.Context, client *admin.Client, query admin.DeadLetterQuery) error {
		things := letterNoun(query.DeadLetterBox)
		if query.Transactions {
			action.verb, action.done = action.transactionVerb, action.transactionDone
		}
		// All are listed first, so that one that fails again at once is not resent a second time.
		if len(named) == 0 {
			collect := func(l *admin.DeadLetter) error { ids = append(ids, l.ID); return nil }
			if _, err := a.eachLetter(ctx, client, query, math.MaxInt, collect); err != nil {
				return err
			}
		}
		if len(ids) == 0 {
			a.note("Group %s has no %ss.", query.Group, things)
			return nil
		}
		if action.destructive || query.Transactions && len(named) == 0 {
			if err := a.confirm(ctx, *yes, fmt.Sprintf("%s %s of group %s", action.verb, count(len(ids), things), query.Group)); err != nil {
				return err
			}
		}
		return a.settleLetters(ctx, client, query.DeadLetterBox, ids, action)
	})
}

// letterResultJSON is what --json prints of each letter that was to be resent or dropped.
type letterResultJSON struct {
	ID     admin.DeadLetterID `json:"id"`
	Result string             `json:"result"`
	Error  string             `json:"error,omitempty"`
}

func (a *app) settleLetters(ctx context.Context, client *admin.Client, box admin.DeadLetterBox, ids []admin.DeadLetterID, action letterAction) error {
	done := 0
	for chunk := range slices.Chunk(ids, letterPage) {
		if ctx.Err() != nil {
			break
		}
		bounded, cancel := a.finishing(ctx)
		results, _ := action.settle(client, bounded, box, chunk) // each result has its own error
		cancel()
		// Work goes on if standard output fails. The writer keeps the error for Main.
		for _, r := range results {
			line := letterResultJSON{ID: r.ID, Result: action.done}
			if r.Err != nil {
				line.Result, line.Error = "failed", r.Err.Error()
			} else {
				done++
			}
			switch {
			case a.json:
				_ = a.printJSON(line)
			case r.Err != nil:
				fmt.Fprintf(a.out, "%s  %s: %s\n", r.ID, line.Result, escape(line.Error))
			default:
				fmt.Fprintf(a.out, "%s  %s\n", r.ID, line.Result)
			}
		}
		_ = a.out.Flush() // a second signal may end the process during the next page
	}
	if done < len(ids) {
		return fmt.Errorf("%s %d of %s", action.done, done, count(len(ids), letterNoun(box)))
	}
	a.note("Done: %s %s.", action.done, count(done, letterNoun(box)))
	return nil
}
