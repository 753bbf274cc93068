// Package spill adds bytes to the end of a derived file, through a mapping.
package spill

import (
	"fmt"

	"github.com/perigeemq/perigee/storelib/internal/vfs"
)

const hugePage = 2 << 20

// Write reserves the space for b at off in a file, which it makes if need be, and stores b there. It notes
// the file as unsynced. A full disk gives storeerr.ErrNoSpace, after which it can be called again.
func Write(fsys vfs.FS, unsynced *vfs.Dirty, path string, off int64, b []byte) error {
	length := int64(len(b))
	return vfs.Update(fsys, path, vfs.Create, func(f vfs.File) error {
		unsynced.AddFile(path)
		if err := f.Reserve(off + length); err != nil {
			return err
		}
		m, err := f.Map(off, length)
		if err != nil {
			return err
		}
		defer m.Close()
		// A huge page reaches the disk whole, so only those that b fills are asked for.
		if from, to := (off+hugePage-1)&^(hugePage-1), (off+length)&^(hugePage-1); from < to {
			m.UseHugePages(from, to-from, true)
		}
		if err = m.Claim(off, length); err == nil {
			err = m.Write(off, b)
		}
		if err != nil {
			return fmt.Errorf("write %s: %w", path, err)
		}
		return nil
	})
}
