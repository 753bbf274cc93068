package workload

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/history"
)

const (
	// choreInterval is the least time between two seeks, two rounds of resends, or two skips of sound messages.
	choreInterval = 1500 * time.Millisecond
	// A seek goes back by fewer messages than this.
	seekDepth = 40
)

// operator watches one group, and does its chore.
type operator struct {
	*Workload
	plan   groupPlan
	random *rand.Rand
	// committed has the last offset that the observer saw of each queue and reader.
	committed map[readerQueue]int64
	// floors has the target of the last seek in each queue, and done is when the last chore ended.
	floors map[history.Queue]int64
	done   time.Time
}

type readerQueue struct {
	reader string
	queue  history.Queue
}

// look is a description of a group, and where it came from.
type look struct {
	admin.GroupDescription
	client   *admin.Client
	migrated bool
	asked    time.Time
}

func (l *look) offset(q admin.GroupQueue, index int64) history.Offset {
	return history.Offset{Queue: history.Queue{Topic: q.Topic, Number: q.Queue, Migrated: l.migrated}, Index: index}
}

// operate goes on until watching ends, but makes no more work for the group once sending has.
func (w *Workload) operate(sending, watching context.Context, plan groupPlan) {
	o := &operator{Workload: w, plan: plan, random: w.random(plan.Name), committed: make(map[readerQueue]int64), floors: make(map[history.Queue]int64)}
	looks := make(chan look)
	w.watchers.Go(func() {
		defer close(looks)
		// The more groups there are, the rarer each look, so that all together cost as much as two.
		for sleep.For(watching, w.config.Pace.Observe*time.Duration(max(len(w.plans), 2))/2) == nil {
			if l, ok := o.observe(watching); ok && plan.Chore != 0 {
				select {
				case looks <- l:
				default: // the last chore is not over
				}
			}
		}
	})
	w.watchers.Go(func() {
		for l := range looks {
			o.doChore(watching, &l, sending.Err() == nil)
		}
	})
}

// observe records the group's committed offsets, and where its queues start, as far as brokers answer.
func (o *operator) observe(ctx context.Context) (l look, ok bool) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	l.asked = time.Now()
	l.client, l.migrated = o.admin()
	var err error
	if l.GroupDescription, err = l.client.DescribeGroup(ctx, o.plan.Name); err != nil {
		return l, false
	}
	now := time.Now()
	o.note(func(h *history.History) {
		for _, q := range l.Queues {
			at := l.offset(q, q.Offset)
			if key, g := (readerQueue{q.Reader, at.Queue}), recordOf(h.Groups, o.plan.Name, q.Topic, q.Reader); o.committed[key] != q.Offset {
				o.committed[key], g.Commits = q.Offset, append(g.Commits, history.Commit{Offset: at, Asked: l.asked, At: now})
			}
			if q.Start > o.starts[at.Queue] {
				o.starts[at.Queue], h.Expired = q.Start, append(h.Expired, history.Expiry{Start: l.offset(q, q.Start), At: now})
			}
		}
	})
	return l, len(l.Queues) > 0
}

func (o *operator) noteGroup(change func(*history.Group)) {
	o.note(func(h *history.History) { change(recordOf(h.Groups, o.plan.Name, o.plan.Topic, "")) })
}

func (o *operator) doChore(ctx context.Context, l *look, sending bool) {
	if o.plan.Chore == Skips {
		for _, q := range l.Queues {
			if q.Failing != nil {
				o.skip(ctx, l, q, q.Failing.Offset)
			}
		}
	}
	if l.asked.Sub(o.done) < choreInterval {
		return
	}
	switch q := l.Queues[o.random.IntN(len(l.Queues))]; {
	case o.plan.Chore == DeadLetters:
		o.resend(ctx, l.client)
	case !sending:
	case o.plan.Chore == Seeks:
		o.seek(ctx, l, q)
	case q.End > q.Start: // the newest message, which the group may be at in any way
		o.skip(ctx, l, q, q.End-1)
	}
	o.done = time.Now()
}

// seek never goes back beyond the last seek, nor on beyond what the group has committed since. So no seek
// can undo what another has promised, even if a copy of one arrives late.
func (o *operator) seek(ctx context.Context, l *look, q admin.GroupQueue) {
	to := l.offset(q, 0)
	if to.Index = max(q.Offset-o.random.Int64N(seekDepth), q.Start, o.floors[to.Queue]); to.Index >= q.Offset {
		return
	}
	o.floors[to.Queue] = to.Index
	seek := history.Seek{To: to, Span: history.Span{From: time.Now()}, Fate: history.Unknown}
	o.noteGroup(func(g *history.Group) { g.Seeks = append(g.Seeks, seek) })
	if _, err := l.client.SeekGroup(ctx, admin.SeekSpec{Group: o.plan.Name, Topic: q.Topic, To: perigee.AtOffset(q.Queue, to.Index)}); err == nil {
		seek.Fate = history.Kept
	}
	seek.Until = time.Now()
	o.noteGroup(func(g *history.Group) { g.Seeks[len(g.Seeks)-1] = seek })
}

func (o *operator) skip(ctx context.Context, l *look, q admin.GroupQueue, offset int64) {
	skip := history.Skip{Offset: l.offset(q, offset), Span: history.Span{From: time.Now()}, Fate: history.Unknown}
	o.noteGroup(func(g *history.Group) { g.Skips = append(g.Skips, skip) })
	skipped, err := l.client.Skip(ctx, admin.SkipSpec{Group: o.plan.Name, Topic: q.Topic, Queue: q.Queue, Offset: &offset})
	if err == nil {
		skip.Fate, skip.Expired = history.Kept, skipped.Expired
	} else if fateOf(err) == history.Refused && (errors.Is(err, perigee.ErrMessageNotFound) || errors.Is(err, perigee.ErrGroupConflict)) {
		skip.Fate = history.Refused
	}
	skip.Until = time.Now()
	o.noteGroup(func(g *history.Group) { g.Skips[len(g.Skips)-1] = skip })
}

// resend leaves every other letter, for the check of what the box holds in the end.
func (o *operator) resend(ctx context.Context, client *admin.Client) {
	letters, _ := o.letters(ctx, o.plan.Name) // there is a next time
	var ids []admin.DeadLetterID
	names := make(map[admin.DeadLetterID]history.Name)
	for _, l := range letters {
		if name := nameOf(&l.Message); name.Seq%2 == 0 {
			ids, names[l.ID] = append(ids, l.ID), name
		}
	}
	if len(ids) == 0 {
		return
	}
	results, _ := client.ResendDeadLetters(ctx, admin.DeadLetterBox{Group: o.plan.Name}, ids) // each result has its error
	for _, r := range results {
		if r.Err == nil {
			o.noteGroup(func(g *history.Group) { g.Resent = append(g.Resent, names[r.ID]) })
		}
	}
}

// letters returns all of a group's dead letters.
func (w *Workload) letters(ctx context.Context, group string) (letters []admin.DeadLetter, err error) {
	client, _ := w.admin()
	for query := (admin.DeadLetterQuery{DeadLetterBox: admin.DeadLetterBox{Group: group}}); ; query.After = letters[len(letters)-1].ID {
		page, err := client.DeadLetters(ctx, query)
		if letters = append(letters, page.Letters...); err != nil || !page.More {
			return letters, err
		}
	}
}
