package lag

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
)

// A search looks for the first unfinished message of a queue that passes a filter. It goes on in turns, one each time
// that somebody asks, from where the last turn ended. So no message is read twice, and nothing is read while nobody
// asks.

const (
	// patience is how long after a turn was asked for anybody waits for it.
	patience = time.Second
	// scansPerTurn bounds what one turn reads.
	scansPerTurn = 16
	// maxSearches are remembered, each until nobody has asked for it for keptFor.
	maxSearches = 1 << 16
	keptFor     = 10 * time.Minute
	// queuedTurns may wait for the worker that reads the disk, and as many for the farWorkers, which may wait for a bucket.
	queuedTurns = 4096
	farWorkers  = 4
)

// finding is the oldest unfinished message of a queue. If it is known and not found, there is none.
type finding struct {
	known, found bool
	storedAt     int64
}

type searchKey struct {
	group, reader string
	queue         *topics.Queue
}

// basis is what a search assumes. While it holds, a finished message stays finished.
type basis struct {
	term   replication.Term
	sought int64
	filter string
}

// search is guarded by the Meter's lock.
type search struct {
	basis
	// No unfinished message in [first, next) passes the filter.
	first, next int64
	// last is the latest turn. If that has found a message, it is the one at next.
	last  *turn
	asked time.Time
}

type turn struct {
	search   *search
	left     consumers.Unfinished
	from     int64
	deadline time.Time
	// done is closed once finding is set.
	done    chan struct{}
	finding finding
}

// hopeless is a turn for which there was no room.
var hopeless = &turn{}

func (t *turn) over() bool {
	select {
	case <-t.done:
		return true
	default:
		return false
	}
}

func (t *turn) wait(ctx context.Context) finding {
	if !t.over() {
		ctx, cancel := context.WithDeadline(ctx, t.deadline)
		defer cancel()
		select {
		case <-t.done:
		case <-ctx.Done():
			return finding{}
		}
	}
	return t.finding
}

// Meter measures ages on a leader. It is safe for concurrent use.
type Meter struct {
	table  *consumers.Table
	reader *reading.Reader
	now    func() int64

	near, far chan *turn
	stop      context.CancelFunc
	workers   sync.WaitGroup

	mu       sync.Mutex
	searches map[searchKey]*search
	swept    time.Time
}

// Start returns a Meter, which must be closed. now returns the log's time.
func Start(table *consumers.Table, reader *reading.Reader, now func() int64) *Meter {
	ctx, stop := context.WithCancel(context.Background())
	m := &Meter{
		table: table, reader: reader, now: now, stop: stop,
		near: make(chan *turn, queuedTurns), far: make(chan *turn, queuedTurns), searches: make(map[searchKey]*search),
	}
	m.workers.Go(func() { m.work(ctx, m.near) })
	for range farWorkers {
		m.workers.Go(func() { m.work(ctx, m.far) })
	}
	return m
}

// Close waits for the reads under way, so the buckets are closed first.
func (m *Meter) Close() {
	m.stop()
	m.workers.Wait()
}

func (m *Meter) forgetIdle() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if now := time.Now(); now.Sub(m.swept) > keptFor {
		m.swept = now
		maps.DeleteFunc(m.searches, func(_ searchKey, s *search) bool { return now.Sub(s.asked) > keptFor })
	}
}

// search returns the turn that has, or will have, the answer for a queue.
func (m *Meter) search(left consumers.Unfinished, term replication.Term) *turn {
	key, assumed := searchKey{left.Group, left.Reader, left.Queue}, basis{term: term, sought: left.Sought}
	if consumers.Selects(left.Filter) {
		assumed.filter = fmt.Sprintf("%q%s", left.Filter.Tags, left.Filter.SQL)
	}
	turns := m.near
	if reading.Far(left.Queue, left.First) {
		turns = m.far
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.searches[key]
	if s == nil && len(m.searches) >= maxSearches {
		return hopeless
	}
	if s == nil || s.basis != assumed || left.First < s.first { // an unleased client may commit a lower offset
		s = &search{basis: assumed}
		m.searches[key] = s
	}
	s.first, s.asked = left.First, time.Now()
	from := left.Next(s.next)
	if t := s.last; t != nil && (!t.over() || t.finding.found && from == s.next) {
		return t
	}
	t := &turn{search: s, left: left, from: from, deadline: s.asked.Add(patience), done: make(chan struct{})}
	select {
	case turns <- t:
		s.last = t
		return t
	default:
		return hopeless
	}
}

func (m *Meter) work(ctx context.Context, turns <-chan *turn) {
	for {
		select {
		case <-ctx.Done():
			return
		case t := <-turns:
			next, f := m.scan(ctx, &t.left, t.from)
			m.mu.Lock()
			t.search.next, t.finding, t.left = next, f, consumers.Unfinished{}
			close(t.done)
			m.mu.Unlock()
		}
	}
}

// scan returns how far it came from an unfinished offset, and what it found there.
func (m *Meter) scan(ctx context.Context, left *consumers.Unfinished, from int64) (next int64, f finding) {
	selector, err := filter.Compile(left.Filter)
	for range scansPerTurn {
		start, _ := left.Queue.Stored.Bounds()
		switch from = left.Next(max(from, int64(start))); {
		case from >= left.End:
			return from, finding{known: true}
		case err != nil && !errors.Is(err, reading.ErrExpired) || ctx.Err() != nil:
			return from, finding{}
		case selector == nil:
			return from, entryOf(left, from)
		}
		var reached uint64
		reached, err = m.reader.Scan(left.Queue, uint64(from), uint64(left.End), selector, func(message reading.Message) bool {
			if offset := int64(message.Offset); left.Next(offset) == offset {
				next, f = offset, finding{known: true, found: true, storedAt: message.StoredAt}
			}
			return !f.found
		})
		if f.found {
			return next, f
		}
		from = int64(reached)
	}
	return from, finding{known: from >= left.End}
}
