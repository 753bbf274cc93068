// Package workload uses a cluster through the public SDK, at a rate that leaves two cores room for the faults,
// and records what it sees as a history.
package workload

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/history"
)

const (
	// Topic takes the keyed messages.
	Topic = "keyed"
	// parkedTopic takes the timers and the transactions.
	parkedTopic = "parked"
	queues      = 4
)

// Config describes a workload.
type Config struct {
	NameServers []string
	// BrokerGroups share the queues.
	BrokerGroups []string
	// Dir takes the clients' logs.
	Dir  string
	Seed uint64
	// Features adds timers, transactions, and consumer groups whose members are child processes. The program must
	// then call BeMember first thing.
	Features bool
	// Burst is how many messages a sender sends at each turn. The default of one makes up to 300 a second in all.
	Burst int
	// Expiring says that retention deletes messages during the run.
	Expiring bool
}

// Workload is the running clients.
type Workload struct {
	// Admin is free for anyone to use.
	Admin *admin.Client
	// Members is empty without Features.
	Members []*Member

	config Config
	topics []string
	log    *os.File
	client *perigee.Client

	stopSending, stopWatching context.CancelFunc
	senders, watchers         sync.WaitGroup

	mu sync.Mutex
	// record lacks Final, Expired and what the members have logged.
	record history.History
	// reached is for each queue of Topic when the latest message that the reader got from it was stored.
	reached  [queues]time.Time
	failures []error
}

// Start creates the topics and starts the clients.
func Start(ctx context.Context, config Config) (*Workload, error) {
	log, err := os.Create(filepath.Join(config.Dir, "clients.log"))
	if err != nil {
		return nil, err
	}
	w := &Workload{config: config, topics: []string{Topic}, log: log}
	var sending, watching context.Context
	sending, w.stopSending = context.WithCancel(context.Background())
	watching, w.stopWatching = context.WithCancel(context.Background())
	err = w.connect(ctx)
	if err == nil {
		err = w.follow(ctx, watching)
	}
	if err == nil {
		err = w.startSenders(sending)
	}
	if err == nil && config.Features {
		err = errors.Join(w.startParking(sending, watching), w.startGroups(watching))
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *Workload) connect(ctx context.Context) (err error) {
	config := perigee.Config{NameServers: w.config.NameServers, Logger: slog.New(slog.NewTextHandler(w.log, nil))}
	if w.client, err = perigee.Connect(ctx, config); err != nil {
		return err
	}
	if w.Admin, err = admin.Connect(ctx, config); err != nil {
		return err
	}
	if w.config.Features {
		w.topics = append(w.topics, parkedTopic)
	}
	// A group that has a leader may not have registered yet.
	for status, _ := w.Admin.ClusterStatus(ctx); len(status.Groups) < len(w.config.BrokerGroups); status, _ = w.Admin.ClusterStatus(ctx) {
		if !sleep(ctx, 10*time.Millisecond) {
			return fmt.Errorf("not every broker group has registered: %w", ctx.Err())
		}
	}
	for _, topic := range w.topics {
		if _, err := w.Admin.CreateTopic(ctx, admin.TopicSpec{Name: topic, Queues: queues, Groups: w.config.BrokerGroups}); err != nil {
			return err
		}
	}
	return nil
}

// Client is the one that the workload uses.
func (w *Workload) Client() *perigee.Client { return w.client }

// random returns a generator for one goroutine.
func (w *Workload) random(purpose string) *rand.Rand {
	return rand.New(rand.NewPCG(w.config.Seed, digest([]byte(purpose))))
}

// fail notes that a client has stopped for good.
func (w *Workload) fail(who string, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.failures = append(w.failures, fmt.Errorf("%s stopped: %w", who, err))
}

// Err names the clients that have stopped by themselves. None should, whatever the fault.
func (w *Workload) Err() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return errors.Join(w.failures...)
}

// NoteBlackout records that a group which flushes late has just lost power, and has not been started yet.
func (w *Workload) NoteBlackout() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.record.Blackouts = append(w.record.Blackouts, time.Now())
}

// Flowing returns nil if a message that was stored after since has reached the reader in every queue.
func (w *Workload) Flowing(since time.Time) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	for queue, at := range w.reached {
		if !at.After(since) {
			return fmt.Errorf("the reader has had nothing from queue %d that was stored after %s", queue, at.Format(time.StampMilli))
		}
	}
	return nil
}

// StopSending returns when every send has its result, and every timer is due.
func (w *Workload) StopSending() {
	w.stopSending()
	w.senders.Wait()
}

// History returns the record so far, with a fresh reading of the whole of each topic.
func (w *Workload) History(ctx context.Context) (*history.History, error) {
	w.mu.Lock()
	h := w.record
	h.Sends, h.Readers, h.Groups = slices.Clone(h.Sends), slices.Clone(h.Readers), slices.Clone(h.Groups)
	w.mu.Unlock()
	for _, m := range w.Members {
		if err := m.addTo(h.Groups); err != nil {
			return nil, err
		}
	}
	for _, topic := range w.topics {
		reads, starts, err := w.readAll(ctx, topic)
		if err != nil {
			return nil, fmt.Errorf("reading %s from its start: %w", topic, err)
		}
		if h.Final = append(h.Final, reads...); w.config.Expiring {
			h.Expired = append(h.Expired, starts...)
		}
	}
	return &h, nil
}

// Close stops the clients without waiting for the cluster.
func (w *Workload) Close() {
	w.stopSending()
	w.stopWatching()
	for _, m := range w.Members {
		m.Kill()
	}
	if w.Admin != nil {
		w.Admin.Close()
	}
	if w.client != nil {
		w.client.Close()
	}
	w.senders.Wait()
	w.watchers.Wait()
	w.log.Close()
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return ctx.Err() == nil
	}
}
