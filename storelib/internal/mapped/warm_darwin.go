package mapped

import "golang.org/x/sys/unix"

// Warm asks for a range to be brought into memory. It dirties nothing.
func (r *Region) Warm(off, length int64) error {
	_ = unix.Madvise(r.pages(off, length), unix.MADV_WILLNEED) // only advice
	return nil
}

// Claim does nothing on macOS, where each store takes its own fault.
func (r *Region) Claim(int64, int64) error { return nil }

// UseHugePages does nothing on macOS.
func (r *Region) UseHugePages(int64, int64, bool) {}

// Split does nothing on macOS.
func (r *Region) Split(int64) {}
