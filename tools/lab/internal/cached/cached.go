// Package cached keeps what is slow to fetch or to compile in directories that are named for their recipes.
package cached

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Dir returns the directory in cache that fill makes for a recipe.
func Dir(cache, kind, recipe string, fill func(dir string) error) (string, error) {
	cache, err := filepath.Abs(cache)
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, fmt.Sprintf("%s-%.6x", kind, sha256.Sum256([]byte(recipe))))
	return dir, Make(dir, fill)
}

// Make has fill make dir unless it exists. It appears whole or not at all, also when processes race.
func Make(dir string, fill func(draft string) error) error {
	exists := func() bool { _, err := os.Stat(dir); return err == nil }
	if exists() {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return err
	}
	draft, err := os.MkdirTemp(filepath.Dir(dir), "draft-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	if err := fill(draft); err != nil {
		return err
	}
	if err := os.Rename(draft, dir); err != nil && !exists() { // another process may have been first
		return err
	}
	return nil
}

// Run runs a program in dir. Its error has the start of the output.
func Run(ctx context.Context, dir, program string, args ...string) error {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%.2000s", filepath.Base(program), err, output)
	}
	return nil
}
