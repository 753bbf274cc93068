package engine

import (
	"bytes"
	"fmt"
	"os"
	"testing"
)

// diskBytes returns how many bytes of the page cache this process has dirtied, in whole folios.
func diskBytes(t testing.TB) (n int64) {
	b, err := os.ReadFile("/proc/self/io")
	if err != nil {
		t.Skipf("the kernel does not count writes: %v", err)
	}
	_, after, _ := bytes.Cut(b, []byte("\nwrite_bytes:"))
	_, err = fmt.Sscan(string(after), &n)
	must(t, err)
	return n
}

// appendAndView stores and reads a record, as a broker does.
func appendAndView(b *testing.B, e *Engine, records []Record) {
	records[0].Index = e.LastIndex() + 1
	err := e.Append(records)
	if err == nil {
		err = e.View(records[0].Index, func(_ Header, _ int64, data []byte) error {
			records[0].Kind = data[0]
			return nil
		})
	}
	if err != nil {
		b.Fatal(err)
	}
}

// BenchmarkLogWrites gives the processor time and the disk writes of appends, their flush included.
func BenchmarkLogWrites(b *testing.B) {
	for _, mode := range []string{"async", "sync", "sync after bulk"} {
		for _, size := range []int{256, 32 << 10, 512 << 10} {
			b.Run(fmt.Sprint(mode, "/", size), func(b *testing.B) {
				r, records := start(b, b.TempDir(), Options{}), sealedRecord(size)
				if mode == "sync after bulk" {
					for bulk := sealedRecord(500_000); r.LastIndex() < 150; {
						appendAndView(b, r.Engine, bulk)
					}
					must(b, r.Sync())
				}
				records[0].Sync = mode != "async"
				b.ReportAllocs()
				before := diskBytes(b)
				defer reportCPU(b)()
				for b.Loop() {
					appendAndView(b, r.Engine, records)
				}
				must(b, r.Sync())
				written := float64(diskBytes(b)-before) / float64(b.N)
				b.ReportMetric(written, "disk-B/op")
				b.ReportMetric(written/float64(size+40), "disk-B/B")
			})
		}
	}
}
