package schedule

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/msgid"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

const (
	maxHandBack = 1 << 10

	attemptHeader      = "perigee.attempt"
	originPrefix       = "perigee.origin_"
	originIDHeader     = originPrefix + "id"
	originQueueHeader  = originPrefix + "queue"
	originOffsetHeader = originPrefix + "offset"
	originTimeHeader   = originPrefix + "time"
)

// HandBack makes retries or dead letters of stored messages that a consumer group has failed on. A repeat with the
// same token, if that is not zero, parks nothing twice.
func (s *Service) HandBack(ctx context.Context, group string, messages []*wire.FailedMessage, token int64) (Refusals, error) {
	if token == 0 {
		return s.HandBackEach(ctx, group, messages, nil)
	}
	return s.HandBackEach(ctx, group, messages, func(i int) int64 { return token + int64(i) })
}

// HandBackEach is HandBack with a token for each message, unless tokenOf is nil.
func (s *Service) HandBackEach(ctx context.Context, group string, messages []*wire.FailedMessage, tokenOf func(i int) int64) (Refusals, error) {
	term, err := s.Reader.Serving()
	if err != nil {
		return nil, err
	}
	if err := errors.Join(names.ConsumerGroup.Check(group), checkCount("messages", len(messages), maxHandBack)); err != nil {
		return nil, err
	}
	var (
		census  = s.Store.Census()
		source  = source{service: s}
		failed  Refusals
		head    schedulestate.Park
		records []parked.Record
		size    int
	)
	for i, m := range messages {
		record, err := source.recordOf(group, m)
		if err == nil {
			err = s.roomFor(&record.Label, &census)
		}
		if err != nil {
			failed.add(i, s.Reader.Explain(err))
		} else if records, size = append(records, record), size+record.Size(); tokenOf != nil {
			head.Tokens = append(head.Tokens, tokenOf(i))
		}
		if size >= commandBytes || size > 0 && i == len(messages)-1 {
			if err := s.Disk.AdmitOwed(size); err != nil {
				return nil, err
			}
			if err := s.commit(ctx, term, parked.Park(&head, records)); err != nil {
				return nil, err
			}
			head.Tokens, records, size = nil, nil, 0
		}
	}
	// The member now counts these as finished, and its next commit passes them. If the whole group lost
	// power and only the hand-back with it, they would be skipped. One flushed copy prevents that, and
	// flushing here, rather than in the append, holds up no send.
	if err := s.Topics.Store().Sync(); err != nil {
		return nil, errcode.Wrap(errcode.OutcomeUnknown, err)
	}
	return failed, nil
}

// HandBackOne is HandBack for one message.
func (s *Service) HandBackOne(ctx context.Context, group string, m wire.FailedMessage, token int64) error {
	refused, err := s.HandBack(ctx, group, []*wire.FailedMessage{&m}, token)
	if len(refused) > 0 {
		return refused[0].Err
	}
	return err
}

// source reads failed messages. It keeps the last batch, because neighbours tend to fail together.
type source struct {
	service *Service

	queue  *topics.Queue
	entry  engine.Entry
	first  batch.Reader // before the batch's first message
	reader batch.Reader
}

func (s *source) recordOf(group string, failed *wire.FailedMessage) (r parked.Record, err error) {
	if failed.Lane != "" && failed.Lane != group {
		return r, errcode.New(errcode.InvalidArgument, "group %s cannot hand back a message of the lane %.120q", group, failed.Lane)
	}
	if !failed.Dead && (failed.DelayMs < 0 || failed.DelayMs > maxDelay.Milliseconds()) {
		return r, errcode.New(errcode.InvalidArgument, "a retry is delayed by 0 to 366 days, not by %d ms", failed.DelayMs)
	}
	m, err := s.read(failed)
	if err != nil {
		return r, err
	}
	attempt := s.markOrigin(&m, failed)
	return s.service.failedRecord(group, failed, m, attempt), nil
}

// failedRecord makes a retry or a dead letter of m, which has no attempt header.
func (s *Service) failedRecord(group string, failed *wire.FailedMessage, m batch.Message, attempt int32) (r parked.Record) {
	now := s.Log.Now()
	r.Label = parked.Label{TopicID: failed.TopicID, Queue: failed.Queue, Group: group, Time: now.UnixMilli()}
	if failed.Dead {
		r.Kind, r.Attempts, r.Error = parked.DeadLetter, attempt, cut(failed.Error, parked.MaxError)
		r.Expires = now.Add(s.Agreed().DeadLetterRetention).UnixMilli()
		r.Due = r.Expires
	} else {
		r.Kind, r.Due = parked.Retry, r.Time+failed.DelayMs
		m.Headers = append(m.Headers, batch.Header{Name: attemptHeader, Value: strconv.FormatInt(int64(attempt)+1, 10)})
	}
	r.Message = batchOf(m)
	return r
}

// markOrigin leaves m with origin headers and no attempt header, and returns the attempt that failed.
// What it adds fits in batch.SystemHeaders.
func (s *source) markOrigin(m *batch.Message, failed *wire.FailedMessage) (attempt int32) {
	attempt = 1
	inLane := failed.Lane != "" // only there are these headers the broker's own
	m.Headers = slices.DeleteFunc(m.Headers, func(h batch.Header) bool {
		if h.Name != attemptHeader {
			return !inLane && strings.HasPrefix(h.Name, originPrefix)
		}
		if n, err := strconv.ParseInt(h.Value, 10, 32); err == nil && inLane {
			attempt = int32(n)
		}
		return true
	})
	if !inLane {
		head, _ := s.service.Topics.Head()
		id := msgid.ID{
			Cluster: uint32(head.ClusterID), Group: msgid.GroupHash(s.service.Topics.Group()),
			Epoch: uint32(s.entry.Term), Ordinal: s.entry.Ordinal + uint64(failed.Offset) - s.entry.Offset,
		}
		m.Headers = append(m.Headers,
			batch.Header{Name: originIDHeader, Value: id.String()},
			batch.Header{Name: originQueueHeader, Value: strconv.Itoa(int(failed.Queue))},
			batch.Header{Name: originOffsetHeader, Value: strconv.FormatInt(failed.Offset, 10)},
			batch.Header{Name: originTimeHeader, Value: strconv.FormatInt(s.entry.Time, 10)})
	}
	if failed.Attempt > 0 {
		return failed.Attempt
	}
	return attempt
}

func (s *source) read(failed *wire.FailedMessage) (m batch.Message, err error) {
	q, err := s.service.Topics.Queue(failed.TopicID, failed.Queue)
	if err != nil {
		return m, err
	}
	q, offset := q.Lane(failed.Lane), uint64(failed.Offset)
	if q == nil {
		err = engine.ErrNotFound
	} else if q != s.queue || offset < s.entry.Offset || offset >= s.entry.Offset+uint64(s.entry.Count) {
		err = s.load(q, offset)
	}
	if errors.Is(err, engine.ErrTrimmed) || errors.Is(err, engine.ErrNotFound) ||
		err == nil && failed.Epoch != 0 && uint64(failed.Epoch) != s.entry.Term {
		return m, errcode.New(errcode.MessageNotFound, "queue %d does not hold the message at offset %d any more", failed.Queue, failed.Offset)
	}
	if err != nil {
		return m, err
	}
	index := int(offset - s.entry.Offset)
	if index < s.reader.Index {
		s.reader = s.first
	}
	return seek(&s.reader, index)
}

// load reads the batch that holds an offset.
func (s *source) load(q *topics.Queue, offset uint64) error {
	if _, end := q.Stored.Bounds(); offset >= end {
		return engine.ErrNotFound
	}
	entries, err := q.Stored.Entries(offset, make([]engine.Entry, 0, 1))
	if err != nil {
		return err
	}
	data, err := s.service.Topics.Store().ReadBatch(entries[0], nil)
	if err != nil {
		return err
	}
	b, err := batch.ParseVerified(data)
	if err != nil {
		return err
	}
	reader, err := b.Messages()
	if err == nil {
		s.queue, s.entry, s.first, s.reader = q, entries[0], reader, reader
	}
	return err
}

// cut returns at most limit bytes of text, and no part of a character.
func cut(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	for limit > 0 && !utf8.RuneStart(text[limit]) {
		limit--
	}
	return text[:limit]
}
