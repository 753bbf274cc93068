package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync/atomic"
	"syscall"

	"github.com/perigeemq/perigee/storelib/internal/archive"
	"github.com/perigeemq/perigee/storelib/internal/codec"
)

// The directories in memory are at most cachedDirectories, and but for the newest have at most cachedRows together.
const (
	cachedDirectories = 1024
	cachedRows        = 128 << 10
)

// errMoved says that an object was built, placed, merged or dropped during a read, which should look at the list again.
var errMoved = errors.New("the object has moved")

// steady calls fn until no object moves under it.
func steady(fn func() error) error {
	for {
		if err := fn(); !errors.Is(err, errMoved) {
			return err
		}
	}
}

// readFrom takes what is short or unreadable for damage.
func readFrom(r io.ReaderAt) func([]byte, int64) error {
	return func(b []byte, off int64) error {
		n, err := r.ReadAt(b, off)
		switch {
		case n == len(b):
			return nil
		case errors.Is(err, io.EOF), errors.Is(err, syscall.EIO):
			return fmt.Errorf("%w: %d bytes at %d cannot be read: %s", codec.ErrCorrupt, len(b), off, err.Error())
		}
		return err
	}
}

// objectCache is what the engine keeps of the objects that were read last.
type objectCache struct {
	// objectList.mu guards these.
	directories []*listed // oldest first
	rows        int

	standIn atomic.Pointer[archive.Reader]
}

// readObject calls fn with a reader of an object, wherever it is. The file of a damaged object is still read, since
// most of it may be sound.
func (e *Engine) readObject(l *listed, fn func(*archive.Reader) error) error {
	a := &e.list
	a.mu.Lock()
	o, gone, f := l.object(), l.gone, a.fileOf(l)
	pending := f.built == 0 && a.isPending(l)
	a.mu.Unlock()
	local := f.good() || f.built > 0 && o.Place == ""
	var err error
	switch {
	case gone:
		return errMoved
	case local:
		err = e.readFile(o, f.built, fn)
	case o.Place != "":
		err = e.readRemote(o, fn)
	case f.drafted:
		err = e.readStandIn(o, fn)
	case pending:
		return fmt.Errorf("object %v: %w", o.ID, ErrPending)
	default:
		return &MissingError{ID: o.ID}
	}
	if err == nil {
		return nil
	}
	a.mu.Lock()
	now, moved := a.fileOf(l), l.gone || l.object().Place != o.Place
	a.mu.Unlock()
	if moved || now.built != f.built || now.drafted != f.drafted {
		return errMoved
	}
	if !errors.Is(err, codec.ErrCorrupt) && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, ErrNotFound) {
		return err
	}
	if !local {
		return &MissingError{ID: o.ID, Place: o.Place, Cause: err}
	}
	if e.noteDamage(o, f, err); o.Place != "" {
		return errMoved
	}
	return &MissingError{ID: o.ID, Cause: err}
}

// noteDamage makes an object missing, or has it built again if its step is still in the log.
func (e *Engine) noteDamage(o *Object, was fileState, cause error) {
	name := archive.NameOf(o)
	if !was.damaged {
		e.o.Logger.Error("an object of the archive is lost or damaged", "file", e.objectPath(name), "error", cause)
	}
	e.list.change(name, func(f *fileState) {
		switch {
		case f.built != was.built:
		case errors.Is(cause, fs.ErrNotExist):
			f.built, f.damaged = 0, false
		default:
			f.damaged = true
		}
	})
	e.builder.signal()
}

func (e *Engine) readFile(o *Object, built uint64, fn func(*archive.Reader) error) error {
	name := archive.NameOf(o)
	h, err := e.handles.take(name, built, func() string { return e.objectPath(name) })
	if err != nil {
		return err
	}
	defer e.handles.put(h)
	return fn(&archive.Reader{Object: o, Read: h.read})
}

func (e *Engine) readRemote(o *Object, fn func(*archive.Reader) error) error {
	remote := e.o.Remote
	if remote == nil {
		return &MissingError{ID: o.ID, Place: o.Place, Cause: errors.New("no bucket is configured")}
	}
	err := fn(&archive.Reader{Object: o, Read: func(b []byte, off int64) error { return remote.ReadAt(*o, b, off) }})
	if errors.Is(err, codec.ErrCorrupt) {
		remote.Forget(*o)
	}
	return err
}

func (e *Engine) readStandIn(o *Object, fn func(*archive.Reader) error) error {
	cached := e.cache.standIn.Load()
	if cached == nil || archive.NameOf(cached.Object) != archive.NameOf(o) {
		d, err := e.readDraft(o)
		if err != nil {
			return err
		}
		r, err := d.StandIn(o)
		if err != nil {
			return codec.ErrCorrupt
		}
		cached = &r
		e.cache.standIn.Store(cached)
	}
	return fn(new(*cached))
}

// directory returns the directory of the object that r reads.
func (e *Engine) directory(l *listed, r *archive.Reader) (archive.Directory, error) {
	a, c := &e.list, &e.cache
	a.mu.Lock()
	rows := l.directory
	a.mu.Unlock()
	if rows != nil {
		return rows, nil
	}
	rows, err := r.Directory()
	if err != nil || r.Drafted() {
		return rows, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if l.directory != nil {
		return rows, nil
	}
	for c.rows += len(rows); len(c.directories) > 0 && (c.rows > cachedRows || len(c.directories) == cachedDirectories); {
		oldest := c.directories[0]
		c.rows -= len(oldest.directory)
		oldest.directory, c.directories[0], c.directories = nil, nil, c.directories[1:]
	}
	l.directory, c.directories = rows, append(c.directories, l)
	return rows, nil
}

func (e *Engine) directoryOf(l *listed) (rows archive.Directory, err error) {
	err = e.readObject(l, func(r *archive.Reader) error {
		rows, err = e.directory(l, r)
		return err
	})
	return rows, err
}

// selectFrom returns the batches that fn picks, with what ReadBatch needs to find them again.
func (e *Engine) selectFrom(l *listed, fn func(*archive.Reader, archive.Directory) ([]archive.Item, error)) (items []archive.Item, err error) {
	err = e.readObject(l, func(r *archive.Reader) error {
		rows, err := e.directory(l, r)
		if err == nil {
			items, err = fn(r, rows)
		}
		for i := range items {
			items[i].Home = l.homeOf(&items[i])
		}
		return err
	})
	return items, err
}

// homeOf returns 0 for a batch from a draft, which has no offset in the object yet.
func (l *listed) homeOf(it *archive.Item) uint32 {
	if it.At == 0 {
		return 0
	}
	return l.home
}

// useObject calls fn with a listed object, and again if that moves.
func (e *Engine) useObject(id ObjectID, fn func(*listed) error) error {
	return steady(func() error {
		l, err := e.list.get(id)
		if err != nil {
			return err
		}
		return fn(l)
	})
}

// ReadObject is io.ReaderAt for an object, local or remote. It does not verify the bytes. It fails with ErrNotFound if
// the object is not listed, with ErrPending until it is built, or with a *MissingError.
func (e *Engine) ReadObject(id ObjectID, b []byte, off int64) (n int, err error) {
	if off < 0 {
		return 0, fmt.Errorf("%w: offset %d", ErrInvalid, off)
	}
	err = e.useObject(id, func(l *listed) error {
		if err := e.list.whyLacking(l); err != nil {
			return err
		}
		if n = int(min(int64(len(b)), max(l.object().Size-off, 0))); n == 0 {
			return nil
		}
		return e.readObject(l, func(r *archive.Reader) error {
			if r.Drafted() {
				return errMoved
			}
			return r.Read(b[:n], off)
		})
	})
	switch {
	case err != nil:
		return 0, err
	case n < len(b):
		return n, io.EOF
	}
	return n, nil
}

// whyLacking returns nil if an object has a good file or a place.
func (a *objectList) whyLacking(l *listed) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	switch {
	case a.isPending(l):
		return fmt.Errorf("object %v: %w", l.object().ID, ErrPending)
	case a.lacks(l):
		return &MissingError{ID: l.object().ID}
	}
	return nil
}

// CheckObject verifies the local file of an object, which is missing from then on if it is bad. For an object that has a
// place it only has the Remote forget what it has read. Its errors are those of ReadObject.
func (e *Engine) CheckObject(ctx context.Context, id ObjectID) error {
	if o, _ := e.Object(id); o.Place != "" && e.o.Remote != nil {
		e.o.Remote.Forget(o)
	}
	return e.useObject(id, func(l *listed) error { return e.checkObject(ctx, l, func(int) error { return nil }) })
}

func (e *Engine) checkObject(ctx context.Context, l *listed, progress func(bytes int) error) error {
	e.list.mu.Lock()
	o, was := l.object(), e.list.fileOf(l)
	e.list.mu.Unlock()
	if o.Place != "" || was.built == 0 {
		return e.list.whyLacking(l)
	}
	e.handles.forget(l.name()) // the name may have been given to another file, or to none
	err := e.readObject(l, func(r *archive.Reader) error {
		if r.Drafted() || r.Object.Place != "" {
			return errMoved
		}
		return r.Verify(ctx, func(bytes int) error {
			// A slow check must not hold the space of a file that has been removed.
			if e.list.ask(func(l *listed) bool { return e.list.fileOf(l).built != was.built }, l) {
				return errMoved
			}
			return progress(bytes)
		})
	})
	if err == nil && was.damaged { // the device may have failed only once
		e.list.change(l.name(), func(f *fileState) { f.damaged = f.damaged && f.built != was.built })
	}
	return err
}
