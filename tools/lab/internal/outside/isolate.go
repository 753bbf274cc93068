package outside

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
)

// Isolate is Main for a command. It calls prepare, which may use the network, runs the command again in the
// namespace, and exits as that run does. In that run it returns nil. The end of ctx interrupts that run.
func Isolate(ctx context.Context, prepare func(context.Context) error) error {
	if os.Getenv(envIsolated) != "" {
		return raiseLoopback()
	}
	if err := prepare(ctx); err != nil {
		return err
	}
	err := rerun(ctx, func() []string { return []string{envIsolated + "=1"} })
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		os.Exit(max(exit.ExitCode(), 1))
	}
	if err == nil {
		os.Exit(0)
	}
	return fmt.Errorf("cannot run in a network namespace: %w", err)
}
