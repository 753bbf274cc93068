package procs

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
)

// Servers are the paths of the server programs.
type Servers struct{ Broker, NameServer string }

// ServersIn names the programs in a directory.
func ServersIn(dir string) Servers {
	return Servers{Broker: filepath.Join(dir, "perigee-broker"), NameServer: filepath.Join(dir, "perigee-nameserver")}
}

// Build compiles the servers into dir. The working directory must be inside the checkout.
func Build(ctx context.Context, dir string, tags ...string) (Servers, error) {
	const root = "github.com/perigeemq/perigee/"
	// Leaving out the debugger's tables halves the time to link. Stack traces do not need them.
	cmd := exec.CommandContext(ctx, "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-tags="+strings.Join(tags, ","),
		"-o", dir+string(filepath.Separator), root+"broker/cmd/perigee-broker", root+"nameserver/cmd/perigee-nameserver")
	if output, err := cmd.CombinedOutput(); err != nil {
		return Servers{}, fmt.Errorf("cannot build the servers, which takes Go and a working directory inside the checkout: %w\n%s", err, output)
	}
	return ServersIn(dir), nil
}
