// Package host measures the machine and its processes. It works on Linux alone.
package host

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// tick is the unit of the times in /proc, whatever the kernel's own.
const tick = 10 * time.Millisecond

// CPU returns the user and system time that the processes have used so far.
func CPU(pids ...int) (time.Duration, error) {
	var total time.Duration
	for _, pid := range pids {
		stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
		if err != nil {
			return 0, fmt.Errorf("process %d is gone: %w", pid, err)
		}
		// The fields are counted from the end of the name, which may hold spaces.
		fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
		for _, field := range fields[11:13] {
			ticks, err := strconv.ParseInt(field, 10, 64)
			if err != nil {
				return 0, err
			}
			total += time.Duration(ticks) * tick
		}
	}
	return total, nil
}

// AnonymousBytes returns a process's resident memory that is not a file's, or zero if it is gone.
func AnonymousBytes(pid int) int64 { return kibField(fmt.Sprintf("/proc/%d/status", pid), "RssAnon") }

// Describe says what the machine is.
func Describe() string {
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease") // a description may have holes
	return fmt.Sprintf("%d cores of %s, %.0f GiB, Linux %s, %s", runtime.NumCPU(), field("/proc/cpuinfo", "model name"),
		float64(kibField("/proc/meminfo", "MemTotal"))/(1<<30), strings.TrimSpace(string(kernel)), runtime.Version())
}

// field returns the value in a file's first "name: value" line, or nothing.
func field(path, name string) string {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if key, value, _ := strings.Cut(line, ":"); strings.TrimSpace(key) == name {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

func kibField(path, name string) int64 {
	kib, _ := strconv.ParseInt(strings.TrimSuffix(field(path, name), " kB"), 10, 64)
	return kib << 10
}
