//go:build faults

package engine

import (
	"os"

	"github.com/perigeemq/perigee/storelib/internal/faultfs"
	"github.com/perigeemq/perigee/storelib/internal/vfs"
)

// fileSystem returns the one that package storetest controls, if the environment asks for it.
func fileSystem() (vfs.FS, error) {
	if dir := os.Getenv(faultfs.EnvDir); dir != "" {
		return faultfs.New(dir)
	}
	return vfs.OS{}, nil
}
