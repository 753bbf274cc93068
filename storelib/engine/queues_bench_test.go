package engine

import (
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
)

// reportDisk adds the bytes that the process has made the kernel write, as Linux counts them.
func reportDisk(b *testing.B) func() {
	written := func() float64 {
		var usage syscall.Rusage
		must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return float64(usage.Oublock) * 512
	}
	before := written()
	return func() { b.ReportMetric((written()-before)/float64(b.N), "disk-B/op") }
}

// BenchmarkApply files keyed batches of 1 KiB messages in queues taken at random, with a checkpoint for every
// 256 MiB. Its CPU time includes writing the entries, the index and the checkpoints.
func BenchmarkApply(b *testing.B) {
	for _, c := range []struct {
		format           Format
		queues, messages int
	}{{Format2, 8, 3}, {Format2, 10_000, 3}, {Format2, 50_000, 3}, {Format2, 8, 4000}, {Format1, 10_000, 3}} {
		b.Run(fmt.Sprintf("format %d, %d queues, %d keys", c.format, c.queues, c.messages), func(b *testing.B) {
			r := startAt(b, c.format, b.TempDir(), Options{})
			must(b, r.fill(1))
			queues, hashes := makeQueues(b, r.Engine, c.queues), make([]uint64, c.messages)
			rand.Shuffle(len(queues), func(i, j int) { queues[i], queues[j] = queues[j], queues[i] })
			size, perCheckpoint := c.messages<<10, (256<<20)/(c.messages<<10)
			b.ReportAllocs()
			b.ResetTimer()
			defer reportCPU(b)()
			defer reportDisk(b)()
			var saving <-chan error
			for i := range b.N {
				for k := range hashes {
					hashes[k] = uint64(i*c.messages + k)
				}
				batch := Batch{Position: int64(i+1) * int64(size), Size: uint32(size), Count: uint32(c.messages), KeyHashes: hashes}
				if _, err := queues[i%len(queues)].Append(batch); err != nil {
					b.Fatal(err)
				}
				if i%perCheckpoint == 0 {
					if saving != nil {
						must(b, <-saving)
					}
					saving = r.checkpoint()
				}
			}
			must(b, <-r.checkpoint())
		})
	}
}

// BenchmarkEntries reads 64 entries at a time from a queue, whose batches are in extents of 10 or in memory.
func BenchmarkEntries(b *testing.B) {
	for _, c := range []struct{ checkpoints, rounds int }{{100, 10}, {1000, 10}, {0, 10_000}} {
		b.Run(fmt.Sprintf("%d extents", c.checkpoints), func(b *testing.B) {
			r := startAt(b, Format2, scratchDir(b), Options{})
			must(b, r.fill(1))
			queues, position := makeQueues(b, r.Engine, 8), int64(1000)
			for range c.checkpoints {
				spread(b, queues, c.rounds, &position)
				must(b, <-r.checkpoint())
			}
			spread(b, queues, c.rounds, &position)
			_, end := queues[0].Bounds()
			dst := make([]Entry, 64)
			b.ReportAllocs()
			defer reportCPU(b)()
			for from := uint64(0); b.Loop(); from = (from + 128) % end {
				if _, err := queues[0].Entries(from, dst); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
