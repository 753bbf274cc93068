//go:build !linux

package host

import (
	"errors"
	"time"
)

var errNotLinux = errors.New("the benchmark runs only on Linux")

type Timer struct{}

func NewTimer() (*Timer, error)                             { return nil, errNotLinux }
func (*Timer) Sleep(time.Duration) error                    { return errNotLinux }
func (*Timer) Close() error                                 { return errNotLinux }
func Touch(int64) error                                     { return errNotLinux }
func Hold(int64) (func() error, error)                      { return nil, errNotLinux }
func CPU(...int) (time.Duration, error)                     { return 0, errNotLinux }
func DeviceWritten(string) (int64, error)                   { return 0, errNotLinux }
func Sync(string) error                                     { return errNotLinux }
func TimeDisk(string, []byte, int64) (time.Duration, error) { return 0, errNotLinux }
func Evict(string) error                                    { return errNotLinux }
func Cached(string, int64) (int64, error)                   { return 0, errNotLinux }
