package workload

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/tools/lab/internal/history"
)

// flushLag is how long before a blackout an answer may have been given and still be undone by it. It is many
// times the flush interval, for the sake of a busy disk.
const flushLag = 5 * time.Second

func (w *Workload) note(change func(*history.History)) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change(&w.record)
}

// NoteBlackout records that a group which flushes late has just lost power, and has not been started yet.
func (w *Workload) NoteBlackout() { w.NoteLoss(time.Now().Add(-flushLag)) }

// NoteLoss records that a group is down, and will come back without what it has done since some time.
func (w *Workload) NoteLoss(since time.Time) {
	w.note(func(h *history.History) { h.Losses = append(h.Losses, history.Span{From: since, Until: time.Now()}) })
}

// NoteRecovery records that no fault is on, and that messages have flowed through every queue since the last.
func (w *Workload) NoteRecovery() {
	w.note(func(h *history.History) { h.Recoveries = append(h.Recoveries, time.Now()) })
}

// NoteClockJump records that a server's clock is about to be wrong.
func (w *Workload) NoteClockJump() { w.note(func(h *history.History) { h.ClocksJumped = true }) }

// NoteRetirement records that the queues on a broker group, which gets no new ones, are about to be dropped.
func (w *Workload) NoteRetirement(ctx context.Context, group string) error {
	client, migrated := w.admin()
	for _, name := range w.topics {
		topic, err := client.Topic(ctx, name)
		if err != nil {
			return err
		}
		if topic.Change != nil {
			return fmt.Errorf("topic %s is still being changed", name)
		}
		for _, q := range slices.Concat(topic.Queues, topic.Retired) {
			if drop := (history.Drop{Queue: history.Queue{Topic: name, Number: q.ID, Migrated: migrated}, Begun: time.Now()}); q.Group == group {
				w.note(func(h *history.History) { h.Dropped = append(h.Dropped, drop) })
			}
		}
	}
	return nil
}

// History returns the record so far, with a fresh reading of the whole of each topic. The groups and the
// operator go on meanwhile, so effects are recorded first, and then what could have caused them.
func (w *Workload) History(ctx context.Context) (*history.History, error) {
	var h history.History
	w.note(func(record *history.History) {
		h = *record
		h.Sends, h.Readers, h.Groups = slices.Clone(h.Sends), slices.Clone(h.Readers), slices.Clone(h.Groups)
	})
	for _, m := range w.Members {
		if err := m.addTo(h.Groups); err != nil {
			return nil, err
		}
	}
	for i := range h.Groups {
		g := &h.Groups[i]
		if slices.Contains(visitors, g.Name) { // which hand nothing back
			continue
		}
		letters, err := w.letters(ctx, g.Name)
		if err != nil {
			return nil, err
		}
		for _, l := range letters {
			g.Letters = append(g.Letters, history.Letter{
				Name: nameOf(&l.Message), Digest: digestOf(&l.Message),
				Since: l.Since, Attempts: l.Attempts, Unanswered: !strings.Contains(l.Error, errOnPurpose.Error()),
			})
		}
		w.note(func(record *history.History) {
			now := &record.Groups[i]
			g.Seeks, g.Skips, g.Resent = slices.Clone(now.Seeks), slices.Clone(now.Skips), now.Resent
		})
	}
	for _, topic := range w.topics {
		reads, starts, err := w.readAll(ctx, topic)
		if err != nil {
			return nil, fmt.Errorf("reading %s from its start: %w", topic, err)
		}
		h.Final, h.Expired = append(h.Final, reads...), slices.Concat(h.Expired, starts)
	}
	if w.config.Policies {
		if err := w.lookUp(ctx, &h); err != nil {
			return nil, fmt.Errorf("searching %s: %w", ForeverTopic, err)
		}
	}
	return &h, nil
}
