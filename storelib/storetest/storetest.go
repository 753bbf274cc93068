// Package storetest does to a store what disks and power cuts do.
//
// Build the program under test with the tag "faults", and start it with [EnvFaultDir] set to a
// directory of its own, outside the data directory and on the same file system. The store then keeps
// there what is needed to undo every change that no sync has covered, takes its boot id from there,
// and obeys [SetFreeSpace], [SetWriteRate] and [FailSyncs] at once. Its syncs no longer reach the
// real disk.
//
// This package itself needs no tag, and [FlipBit] works on any store.
package storetest

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"

	"github.com/perigeemq/perigee/storelib/internal/commitlog"
	"github.com/perigeemq/perigee/storelib/internal/faultfs"
)

// EnvFaultDir is the environment variable that names the fault directory.
const EnvFaultDir = faultfs.EnvDir

// ErrNothingFlushed is returned by FlipBit for a store with no flushed record.
var ErrNothingFlushed = errors.New("the log has no flushed record")

// LosePower makes dataDir look as it might after a power cut, and changes the boot id. The process
// must be dead. Each 4 KiB block, file size, creation, removal and rename that no sync covered is kept
// or undone at random. The seed also picks the share that is undone, from 2% to all.
func LosePower(dataDir, faultDir string, seed int64) error {
	return faultfs.LosePower(dataDir, faultDir, seed)
}

// SetFreeSpace gives the disk so many free bytes. The store uses them up as its files grow and gets
// more as it removes files; a restart counts from this number again. A negative one lifts the limit.
func SetFreeSpace(faultDir string, bytes int64) error { return faultfs.SetFreeSpace(faultDir, bytes) }

// SetWriteRate makes the store's writes, to all files together, wait so that they pass no more than so many
// bytes a second. Zero lifts the limit.
func SetWriteRate(faultDir string, bytesPerSecond int64) error {
	return faultfs.SetWriteRate(faultDir, bytesPerSecond)
}

// FailSyncs makes every sync fail with EIO, or work again. As on Linux, what a failed sync should
// have covered is not covered by a later one unless it is written again.
func FailSyncs(faultDir string, fail bool) error { return faultfs.FailSyncs(faultDir, fail) }

// FlipBit inverts one random bit in the header or data of a flushed record that is still whole, and
// returns the file and the offset of the byte. dataDir is the store's directory or one above it.
// The store may be running, in which case retention can make the call fail.
func FlipBit(dataDir string, seed int64) (file string, position int64, err error) {
	logDir, err := findLog(dataDir)
	if err != nil {
		return "", 0, err
	}
	rng, seen := rand.New(rand.NewPCG(uint64(seed), 0)), 0
	_, _, err = commitlog.Inspect(logDir, commitlog.Visitor{
		Record: func(r commitlog.Record, at commitlog.Place) error {
			if seen++; at.Flushed && rng.IntN(seen) == 0 {
				file, position = at.File, at.Offset+rng.Int64N(int64(commitlog.HeaderSize+len(r.Data)))
			}
			return nil
		},
		Damage:  func(*commitlog.DamageError) {},
		Blemish: func(string, int64, string) {},
	})
	if err != nil {
		return "", 0, err
	}
	if file == "" {
		return "", 0, ErrNothingFlushed
	}
	f, err := os.OpenFile(file, os.O_RDWR, 0)
	if err != nil {
		return "", 0, err
	}
	b := make([]byte, 1)
	if _, err = f.ReadAt(b, position); err == nil {
		b[0] ^= 1 << rng.IntN(8)
		_, err = f.WriteAt(b, position)
	}
	return file, position, errors.Join(err, f.Close())
}

func findLog(dataDir string) (found string, err error) {
	err = filepath.WalkDir(dataDir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && entry.Name() == "commitlog" {
			found = path
			return fs.SkipAll
		}
		return err
	})
	if err == nil && found == "" {
		err = fmt.Errorf("no store under %s: %w", dataDir, ErrNothingFlushed)
	}
	return found, err
}
