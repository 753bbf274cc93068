package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"
)

// yesFlag adds --yes, for confirm.
func yesFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().BoolP("yes", "y", false, "do not ask first; needed without a terminal")
}

// askFlag adds --yes to a command that asks only on a terminal, and otherwise goes ahead.
func askFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().BoolP("yes", "y", false, "do not ask first on a terminal")
}

// asks reports whether there is a user to ask, who has not said --yes.
func (a *app) asks(yes bool) bool { return !yes && isTerminal(a.stdin) && isTerminal(a.stderr) }

// confirm returns nil if --yes was given, or the user agrees to an action such as `delete topic "x"`.
func (a *app) confirm(ctx context.Context, yes bool, action string) error {
	if yes {
		return nil
	}
	if !a.asks(yes) {
		return usagef("this would %s; add --yes to go ahead", action)
	}
	fmt.Fprintf(a.stderr, "This will %s. Go ahead? [y/N] ", escape(action))
	answer := make(chan string, 1)
	go func() { // ends with the process if the user never answers
		line, _ := bufio.NewReader(io.LimitReader(a.stdin, 1<<10)).ReadString('\n')
		answer <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case word := <-answer:
		if word == "y" || word == "yes" {
			return nil
		}
	case <-ctx.Done():
		fmt.Fprintln(a.stderr)
	}
	return errors.New("nothing was changed")
}
