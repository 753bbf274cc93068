package engine

import (
	"crypto/rand"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/perigeemq/perigee/storelib/internal/codec"
)

// reportCPU adds the CPU time of the whole process, which background flushing is part of.
func reportCPU(b *testing.B) func() {
	cpu := func() time.Duration {
		var usage syscall.Rusage
		must(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := cpu()
	return func() { b.ReportMetric(float64(cpu()-before)/float64(b.N), "cpu-ns/op") }
}

func sealedRecord(size int) []Record {
	data := make([]byte, size)
	rand.Read(data)
	codec.Seal(data, 0)
	return []Record{{Data: data}}
}

func BenchmarkAppend(b *testing.B) {
	for _, size := range []int{200, 128 << 10, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			r, records := start(b, b.TempDir(), Options{}), sealedRecord(size)
			b.SetBytes(int64(size))
			b.ReportAllocs()
			defer reportCPU(b)()
			for b.Loop() {
				records[0].Index++
				if err := r.Append(records); err != nil {
					b.Fatal(err)
				}
				if err := r.View(records[0].Index, func(_ Header, _ int64, data []byte) error {
					records[0].Kind = data[0] ^ data[size-1]
					return nil
				}); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func BenchmarkReadBatch(b *testing.B) {
	const size, count = 128 << 10, 1024
	dir, records := b.TempDir(), sealedRecord(size)
	r := start(b, dir, Options{})
	for range count {
		records[0].Index++
		must(b, r.Append(records))
	}
	must(b, r.Sync())
	e := r.Engine
	read := func(b *testing.B) {
		b.SetBytes(size)
		b.ReportAllocs()
		defer reportCPU(b)()
		dst := make([]byte, size)
		for i := int64(0); b.Loop(); i++ {
			if _, err := e.ReadBatch(Entry{Position: i%count*(size+40) + 40, Size: size}, dst[:0]); err != nil {
				b.Fatal(err)
			}
		}
	}
	b.Run("just written", read)
	must(b, e.Close())
	e, err := Open(dir, Options{})
	must(b, err)
	defer e.Close()
	b.Run("after a restart", read)
}

func makeQueues(b testing.TB, e *Engine, n int) []*Queue {
	queues := make([]*Queue, n)
	for i := range queues {
		var err error
		queues[i], err = e.Queue(QueueID{fmt.Sprint("topic", i/100), uint32(i % 100)})
		must(b, err)
	}
	return queues
}

// BenchmarkQueueAppend includes writing the entries out, and the final checkpoint.
func BenchmarkQueueAppend(b *testing.B) {
	for _, c := range []struct{ queues, keys int }{{8, 0}, {10_000, 0}, {50_000, 0}, {8, 1000}} {
		b.Run(fmt.Sprintf("%d queues, %d keys", c.queues, c.keys), func(b *testing.B) {
			r := startAt(b, NewestFormat, b.TempDir(), Options{})
			must(b, r.fill(1))
			queues, hashes := makeQueues(b, r.Engine, c.queues), make([]uint64, c.keys)
			b.ReportAllocs()
			b.ResetTimer()
			defer reportCPU(b)()
			for i := range b.N {
				for k := range hashes {
					hashes[k] = uint64(i*c.keys + k)
				}
				if _, err := queues[i%len(queues)].Append(Batch{Position: int64(i+1) << 10, Size: 1000, Count: 8, KeyHashes: hashes}); err != nil {
					b.Fatal(err)
				}
			}
			must(b, <-r.checkpoint())
		})
	}
}

// BenchmarkByKey searches the index of 20 GiB of 128-byte messages, each with a key of its own.
func BenchmarkByKey(b *testing.B) {
	const batches, keys = 160 << 10, 1024
	r := start(b, b.TempDir(), Options{})
	must(b, r.fill(1))
	q, hashes := makeQueues(b, r.Engine, 1)[0], make([]uint64, keys)
	for i := range batches {
		for k := range hashes {
			hashes[k] = uint64(i*keys + k)
		}
		_, err := q.Append(Batch{Position: int64(i+1) << 17, Size: 1 << 17, Count: keys, KeyHashes: hashes})
		must(b, err)
	}
	must(b, <-r.checkpoint())
	candidates := 0
	for i := uint64(0); b.Loop(); i++ {
		candidates += len(collect(b, r.ByKey("topic0", i*1_000_003%(batches*keys), 0, 0)))
	}
	b.ReportMetric(float64(candidates)/float64(b.N), "batches/op")
}
