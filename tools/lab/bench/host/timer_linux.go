package host

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Timer sleeps for microseconds. An idle Go program rounds time.Sleep up to a millisecond, which would be
// most of a latency, and a sleeping system call keeps a processor from the client under test.
type Timer struct {
	fd   int
	file *os.File
}

// NewTimer returns a timer for one goroutine.
func NewTimer() (*Timer, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	return &Timer{fd: fd, file: os.NewFile(uintptr(fd), "timer")}, nil
}

// Sleep returns after d, or at once if that is not positive.
func (t *Timer) Sleep(d time.Duration) error {
	if d <= 0 {
		return nil
	}
	if err := unix.TimerfdSettime(t.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(d))}, nil); err != nil {
		return err
	}
	var expirations [8]byte
	_, err := t.file.Read(expirations[:])
	return err
}

// Close releases the timer.
func (t *Timer) Close() error { return t.file.Close() }
