// Package lag says how far consumer groups are behind in time. A group's age in a queue is how long ago its oldest
// unfinished message there was stored. Messages that its filter passes over do not count, and a retry counts from when
// it came due.
//
// As a rule that is one look at a consume queue. Behind a filter or in the archive it takes a search, which runs in the
// background and is remembered; see search.go.
package lag

import (
	"context"
	"time"

	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

// Age is that of a group in one queue, or in its lane.
type Age struct {
	Group, Topic, Reader string
	Queue                int32
	// Millis means nothing unless Known.
	Millis int64
	Known  bool
}

// Measure visits the age of some groups wherever they have unfinished messages, in one topic or, with zero, in all. It
// waits a short while for searches, and calls unknown what those have not found by then.
func (m *Meter) Measure(ctx context.Context, groups []string, topicID int64, visit func(Age)) {
	type awaited struct {
		Age
		*turn
	}
	var waiting []awaited
	now := m.now()
	term, _ := m.reader.Serving() // the caller has checked that this broker leads
	report := func(age Age, f finding) {
		if age.Known = f.known; f.found {
			age.Millis = max(now-f.storedAt, 0)
		}
		visit(age)
	}
	m.forgetIdle()
	for _, name := range groups {
		for left := range m.table.Unfinished(name, topicID) {
			age := Age{Group: name, Topic: left.Topic, Reader: left.Reader, Queue: left.Queue.ID}
			if f := lookUp(&left); f.known {
				report(age, f)
			} else {
				waiting = append(waiting, awaited{age, m.search(left, term)})
			}
		}
	}
	for _, w := range waiting {
		report(w.Age, w.wait(ctx))
	}
}

// lookUp reads the answer from the consume queue, if that has it.
func lookUp(left *consumers.Unfinished) finding {
	if archived, _ := left.Queue.Stored.Archived(); left.First < int64(archived) || consumers.Selects(left.Filter) {
		return finding{}
	}
	return entryOf(left, left.First)
}

func entryOf(left *consumers.Unfinished, offset int64) finding {
	var one [1]engine.Entry
	entries, err := left.Queue.Stored.Entries(uint64(offset), one[:0])
	if err != nil || len(entries) == 0 {
		return finding{}
	}
	return finding{known: true, found: true, storedAt: entries[0].Time}
}

// raise makes the oldest of several ages, which is nil if any is unknown, allow for one more.
func raise(oldest **int64, age Age) {
	if !age.Known {
		*oldest = nil
	} else if *oldest != nil {
		**oldest = max(**oldest, age.Millis)
	}
}

// Describe fills in the ages of a description that the table made for topicID.
func (m *Meter) Describe(ctx context.Context, d *wire.GroupDescription, topicID int64) {
	type place struct {
		topic, reader string
		queue         int32
	}
	queues := make(map[place]*wire.GroupQueue)
	for _, sub := range d.Subscriptions {
		for _, q := range sub.Queues {
			if q.AgeMs = new(int64); q.Lag+q.RetryLag > 0 {
				queues[place{sub.Topic, sub.Reader, q.Queue}] = q
			}
		}
	}
	m.Measure(ctx, []string{d.Name}, topicID, func(age Age) {
		if q := queues[place{age.Topic, age.Reader, age.Queue}]; q != nil {
			raise(&q.AgeMs, age)
		}
	})
}

// Summarize fills in the ages of summaries that the table made for topicID.
func (m *Meter) Summarize(ctx context.Context, summaries []*wire.GroupSummary, topicID int64) {
	var names []string
	behind := make(map[string]*wire.GroupSummary)
	for _, s := range summaries {
		if s.AgeMs = new(int64); s.Lag > 0 {
			names, behind[s.Name] = append(names, s.Name), s
		}
	}
	m.Measure(ctx, names, topicID, func(age Age) { raise(&behind[age.Group].AgeMs, age) })
}

// Subscription is a group's reading of one topic.
type Subscription struct{ Group, Topic string }

// ByTopic returns the oldest age of every group in each of its topics. It is negative where it is unknown.
func (m *Meter) ByTopic(ctx context.Context) map[Subscription]time.Duration {
	ages, groups := make(map[Subscription]time.Duration), m.table.Names(0)
	for _, name := range groups {
		for _, topic := range m.table.TopicsOf(name) {
			ages[Subscription{name, topic}] = 0
		}
	}
	m.Measure(ctx, groups, 0, func(age Age) {
		if key := (Subscription{age.Group, age.Topic}); !age.Known {
			ages[key] = -1
		} else if ages[key] >= 0 {
			ages[key] = max(ages[key], time.Duration(age.Millis)*time.Millisecond)
		}
	})
	return ages
}
