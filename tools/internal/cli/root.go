// Package cli is the perigee command. Each noun has a file, and a line in app.root.
//
// Data goes to app.out, and notes to standard error through app.note. A command returns its error, and Main
// prints it: exit code 2 for one made by usagef or by cobra, and 1 for any other.
package cli

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/perigeemq/perigee/internal/server/daemon"
	"github.com/perigeemq/perigee/internal/server/logging"
)

// app is what all commands share: the streams and the global flags.
type app struct {
	stdin *os.File
	// out is standard output. Main flushes it, and reports a failed write.
	out    *bufio.Writer
	stdout *os.File
	stderr *os.File
	// terminal is set if standard output is one.
	terminal bool
	// logger gets the SDK's notes. It discards them without --verbose.
	logger     *slog.Logger
	ownCluster bool

	nameServers []string
	user        string
	secretFile  string
	tls         bool
	tlsCA       string
	json        bool
	timeout     time.Duration
	verbose     bool
}

// Main runs the command line of this process, and returns its exit code.
func Main() int {
	daemon.AbortOnCrash()
	ctx, release := daemon.UntilSignal()
	defer release()
	// A write to a closed pipe must fail rather than end the process, so that consume can still commit.
	signal.Ignore(syscall.SIGPIPE)

	a := &app{stdin: os.Stdin, stdout: os.Stdout, stderr: os.Stderr, out: bufio.NewWriterSize(os.Stdout, 64<<10), terminal: isTerminal(os.Stdout)}
	root := a.root()
	accepted := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) error {
		err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups(), a.prepare())
		accepted = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	if flushErr := a.out.Flush(); err == nil {
		err = flushErr
	}
	_, wrongUsage := errors.AsType[usageError](err)
	switch {
	case err == nil || closedPipe(err):
		return 0
	case wrongUsage || !accepted:
		a.note("perigee: %s\nSee '%s --help'.", strings.TrimSpace(err.Error()), cmd.CommandPath())
		return 2
	case ctx.Err() != nil && err.Error() == context.Canceled.Error():
		a.note("perigee: interrupted")
	default:
		a.note("perigee: %v", err)
	}
	return 1
}

func (a *app) root() *cobra.Command {
	cobra.EnableCommandSorting = false
	root := noun("perigee", "Run, use and inspect Perigee message queues",
		a.devCommand(),
		a.onOwnCluster(a.demoCommand()),
		a.sendCommand(),
		a.consumeCommand(),
		a.requestCommand(),
		a.topicCommand(),
		a.messageCommand(),
		a.groupCommand(),
		a.timerCommand(),
		a.dlqCommand(),
		a.quotaCommand(),
		a.clusterCommand(),
		a.migrateCommand(),
		a.storeCommand(),
		a.benchCommand(),
	)
	root.Example = `  perigee dev                    # in one terminal
  perigee send orders hello      # in another
  perigee consume orders --max 1`
	root.Version = daemon.Version()
	root.SilenceErrors, root.SilenceUsage = true, true
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		if args := cmd.Flags().Args(); cmd.HasSubCommands() && len(args) > 0 {
			return cmd.RunE(cmd, args) // the flag is unknown only because the verb is
		}
		return err
	})
	flags := root.PersistentFlags()
	flags.StringSliceVar(&a.nameServers, "nameserver", nil, "NameServers, as `HOST:PORT[,...]` (default $PERIGEE_NAMESERVER, else 127.0.0.1:7870)")
	flags.StringVar(&a.user, "user", "", "the `NAME` to call the cluster as (default $PERIGEE_USER)")
	pathFlag(flags, &a.secretFile, "secret-file", "", "the `FILE` that holds the user's secret (default $PERIGEE_SECRET_FILE, else the secret in $PERIGEE_SECRET)")
	flags.BoolVar(&a.tls, "tls", false, "connect with TLS, trusting the system's authorities")
	pathFlag(flags, &a.tlsCA, "tls-ca", "", "connect with TLS, trusting the authorities in this PEM `FILE` (default $PERIGEE_TLS_CA)")
	flags.BoolVar(&a.json, "json", false, "print JSON; messages come one object a line")
	durationFlag(flags, &a.timeout, "timeout", 10*time.Second, "how long to keep trying a request")
	flags.BoolVar(&a.verbose, "verbose", false, "log what happens on the way to standard error")
	a.readAsTyped(root)
	return root
}

// prepare checks the global flags.
func (a *app) prepare() error {
	if a.timeout == 0 {
		return errors.New("--timeout must be more than zero")
	}
	if err := checkAddresses("nameserver", a.nameServers); err != nil {
		return err
	}
	a.logger = slog.New(slog.DiscardHandler)
	if a.verbose {
		a.logger = slog.New(slog.NewTextHandler(a.stderr, &slog.HandlerOptions{Level: slog.LevelDebug}))
	}
	logging.CaptureLibraries(a.logger)
	return nil
}

// noun returns a command that only holds others. Unlike cobra's own, it calls a missing or unknown verb
// wrong usage.
func noun(name, summary string, verbs ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{
		Use: name, Short: summary, Args: cobra.ArbitraryArgs, SuggestionsMinimumDistance: 2,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 && !cmd.HasParent() {
				return cmd.Help()
			}
			var known []string
			for _, verb := range cmd.Commands() {
				if verb.IsAvailableCommand() {
					known = append(known, verb.Name())
				}
			}
			if len(args) == 0 {
				return usagef("%s needs one of: %s", name, strings.Join(known, ", "))
			}
			if near := cmd.SuggestionsFor(args[0]); len(near) > 0 {
				return usagef("unknown command %.40q; did you mean %s?", args[0], strings.Join(near, " or "))
			}
			return usagef("unknown command %.40q; use one of: %s", args[0], strings.Join(known, ", "))
		},
	}
	cmd.AddCommand(verbs...)
	return cmd
}

type usageError struct{ error }

// usagef returns an error that means wrong usage, and so exit code 2.
func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// closedPipe reports whether err says only that the reader of standard output has left, as head does.
func closedPipe(err error) bool {
	write, ok := errors.AsType[*os.PathError](err)
	return ok && errors.Is(write, syscall.EPIPE)
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }
