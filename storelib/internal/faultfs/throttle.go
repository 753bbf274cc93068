package faultfs

import (
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// SetWriteRate limits writes to so many bytes a second from now on. Zero lifts the limit.
func SetWriteRate(faultDir string, bytesPerSecond int64) error {
	return setControl(faultDir, writeRateName, bytesPerSecond > 0, strconv.FormatInt(bytesPerSecond, 10))
}

// throttle waits until the disk would have written size more bytes. Other operations go on meanwhile.
func (f *FS) throttle(size int64) {
	setting, err := os.ReadFile(filepath.Join(f.dir, writeRateName))
	if err != nil {
		return
	}
	rate, err := strconv.ParseInt(string(setting), 10, 64)
	if err != nil || rate <= 0 {
		return
	}
	f.mu.Lock()
	wait := max(time.Until(f.busyUntil), 0) + time.Duration(float64(size)/float64(rate)*float64(time.Second))
	f.busyUntil = time.Now().Add(wait)
	f.mu.Unlock()
	time.Sleep(wait)
}
