package producer

import (
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/perigeemq/perigee/proto/errcode"
)

// attempt is a batch on the network.
type attempt struct {
	numbers
	batch int
}

// modelBroker is one queue of a broker group, by the rules in batch.Envelope.
type modelBroker struct {
	log      []int
	sessions map[int64]attempt // the last batch of each; a zero epoch if none
	fenced   bool
}

// apply returns the answer to a, and which batch an acknowledgement is really for.
func (b *modelBroker) apply(a attempt) (errcode.Code, int) {
	last, open := b.sessions[a.session]
	switch {
	case !open:
		return errcode.SessionExpired, 0
	case last.numbers == a.numbers:
		return 0, last.batch
	case b.fenced:
		return errcode.StaleLayout, 0
	case a.epoch < last.epoch:
		return errcode.StaleProducerEpoch, 0
	case a.epoch == last.epoch && a.sequence != last.sequence+1, a.epoch > last.epoch && a.sequence != 0:
		return errcode.OutOfSequence, 0
	}
	b.log, b.sessions[a.session] = append(b.log, a.batch), a
	return 0, a.batch
}

// model is a producer's queue, a broker, and a network that drops, delays, repeats and overtakes.
type model struct {
	broker    modelBroker
	session   session
	sequencer sequencer
	opened    int64
	front     int
	network   []attempt
	meanings  map[numbers]int
	// acknowledged batches must be stored, and denied ones must never be.
	acknowledged, denied []int
}

func (m *model) attempt(t *rapid.T) attempt {
	if m.session.id == 0 {
		m.opened++
		m.session.id, m.broker.sessions[m.opened] = m.opened, attempt{}
	}
	a := attempt{m.sequencer.number(&m.session), m.front}
	if other, used := m.meanings[a.numbers]; used && other != a.batch {
		t.Fatalf("%+v stands for batches %d and %d", a.numbers, other, a.batch)
	}
	m.meanings[a.numbers] = a.batch
	return a
}

func (m *model) settle(code errcode.Code, own bool) {
	switch m.sequencer.settle(&m.session, code, own) {
	case stored:
		m.acknowledged = append(m.acknowledged, m.front)
		m.front++
	case reroute, refused:
		m.giveUp()
	case again, later:
	}
}

func (m *model) giveUp() {
	if !m.sequencer.release() {
		m.denied = append(m.denied, m.front)
	}
	m.front++
}

func (m *model) roundTrip(t *rapid.T) {
	a := m.attempt(t)
	code, batch := m.broker.apply(a)
	if code == 0 {
		if batch != a.batch {
			t.Fatalf("batch %d got the acknowledgement of batch %d", a.batch, batch)
		}
		m.network = append(m.network, a) // it may come again
	}
	m.settle(code, true)
}

func (m *model) check(t *rapid.T) {
	log := m.broker.log
	for i := 1; i < len(log); i++ {
		if log[i] <= log[i-1] {
			t.Fatalf("the queue holds %v: a batch is repeated or out of order", log)
		}
	}
	for _, batch := range m.acknowledged {
		if !slices.Contains(log, batch) {
			t.Fatalf("batch %d is acknowledged, and the queue holds %v", batch, log)
		}
	}
	for _, batch := range m.denied {
		if slices.Contains(log, batch) {
			t.Fatalf("batch %d is reported as not stored, and the queue holds %v", batch, log)
		}
	}
}

func TestSequencerAgainstModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		m := &model{broker: modelBroker{sessions: map[int64]attempt{}}, meanings: map[numbers]int{}}
		earlier := modelBroker{sessions: map[int64]attempt{}}
		fenceAfter, steps := rapid.IntRange(0, 200).Draw(t, "steps before the fence"), 0
		t.Repeat(map[string]func(*rapid.T){
			"": func(t *rapid.T) {
				steps++
				m.broker.fenced = steps > fenceAfter
				m.check(t)
			},
			"round trip": m.roundTrip,
			"no reply": func(t *rapid.T) {
				a := m.attempt(t)
				if rapid.Bool().Draw(t, "arrives") {
					_, _ = m.broker.apply(a)
				}
				m.network = append(m.network, a)
				m.settle(errcode.OutcomeUnknown, false)
			},
			"request refused": func(t *rapid.T) {
				m.attempt(t)
				m.settle(rapid.SampledFrom([]errcode.Code{
					errcode.NotLeader, errcode.NoMajority, errcode.DiskFull, errcode.TooLarge, errcode.StaleLayout, errcode.TopicNotFound,
				}).Draw(t, "code"), false)
			},
			"late arrival": func(t *rapid.T) {
				if len(m.network) > 0 {
					_, _ = m.broker.apply(rapid.SampledFrom(m.network).Draw(t, "attempt"))
				}
			},
			"give up": func(*rapid.T) { m.giveUp() },
			"sessions expire": func(*rapid.T) {
				clear(m.broker.sessions)
			},
			"another queue finds the session expired": func(*rapid.T) {
				if _, open := m.broker.sessions[m.session.id]; !open {
					m.session.id = 0
				}
			},
			"flush": func(*rapid.T) {
				earlier = modelBroker{log: slices.Clone(m.broker.log), sessions: maps.Clone(m.broker.sessions)}
			},
			"power cut": func(*rapid.T) {
				// Connections die with the brokers, and what was not flushed is forgiven.
				m.network = nil
				m.broker.log, m.broker.sessions = slices.Clone(earlier.log), maps.Clone(earlier.sessions)
				m.acknowledged = slices.DeleteFunc(m.acknowledged, func(batch int) bool { return !slices.Contains(earlier.log, batch) })
			},
		})

		// Whatever happened, the queue is not blocked.
		m.broker.fenced = false
		before := len(m.acknowledged)
		for range 4 {
			m.roundTrip(t)
		}
		if m.check(t); len(m.acknowledged) == before {
			t.Fatal("a healthy broker takes no batch")
		}
	})
}
