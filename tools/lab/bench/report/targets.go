package report

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// target bounds a median of Perigee's: divided by that of against, or else by itself.
type target struct {
	row    Row
	metric metric
	// system is the way of running Perigee that is judged, if not the usual one.
	system string
	// against leaves out the row or the system where that is the target's own. Of several, the lowest counts.
	against []Key
	// One of least, most and below is set. replicated, if set, is least with more than one replica.
	least, replicated, most, below float64
}

var targets = slices.Concat(
	[]target{
		{row: Send128, metric: rate, against: peer(nats), least: 10},
		{row: Send128, metric: rate, against: peer(rocketMQ), least: 3},
		{row: Send128, metric: rate, against: peer(kafka), least: 2.5, replicated: 3},
		{row: Send128, metric: heap, most: 256},
		{row: Send1K, metric: rate, against: peer(nats), least: 4, replicated: 3},
		{row: Send1K, metric: rate, against: peer(rocketMQ), least: 3},
		{row: Send1K, metric: rate, against: peer(kafka), least: 1.5, replicated: 2},
		{row: Send1K, metric: heap, most: 256},
		{row: Keyed128, metric: rate, against: own(Send128), least: 0.8},
	},
	everyPeer(target{row: Keyed128, metric: rate, least: 1}),
	[]target{{row: Keyed1K, metric: rate, against: own(Send1K), least: 0.7}},
	everyPeer(target{row: Keyed1K, metric: rate, least: 1}),
	[]target{
		{row: Consume128, metric: rate, against: peer(nats), least: 5},
		{row: Consume128, metric: rate, against: peer(rocketMQ), least: 3},
		{row: Consume128, metric: rate, against: peer(kafka), least: 1.2},
		{row: Consume1K, metric: rate, against: peer(nats), least: 5},
		{row: Consume1K, metric: rate, against: peer(rocketMQ), least: 3},
		{row: Consume1K, metric: rate, against: peer(kafka), least: 2.5},
		{row: Handle128, metric: rate, against: peer(nats), least: 3},
		{row: Handle1K, metric: rate, against: peer(nats), least: 3},
		{row: Shared128, metric: rate, against: peer(nats), least: 5},
		{row: Shared128, metric: rate, against: own(Handle128), least: 0.6},
		{row: Shared1K, metric: rate, against: peer(nats), least: 5},
		{row: Shared1K, metric: rate, against: own(Handle1K), least: 0.6},
	},
	everyPeer(target{row: Callers, metric: rate, least: 1.5}),
	onRows(target{metric: rate, against: peer(rabbitMQ), least: 1}, Send128, Send1K, Consume128, Consume1K),
	[]target{
		{row: Sync, metric: rate, against: peer(nats), least: 1},
		{row: Sync, metric: rate, against: peer(rocketMQ), least: 1},
		{row: Sync, metric: rate, against: peer(kafka), least: 1.5, replicated: 1},
	},
	everyPeer(target{row: Latency, metric: p50, below: 1}),
	everyPeer(target{row: Latency, metric: p99, below: 1}),
	[]target{
		{row: Written128, metric: written, most: 1.2},
		{row: Written1K, metric: written, most: 1.2},
		{row: WrittenSync, metric: writtenEach, most: 16},
		{row: Queues2K, metric: rate, against: peer(kafka), least: 3},
		{row: Queues10K, metric: rate, against: own(Queues8), least: 0.7},
		// Cost grows linearly if a message costs about the same at ten times the size.
		{row: Workers1000, metric: serverCPU, against: own(Workers100), most: 1.5},
		{row: Workers1000, metric: heap, below: 512},
		{row: InFlight1M, metric: serverCPU, against: own(InFlight100K), most: 1.5},
		{row: InFlight1M, metric: heap, below: 512},
		{row: Request, metric: p50, against: own(OneWay), most: 2.2},
		{row: Flood, metric: ofQuota, least: 90},
		{row: Flood, metric: ofQuota, most: 110},
		{row: BesideFlood, metric: p99, against: own(Unflooded), most: 2},
		{row: Sustained, metric: bandwidth, against: own(Disk, Burst), least: 0.85},
		{row: BesideCold, metric: p99, against: own(Quiet), most: 2},
		{row: Large, metric: heap, against: own(Small), most: 1.5},
		{row: Large, metric: restart, against: own(Small), most: 1.5},
		{row: Large, metric: lookUp, most: 20},
	},
	onRows(target{metric: rate, system: perigeeRemoting, against: peer(rocketMQSolo), least: 1.3}, Send128, Send1K, Consume128, Consume1K),
	[]target{
		{row: Callers, metric: rate, system: perigeeRemoting, against: peer(rocketMQSolo), least: 1.5},
		// There the client is the limit, so only the servers' CPU time tells them apart. Two thirds of it is 1.5 times the work.
		{row: Callers, metric: serverCPU, system: perigeeRemoting, against: peer(rocketMQSolo), most: 0.667},
	},
	onRows(target{metric: rate, system: perigeeGRPC, against: peer(rocketMQProxy), least: 2}, Send128, Send1K, Consume128, Consume1K, Handle128, Handle1K, Callers),
	noWorseThanTheRelease(),
)

// noWorseThanTheRelease allows every figure of Perigee's to be a tenth worse than the release's.
func noWorseThanTheRelease() (all []target) {
	for _, info := range rows {
		for _, m := range info.metrics {
			switch {
			case info.row == Disk: // not Perigee's
			case m.cost:
				all = append(all, target{row: info.row, metric: m, against: peer(release), most: 1.1})
			default:
				all = append(all, target{row: info.row, metric: m, against: peer(release), least: 0.9})
			}
		}
	}
	return all
}

// onRows has a target on each of some rows.
func onRows(t target, rows ...Row) (all []target) {
	for _, t.row = range rows {
		all = append(all, t)
	}
	return all
}

func peer(system string) []Key { return []Key{{System: system}} }

func own(rows ...Row) (keys []Key) {
	for _, row := range rows {
		keys = append(keys, Key{Row: row})
	}
	return keys
}

// everyPeer is a target against the best peer, as one for each, so that an absent peer is not taken for beaten.
func everyPeer(t target) (all []target) {
	for _, system := range []string{nats, rocketMQ, kafka, rabbitMQ} {
		t.against = peer(system)
		all = append(all, t)
	}
	return all
}

// Verdict is a target beside what the invocations measured, each by itself.
type Verdict struct {
	Work, Against string
	Replicas      int
	// Measured is the median over the invocations, and their range.
	Measured, Bound string
	// Met is for the median. MetIn counts the Invocations that met it.
	Met                bool
	MetIn, Invocations int
}

// Verdicts has one for each target and number of replicas, from the invocations that have both its sides.
func (r Results) Verdicts() []Verdict { return r.verdicts(targets) }

func (r Results) verdicts(targets []target) (verdicts []Verdict) {
	replicas := r.replicas()
	for _, t := range targets {
		for _, n := range replicas {
			if v, ok := r.judge(t, n); ok {
				verdicts = append(verdicts, v)
			}
		}
	}
	return verdicts
}

func (r Results) judge(t target, replicas int) (v Verdict, ok bool) {
	values, against := r.values(t, replicas)
	if len(values) == 0 {
		return v, false
	}
	unit := "×"
	if len(t.against) == 0 {
		unit = " " + t.metric.unit
	}
	bound, meets := t.bound(replicas)
	measured := spreadOf(values)
	v = Verdict{
		Work: t.metric.label(t.row), Against: cmp.Or(strings.Join(against, " or "), "-"), Replicas: replicas,
		Measured: measured.in(unit), Bound: bound + unit, Met: meets(measured.median), Invocations: len(values),
	}
	if t.system != "" {
		v.Work += " (" + t.system + ")"
	}
	for _, value := range values {
		if meets(value) {
			v.MetIn++
		}
	}
	return v, true
}

func (t target) bound(replicas int) (text string, meets func(float64) bool) {
	switch {
	case t.below > 0:
		return fmt.Sprintf("< %g", t.below), func(v float64) bool { return v < t.below }
	case t.most > 0:
		return fmt.Sprintf("≤ %g", t.most), func(v float64) bool { return v <= t.most }
	case replicas > 1:
		t.least = cmp.Or(t.replicated, t.least)
	}
	return fmt.Sprintf("≥ %g", t.least), func(v float64) bool { return v >= t.least }
}

// values returns what the target bounds, from each invocation that has it, and names what it was divided by.
func (r Results) values(t target, replicas int) (values []float64, against []string) {
	for _, in := range r.Invocations {
		if value, name := t.value(in, replicas); value > 0 {
			values, against = append(values, value), append(against, name)
		}
	}
	slices.Sort(against)
	return values, slices.Compact(against)
}

// value is zero if the invocation lacks a side.
func (t target) value(in *Invocation, replicas int) (value float64, against string) {
	value = t.metric.over(in.find(Key{t.row, replicas, cmp.Or(t.system, perigee)})).median
	lowest := 1.0
	for i, key := range t.against {
		median := func(system string) float64 {
			return t.metric.over(in.find(Key{cmp.Or(key.Row, t.row), replicas, system})).median
		}
		other := median(cmp.Or(key.System, perigee))
		if second := median(otherWay[key.System]); t.metric.beats(second, other) {
			other, key.System = second, otherWay[key.System]
		}
		if i == 0 || other < lowest {
			lowest, against = other, cmp.Or(key.System, key.Row.info().title)
		}
	}
	return per(value, lowest), against
}
