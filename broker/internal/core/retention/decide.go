package retention

import (
	"context"
	"time"

	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/storelib/engine"
)

// listingLife is how long what the other broker groups have said of a topic's subscriptions is gone by, while they answer.
const listingLife = time.Minute

// edge is the first batch of a queue that was not too old when it was last looked at.
type edge struct {
	offset uint64
	// time is zero if the queue had no such batch.
	time int64
}

// memory is what one decision about a topic leaves for the next, so that a queue is read only when more of it has
// grown too old. Its zero value knows nothing.
type memory struct {
	rules
	edges map[*topics.Queue]edge
	heads heads
	// Nothing more grows too old until the cutoff passes oldest, or the lanes' passes oldestRetry.
	oldest, oldestRetry int64
}

// judgeAges finds the facts of those views that hold something too old, which it returns as due. It may read the
// archive and ask other broker groups. silent names those that did not answer.
func (k *Keeper) judgeAges(ctx context.Context, topic *topics.Topic, views []*view, r rules, m *memory) (due []*view, silent []string) {
	m.age(views, r)
	for _, v := range views {
		if v.Covered > v.Start {
			due = append(due, v)
		}
	}
	if len(due) == 0 {
		return nil, nil
	}
	// A message may go only if the subscriptions were learned after it was stored.
	youngest := max(r.cutoff, r.laneCutoff)
	learned, silent := k.learn(ctx, topic, max(youngest, r.now-listingLife.Milliseconds()))
	if learned < youngest {
		for _, v := range due {
			var err error
			v.Unknown, err = v.q.Stored.OffsetAt(learned)
			v.fail(err)
		}
	}
	k.eachStanding(topic, due, surviving, func(h hold) { h.view.Unfinished = min(h.view.Unfinished, h.first) })
	return due, silent
}

// judgeSize sets FitsTopic in the views of a topic that is over its size, and reports whether it is.
func (m *memory) judgeSize(ctx context.Context, views []*view, r rules) (over bool) {
	var queues []*view
	var bytes int64
	for _, v := range views {
		if !v.Lane {
			queues, bytes = append(queues, v), bytes+v.bytes
		}
	}
	if over = r.Bytes > 0 && bytes > r.Bytes; over {
		m.heads = giveUpOldest(ctx, queues, r.Bytes, m.heads, func(v *view, first uint64) { v.FitsTopic = first })
	}
	return over
}

// learn returns the time up to which all of a topic's subscriptions are known, or zero. It asks the broker groups that
// have said nothing since a time, and names those that did not answer.
func (k *Keeper) learn(ctx context.Context, topic *topics.Topic, since int64) (learned int64, silent []string) {
	if migratingIn(topic) {
		return 0, nil
	}
	return k.Groups.Learn(ctx, topic, since)
}

// migratingIn reports whether a topic may have groups that are still on another cluster.
func migratingIn(topic *topics.Topic) bool { return topic.Origin != nil && !topic.Origin.Finished }

// age moves Covered in each view past what is too old.
func (m *memory) age(views []*view, r rules) {
	known := m.edges
	if r.cutoff < m.cutoff || r.laneCutoff < m.laneCutoff || r.now < m.now { // the policy has changed, or the time gone back
		known = nil
	}
	m.rules, m.edges, m.oldest, m.oldestRetry = r, make(map[*topics.Queue]edge, len(views)), r.now, r.now
	for _, v := range views {
		cutoff, oldest := r.cutoffOf(v), &m.oldest
		if v.Lane {
			oldest = &m.oldestRetry
		}
		if cutoff == 0 {
			*oldest = 0 // not known
			continue
		}
		e, err := v.edgeAfter(known[v.q], cutoff, r.now)
		if v.fail(err) {
			continue
		}
		if v.Covered, m.edges[v.q] = min(e.offset, v.End), e; e.time != 0 {
			*oldest = min(*oldest, e.time)
		}
	}
}

// edgeAfter returns the view's edge, given an earlier one or the zero value.
func (v *view) edgeAfter(e edge, cutoff, now int64) (_ edge, err error) {
	// A time in the future will be lowered when the log's is set back.
	if e.offset < v.Start || e.time > now {
		e = edge{offset: max(e.offset, v.Start)}
	}
	if e.time == 0 {
		// If that batch is lost, the search below may still get past it.
		if e, err = v.edgeAt(e.offset); err == nil && e.time == 0 {
			return e, nil
		}
	}
	if e.time >= cutoff {
		return e, nil
	}
	offset, err := v.q.Stored.OffsetAt(cutoff)
	if err != nil {
		return e, err
	}
	return v.edgeAt(offset)
}

func (v *view) edgeAt(offset uint64) (edge, error) {
	if offset >= v.End {
		return edge{offset: v.End}, nil
	}
	var first [1]engine.Entry
	_, err := v.q.Stored.Queue.Entries(offset, first[:0])
	return edge{offset, first[0].Time}, err
}

// quiet reports whether nothing has grown too old since the last decision.
func (m *memory) quiet(r rules) bool {
	return m.edges != nil && r.Policy == m.Policy && r.now >= m.now && r.cutoff <= m.oldest && r.laneCutoff <= m.oldestRetry
}
