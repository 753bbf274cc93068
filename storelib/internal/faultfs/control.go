package faultfs

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// EnvDir is the environment variable that names the fault directory.
const EnvDir = "PERIGEE_FAULT_DIR"

// The control files of a fault directory. They are read at each use, so another process can change them.
const (
	bootIDName    = "boot-id"
	freeSpaceName = "free-space"
	failSyncsName = "fail-syncs"
	writeRateName = "write-rate"
	shadowName    = "shadow"
)

// SetFreeSpace gives the disk so many free bytes from now on. A negative number lifts the limit.
func SetFreeSpace(faultDir string, bytes int64) error {
	// The random word makes setting the same number again a change.
	return setControl(faultDir, freeSpaceName, bytes >= 0, fmt.Sprintln(bytes, rand.Text()))
}

// FailSyncs makes every sync fail, or work again.
func FailSyncs(faultDir string, fail bool) error {
	return setControl(faultDir, failSyncsName, fail, "")
}

func setControl(faultDir, name string, present bool, content string) error {
	path := filepath.Join(faultDir, name)
	if !present {
		return removeIfPresent(path)
	}
	if err := os.MkdirAll(faultDir, 0o750); err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", []byte(content), 0o640); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func removeIfPresent(path string) error {
	if err := os.Remove(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func readIfPresent(path string) ([]byte, error) {
	b, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return b, err
}

// budget is the free space under a limit: what was set, less what has been used since.
type budget struct {
	setting string
	free    int64
}

// limit returns the budget, or nil if there is no limit.
func (f *FS) limit() *budget {
	b, err := os.ReadFile(filepath.Join(f.dir, freeSpaceName))
	if err != nil {
		return nil
	}
	if string(b) != f.budget.setting {
		if _, err := fmt.Sscan(string(b), &f.budget.free); err != nil {
			return nil
		}
		f.budget.setting = string(b)
	}
	return &f.budget
}
