package host

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// Others write to the same device, so only the least that each counter must show is checked.
func TestStoresThroughAMappingAreCounted(t *testing.T) {
	const size, syncs = 4 << 20, 8
	for name, advice := range map[string]int{"small pages": unix.MADV_RANDOM, "huge pages": unix.MADV_HUGEPAGE} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			written, err := DeviceWritten(dir)
			if errors.Is(err, ErrNoDevice) {
				t.Skip(err)
			}
			f, err := os.Create(filepath.Join(dir, "mapped"))
			if err != nil {
				t.Fatal(err)
			}
			defer f.Close()
			if err := unix.Fallocate(int(f.Fd()), 0, 0, size); err != nil {
				t.Fatal(err)
			}
			mapping, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
			if err != nil {
				t.Fatal(err)
			}
			_ = unix.Madvise(mapping, advice) // a kernel may have no huge pages
			dirtied := Dirtied(os.Getpid())
			for i := range syncs {
				mapping[i] = 1
				if err := f.Sync(); err != nil {
					t.Fatal(err)
				}
			}
			after, err := DeviceWritten(dir)
			if err := errors.Join(err, unix.Munmap(mapping)); err != nil {
				t.Fatal(err)
			}
			written, dirtied = after-written, Dirtied(os.Getpid())-dirtied
			t.Logf("%d synced stores dirtied %d bytes, and the device took %d", syncs, dirtied, written)
			if least := int64(syncs * os.Getpagesize()); written < least || dirtied < least {
				t.Errorf("each should be %d or more", least)
			}
		})
	}
}
