package cli

import (
	"context"
	"fmt"
	"math"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/proto/names"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

const (
	// letterPage is how many dead letters one request lists or settles.
	letterPage = 1000
	// maxListedLetters bounds a table, which is held in memory. Export has no bound.
	maxListedLetters = 10_000
)

func (a *app) dlqCommand() *cobra.Command {
	return noun("dlq", "List, export and resend dead letters",
		a.dlqGroupsCommand(), a.dlqListCommand(), a.dlqExportCommand(), a.dlqResendCommand(), a.dlqDropCommand())
}

// letterCommand adds to cmd what all verbs share: the group, and the flags that select its letters.
func (a *app) letterCommand(cmd *cobra.Command, run func(context.Context, *admin.Client, admin.DeadLetterQuery) error) *cobra.Command {
	var query admin.DeadLetterQuery
	cmd.Args = arguments(names.ConsumerGroup)
	cmd.Flags().StringVar(&query.Topic, "topic", "", "only the dead letters of this `topic`")
	cmd.Flags().BoolVar(&query.Transactions, "transactions", false, "GROUP is a producer group: take the transactions that no check-back settled")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		client, err := a.connectAdmin(cmd.Context())
		if err != nil {
			return err
		}
		defer client.Close()
		query.Group = args[0]
		a.noteLettersElsewhere(cmd.Context(), client, query)
		return run(cmd.Context(), client, query)
	}
	return cmd
}

func letterNoun(box admin.DeadLetterBox) string {
	if box.Transactions {
		return "unsettled transaction"
	}
	return "dead letter"
}

// eachLetter visits up to limit letters, page by page. It returns the last page, without its letters.
func (a *app) eachLetter(ctx context.Context, client *admin.Client, query admin.DeadLetterQuery, limit int, visit func(*admin.DeadLetter) error) (admin.DeadLetterPage, error) {
	for {
		query.Limit = min(limit, letterPage)
		bounded, cancel := a.bounded(ctx)
		page, err := client.DeadLetters(bounded, query)
		cancel()
		for i := 0; err == nil && i < len(page.Letters); i++ {
			query.After, err = page.Letters[i].ID, visit(&page.Letters[i])
		}
		if limit -= len(page.Letters); err != nil || limit == 0 || !page.More {
			return admin.DeadLetterPage{More: page.More, Total: page.Total}, err
		}
	}
}

func (a *app) dlqListCommand() *cobra.Command {
	var limit int
	var after admin.DeadLetterID
	cmd := &cobra.Command{
		Use:     "list GROUP",
		Short:   "List a group's dead letters",
		Long:    "Lists dead letters broker group by broker group, and oldest first in each. With --json it prints what export does.",
		Example: "  perigee dlq list billing\n  perigee dlq list checkout --transactions",
		PreRunE: func(*cobra.Command, []string) error { return inRange("limit", limit, 1, maxListedLetters) },
	}
	cmd.Flags().IntVar(&limit, "limit", 100, "most dead letters to list, up to 10000")
	cmd.Flags().Var(&parsedValue[admin.DeadLetterID]{target: &after, parse: admin.ParseDeadLetterID, kind: "ID"}, "after", "go on after this dead letter")
	return a.letterCommand(cmd, func(ctx context.Context, client *admin.Client, query admin.DeadLetterQuery) error {
		var rows *table
		var listed int64
		query.After = after
		page, err := a.eachLetter(ctx, client, query, limit, func(l *admin.DeadLetter) error {
			if listed, after = listed+1, l.ID; a.json {
				return a.printLetter(l, query.DeadLetterBox)
			}
			if rows == nil {
				rows = new(a.letterTable(query.DeadLetterBox))
			}
			if m := &l.Message; query.Transactions {
				body := preview(string(m.Body))
				if len(l.Messages) > 1 {
					body += fmt.Sprintf(" (and %d more)", len(l.Messages)-1)
				}
				rows.row(l.ID, l.Since, m.Topic, m.Key, body)
			} else {
				rows.row(l.ID, l.Since, m.Topic, fmt.Sprintf("%d:%d", l.Origin.Queue, l.Origin.Offset), m.Key, l.Attempts,
					preview(l.Error), preview(string(m.Body)))
			}
			return nil
		})
		if rows != nil {
			_ = rows.end() // the writer keeps its error for Main
		}
		switch things := letterNoun(query.DeadLetterBox); {
		case err != nil:
			return err
		case page.More:
			a.note("Listed %d of %s. Go on with --after %s", listed, count(page.Total, things), after)
		case page.Total == 0:
			a.note("Group %s has no %ss.", query.Group, things)
		}
		return nil
	})
}

func (a *app) letterTable(box admin.DeadLetterBox) table {
	if box.Transactions {
		return a.table("ID", "BEGAN", "TOPIC", "KEY", "BODY")
	}
	return a.table("ID", "SINCE", "TOPIC", "ORIGIN", "KEY", "ATTEMPTS", "ERROR", "BODY")
}

// letterJSON is the dead_letter field of an exported message.
type letterJSON struct {
	ID       admin.DeadLetterID `json:"id"`
	Group    string             `json:"group"`
	Attempts int                `json:"attempts"`
	Error    string             `json:"error"`
	Since    string             `json:"since"`
	Expires  string             `json:"expires"`
	// Due is set for a transaction's delayed message.
	Due string `json:"due,omitempty"`
}

// printLetter prints the message as consume --json does, with one field more. A transaction has a line for each of its messages.
func (a *app) printLetter(l *admin.DeadLetter, box admin.DeadLetterBox) error {
	letter := letterJSON{ID: l.ID, Group: box.Group, Attempts: l.Attempts, Error: l.Error, Since: formatTime(l.Since), Expires: formatTime(l.Expires)}
	if !box.Transactions {
		return a.endLetter(notation.Writer{}.Append(a.out.AvailableBuffer(), &perigee.Received{Message: l.Message, Receipt: l.Origin}), letter)
	}
	for _, m := range l.Messages {
		letter.Due = formatTime(m.At)
		if err := a.endLetter(notation.Writer{}.AppendUnstored(a.out.AvailableBuffer(), &m.Message), letter); err != nil {
			return err
		}
	}
	return nil
}

func (a *app) endLetter(line []byte, letter letterJSON) error {
	line, err := notation.Extend(line, struct {
		Letter letterJSON `json:"dead_letter"`
	}{letter})
	if err != nil {
		return err
	}
	_, err = a.out.Write(a.endJSON(line, 0))
	return err
}

func (a *app) dlqExportCommand() *cobra.Command {
	return a.letterCommand(&cobra.Command{
		Use:     "export GROUP",
		Short:   "Print a group's dead letters as JSON lines",
		Long:    "Prints each whole, with its origin and last error, in the form that send --jsonl reads. The dead letters stay.",
		Example: "  perigee dlq export billing --topic orders | perigee send orders-review --jsonl",
	}, func(ctx context.Context, client *admin.Client, query admin.DeadLetterQuery) error {
		exported := 0
		_, err := a.eachLetter(ctx, client, query, math.MaxInt, func(l *admin.DeadLetter) error {
			exported++
			return a.printLetter(l, query.DeadLetterBox)
		})
		if err == nil {
			a.note("Exported %s.", count(exported, letterNoun(query.DeadLetterBox)))
		}
		return err
	})
}
