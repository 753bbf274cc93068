package engine

import (
	"errors"
	"fmt"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// BenchmarkBacklog reads 256 MiB in order, as a broker that has just started would, for each operation.
func BenchmarkBacklog(b *testing.B) {
	for _, size := range []int{4 << 10, 128 << 10} {
		dir, records := b.TempDir(), sealedRecord(size)
		e := start(b, dir, Options{}).Engine
		var entries []Entry
		for range 256 << 20 / size {
			entries = append(entries, Entry{Position: e.log.Extent().End + 40, Size: uint32(size)})
			records[0].Index++
			must(b, e.Append(records))
		}
		must(b, e.Close())
		for _, c := range []struct {
			name       string
			lend, cold bool
		}{{"lent", true, false}, {"copied", false, false}, {"cold, lent if in memory", true, true}, {"cold, copied", false, true}} {
			b.Run(fmt.Sprint(size, "/", c.name), func(b *testing.B) {
				var cpu float64
				for b.Loop() {
					b.StopTimer()
					e, err := Open(dir, Options{})
					must(b, err)
					if c.cold {
						f, err := os.Open(firstSegment(dir))
						must(b, err)
						must(b, errors.Join(unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED), f.Close()))
					}
					b.StartTimer()
					cpu -= cpuMilliseconds(b)
					readAll(b, e, entries, c.lend)
					must(b, e.Close())
					cpu += cpuMilliseconds(b)
				}
				b.ReportMetric(cpu/float64(b.N), "cpu-ms/op")
			})
		}
	}
}

func cpuMilliseconds(b *testing.B) float64 {
	var now unix.Timespec
	must(b, unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &now))
	return float64(now.Nano()) / 1e6
}

func readAll(b *testing.B, e *Engine, entries []Entry, lend bool) {
	var buffer []byte
	for _, entry := range entries {
		var data []byte
		var loan Loan
		var err error
		if lend {
			data, loan, err = e.LendBatch(entry)
			loan.Release()
		}
		if data == nil && err == nil {
			buffer, err = e.ReadBatch(entry, buffer[:0])
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}
