package report

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
)

// Sample is one run. Zero means not measured. In JSON it is a list of numbers, in the order of columns.
type Sample struct {
	Messages int64
	Size     int
	Seconds  float64
	// Capped says that the sender stopped at the time cap, with less than the volume.
	Capped bool
	// The CPU time is the whole run's, and that of the servers is the sum of all.
	ServerCPUSeconds, ClientCPUSeconds float64
	// CompilerCPUSeconds is the part of those that JIT compilers took. WaitingCPUSeconds is what the systems
	// took whose turn it was not.
	CompilerCPUSeconds, WaitingCPUSeconds float64
	// The memory is the peak of the largest server.
	AnonymousBytes, HeapBytes int64

	P50Seconds, P99Seconds float64
	// LateSeconds is the median of the pacer's part in the latencies.
	LateSeconds    float64
	RestartSeconds float64
	// DeviceBytes is what the block device wrote, and DirtiedBytes what the kernel charged to the servers. Both
	// are divided by the replicas.
	DeviceBytes, DirtiedBytes int64
}

// column is a field of a Sample as a number.
type column struct {
	name string
	text string
	set  func(float64)
}

func count[N int | int64](name string, field *N) column {
	return column{name, strconv.FormatInt(int64(*field), 10), func(v float64) { *field = N(v) }}
}

// seconds keeps four significant digits.
func seconds(name string, field *float64) column {
	return column{name, strconv.FormatFloat(*field, 'g', 4, 64), func(v float64) { *field = v }}
}

func mebibytes(name string, field *int64) column {
	return column{name, strconv.FormatFloat(float64(*field)/mib, 'g', 4, 64), func(v float64) { *field = int64(math.Round(v * mib)) }}
}

func flag(name string, field *bool) column {
	return column{name, map[bool]string{false: "0", true: "1"}[*field], func(v float64) { *field = v != 0 }}
}

// columns may grow only at their end, so that saved results can still be read.
func (s *Sample) columns() []column {
	return []column{
		count("messages", &s.Messages), count("body_bytes", &s.Size), seconds("seconds", &s.Seconds), flag("capped", &s.Capped),
		seconds("server_cpu_seconds", &s.ServerCPUSeconds), seconds("client_cpu_seconds", &s.ClientCPUSeconds),
		mebibytes("anonymous_mib", &s.AnonymousBytes), mebibytes("heap_mib", &s.HeapBytes),
		seconds("waiting_cpu_seconds", &s.WaitingCPUSeconds), seconds("compiler_cpu_seconds", &s.CompilerCPUSeconds),
		seconds("p50_seconds", &s.P50Seconds), seconds("p99_seconds", &s.P99Seconds), seconds("late_seconds", &s.LateSeconds),
		seconds("restart_seconds", &s.RestartSeconds), count("device_bytes", &s.DeviceBytes), count("dirtied_bytes", &s.DirtiedBytes),
	}
}

func columnNames() (names []string) {
	for _, c := range new(Sample).columns() {
		names = append(names, c.name)
	}
	return names
}

// MarshalJSON leaves out the zeros at the end.
func (s Sample) MarshalJSON() ([]byte, error) {
	var numbers []string
	for _, c := range s.columns() {
		numbers = append(numbers, c.text)
	}
	for len(numbers) > 0 && numbers[len(numbers)-1] == "0" {
		numbers = numbers[:len(numbers)-1]
	}
	return []byte("[" + strings.Join(numbers, ",") + "]"), nil
}

// UnmarshalJSON implements json.Unmarshaler.
func (s *Sample) UnmarshalJSON(text []byte) error {
	var numbers []float64
	if err := json.Unmarshal(text, &numbers); err != nil {
		return err
	}
	columns := s.columns()
	if len(numbers) > len(columns) {
		return fmt.Errorf("a run has %d numbers, and there are %d columns", len(numbers), len(columns))
	}
	for i, number := range numbers {
		columns[i].set(number)
	}
	return nil
}
