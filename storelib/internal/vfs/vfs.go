// Package vfs is the one way in which the store changes files, so that tests can fail any operation
// and discard what no sync covered. Listing and plain reading go straight to package os.
package vfs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/perigeemq/perigee/storelib/internal/mapped"
)

// Mode says how a file is opened.
type Mode int

// The modes of FS.Open.
const (
	ReadOnly Mode = iota
	ReadWrite
	Create // ReadWrite, and made empty if it is missing
)

// FS is a file system. Errors for a full disk match storeerr.ErrNoSpace.
type FS interface {
	Open(path string, mode Mode) (File, error)
	// Mkdir makes a directory and its parents, unless they exist.
	Mkdir(path string) error
	// Remove removes a file or an empty directory, unless it is missing.
	Remove(path string) error
	Rename(from, to string) error
	// SyncDir makes durable the names in a directory.
	SyncDir(path string) error
	// SyncAll makes durable everything on the file system of path, or returns errors.ErrUnsupported.
	SyncAll(path string) error
	Space(path string) (total, free int64, err error)
	// BootID changes whenever the page cache may have been lost. It is empty if unknown.
	BootID() string
}

// File is an open file.
type File interface {
	ReadAt(b []byte, off int64) (int, error)
	// Write writes all the parts, one after the other, at off. It may modify the outer slice.
	Write(off int64, parts ...[]byte) error
	// Reserve grows the file to size with zeros whose space is allocated.
	Reserve(size int64) error
	Truncate(size int64) error
	// Discard gives back the space of a range whose content no longer matters, where it can.
	Discard(off, length int64) error
	// Sync makes the content and the size durable.
	Sync() error
	// SyncRange is Sync for at least the given range.
	SyncRange(off, length int64) error
	Size() (int64, error)
	// Map maps a range of a file that is open for writing. The range needs no alignment, and may reach
	// beyond the end of the file.
	Map(off, length int64) (Mapping, error)
	// OS returns the file for advice and read-only mappings. It must not be written through.
	OS() *os.File
	Close() error
}

// Mapping is a range of a file in memory. Its methods take offsets in the file, and are safe for
// concurrent use but for Close. It outlives the File, and a Sync of any File of the same path covers its
// writes. A page that cannot be read or written gives mapped.ErrFault, never a signal.
type Mapping interface {
	// Write stores all the parts, one after the other, at off. It cannot grow the file, so the space
	// must have been reserved.
	Write(off int64, parts ...[]byte) error
	// Read calls fn with a range, which fn must not change. Faults are caught only in fn's own goroutine.
	Read(off, length int64, fn func([]byte) error) error
	// Reader has a Read that does not make fn escape to the heap.
	Reader() mapped.Reader
	// Warm brings a range into memory without dirtying it. Unlike a fault, it lets other goroutines
	// have the processor while it waits.
	Warm(off, length int64) error
	// Claim is Warm for a range that is about to be written, and dirties it.
	Claim(off, length int64) error
	// UseHugePages chooses the size of the pages that a range gets from now on. They are small at first.
	UseHugePages(off, length int64, huge bool)
	// Split asks that the huge page which holds off be broken into small ones. It must be clean.
	Split(off int64)
	// Resident reports whether all of a range is in memory.
	Resident(off, length int64) bool
	// Release frees the page tables of a range, and leaves its content in the page cache.
	Release(off, length int64)
	// Detach makes the pages that begin at or after off read as zeros, whatever becomes of the file.
	Detach(off int64) error
	// Len returns the offset at which the mapping ends.
	Len() int64
	Close()
}

// TempSuffix ends the name of a file that WriteAtomic had not finished.
const TempSuffix = ".tmp"

// WriteAtomic durably replaces the file at path. After a crash it has the old content or the new.
func WriteAtomic(fsys FS, path string, parts ...[]byte) error {
	temp := path + TempSuffix
	err := Update(fsys, temp, Create, func(f File) error {
		if err := f.Truncate(0); err != nil {
			return err
		}
		if err := f.Write(0, parts...); err != nil {
			return err
		}
		return f.Sync()
	})
	if err == nil {
		err = fsys.Rename(temp, path)
	}
	if err != nil {
		return errors.Join(err, fsys.Remove(temp))
	}
	return fsys.SyncDir(filepath.Dir(path))
}

// Update opens a file, calls fn and closes it.
func Update(fsys FS, path string, mode Mode, fn func(File) error) error {
	f, err := fsys.Open(path, mode)
	if err != nil {
		return err
	}
	return errors.Join(fn(f), f.Close())
}

// List returns the entries of a directory by name, and none if it is missing.
func List(dir string) ([]os.DirEntry, error) {
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return entries, err
}

// Dirty is a set of files and directories that were changed and not yet synced.
// The zero value is empty.
type Dirty struct {
	isDir map[string]bool
}

// syncAllAbove is the number of paths beyond which one sync of the whole file system is cheaper than
// one for each, even though it also waits for the writes of other programs.
const syncAllAbove = 512

// AddFile notes a change to the content of a file.
func (d *Dirty) AddFile(path string) { d.add(path, false) }

// AddDir notes a change to the names in a directory.
func (d *Dirty) AddDir(path string) { d.add(path, true) }

func (d *Dirty) add(path string, isDir bool) {
	if d.isDir == nil {
		d.isDir = make(map[string]bool)
	}
	d.isDir[path] = isDir
}

// Forget drops a path that was removed.
func (d *Dirty) Forget(path string) { delete(d.isDir, path) }

// Sync makes every noted change under root durable and empties the set.
func (d *Dirty) Sync(fsys FS, root string) error {
	paths := d.isDir
	d.isDir = nil
	if len(paths) > syncAllAbove {
		if err := fsys.SyncAll(root); !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	}
	for path, isDir := range paths {
		var err error
		if isDir {
			err = fsys.SyncDir(path)
		} else {
			err = Update(fsys, path, ReadWrite, File.Sync)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Sweep removes the files in dir that keep does not want, and returns how many are left.
func Sweep(fsys FS, dir string, keep func(name string) bool) (left int, err error) {
	entries, err := List(dir)
	if err != nil {
		return 0, err
	}
	for _, entry := range entries {
		if entry.IsDir() || keep(entry.Name()) {
			left++
		} else if err := fsys.Remove(filepath.Join(dir, entry.Name())); err != nil {
			return 0, err
		}
	}
	return left, nil
}
