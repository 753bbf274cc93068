package report

import (
	"math"
	"slices"
	"strconv"
	"strings"
)

// Row is one kind of measurement. A workload gives one or more.
type Row string

// The rows.
const (
	Send128     Row = "send-128"
	Send1K      Row = "send-1k"
	Keyed128    Row = "keyed-128"
	Keyed1K     Row = "keyed-1k"
	Consume128  Row = "consume-128"
	Consume1K   Row = "consume-1k"
	Handle128   Row = "handle-128"
	Handle1K    Row = "handle-1k"
	Callers     Row = "callers"
	Sync        Row = "sync"
	Latency     Row = "latency"
	Written128  Row = "written-128"
	Written1K   Row = "written-1k"
	WrittenSync Row = "written-sync"
	Queues8     Row = "queues-8"
	Queues2K    Row = "queues-2k"
	Queues10K   Row = "queues-10k"
	Queues50K   Row = "queues-50k"
	Disk        Row = "disk"
	Burst       Row = "burst"
	Sustained   Row = "sustained"
	Quiet       Row = "quiet"
	BesideCold  Row = "beside-cold"
	ColdRead    Row = "cold-read"
	Small       Row = "stored-2"
	Large       Row = "stored-20"

	Shared128    Row = "shared-128"
	Shared1K     Row = "shared-1k"
	Workers100   Row = "workers-100"
	Workers1000  Row = "workers-1000"
	InFlight100K Row = "in-flight-100k"
	InFlight1M   Row = "in-flight-1m"
	OneWay       Row = "one-way"
	Request      Row = "request"
	Unflooded    Row = "unflooded"
	BesideFlood  Row = "beside-flood"
	Flood        Row = "flood"
)

// TenantQuota is what the sender of Flood may send, in bytes a second.
const TenantQuota = 16 << 20

// The systems that targets name.
const (
	perigee      = "perigee"
	release      = "perigee-release"
	nats         = "nats"
	natsSplit    = "nats-split"
	kafka        = "kafka"
	rocketMQ     = "rocketmq"
	rocketMQSolo = "rocketmq-solo"
	rabbitMQ     = "rabbitmq"
	// perigeeRemoting is Perigee under the client of rocketMQSolo, and perigeeGRPC under that of rocketMQProxy.
	perigeeRemoting = "perigee-remoting"
	perigeeGRPC     = "perigee-grpc"
	rocketMQProxy   = "rocketmq-proxy"
)

// otherWay names a second way to run a peer. Where both ran, the better counts.
var otherWay = map[string]string{nats: natsSplit, rocketMQ: rocketMQSolo}

var systemOrder = []string{perigee, release, perigeeRemoting, perigeeGRPC, kafka, rocketMQ, rocketMQSolo, rocketMQProxy, rabbitMQ, nats, natsSplit, "nats-async"}

type rowInfo struct {
	row     Row
	title   string
	metrics []metric
	// charted rows are those on which systems compete.
	charted bool
}

var (
	rates         = []metric{rate}
	percentiles   = []metric{p50, p99}
	amplification = []metric{written}
	costs         = []metric{serverCPU, heap}
	growth        = []metric{heap, restart, lookUp}
)

var rows = []rowInfo{
	{Send128, "Batched send, 128 B", rates, true},
	{Send1K, "Batched send, 1 KiB", rates, true},
	{Keyed128, "Distinct keys, 64 queues, 128 B", rates, true},
	{Keyed1K, "Distinct keys, 64 queues, 1 KiB", rates, true},
	{Consume128, "Consume a backlog, 128 B", rates, true},
	{Consume1K, "Consume a backlog, 1 KiB", rates, true},
	{Handle128, "Handle and acknowledge, 128 B", rates, true},
	{Handle1K, "Handle and acknowledge, 1 KiB", rates, true},
	{Shared128, "Work queue, 128 B", rates, true},
	{Shared1K, "Work queue, 1 KiB", rates, true},
	{Callers, "256 waiting callers, 128 B", rates, true},
	{Sync, "Sync flush, 1 KiB", rates, true},
	{Latency, "Send to receive at 10,000/s", percentiles, true},
	{Written128, "To disk for each byte stored, 128 B", amplification, false},
	{Written1K, "To disk for each byte stored, 1 KiB", amplification, false},
	{WrittenSync, "To disk for one synced send of 128 B", []metric{writtenEach}, false},
	{Queues8, "8 active queues", rates, false},
	{Queues2K, "2,000 active queues", rates, true},
	{Queues10K, "10,000 active queues", rates, false},
	{Queues50K, "50,000 active queues", rates, false},
	{Workers100, "100 workers on one queue", costs, false},
	{Workers1000, "1,000 workers on one queue", costs, false},
	{InFlight100K, "100,000 messages in flight", costs, false},
	{InFlight1M, "A million messages in flight", costs, false},
	{OneWay, "Send to receive at 1,000/s", percentiles, false},
	{Request, "Request to reply at 1,000/s", percentiles, false},
	{Unflooded, "Send to receive, no flood", percentiles, false},
	{BesideFlood, "Send to receive, beside a flood", percentiles, false},
	{Flood, "The flooding tenant", []metric{ofQuota}, false},
	{Disk, "The disk, divided by replicas", []metric{bandwidth}, false},
	{Burst, "One burst", []metric{bandwidth}, false},
	{Sustained, "Sustained for 10 bursts", []metric{bandwidth}, false},
	{Quiet, "Send, no reader", percentiles, false},
	{BesideCold, "Send, beside a cold reader", percentiles, false},
	{ColdRead, "The cold reader", []metric{bandwidth}, false},
	{Small, "2 bursts stored", growth, false},
	{Large, "20 bursts stored", growth, false},
}

func (r Row) rank() int {
	return slices.IndexFunc(rows, func(info rowInfo) bool { return info.row == r })
}

func (r Row) info() rowInfo {
	if i := r.rank(); i >= 0 {
		return rows[i]
	}
	return rowInfo{row: r, title: string(r), metrics: rates}
}

// metric is a figure that follows from a sample.
type metric struct {
	name, unit string
	// cost says that less is better.
	cost bool
	of   func(Sample) float64
}

// beats says whether a is better than b. What was not measured is the worst.
func (m metric) beats(a, b float64) bool { return a > 0 && (b == 0 || a != b && (a < b) == m.cost) }

const mib = 1 << 20

var (
	rate      = metric{"", "msg/s", false, func(s Sample) float64 { return per(float64(s.Messages), s.Seconds) }}
	bandwidth = metric{"", "MiB/s", false, func(s Sample) float64 { return rate.of(s) * float64(s.Size) / mib }}
	ofQuota   = metric{"", "% of its quota", false, func(s Sample) float64 { return 100 * rate.of(s) * float64(s.Size) / TenantQuota }}
	p50       = metric{"p50", "ms", true, func(s Sample) float64 { return s.P50Seconds * 1e3 }}
	p99       = metric{"p99", "ms", true, func(s Sample) float64 { return s.P99Seconds * 1e3 }}
	lookUp    = metric{"key look-up p99", "ms", true, p99.of}
	restart   = metric{"restart", "ms", true, func(s Sample) float64 { return s.RestartSeconds * 1e3 }}
	heap      = metric{"heap", "MiB", true, func(s Sample) float64 { return float64(s.HeapBytes) / mib }}
	anonymous = metric{"memory", "MiB", true, func(s Sample) float64 { return float64(s.AnonymousBytes) / mib }}
	serverCPU = metric{"server CPU", "µs", true, func(s Sample) float64 { return per(s.ServerCPUSeconds*1e6, float64(s.Messages)) }}
	clientCPU = metric{"client CPU", "µs", true, func(s Sample) float64 { return per(s.ClientCPUSeconds*1e6, float64(s.Messages)) }}

	compiling = metric{"compiling", "%", true, func(s Sample) float64 { return 100 * per(s.CompilerCPUSeconds, s.ServerCPUSeconds+s.ClientCPUSeconds) }}

	written     = metric{"", "B", true, func(s Sample) float64 { return per(float64(s.DeviceBytes), float64(s.Messages)*float64(s.Size)) }}
	writtenEach = metric{"", "KiB", true, func(s Sample) float64 { return per(float64(s.DeviceBytes)/1024, float64(s.Messages)) }}
)

func per(a, b float64) float64 {
	if b == 0 {
		return 0
	}
	return a / b
}

// label is a row's title, with the metric's name if it has one.
func (m metric) label(row Row) string {
	if m.name == "" {
		return row.info().title
	}
	return row.info().title + ": " + m.name
}

// spread sums up some values. It is all zero if there is none.
type spread struct{ low, median, high float64 }

func (m metric) over(s *Series) spread {
	if s == nil || s.Error != "" || len(s.Runs) == 0 {
		return spread{}
	}
	var values []float64
	for _, run := range s.Runs {
		values = append(values, m.of(run))
	}
	return spreadOf(values)
}

func spreadOf(values []float64) spread {
	values = slices.Sorted(slices.Values(values))
	n := len(values)
	return spread{values[0], (values[(n-1)/2] + values[n/2]) / 2, values[n-1]}
}

// in writes the median with a unit, and the range if there is one.
func (s spread) in(unit string) string {
	if figure(s.low) == figure(s.high) {
		return figure(s.median) + unit
	}
	return figure(s.median) + unit + " (" + figure(s.low) + "–" + figure(s.high) + ")"
}

// figure writes three significant digits, or a dash for what was not measured.
func figure(v float64) string {
	switch {
	case v <= 0:
		return "-"
	case v >= 999_500:
		return figure(v/1e6) + "M"
	case v >= 9_995:
		return figure(v/1e3) + "k"
	}
	return strconv.FormatFloat(v, 'f', max(0, 2-int(math.Floor(math.Log10(v)))), 64)
}

// Headline is the sample's main figures, as a sample of row.
func (s Sample) Headline(row Row) string {
	var parts []string
	for _, m := range row.info().metrics {
		parts = append(parts, strings.TrimSpace(m.name+" "+figure(m.of(s))+" "+m.unit))
	}
	if s.DeviceBytes > 0 {
		s.DeviceBytes = s.DirtiedBytes
		parts = append(parts, "by the servers' own count "+figure(row.info().metrics[0].of(s)))
	}
	return strings.Join(parts, ", ")
}
