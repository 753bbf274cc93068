package storelib

import (
	"encoding/binary"

	"github.com/perigeemq/perigee/storelib/engine"
	"github.com/perigeemq/perigee/storelib/internal/codec"
)

// The commands of the store's records. docs/format/commitlog.md gives their data.
const (
	commandNothing uint8 = iota
	commandBatch
	commandDeleteTopic
)

// batchSize returns an upper bound on the size of an encoded batch.
func batchSize(topic string, messages []Message) int {
	size := len(topic) + 3*binary.MaxVarintLen32 + 4
	for _, m := range messages {
		size += len(m.Key) + len(m.Body) + 2*binary.MaxVarintLen32
	}
	return size
}

func appendBatch(b []byte, id engine.QueueID, messages []Message) []byte {
	start := len(b)
	b = codec.AppendBytes(b, id.Topic)
	b = binary.AppendUvarint(b, uint64(id.Queue))
	b = binary.AppendUvarint(b, uint64(len(messages)))
	for _, m := range messages {
		b = codec.AppendBytes(codec.AppendBytes(b, m.Key), m.Body)
	}
	b = append(b, 0, 0, 0, 0)
	codec.Seal(b[start:], 0)
	return b
}

// walkBatch calls fn with each message of a batch whose checksum the engine has verified.
func walkBatch(b []byte, fn func(Message)) (id engine.QueueID, count int, err error) {
	d := codec.NewDecoder(b[:max(len(b)-4, 0)])
	id = engine.QueueID{Topic: string(d.Bytes()), Queue: uint32(d.Uvarint())}
	count = d.Count(2)
	for range count {
		fn(Message{Key: d.Bytes(), Body: d.Bytes()})
	}
	return id, count, d.Finish()
}
