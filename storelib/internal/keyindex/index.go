// Package keyindex finds batches by key, ordinal and time. docs/format/index.md gives the bytes.
//
// The index is a sequence of stretches. Each lists consecutive batches of all queues, with a Bloom
// filter that rules the stretch out and 16-bit fingerprints that rule out most batches in it.
// Adding a key costs one append; filters are built when the owner spills.
//
// One applier calls Add and Seal. One worker calls Spill, Advance and Reclaim. Find is safe from any
// goroutine.
package keyindex

import (
	"errors"
	"io"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/perigeemq/perigee/storelib/internal/codec"
	"github.com/perigeemq/perigee/storelib/internal/mapcache"
	"github.com/perigeemq/perigee/storelib/internal/spill"
	"github.com/perigeemq/perigee/storelib/internal/storeerr"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// A stretch is sealed when it reaches either limit. Longer ones mean fewer filters to probe, and
// more to decode where one matches.
const (
	maxItems = 4096
	maxKeys  = 64 << 10
)

const (
	// maxWrite is about the most memory whose stretches are written at once.
	maxWrite = 32 << 20
	// memoryPerByte is about how much larger a stretch is in memory than in a file.
	memoryPerByte = 3
)

// Index is an open index.
type Index struct {
	fs       vfs.FS
	dir      string
	cache    *mapcache.Cache
	unsynced *vfs.Dirty
	buffered atomic.Int64

	// The applier's own.
	last    *Point
	newFile bool

	mu sync.Mutex
	contents
	readers int // searches that may be in the stretches of an earlier snapshot

	// The worker's own.
	writer spill.Writer
	end    Point
}

type contents struct {
	floor  uint64   // batches before this ordinal are trimmed
	files  []File   // replaced, never changed in place
	sealed []sealed // likewise
	open   stretch
}

type sealed struct {
	stretch
	newFile bool
	end     *Point // set when it is written
}

var (
	emptyStretches = sync.Pool{New: func() any { return new(stretch) }}
	// images holds the bytes of stretches while they are written.
	images = sync.Pool{New: func() any { return new([]byte) }}
)

func (s *stretch) memory() int64 { return int64(len(s.items))*64 + int64(len(s.keys))*8 }

// File is the part of an index file that counts. Bytes beyond Length are never read.
type File struct {
	Point
	firstOrdinal, endOrdinal uint64
}

// Chain returns, oldest first, the files before end that hold the ordinals from floor up to next.
// It returns an error if one is missing or short.
func Chain(fsys vfs.FS, dir string, end Point, floor, next uint64) ([]File, error) {
	var files []File
	for next > floor {
		path := filepath.Join(dir, fileName(end.File))
		h, err := readFileHeader(fsys, path, end.Length)
		if err == nil && h.firstOrdinal >= next {
			err = codec.ErrCorrupt
		}
		if err != nil {
			return nil, &storeerr.DerivedError{File: path, Cause: err}
		}
		files = append(files, File{end, h.firstOrdinal, next})
		end, next = h.previous, h.firstOrdinal
	}
	slices.Reverse(files)
	return files, nil
}

func readFileHeader(fsys vfs.FS, path string, length int64) (fileHeader, error) {
	f, err := fsys.Open(path, vfs.ReadOnly)
	if err != nil {
		return fileHeader{}, err
	}
	defer f.Close()
	b := make([]byte, blockSize)
	if _, err := f.ReadAt(b[:1], length-1); err != nil {
		return fileHeader{}, errors.Join(io.ErrUnexpectedEOF, err)
	}
	if _, err := f.ReadAt(b, 0); err != nil {
		return fileHeader{}, err
	}
	return decodeFileHeader(b)
}

// Open returns an index of the given chain, and removes every other file. New stretches go to a new file.
func Open(fsys vfs.FS, dir string, cache *mapcache.Cache, unsynced *vfs.Dirty, files []File, floor uint64) (*Index, error) {
	x := &Index{fs: fsys, dir: dir, cache: cache, unsynced: unsynced, newFile: true}
	x.writer = spill.Writer{FS: fsys, Unsynced: unsynced}
	x.contents = contents{floor: floor, files: files}
	needed := make(map[string]bool, len(files))
	for _, f := range files {
		needed[fileName(f.File)], x.end = true, f.Point
	}
	x.last = new(x.end)
	_, err := vfs.Sweep(fsys, dir, func(name string) bool { return needed[name] })
	return x, err
}

func (x *Index) path(file int64) string { return filepath.Join(x.dir, fileName(file)) }

// Buffered returns about how many bytes of memory sealed stretches take.
func (x *Index) Buffered() int64 { return x.buffered.Load() }

// Add indexes the batch with the next ordinal.
func (x *Index) Add(it *Item, seed uint64, hashes []uint64) {
	x.mu.Lock()
	s := &x.open
	s.keys = AppendKeys(s.keys, seed, hashes)
	s.items, s.keyEnds = append(s.items, *it), append(s.keyEnds, len(s.keys))
	if len(s.items) >= maxItems || len(s.keys) >= maxKeys {
		items, keys := len(s.items), min(len(s.keys), 2*maxKeys)
		x.seal()
		// The next stretch is likely to be like this one. New memory gets a margin, which saves copying it all at the end.
		if cap(s.keys) < keys {
			keys += keys / 8
		}
		s.items, s.keyEnds, s.keys = slices.Grow(s.items, items), slices.Grow(s.keyEnds, items), slices.Grow(s.keys, keys)
	}
	x.mu.Unlock()
}

// AppendKeys appends the keys of a batch. It leaves out repeats in a row, which a batch for one ordering key consists of.
func AppendKeys(keys []Key, seed uint64, hashes []uint64) []Key {
	if len(hashes) == 0 {
		return keys
	}
	keys = slices.Grow(keys, len(hashes))
	out, n, previous := keys[len(keys):][:len(hashes)], 0, ^hashes[0]
	for _, hash := range hashes {
		if hash != previous {
			out[n], previous = NewKey(seed, hash), hash
			n++
		}
	}
	return keys[:len(keys)+n]
}

// Seal ends the open stretch, and with endFile the file too, so that retention can remove it whole.
// It returns the index's present end, which may be read after the next successful Spill.
func (x *Index) Seal(endFile bool) *Point {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.seal()
	x.newFile = x.newFile || endFile
	return x.last
}

func (x *Index) seal() {
	if len(x.open.items) == 0 {
		return
	}
	x.last = new(Point)
	x.sealed = append(x.sealed, sealed{x.open, x.newFile, x.last})
	x.buffered.Add(x.open.memory())
	x.open, x.newFile = *emptyStretches.Get().(*stretch), false
}

func (x *Index) snapshot() contents {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.contents
}

// Spill writes the sealed stretches and notes the files as unsynced. After an error it can be
// called again.
func (x *Index) Spill() error {
	for left := x.snapshot().sealed; len(left) > 0; {
		n, memory := 1, left[0].memory()
		for ; n < len(left) && !left[n].newFile && memory < maxWrite; n++ {
			memory += left[n].memory()
		}
		if err := x.spill(left[:n], left[0].newFile || x.writer.WantsNewFile(int(memory/memoryPerByte))); err != nil {
			return err
		}
		x.buffered.Add(-memory)
		left = left[n:]
	}
	return nil
}

// spill writes the oldest sealed stretches, which all go to one file.
func (x *Index) spill(stretches []sealed, newFile bool) error {
	files := slices.Clone(x.files) // only the worker writes it
	image := images.Get().(*[]byte)
	defer images.Put(image)
	size := blockSize
	for i := range stretches {
		size += stretches[i].sizeBound()
	}
	b := slices.Grow((*image)[:0], size)
	if first := stretches[0].items[0]; newFile || len(files) == 0 {
		files = append(files, File{Point: Point{File: first.Position}, firstOrdinal: first.Ordinal})
		b = append(b, fileHeader{first.Ordinal, x.end}.encode()...)
		x.unsynced.AddDir(x.dir)
	}
	f := &files[len(files)-1]
	for _, s := range stretches {
		b = s.appendTo(b)
		*s.end, f.endOrdinal = Point{f.File, f.Length + int64(len(b))}, s.items[len(s.items)-1].endOrdinal()
	}
	*image = b
	if err := x.writer.Write(x.path(f.File), f.Length, b); err != nil {
		return err
	}
	f.Length += int64(len(b))
	x.end = f.Point
	x.mu.Lock()
	defer x.mu.Unlock()
	x.files, x.sealed = files, slices.Clone(x.sealed[len(stretches):])
	if x.readers == 0 {
		for _, s := range stretches {
			emptyStretches.Put(&stretch{s.items[:0], s.keyEnds[:0], s.keys[:0]})
		}
	}
	return nil
}

// Advance hides the batches before an ordinal.
func (x *Index) Advance(floor uint64) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.floor = floor
}

// Floor returns the first ordinal that is not trimmed.
func (x *Index) Floor() uint64 { return x.snapshot().floor }

// Reclaim removes the files that hold only what Advance hid.
func (x *Index) Reclaim() error {
	for len(x.files) > 0 && x.files[0].endOrdinal <= x.floor {
		path := x.path(x.files[0].File)
		x.mu.Lock()
		x.files = x.files[1:]
		x.mu.Unlock()
		if err := x.fs.Remove(path); err != nil {
			return err
		}
		x.cache.Forget(path)
		x.unsynced.Forget(path)
	}
	return nil
}
