package reading

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/perigeemq/perigee/broker/internal/command"
	"github.com/perigeemq/perigee/broker/internal/filter"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

const (
	defaultReply = 1 << 20
	maxWait      = 30 * time.Second
	// maxCursors allows for every queue of the largest topic, and a lane beside each.
	maxCursors = 2 * topics.MaxQueues
	maxFilters = 1 << 10
	// maxScan bounds the bytes that one pull reads and finds nothing in.
	maxScan = 16 << 20
)

// errConfirm means that a cursor seems to lie in a lost tail. It would seem the same to a leader that has
// been deposed and does not know it, so the leader first commits an entry.
var errConfirm = errors.New("leadership must be confirmed")

// pull is one call of Pull.
type pull struct {
	*Reader
	req       *wire.PullRequest
	filters   map[int64]*filter.Filter // by topic id
	term      uint64
	confirmed bool

	news     []*wire.Pulled
	room     int // left in the reply
	scanRoom int
	batches  int    // in the reply
	buffer   []byte // holds the batches; from the pool, on first need
	entries  [64]engine.Entry
}

// Pull implements the RPC. It returns as soon as any cursor has news, or when the wait is over.
func (r *Reader) Pull(ctx context.Context, req *wire.PullRequest) (*wire.PullResponse, error) {
	if topics := max(len(req.Filters), len(req.Watched)); len(req.Cursors) > maxCursors || topics > maxFilters {
		return nil, errcode.New(errcode.LimitReached, "a pull names %d queues, and filters or watches %d topics; the limits are %d and %d",
			len(req.Cursors), topics, maxCursors, maxFilters)
	}
	p := &pull{Reader: r, req: req}
	for _, f := range req.Filters {
		compiled, err := filter.Compile(f.Filter)
		if err != nil {
			return nil, err
		}
		if p.filters == nil {
			p.filters = make(map[int64]*filter.Filter)
		}
		p.filters[f.TopicID] = compiled
	}
	rpc.AfterReply(ctx, func() { rpc.PutBuffer(p.buffer) })

	err := p.gather(ctx)
	// A pull without a cursor takes no right, so it must not take a place among the held ones.
	if err == nil && len(p.news) == 0 && req.WaitMs > 0 && len(req.Cursors) > 0 {
		err = p.wait(ctx, min(time.Duration(req.WaitMs)*time.Millisecond, maxWait))
	}
	if err != nil {
		return nil, err
	}
	return &wire.PullResponse{Queues: p.news, Changed: p.changedTopics()}, nil
}

// changedTopics returns the watched topics that have a later version than the reader knows.
func (p *pull) changedTopics() (changed []*wire.TopicVersion) {
	for _, known := range p.req.Watched {
		if topic, err := p.Topics.Topic(known.TopicID); err == nil && topic.Version > known.Version {
			changed = append(changed, &wire.TopicVersion{TopicID: topic.ID, Version: topic.Version})
		}
	}
	return changed
}

func (p *pull) wait(ctx context.Context, wait time.Duration) error {
	if err := rpc.StandAside(ctx); err != nil {
		return err
	}
	if err := p.Held.Hold(); err != nil {
		return err
	}
	defer p.Held.Release()
	grown := make(chan struct{}, 1)
	watched := make([]*topics.Queue, 0, len(p.req.Cursors))
	for _, cursor := range p.req.Cursors {
		if q, err := p.Topics.Queue(cursor.TopicID, cursor.Queue); err == nil {
			q.Watch(grown)
			watched = append(watched, q)
		}
	}
	defer func() {
		for _, q := range watched {
			q.Unwatch(grown)
		}
	}()
	timer := time.NewTimer(wait)
	defer timer.Stop()
	for {
		changed := p.Log.Changed()
		var catalogChanged <-chan struct{}
		if len(p.req.Watched) > 0 {
			_, catalogChanged = p.Topics.Head()
		}
		if err := p.gather(ctx); err != nil || len(p.news) > 0 || len(p.changedTopics()) > 0 {
			return err
		}
		select {
		case <-catalogChanged:
		case <-grown:
		case <-changed:
		case <-timer.C:
			return nil
		case <-ctx.Done():
			return errcode.New(errcode.Stopping, "the broker is stopping")
		}
	}
}

// gather reads the cursors in order, until the reply is full.
func (p *pull) gather(ctx context.Context) error {
	term, err := p.Leading(p.req.ClusterID)
	if err != nil {
		return err
	}
	p.confirmed = p.confirmed && term == p.term
	p.term, p.news, p.batches, p.buffer = term, nil, 0, p.buffer[:0]
	p.room, p.scanRoom = min(cmp.Or(max(int(p.req.MaxBytes), 0), defaultReply), maxReply), maxScan
	for i, cursor := range p.req.Cursors {
		if cursor.Epoch > int64(term) {
			return errcode.New(errcode.NotLeader, "the reader has seen term %d, and this broker led in term %d", cursor.Epoch, term)
		}
		news, err := p.read(ctx, cursor)
		if errors.Is(err, errConfirm) {
			if err := command.Commit(ctx, p.Log, replication.Proposal{Command: command.Tick, Term: term}); err != nil {
				return err
			}
			p.confirmed = true
			return p.gather(ctx)
		}
		if errors.Is(err, errcode.Busy) {
			return err // of the broker, and not of this queue
		}
		if err != nil {
			news = &wire.Pulled{Failure: errcode.ToWire(p.Explain(err)), NextOffset: cursor.Offset, NextEpoch: cursor.Epoch}
			p.room -= len(news.Failure.Message)
		}
		if news != nil {
			news.Cursor = int32(i)
			p.news = append(p.news, news)
			if p.room -= 2 * itemCost; p.room <= 0 || p.scanRoom <= 0 {
				break
			}
		}
	}
	return nil
}

// read returns the news of one cursor, or nil.
func (p *pull) read(ctx context.Context, cursor *wire.Cursor) (*wire.Pulled, error) {
	q, err := p.Topics.Queue(cursor.TopicID, cursor.Queue)
	if err != nil {
		return nil, err
	}
	from, epoch := uint64(max(cursor.Offset, 0)), max(cursor.Epoch, 0)
	var start, end, survived uint64
	if q = q.Lane(cursor.Lane); q != nil {
		if survived, err = q.Survived(from, uint64(epoch)); err != nil {
			return nil, err
		}
		start, end = q.Stored.Bounds()
	}
	var gap *wire.Gap
	switch {
	case survived < from && !p.confirmed:
		return nil, errConfirm
	case survived < from:
		// The epoch stays: everything before the lost stretch is of that epoch or an earlier one.
		gap, from = &wire.Gap{Cause: wire.GapCause_Lost, First: int64(survived), End: int64(from)}, survived
	case from < start:
		if cursor.Offset >= 0 {
			gap = &wire.Gap{Cause: wire.GapCause_Expired, First: int64(from), End: int64(start)}
		}
		from, epoch = start, 0
	}
	if gap == nil && from >= end {
		return nil, nil
	}
	news := &wire.Pulled{Gap: gap, NextOffset: int64(from), NextEpoch: epoch, End: int64(end)}
	var selector *filter.Filter
	if cursor.Lane == "" {
		selector = p.filters[cursor.TopicID]
	}
	err = p.fill(ctx, news, q, selector)
	switch {
	case err == nil || gap != nil || news.NextOffset > int64(from):
		return news, nil // the next pull meets the fault first
	case errors.Is(err, engine.ErrTrimmed):
		if now, _ := q.Stored.Bounds(); now > start {
			return p.read(ctx, cursor)
		}
	}
	return nil, err
}

// fill adds batches to news, from its NextOffset up to its End, while there is room.
func (p *pull) fill(ctx context.Context, news *wire.Pulled, q *topics.Queue, selector *filter.Filter) error {
	for news.NextOffset < news.End {
		entries, err := q.Stored.Entries(uint64(news.NextOffset), p.entries[:0])
		if err != nil || len(entries) == 0 {
			return err
		}
		batches := make([]wire.StoredBatch, 0, len(entries))
		for _, entry := range entries {
			if p.scanRoom <= 0 || p.batches > 0 && int(entry.Size) > p.room {
				p.room = 0
				return nil
			}
			if p.batches == 0 { // not sooner, or a poll would hold the room while it waits
				if err := rpc.Reserve(ctx, max(p.room, int(entry.Size))); err != nil {
					return err
				}
			}
			b, err := p.load(entry, selector)
			if err != nil {
				return err
			}
			if b.Data != nil {
				if p.batches > 0 && costOf(&b) > p.room+itemCost {
					p.room = 0
					return nil
				}
				p.room -= costOf(&b)
				p.batches++
				q.CountOut(cmp.Or(len(b.Picks), int(entry.Count)), len(b.Data))
				batches = append(batches, b)
				news.Batches = append(news.Batches, &batches[len(batches)-1])
			}
			news.NextOffset, news.NextEpoch = int64(entry.Offset)+int64(entry.Count), int64(entry.Term)
			news.End = max(news.End, news.NextOffset)
		}
	}
	return nil
}

// load returns what the reader gets of a batch. Its Data is nil if the filter leaves nothing.
func (p *pull) load(entry engine.Entry, selector *filter.Filter) (wire.StoredBatch, error) {
	store := p.Topics.Store()
	if selector != nil {
		p.scanRoom -= int(entry.Size) + itemCost
		return p.Cache.filtered(store, entry, selector)
	}
	if p.buffer == nil {
		p.buffer = rpc.GetBuffer(max(p.room, int(entry.Size)))
	}
	start := len(p.buffer)
	buffer, err := store.ReadBatch(entry, p.buffer)
	if err != nil {
		return wire.StoredBatch{}, err
	}
	p.buffer = buffer
	return storedBatch(entry, buffer[start:]), nil
}
