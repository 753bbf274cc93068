package replication

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/perigeemq/perigee/storelib/engine"
)

// mendedFile lists the copies that were given to the engine as it opened, until they have been judged.
// Once written, a copy from another history looks like any record, so the doubt must outlast a start that
// fails. It cannot be a meta value, since the store is not open yet.
type mendedFile struct{ dir string }

const mendedSize = 25 // index, term, previous term, committed

func (f mendedFile) path() string { return filepath.Join(f.dir, "mended") }

func (f mendedFile) add(c peerCopy) error {
	b := append(le.AppendUint64(le.AppendUint64(le.AppendUint64(nil, c.Index), c.Term), c.prevTerm), 0)
	if c.committed {
		b[mendedSize-1] = 1
	}
	file, err := os.OpenFile(f.path(), os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	info, err := file.Stat()
	if err == nil {
		_, err = file.WriteAt(b, info.Size()/mendedSize*mendedSize) // over a note that a crash tore
	}
	return errors.Join(err, file.Sync(), file.Close(), f.syncDir())
}

// list returns the copies without their data.
func (f mendedFile) list() (copies []peerCopy, err error) {
	all, err := os.ReadFile(f.path())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for b := range slices.Chunk(all[:len(all)/mendedSize*mendedSize], mendedSize) {
		h := engine.Header{Index: le.Uint64(b), Term: le.Uint64(b[8:])}
		copies = append(copies, peerCopy{engine.Record{Header: h}, b[mendedSize-1] == 1, le.Uint64(b[16:])})
	}
	return copies, err
}

func (f mendedFile) clear() error {
	switch err := os.Remove(f.path()); {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	}
	return f.syncDir()
}

func (f mendedFile) syncDir() error {
	dir, err := os.Open(f.dir)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
