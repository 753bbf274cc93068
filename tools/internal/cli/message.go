package cli

import (
	"github.com/spf13/cobra"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

const (
	maxFindLimit = 10_000
	// previewRunes is how much of a body a table shows when there are several.
	previewRunes = 80
)

func (a *app) messageCommand() *cobra.Command {
	return noun("message", "Look up stored messages", a.messageFindCommand(), a.messageTraceCommand())
}

// printMatches prints JSON lines, or a table. Only a terminal gets long bodies cut short.
func (a *app) printMatches(messages []perigee.Received) error {
	if a.json || len(messages) == 0 {
		for i := range messages {
			if _, err := a.out.Write(a.appendMessage(a.out.AvailableBuffer(), &messages[i])); err != nil {
				return err
			}
		}
		return nil
	}
	t := a.table("TIME", "QUEUE", "OFFSET", "ID", "KEY", "TAG", "BODY")
	for _, m := range messages {
		body := string(m.Body)
		if a.terminal && len(messages) > 1 {
			body = shorten(body, previewRunes)
		}
		t.row(m.StoredAt, m.Queue, m.Offset, m.ID, m.Key, m.Tag, body)
	}
	return t.end()
}
