package report

import (
	"cmp"
	"fmt"
	"slices"
)

// target bounds a median of Perigee's: divided by that of against, or else by itself.
type target struct {
	row    Row
	metric metric
	// system is the way of running Perigee that is judged, if not the usual one.
	system string
	// against leaves out the row or the system where that is the target's own. Of several, the lowest counts.
	against []Key
	// One of least and most is set. replicated, if set, is least with more than one replica.
	least, replicated, most float64
}

var targets = slices.Concat(
	[]target{
		{row: Send128, metric: rate, against: peer(nats), least: 10},
		{row: Send128, metric: rate, against: peer(rocketMQ), least: 3},
		{row: Send128, metric: rate, against: peer(kafka), least: 1.5},
		{row: Send128, metric: heap, most: 256},
		{row: Send1K, metric: rate, against: peer(nats), least: 4, replicated: 3},
		{row: Send1K, metric: rate, against: peer(rocketMQ), least: 3},
		{row: Send1K, metric: rate, against: peer(kafka), least: 1.2},
		{row: Send1K, metric: heap, most: 256},
		{row: Keyed128, metric: rate, against: own(Send128), least: 0.7},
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
		{row: Consume1K, metric: rate, against: peer(kafka), least: 1.2},
		{row: Handle128, metric: rate, against: peer(nats), least: 3},
		{row: Handle1K, metric: rate, against: peer(nats), least: 3},
	},
	everyPeer(target{row: Callers, metric: rate, least: 1.2}),
	everyPeer(target{row: Sync, metric: rate, least: 1}),
	everyPeer(target{row: Latency, metric: p50, most: 1}),
	everyPeer(target{row: Latency, metric: p99, most: 1}),
	[]target{
		{row: Queues10K, metric: rate, against: own(Queues8), least: 0.7},
		{row: Sustained, metric: bandwidth, against: own(Disk, Burst), least: 0.8},
		{row: BesideCold, metric: p99, against: own(Quiet), most: 2},
		{row: Large, metric: heap, against: own(Small), most: 1.5},
		{row: Large, metric: restart, against: own(Small), most: 1.5},
		{row: Large, metric: lookUp, most: 20},
	},
	sameClient(Send128, Send1K, Callers),
)

// perigeeRemoting is Perigee under the client of rocketMQSolo.
const perigeeRemoting = "perigee-remoting"

// sameClient has the targets for RocketMQ's own producer. Where that is the limit, only the servers' CPU time
// tells them apart, so each rate has that beside it: two thirds is 1.5 times as much work for the time.
func sameClient(rows ...Row) (all []target) {
	for _, row := range rows {
		all = append(all,
			target{row: row, metric: rate, system: perigeeRemoting, against: peer(rocketMQSolo), least: 1.5},
			target{row: row, metric: serverCPU, system: perigeeRemoting, against: peer(rocketMQSolo), most: 0.667})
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
	for _, system := range []string{nats, rocketMQ, kafka} {
		t.against = peer(system)
		all = append(all, t)
	}
	return all
}

// Verdict is a target beside what one invocation measured.
type Verdict struct {
	Work, Against   string
	Replicas        int
	Measured, Bound string
	Met             bool
	Invocation      int
}

// Verdicts has one for each target and number of replicas, from the latest invocation that has both its sides.
func (r Results) Verdicts() []Verdict {
	var replicas []int
	for _, s := range r.latest() {
		replicas = append(replicas, s.Replicas)
	}
	slices.Sort(replicas)
	var verdicts []Verdict
	for _, n := range slices.Compact(replicas) {
		for _, t := range targets {
			for i, in := range slices.Backward(r.Invocations) {
				if v, ok := t.judge(in, n); ok {
					v.Invocation = i + 1
					verdicts = append(verdicts, v)
					break
				}
			}
		}
	}
	return verdicts
}

func (t target) judge(in *Invocation, replicas int) (v Verdict, ok bool) {
	value := t.metric.over(in.find(Key{t.row, replicas, cmp.Or(t.system, perigee)})).median
	if value == 0 {
		return v, false
	}
	v = Verdict{Work: t.metric.label(t.row), Against: "-", Replicas: replicas}
	if t.system != "" {
		v.Work += " (" + t.system + ")"
	}
	unit, lowest := " "+t.metric.unit, 0.0
	for _, key := range t.against {
		median := func(system string) float64 {
			return t.metric.over(in.find(Key{cmp.Or(key.Row, t.row), replicas, system})).median
		}
		other := median(cmp.Or(key.System, perigee))
		if second := median(otherWay[key.System]); second > 0 && (other == 0 || (second < other) == (t.most > 0)) {
			other, key.System = second, otherWay[key.System]
		}
		if other == 0 {
			return v, false
		}
		if lowest == 0 || other < lowest {
			lowest, v.Against = other, cmp.Or(key.System, key.Row.info().title)
		}
	}
	if lowest > 0 {
		value, unit = value/lowest, "×"
	}
	v.Measured = figure(value) + unit
	if t.most > 0 {
		v.Bound, v.Met = fmt.Sprintf("≤ %g%s", t.most, unit), value <= t.most
		return v, true
	}
	least := t.least
	if replicas > 1 {
		least = cmp.Or(t.replicated, least)
	}
	v.Bound, v.Met = fmt.Sprintf("≥ %g%s", least, unit), value >= least
	return v, true
}
