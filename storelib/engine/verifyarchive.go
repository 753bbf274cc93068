package engine

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/perigeemq/perigee/storelib/internal/archive"
	"github.com/perigeemq/perigee/storelib/internal/checkpoint"
	"github.com/perigeemq/perigee/storelib/internal/codec"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// scrubObjects is Scrub for the local objects.
func (e *Engine) scrubObjects(ctx context.Context, progress func(bytes int) error, yield func(*DamageError, error) bool) {
	for _, l := range e.list.where(func(l *listed) bool { return e.list.fileOf(l).built > 0 }) {
		switch err := e.checkObject(ctx, l, progress); {
		case err == nil, errors.Is(err, errMoved), errors.Is(err, ErrPending):
		case errors.Is(err, ErrMissing):
			if !yield(&DamageError{File: e.objectPath(l.name())}, nil) {
				return
			}
		default:
			yield(nil, err)
			return
		}
	}
}

// sortedNames returns the names of files in the order in which they were listed.
func sortedNames(files map[archive.Name]fileState) []archive.Name {
	return slices.SortedFunc(maps.Keys(files), compareNames)
}

// readObjectFile calls fn with a reader of the file, which must be the object that its name says.
func readObjectFile(fsys vfs.FS, dir string, name archive.Name, fn func(*archive.Reader) error) error {
	return vfs.Update(fsys, filepath.Join(dir, name.String()), vfs.ReadOnly, func(f vfs.File) error {
		r, header := archive.Reader{Read: readFrom(f)}, make([]byte, archive.HeaderSize)
		err := r.Read(header, 0)
		if err == nil {
			r.Object, err = archive.DecodeHeader(header)
		}
		if err != nil {
			return err
		}
		if size, err := f.Size(); err != nil || size != r.Object.Size || archive.NameOf(r.Object) != name {
			return errors.Join(err, codec.ErrCorrupt)
		}
		return fn(&r)
	})
}

// verifyArchive checks every file of an object, also of those that the log lists after its newest checkpoint, and that
// the checkpoint's objects are there.
func (v *verifier) verifyArchive(ctx context.Context, base, newest *checkpoint.Checkpoint, meta metaValues) error {
	dir := filepath.Join(v.dir, archiveName)
	files, _, err := listObjectFiles(v.fs, dir)
	if err != nil {
		return err
	}
	// These are not lost with their files.
	elsewhere := make(map[ObjectID]bool)
	for _, s := range newest.Archive.Steps {
		inLog := !slices.ContainsFunc(s.Plan.Objects, func(o *Object) bool { return o.FirstOrdinal < base.NextOrdinal })
		for n := range s.Plan.Objects {
			elsewhere[ObjectID{Term: s.Term, Index: s.Index, N: uint32(n)}] = inLog || len(s.Plan.Sources) > 0
		}
	}
	removedAt, _ := binary.Uvarint(meta[removedName])
	for _, o := range newest.Archive.Objects {
		f, path := files[archive.NameOf(o)], filepath.Join(dir, archive.NameOf(o).String())
		switch {
		case o.Place != "":
			v.Placed, elsewhere[o.ID] = append(v.Placed, *o), true
		case f.built > 0:
		case f.drafted || elsewhere[o.ID]:
			v.Unbuilt++
		case removedAt > newest.Index:
			v.Absent = append(v.Absent, *o)
		default:
			v.add(Problem{File: path, Detail: fmt.Sprintf("object %v is missing", o.ID)})
		}
	}
	for _, name := range sortedNames(files) {
		if files[name].built == 0 {
			continue
		}
		err := readObjectFile(v.fs, dir, name, func(r *archive.Reader) error {
			v.Objects, v.ObjectBytes = v.Objects+1, v.ObjectBytes+r.Object.Size
			return r.Verify(ctx, func(int) error { return nil })
		})
		if errors.Is(err, codec.ErrCorrupt) {
			v.add(Problem{File: filepath.Join(dir, name.String()), Derived: elsewhere[name.ID], Detail: fmt.Sprintf("object %v is damaged", name.ID)})
		} else if err != nil {
			return err
		}
	}
	return nil
}

// DumpObjects is [Dump] for the local objects of the archive. It calls fn with each batch, followed by its trailer, object
// by object and queue by queue. It steps over the rest of a damaged object, and at the end returns the first as a *DamageError.
func DumpObjects(dir string, fn func(id ObjectID, at Located, data []byte) error) error {
	fsys := vfs.OS{}
	return offline(fsys, dir, func() error {
		dir := filepath.Join(dir, archiveName)
		files, _, err := listObjectFiles(fsys, dir)
		if err != nil {
			return err
		}
		var damage error
		for _, name := range sortedNames(files) {
			if files[name].built == 0 {
				continue
			}
			err := readObjectFile(fsys, dir, name, func(r *archive.Reader) error {
				return r.Batches(func(row *archive.Row, it archive.Item, data []byte) error {
					return fn(name.ID, Located{QueueID(row.ID), exportEntry(it.Entry)}, data)
				}, func(int) error { return nil })
			})
			if err != nil && !errors.Is(err, codec.ErrCorrupt) {
				return err
			}
			if err != nil && damage == nil {
				damage = &DamageError{File: filepath.Join(dir, name.String())}
			}
		}
		return damage
	})
}
