package workload

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/history"
)

// keysPerAuthor is enough for every author to reach every queue.
const keysPerAuthor = 16

// nameHeader has the Key of the Name of a message without a key.
const nameHeader = "name"

// Every message has one of tags, and in amountHeader a number below amounts.
const (
	amountHeader = "amount"
	amounts      = 100
)

var tags = []string{"red", "green", "blue", "grey"}

// author makes the messages of one sender. A body is the message's Seq in decimal, a space, and filler.
type author struct {
	name, topic string
	random      *rand.Rand
	next        int64
	// keyless leaves the key out of its messages. Their Name then travels in a header.
	keyless bool
	// large makes its bodies from history.LargeBody to the default limit, the smaller ones more often.
	large bool
	// bulk is added to the size of each body.
	bulk int
}

func (w *Workload) newAuthor(name, topic string) *author {
	return &author{name: name, topic: topic, random: w.random(name)}
}

// compose returns the next message, and its record with an unknown fate.
func (a *author) compose() (*perigee.Message, history.Send) {
	a.next++
	name := history.Name{Key: fmt.Sprintf("%s-%d", a.name, a.random.IntN(keysPerAuthor)), Seq: a.next}
	size := a.bulk + a.random.IntN(300)
	if a.random.IntN(50) == 0 {
		size = a.random.IntN(12 << 10) // spans pages, so that a power loss can tear it
	}
	if a.large {
		size = min(history.LargeBody<<a.random.IntN(8)+a.random.IntN(history.LargeBody), batch.DefaultMaxBody)
	}
	body := fmt.Appendf(make([]byte, 0, size+20), "%d ", name.Seq)
	for len(body) < size {
		body = binary.LittleEndian.AppendUint64(body, a.random.Uint64()&0x0f0f0f0f0f0f0f0f|0x6060606060606060)
	}
	body = body[:min(len(body), batch.DefaultMaxBody)]
	record := history.Send{
		Name: name, Sender: a.name, Topic: a.topic, Size: len(body), Tag: tags[a.random.IntN(len(tags))], Amount: a.random.IntN(amounts),
		Fate: history.Unknown, Begun: time.Now(), Keyless: a.keyless,
	}
	m := &perigee.Message{Topic: a.topic, Key: name.Key, Tag: record.Tag, Headers: []perigee.Header{{Name: amountHeader, Value: strconv.Itoa(record.Amount)}}, Body: body}
	if a.keyless {
		m.Key, m.Headers = "", append(m.Headers, perigee.Header{Name: nameHeader, Value: name.Key})
	}
	record.Digest = digestOf(m)
	return m, record
}

func digest(body []byte) uint64 { return uint64(len(body))<<32 | uint64(crc32.ChecksumIEEE(body)) }

// digestOf covers the body, the tag and the headers. The key is in the Name.
func digestOf(m *perigee.Message) uint64 {
	return digest(m.Body) ^ digest(fmt.Appendf(nil, "%q %q", m.Tag, m.Headers))
}

// nameOf gives a body that no author wrote the Seq zero, which no message has. The name keeps no reply alive.
func nameOf(m *perigee.Message) history.Name {
	number, _, _ := bytes.Cut(m.Body, []byte(" "))
	seq, _ := strconv.ParseInt(string(number), 10, 64)
	name := history.Name{Key: strings.Clone(m.Key), Seq: seq}
	for _, h := range m.Headers {
		if h.Name == nameHeader {
			name.Key = strings.Clone(h.Value)
		}
	}
	return name
}

// origin is the id of the cluster on which the topics were created.
type origin uint32

func (o origin) placeOf(topic string, r perigee.Receipt) history.Place {
	queue := history.Queue{Topic: topic, Number: r.Queue, Migrated: r.ID.Cluster != uint32(o)}
	return history.Place{Offset: history.Offset{Queue: queue, Index: r.Offset}, Term: r.ID.Epoch}
}

func (o origin) readOf(m *perigee.Received) history.Read {
	return history.Read{Name: nameOf(&m.Message), Digest: digestOf(&m.Message), Place: o.placeOf(m.Topic, m.Receipt), StoredAt: m.StoredAt, At: time.Now()}
}

func gapOf(g perigee.Gap) history.Gap {
	return history.Gap{Queue: history.Queue{Topic: g.Topic, Number: g.Queue}, First: g.First, End: g.End, Lost: g.Lost, Retries: g.Retries, At: time.Now()}
}

// fateOf takes the SDK at its word: a send that fails was not stored, unless the error says that it may have been.
func fateOf(err error) history.Fate {
	switch {
	case err == nil:
		return history.Kept
	case errors.Is(err, perigee.ErrOutcomeUnknown):
		return history.Unknown
	}
	return history.Refused
}

// pendingSend is a send in the record, whose fate may still change.
type pendingSend struct {
	workload *Workload
	index    int
}

// begin records a send before it is made.
func (w *Workload) begin(s history.Send) pendingSend {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.record.Sends = append(w.record.Sends, s)
	return pendingSend{w, len(w.record.Sends) - 1}
}

func (p pendingSend) settle(fate history.Fate) { p.update(func(s *history.Send) { s.Fate = fate }) }

// update records what the sender has just learned.
func (p pendingSend) update(change func(*history.Send)) {
	p.workload.mu.Lock()
	defer p.workload.mu.Unlock()
	s := &p.workload.record.Sends[p.index]
	change(s)
	s.Settled = time.Now()
}
