// Package workload uses a cluster through the public SDK, at a rate that leaves two cores room for the faults,
// and records what it sees as a history.
package workload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/history"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
)

const (
	// Topic takes the plain messages, most of which have a key.
	Topic = "keyed"
	// parkedTopic takes the timers and the transactions.
	parkedTopic = "parked"
	queues      = 4
)

// Config describes a workload.
type Config struct {
	NameServers []string
	// App sends and consumes, and Operator is for Admin.
	App, Operator testbed.Login
	// BrokerGroups share the queues.
	BrokerGroups []string
	Bed          testbed.Bed
	Pace         Pace
	// Dir takes the journals of members that are processes.
	Dir  string
	Seed uint64
	// Features adds timers, transactions, and consumer groups whose members are Apps of the bed. With a bed of
	// processes, the program must then call BeMember first thing.
	Features bool
	// Burst is how many messages a sender sends at each turn. The default of one makes up to 300 a second in all.
	Burst int
	// Uses need Features, but for LargeBodies.
	Uses Uses
	// Retention is the brokers' setting.
	Retention time.Duration
	// RareCheckBacks has every transaction ended by its producer, since the brokers would take long to ask.
	RareCheckBacks bool
	// Reshaping says that the topics are expanded, moved and migrated during the run.
	Reshaping bool
	// Policies adds topics with retentions of their own, groups that lag or come late, and timers that outlast Retention.
	Policies bool
	// Undone says that a loss may undo what was done. The policies then never change, and delete only what is old and finished.
	Undone bool
}

// Pace says how busy the clients are. A zero field means its default, which suits real processes on two cores.
type Pace struct {
	// Send is the pause of each of three senders: 10 ms.
	Send time.Duration
	// Park is the pause between timers, and that between transactions: 40 ms.
	Park time.Duration
	// Commit is how often a member commits, and Observe how often each group is described: 100 ms.
	Commit, Observe time.Duration
}

func (p Pace) withDefaults() Pace {
	return Pace{
		Send: cmp.Or(p.Send, 10*time.Millisecond), Park: cmp.Or(p.Park, 40*time.Millisecond),
		Commit: cmp.Or(p.Commit, 100*time.Millisecond), Observe: cmp.Or(p.Observe, 100*time.Millisecond),
	}
}

// Workload is the running clients.
type Workload struct {
	// Admin is free for anyone to use.
	Admin *admin.Client
	// Members is empty without Features.
	Members []*Member

	config Config
	topics []string
	// firstQueues are those that Topic was created with.
	firstQueues []admin.Queue
	plans       []groupPlan
	client      *perigee.Client
	origin      origin
	// oldAdmin is what Admin was before SwitchCluster. Both change under mu.
	oldAdmin *admin.Client

	stopSending, stopWatching context.CancelFunc
	senders, watchers         sync.WaitGroup

	mu sync.Mutex
	// record lacks Final, the dead letters and what the members have logged.
	record history.History
	// reached and reachedKeys have, for the queues and keys of Topic, when the reader's latest message was stored.
	reached     map[history.Queue]time.Time
	reachedKeys map[string]time.Time
	// starts has the highest in record.Expired for each queue.
	starts   map[history.Queue]int64
	failures []error
}

// Start creates the topics and starts the clients.
func Start(ctx context.Context, config Config) (*Workload, error) {
	config.Pace = config.Pace.withDefaults()
	w := &Workload{
		config: config, topics: []string{Topic},
		reached: make(map[history.Queue]time.Time), reachedKeys: make(map[string]time.Time), starts: make(map[history.Queue]int64),
	}
	w.record.Reshaped, w.record.Retention = config.Reshaping, config.Retention
	var sending, watching context.Context
	sending, w.stopSending = context.WithCancel(context.Background())
	watching, w.stopWatching = context.WithCancel(context.Background())
	err := w.connect(ctx)
	if err == nil {
		err = w.follow(ctx, watching)
	}
	if err == nil {
		err = w.startSenders(sending)
	}
	if err == nil && config.Features {
		err = errors.Join(w.startParking(sending, watching), w.startGroups(ctx, sending, watching))
	}
	if err == nil && config.Policies {
		err = w.startPolicies(sending, watching)
	}
	if err != nil {
		w.Close()
		return nil, err
	}
	return w, nil
}

func (w *Workload) clientConfig(login testbed.Login, nameServers []string) perigee.Config {
	return login.On(w.config.Bed.Client(), nameServers)
}

func (w *Workload) connect(ctx context.Context) (err error) {
	if w.client, err = perigee.Connect(ctx, w.clientConfig(w.config.App, w.config.NameServers)); err != nil {
		return err
	}
	if w.Admin, err = admin.Connect(ctx, w.clientConfig(w.config.Operator, w.config.NameServers)); err != nil {
		return err
	}
	if w.config.Features {
		w.topics = append(w.topics, parkedTopic)
	}
	// A group that has a leader may not have registered yet.
	for status, _ := w.Admin.ClusterStatus(ctx); len(status.Groups) < len(w.config.BrokerGroups); status, _ = w.Admin.ClusterStatus(ctx) {
		if sleep.For(ctx, 10*time.Millisecond) != nil {
			return fmt.Errorf("not every broker group has registered: %w", ctx.Err())
		}
	}
	identity, err := w.Admin.Identity(ctx)
	if err != nil {
		return err
	}
	w.origin = origin(identity.ID)
	for _, topic := range w.topics {
		created, err := w.Admin.CreateTopic(ctx, admin.TopicSpec{Name: topic, Queues: queues, Groups: w.config.BrokerGroups})
		if err != nil {
			return err
		}
		if topic == Topic {
			w.firstQueues = created.Queues
		}
	}
	if w.config.Policies {
		return w.createPolicyTopics(ctx)
	}
	return nil
}

// admin returns Admin, and whether that is of the cluster which the topics have migrated to.
func (w *Workload) admin() (client *admin.Client, migrated bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.Admin, w.oldAdmin != nil
}

// Client is the one that the workload uses.
func (w *Workload) Client() *perigee.Client { return w.client }

// Topics returns the names of the topics in use.
func (w *Workload) Topics() []string { return w.topics }

// SwitchCluster is for when every topic has migrated. It gives the new cluster's NameServers to Admin, and to
// members that start from now on. The clients that are running are left to follow by themselves.
func (w *Workload) SwitchCluster(ctx context.Context, nameServers []string) error {
	for _, topic := range w.topics {
		starts, _, err := w.ranges(ctx, topic)
		if err != nil {
			return err
		}
		w.note(func(h *history.History) {
			for _, e := range starts {
				h.Expired, h.Dropped = append(h.Expired, e), append(h.Dropped, history.Drop{Queue: e.Start.Queue, Begun: e.At})
			}
		})
	}
	client, err := admin.Connect(ctx, w.clientConfig(w.config.Operator, nameServers))
	if err != nil {
		return err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.config.NameServers, w.oldAdmin, w.Admin = nameServers, w.Admin, client
	return nil
}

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

// StopSending returns when every send has its result, and every timer is due.
func (w *Workload) StopSending() {
	w.stopSending()
	w.senders.Wait()
}

// Close stops the clients without waiting for the cluster.
func (w *Workload) Close() {
	w.stopSending()
	w.stopWatching()
	for _, m := range w.Members {
		m.Kill()
	}
	for _, client := range []*admin.Client{w.Admin, w.oldAdmin} {
		if client != nil {
			client.Close()
		}
	}
	if w.client != nil {
		w.client.Close()
	}
	w.senders.Wait()
	w.watchers.Wait()
}
