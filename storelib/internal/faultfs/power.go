package faultfs

import (
	cryptorand "crypto/rand"
	"errors"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
)

// LosePower undoes a random share of the changes under dataDir that no sync covered, and changes the
// boot id. Nothing may be using the directory.
func LosePower(dataDir, faultDir string, seed int64) error {
	rng := rand.New(rand.NewPCG(uint64(seed), 0))
	// Losing a little and losing everything find different bugs.
	loss := powerLoss{rng, [...]float64{0.02, 0.2, 0.5, 0.9, 1}[rng.IntN(5)]}
	// WalkDir lists a directory only after visiting it, so it sees the names as they were left.
	err := filepath.WalkDir(dataDir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		j := journalOf(faultDir, info)
		older, err := j.abandoned().read()
		if err != nil {
			return err
		}
		notes, err := j.read()
		switch notes = slices.Concat(older, notes); {
		case err != nil || len(notes) == 0:
			return err
		case entry.IsDir():
			err = loss.undoNames(path, notes)
		default:
			err = loss.undoContent(path, info.Size(), notes)
		}
		return errors.Join(err, j.clear(), j.abandoned().clear())
	})
	if err != nil && exists(dataDir) {
		return err
	}
	return setControl(faultDir, bootIDName, true, cryptorand.Text())
}

type powerLoss struct {
	rng   *rand.Rand
	share float64
}

func (p powerLoss) lost() bool { return p.rng.Float64() < p.share }

func (p powerLoss) undoNames(dir string, notes []note) error {
	for _, n := range slices.Backward(notes) {
		if !p.lost() {
			continue
		}
		path := filepath.Join(dir, n.name)
		var err error
		switch {
		case n.kind == noteCreate:
			err = os.RemoveAll(path)
		case n.kind == noteRename && exists(path):
			err = os.Rename(path, filepath.Join(dir, string(n.data)))
		}
		if err == nil && n.trash != "" && !exists(path) {
			err = os.Link(n.trash, path)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p powerLoss) undoContent(path string, size int64, notes []note) error {
	durable, durableSize := make(map[int64][]byte), int64(-1)
	for _, n := range notes {
		switch {
		case n.kind == noteSized:
			durableSize = -1
		case n.kind == noteSize && durableSize < 0:
			durableSize = n.from
		}
		for block := n.from; block < n.to; block++ {
			if _, noted := durable[block]; n.kind == noteCovered {
				delete(durable, block)
			} else if !noted {
				durable[block] = n.data
			}
		}
	}
	if durableSize >= 0 && p.lost() {
		size = durableSize
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	for _, block := range slices.Sorted(maps.Keys(durable)) {
		old := durable[block]
		if len(old) == 0 {
			old = zeroBlock
		}
		if err == nil && block*blockSize < size && p.lost() {
			_, err = f.WriteAt(old, block*blockSize)
		}
	}
	return errors.Join(err, f.Truncate(size), f.Close())
}
