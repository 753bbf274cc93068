package schedule

import (
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
)

// This file takes messages out of stored batches, and puts them into new ones.

// messageAt returns one message of a batch whose checksum has been verified.
func messageAt(data []byte, index int) (batch.Message, error) {
	b, err := batch.ParseVerified(data)
	if err != nil {
		return batch.Message{}, err
	}
	r, err := b.Messages()
	if err != nil {
		return batch.Message{}, err
	}
	return seek(&r, index)
}

// seek moves r forward to a message.
func seek(r *batch.Reader, index int) (batch.Message, error) {
	for r.Index < index {
		if !r.Next() {
			return batch.Message{}, errcode.New(errcode.MalformedBatch, "a stored batch ends before its message %d", index)
		}
	}
	return r.Message(), nil
}

// messagesOf returns all of a batch whose checksum has been verified. There is at least one.
func messagesOf(data []byte) ([]batch.Message, error) {
	b, err := batch.ParseVerified(data)
	if err != nil {
		return nil, err
	}
	r, err := b.Messages()
	if err != nil {
		return nil, err
	}
	messages := make([]batch.Message, max(b.Count, 1))
	for i := range messages {
		if messages[i], err = seek(&r, i); err != nil {
			return nil, err
		}
	}
	return messages, nil
}

func batchOf(messages ...batch.Message) []byte {
	var b batch.Builder
	b.Reset(nil, messages[0].Time)
	for i := range messages {
		b.Add(&messages[i])
	}
	return b.Finish(batch.None)
}
