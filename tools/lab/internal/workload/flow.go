package workload

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/history"
)

// Flowing returns nil if a message that was stored after since has reached the reader in every queue that takes writes.
func (w *Workload) Flowing(ctx context.Context, since time.Time) error {
	if !w.config.Reshaping {
		return w.queuesFlowing(since, w.firstQueues, false)
	}
	// Every key will do instead, since the topic may have migrated, or have a queue that no key goes to.
	err := w.KeysFlowing(since)
	if err == nil {
		return nil
	}
	client, migrated := w.admin()
	if topic, unknown := client.Topic(ctx, Topic); unknown == nil && topic.Successor == nil {
		return w.queuesFlowing(since, topic.Queues, migrated)
	}
	return err
}

func (w *Workload) queuesFlowing(since time.Time, queues []admin.Queue, migrated bool) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, q := range queues {
		if queue := (history.Queue{Topic: Topic, Number: q.ID, Migrated: migrated}); !w.reached[queue].After(since) {
			return fmt.Errorf("the reader has had nothing from %s that was stored after %s", queue, since.Format(time.StampMilli))
		}
	}
	return nil
}

// KeysFlowing is Flowing for every key, which takes longer.
func (w *Workload) KeysFlowing(since time.Time) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.reachedKeys) == 0 {
		return errors.New("the reader has had nothing")
	}
	for key, at := range w.reachedKeys {
		if !at.After(since) {
			return fmt.Errorf("the reader has had nothing of key %s that was stored after %s", key, at.Format(time.StampMilli))
		}
	}
	return nil
}

// ReadFromNewCluster returns nil once the reader, which is ordered, is done with the old cluster in every topic.
func (w *Workload) ReadFromNewCluster() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, topic := range w.topics {
		if !slices.ContainsFunc(w.record.Readers[0].Events, func(e history.Event) bool {
			return e.Read != nil && e.Read.Place.Offset.Queue.Topic == topic && e.Read.Place.Offset.Queue.Migrated
		}) {
			return fmt.Errorf("the reader has had nothing of topic %s from the new cluster", topic)
		}
	}
	return nil
}

// Draining reports whether an ordered shared group has come further than ever before, since some time, in a queue of
// Topic that takes no more writes. That cannot go on for ever.
func (w *Workload) Draining(ctx context.Context, since time.Time) (draining bool) {
	ctx, cancel := context.WithTimeout(ctx, 15*time.Second)
	defer cancel()
	client, migrated := w.admin()
	topic, err := client.Topic(ctx, Topic)
	if err != nil {
		return false
	}
	writable := make(map[history.Queue]bool)
	for _, q := range topic.Queues {
		writable[history.Queue{Topic: Topic, Number: q.ID, Migrated: migrated}] = topic.Successor == nil || topic.Change != nil
	}
	w.note(func(h *history.History) {
		for _, g := range h.Groups {
			furthest := make(map[history.Queue]int64)
			for _, c := range g.Commits {
				if at := c.Offset; g.Shared && g.Ordered && !writable[at.Queue] && at.Index > furthest[at.Queue] {
					furthest[at.Queue], draining = at.Index, draining || c.At.After(since)
				}
			}
		}
	})
	return draining
}
