package engine

import (
	"fmt"

	"github.com/perigeemq/perigee/storelib/internal/codec"
)

// Format says what a data directory may hold, and so which programs can open it.
type Format uint32

// The formats. A new directory has Format1 until it is raised.
const (
	// Format1 gives each queue files of its own.
	Format1 Format = 1
	// Format2 lets queues share files, so that their number hardly counts.
	Format2 Format = 2

	// NewestFormat is the highest that this package knows.
	NewestFormat Format = codec.Version
)

// Format returns the format of the directory.
func (e *Engine) Format() Format { return e.status.get().format }

// RaiseFormat durably raises the format of the directory, after which a program that does not know it
// refuses the directory with ErrNewerFormat. A format that is no higher than the present one changes
// nothing. It is the applier's call. It rewrites no stored data and needs no free space.
func (e *Engine) RaiseFormat(to Format) error {
	if to < Format1 || to > NewestFormat {
		return fmt.Errorf("%w: format %d is not between %d and %d", ErrInvalid, to, Format1, NewestFormat)
	}
	if to <= e.Format() {
		return nil
	}
	if err := e.Err(); err != nil {
		return err
	}
	if err := e.status.raise(to); err != nil {
		return e.fail(err)
	}
	e.derived.Load().useFormat(to)
	e.o.Logger.Info("raised the store's format", "dir", e.dir, "format", to)
	return nil
}
