// Package release builds an earlier Perigee from this repository's own history, for tests of upgrades and
// for benchmarks. Its source and its programs are kept under the checkout's .bin.
package release

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/perigeemq/perigee/tools/lab/internal/cached"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

// Commit is the last release, which has feature version 1.
const Commit = "8de034d6709d000d71321a689684921d6ca7487f"

// ErrNoHistory says that the commit cannot be had here, as in a shallow clone or a source archive.
var ErrNoHistory = errors.New("this checkout's git history lacks the commit")

// Source returns a directory that holds the tree of a commit, which may be named in any way that git knows.
// The working directory must be inside the checkout.
func Source(ctx context.Context, commit string) (string, error) {
	found, err := run(ctx, "", "git", "rev-parse", "--show-toplevel", commit+"^{commit}")
	if err != nil {
		return "", fmt.Errorf("%w %s: %w", ErrNoHistory, commit, err)
	}
	root, hash, _ := strings.Cut(found, "\n")
	dir := filepath.Join(root, ".bin", "release-"+hash, "src")
	return dir, cached.Make(dir, func(draft string) error {
		archive := filepath.Join(draft, "tree.tar")
		if _, err := run(ctx, root, "git", "archive", "--output="+archive, hash); err != nil {
			return err
		}
		if _, err := run(ctx, draft, "tar", "-xf", archive); err != nil {
			return err
		}
		return os.Remove(archive)
	})
}

// Build returns the servers and the command of a commit, without the console. Only the first call compiles.
func Build(ctx context.Context, commit string) (procs.Servers, error) {
	source, err := Source(ctx, commit)
	if err != nil {
		return procs.Servers{}, err
	}
	dir := filepath.Join(filepath.Dir(source), "bin")
	programs := procs.ServersIn(dir)
	programs.Console = ""
	return programs, cached.Make(dir, func(draft string) error {
		// With -trimpath, the packages that have not changed since come from the build cache.
		_, err := run(ctx, source, "go", "build", "-buildvcs=false", "-trimpath", "-ldflags=-s -w", "-o", draft+string(filepath.Separator),
			"./broker/cmd/perigee-broker", "./nameserver/cmd/perigee-nameserver", "./tools/cmd/perigee")
		return err
	})
}

func run(ctx context.Context, dir, program string, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, program, args...)
	// An empty GOWORK makes Go take the workspace of the directory that it runs in.
	cmd.Dir, cmd.Stderr, cmd.Env = dir, &stderr, append(os.Environ(), "GOWORK=")
	output, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w: %s", program, args[0], err, strings.TrimSpace(stderr.String()))
	}
	return strings.TrimSpace(string(output)), nil
}
