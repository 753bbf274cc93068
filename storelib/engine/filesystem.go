package engine

import "github.com/perigeemq/perigee/storelib/internal/vfs"

func fileSystem(string) (vfs.FS, error) { return vfs.OS{}, nil }
