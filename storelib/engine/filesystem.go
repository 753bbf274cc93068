//go:build !faults

package engine

import "github.com/perigeemq/perigee/storelib/internal/vfs"

func fileSystem() (vfs.FS, error) { return vfs.OS{}, nil }
