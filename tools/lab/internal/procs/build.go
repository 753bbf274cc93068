package procs

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
)

const root = "github.com/perigeemq/perigee/"

// Servers are the paths of the server programs, and of the command and the console if BuildDrivers has made them.
type Servers struct{ Broker, NameServer, Command, Console string }

// ServersIn names the programs in a directory.
func ServersIn(dir string) Servers {
	return Servers{
		Broker: filepath.Join(dir, "perigee-broker"), NameServer: filepath.Join(dir, "perigee-nameserver"),
		Command: filepath.Join(dir, "perigee"), Console: filepath.Join(dir, "perigee-console"),
	}
}

// Build compiles the servers into dir. The working directory must be inside the checkout.
func Build(ctx context.Context, dir string, tags ...string) (Servers, error) {
	return ServersIn(dir), build(ctx, dir, tags, root+"broker/cmd/perigee-broker", root+"nameserver/cmd/perigee-nameserver")
}

// BuildDrivers is Build for the programs that run workflows.
func BuildDrivers(ctx context.Context, dir string, tags ...string) error {
	return build(ctx, dir, tags, root+"tools/cmd/perigee", root+"admin-console/cmd/perigee-console")
}

func build(ctx context.Context, dir string, tags []string, packages ...string) error {
	// Leaving out the debugger's tables halves the time to link. Stack traces do not need them.
	args := []string{"build", "-buildvcs=false", "-ldflags=-s -w", "-tags=" + strings.Join(tags, ","), "-o", dir + string(filepath.Separator)}
	if output, err := exec.CommandContext(ctx, "go", append(args, packages...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("cannot build the programs, which takes Go and a working directory inside the checkout: %w\n%s", err, output)
	}
	return nil
}
