// Package host measures the machine and its processes. It works on Linux alone.
package host

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// ErrNoDevice is from DeviceWritten.
var ErrNoDevice = errors.New("the directory is not on a block device")

// CompilerCPU returns the CPU time that the JIT compilers of those processes that are JVMs have used so far.
func CompilerCPU(pids ...int) (total time.Duration) {
	for _, pid := range pids {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", pid))
		for _, thread := range threads {
			// A thread may end meanwhile, and then reads as nothing.
			if name, _ := os.ReadFile(thread + "/comm"); strings.Contains(string(name), "CompilerThre") {
				stat, _ := os.ReadFile(thread + "/schedstat")
				running, _, _ := strings.Cut(string(stat), " ")
				nanoseconds, _ := strconv.ParseInt(running, 10, 64)
				total += time.Duration(nanoseconds)
			}
		}
	}
	return total
}

// Dirtied returns how many bytes of page cache the processes have made dirty so far, by writes or through
// mappings, less those that they deleted before they were written.
func Dirtied(pids ...int) (total int64) {
	for _, pid := range pids {
		path := fmt.Sprintf("/proc/%d/io", pid)
		written, _ := strconv.ParseInt(field(path, "write_bytes"), 10, 64) // zero if the kernel does not count
		cancelled, _ := strconv.ParseInt(field(path, "cancelled_write_bytes"), 10, 64)
		total += written - cancelled
	}
	return total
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
