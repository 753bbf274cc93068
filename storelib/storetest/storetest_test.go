package storetest_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/perigeemq/perigee/storelib/engine"
	"github.com/perigeemq/perigee/storelib/internal/faultfs"
	"github.com/perigeemq/perigee/storelib/internal/vfs"
	"github.com/perigeemq/perigee/storelib/storetest"
)

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func block(c byte) []byte { return bytes.Repeat([]byte{c}, 4096) }

func TestLosePowerKeepsExactlyWhatWasSynced(t *testing.T) {
	// Each letter is one block of a file, and "-" a missing file.
	cases := map[string]struct {
		change   func(fsys vfs.FS, f vfs.File, dir, faultDir string) error
		outcomes []string
	}{
		"synced write": {func(_ vfs.FS, f vfs.File, _, _ string) error {
			return errors.Join(f.Write(0, block('x')), f.Sync())
		}, []string{"xb"}},
		"unsynced write": {func(_ vfs.FS, f vfs.File, _, _ string) error {
			return f.Write(0, block('x'), block('y'))
		}, []string{"ab", "xb", "ay", "xy"}},
		"synced range": {func(_ vfs.FS, f vfs.File, _, _ string) error {
			return errors.Join(f.Write(0, block('x'), block('y')), f.SyncRange(4096, 4096))
		}, []string{"ay", "xy"}},
		"growth": {func(_ vfs.FS, f vfs.File, _, _ string) error {
			return f.Write(8192, block('c'))
		}, []string{"ab", "ab\x00", "abc"}},
		"truncation": {func(_ vfs.FS, f vfs.File, _, _ string) error { return f.Truncate(4096) }, []string{"a", "a\x00", "ab"}},
		"sync after a failed one": {func(_ vfs.FS, f vfs.File, _, faultDir string) error {
			err := errors.Join(f.Write(0, block('x'), block('y')), storetest.FailSyncs(faultDir, true))
			if f.Sync() == nil {
				return errors.New("the sync did not fail")
			}
			return errors.Join(err, storetest.FailSyncs(faultDir, false), f.Write(0, block('z')), f.Sync())
		}, []string{"zb", "zy"}},
		"removal": {func(fsys vfs.FS, _ vfs.File, dir, _ string) error {
			return fsys.Remove(filepath.Join(dir, "f"))
		}, []string{"-", "ab"}},
		"unsynced replacement": {func(fsys vfs.FS, _ vfs.File, dir, _ string) error {
			other := filepath.Join(dir, "g")
			return errors.Join(vfs.WriteAtomic(fsys, other, block('n')), fsys.Rename(other, filepath.Join(dir, "f")))
		}, []string{"n", "ab"}},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			seen := map[string]bool{}
			for seed := range int64(40) {
				dir, faultDir := t.TempDir(), t.TempDir()
				fsys, err := faultfs.New(faultDir)
				must(t, err)
				path, boot := filepath.Join(dir, "f"), fsys.BootID()
				must(t, vfs.WriteAtomic(fsys, path, block('a'), block('b')))
				must(t, vfs.Update(fsys, path, vfs.ReadWrite, func(f vfs.File) error { return c.change(fsys, f, dir, faultDir) }))
				must(t, storetest.LosePower(dir, faultDir, seed))
				if fsys.BootID() == boot {
					t.Fatal("the boot id did not change")
				}
				b, err := os.ReadFile(path)
				outcome := ""
				for i := 0; i < len(b); i += 4096 {
					outcome += string(b[i])
				}
				if err != nil {
					outcome = "-"
				}
				seen[outcome] = true
			}
			for _, outcome := range c.outcomes {
				if !seen[outcome] || len(seen) != len(c.outcomes) {
					t.Fatalf("outcomes %#v, want %q", seen, c.outcomes)
				}
			}
		})
	}
}

func TestSetWriteRatePacesWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		faultDir := t.TempDir()
		fsys, err := faultfs.New(faultDir)
		must(t, err)
		for _, c := range []struct {
			rate int64
			want time.Duration
		}{{4096, 6 * time.Second}, {0, 0}, {8192, 3 * time.Second}} {
			must(t, storetest.SetWriteRate(faultDir, c.rate))
			start := time.Now()
			for range 3 {
				must(t, vfs.WriteAtomic(fsys, filepath.Join(t.TempDir(), "f"), block('a'), block('b')))
			}
			if took := time.Since(start); took != c.want {
				t.Errorf("at %d bytes a second, six blocks took %v, want %v", c.rate, took, c.want)
			}
		}
	})
}

func TestFlipBitDamagesOneRecord(t *testing.T) {
	root := t.TempDir()
	dir := filepath.Join(root, "store")
	e, err := engine.Open(dir, engine.Options{})
	must(t, err)
	if _, _, err := storetest.FlipBit(root, 1); !errors.Is(err, storetest.ErrNothingFlushed) {
		t.Fatalf("in an empty log: %v", err)
	}
	for index := range uint64(10) {
		must(t, e.Append([]engine.Record{{Header: engine.Header{Index: index + 1}, Data: make([]byte, 60)}}))
	}
	must(t, e.Close())
	file, position, err := storetest.FlipBit(root, 1)
	must(t, err)
	report, err := engine.Verify(t.Context(), dir)
	must(t, err)
	if p := report.Problems; len(p) != 1 || p[0].File != file || position < p[0].Position || position >= p[0].Position+100 {
		t.Fatalf("flipped %s at %d; Verify found %+v", file, position, p)
	}
}
