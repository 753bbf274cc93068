package reading

import (
	"errors"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/storelib/engine"
)

const (
	// bookmarkStep is how many messages lie between the places at which an open batch can be entered.
	bookmarkStep = 32
	// maxScanMessages is to messages what maxScan is to bytes.
	maxScanMessages = 1 << 16
)

// ErrExpired says that retention moved a queue's start while it was being scanned. The caller looks again.
var ErrExpired = errors.New("the queue's start has moved")

// Message is one stored message. Its view is valid only during the Visit that gets it.
type Message struct {
	*batch.View
	Offset, Ordinal uint64
	// StoredAt is the time of its batch in the log.
	StoredAt int64
	// EndsBatch is set for the last of its batch. A Scan that stops there leaves no batch open.
	EndsBatch bool
}

// Visit takes one message, and reports whether it wants another.
type Visit func(Message) (more bool)

// Scan is Read for a reader that does not take whole batches. It visits those of the messages [from, end) of a queue
// that selector, which may be nil, matches. It returns the offset to go on from. That is short of end if visit
// wanted no more, if much has been passed over, or if there is a fault, which the next scan then meets first.
//
// A batch that a scan leaves unfinished is kept open, so the next need not verify or decompress it again.
func (r *Reader) Scan(q *topics.Queue, from, end uint64, selector *filter.Filter, visit Visit) (next uint64, err error) {
	start, _ := q.Stored.Bounds()
	messages, bytes := 0, 0
	next, err = r.walk(q, from, end, func(m Message) bool {
		messages, bytes = messages+1, bytes+len(m.Body)
		return (selector != nil && !selector.Match(m.View) || visit(m)) && messages < maxScanMessages && bytes < maxScan
	})
	switch {
	case err == nil || next > from:
		return next, nil
	case expiredSince(q, min(start, from), err):
		return next, ErrExpired
	}
	return next, r.Explain(err)
}

// walk visits the messages [from, end) of a queue. It returns the offset after the last one visited, with an error too.
func (r *Reader) walk(q *topics.Queue, from, end uint64, visit Visit) (next uint64, err error) {
	var entries [32]engine.Entry
	for next = from; next < end; {
		found, err := q.Stored.Entries(next, entries[:0])
		if err != nil || len(found) == 0 {
			return next, err
		}
		for i := 0; i < len(found) && next < end; i++ {
			var more bool
			if next, more, err = r.walkBatch(&found[i], next, end, visit); err != nil || !more {
				return next, err
			}
		}
	}
	return next, nil
}

// walkBatch is walk within one batch, and also reports whether visit wants more.
func (r *Reader) walkBatch(entry *engine.Entry, from, end uint64, visit Visit) (next uint64, more bool, err error) {
	next, more = from, true
	walk := func(messages batch.Reader) error {
		for more && next < end && messages.Next() {
			if index := uint64(messages.Index); entry.Offset+index == next {
				more = visit(Message{&messages.View, next, entry.Ordinal + index, entry.Time, index+1 == uint64(entry.Count)})
				next++
			}
		}
		return messages.Err()
	}
	cache := r.Cache
	cacheable := entry.Count > 1 && entry.Size >= minCached || entry.Count > bookmarkStep
	if cacheable {
		if open := cache.opened.get(entry); open != nil {
			cache.hits.Add(1)
			err = walk(open.bookmarks[(from-entry.Offset)/bookmarkStep])
			return next, more, err
		}
		cache.misses.Add(1)
	}
	data, err := r.Topics.Store().ReadBatch(*entry, cache.buffers.Get(int(entry.Size)))
	if err != nil {
		return from, false, err
	}
	b, err := batch.ParseVerified(data)
	if err != nil {
		return from, false, err
	}
	messages, err := b.Messages()
	if err != nil {
		return from, false, err
	}
	if err = walk(messages); err != nil || !cacheable || next == entry.Offset+uint64(b.Count) {
		cache.buffers.Put(data)
	} else {
		cache.opened.put(newOpenBatch(entry, &b, messages, cap(data)))
	}
	return next, more, err
}

// Each visits the messages of a batch whose checksum has been verified, as those of a look-up are.
func (b *Batch) Each(visit Visit) error {
	parsed, err := batch.ParseVerified(b.Data)
	if err != nil {
		return err
	}
	messages, err := parsed.Messages()
	if err != nil {
		return err
	}
	for more := true; more && messages.Next(); {
		index := uint64(messages.Index)
		if len(b.Picks) > 0 {
			index = uint64(b.Picks[messages.Index])
		}
		more = visit(Message{&messages.View, b.Offset + index, b.Ordinal + index, b.Time, messages.Index+1 == parsed.Count})
	}
	return messages.Err()
}
