package host

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

// CPU returns the user and system time that the processes have used so far. It reads their clocks, since the
// times in /proc go in steps of 10 ms.
func CPU(pids ...int) (time.Duration, error) {
	var total time.Duration
	for _, pid := range pids {
		var used unix.Timespec
		// This is the clock that clock_getcpuclockid(3) returns.
		if err := unix.ClockGettime(^int32(pid)<<3|2, &used); err != nil {
			return 0, fmt.Errorf("process %d is gone: %w", pid, err)
		}
		total += time.Duration(used.Nano())
	}
	return total, nil
}
