package mapped

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Warm brings a range into memory and into the page tables. It dirties nothing.
func (r *Region) Warm(off, length int64) error {
	return r.populate(off, length, unix.MADV_POPULATE_READ)
}

// Claim takes the faults that stores to a range would take. It dirties the range.
func (r *Region) Claim(off, length int64) error {
	return r.populate(off, length, unix.MADV_POPULATE_WRITE)
}

// populate reports only what would have been a fault. After any other error, such as that of a kernel
// older than 5.14, the pages come in when they are touched.
func (r *Region) populate(off, length int64, advice int) error {
	if errors.Is(unix.Madvise(r.pages(off, length), advice), unix.EFAULT) {
		return ErrFault
	}
	return nil
}

// UseHugePages says whether the parts of a range that are not yet in memory come in as huge pages.
func (r *Region) UseHugePages(off, length int64, huge bool) {
	advice := unix.MADV_NOHUGEPAGE
	if huge {
		advice = unix.MADV_HUGEPAGE
	}
	_ = unix.Madvise(r.pages(off, length), advice) // only advice
}

// Split asks that the huge page which holds off be broken into small ones. It must be clean.
func (r *Region) Split(off int64) {
	// The kernel splits a mapped folio when it is told that only part of it is cold.
	if r.Warm(off, 1) == nil {
		_ = unix.Madvise(r.pages(off, 1), unix.MADV_COLD) // only advice
	}
}
