// Package systems installs, starts and drives Perigee and the message queues that it is measured against.
package systems

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
)

// System is a message queue.
type System struct {
	Name, Version string
	// Notes say how it is set up and driven, for the reader of a result.
	Notes string
	// Acknowledges is the rule by which a send is acknowledged, without Setup.Sync.
	Acknowledges string
	// Fresh is set if it starts new servers for each run, so that there is nothing to warm.
	Fresh bool
	// JIT is set if its servers need work before they reach their speed.
	JIT bool
	// Isolated is set if it must run in a network namespace that has only loopback.
	Isolated bool
	// Install builds or downloads what is not in cache yet, and returns how to start the system.
	Install func(ctx context.Context, cache string) (Start, error)
}

// Start returns a cluster that is ready for topics. If it fails, it leaves no process.
type Start func(ctx context.Context, setup Setup) (Cluster, error)

// ErrNoSuchMode is from a Start whose system has nothing like the setup. That is no failure.
var ErrNoSuchMode = errors.New("no such mode")

// Setup is what a cluster is started with.
type Setup struct {
	// Dir is an empty directory for data and logs.
	Dir      string
	Replicas int
	// Sync acknowledges from disk instead of the page cache.
	Sync bool
}

// Cluster is a system's servers, each a process on loopback, and a client of theirs.
type Cluster interface {
	traffic.Driver
	Create(ctx context.Context, topic traffic.Topic) error
	// Stored returns how many messages the servers say that the topic was ever given.
	Stored(ctx context.Context, topic traffic.Topic) (int64, error)
	// Clear frees the space of every topic. None is used again.
	Clear(ctx context.Context) error
	// Pids are the processes of the servers, and that of the client.
	Pids() (servers []int, client int)
	// Close ends the processes, and leaves the directory.
	Close()
}

// Pauser is a Cluster that keeps its processes from taking any CPU time while others have their turn. It is
// paused only when it is clear, and may be closed while it is paused.
type Pauser interface {
	Pause()
	Resume()
}

// Switcher is a Cluster that needs no restart to change Setup.Sync, so that its JVMs stay warm.
type Switcher interface {
	// SetSync holds for the topics that are made from now on.
	SetSync(sync bool)
}

// Sharer is a Cluster that has work queues.
type Sharer interface {
	// Share is traffic.Handler's Handle for a topic that is a WorkQueue.
	Share(ctx context.Context, job traffic.Job) (traffic.Outcome, error)
	// Unfinished returns how many of such a topic's messages the servers still have work for.
	Unfinished(ctx context.Context, topic traffic.Topic) (int64, error)
}

// Peers returns the systems other than Perigee.
func Peers() []System {
	return []System{NATS(OneStream), NATS(SplitStreams), NATS(AsyncPersist), Kafka(), RabbitMQ(), RocketMQ(true), RocketMQ(false), RocketMQProxy()}
}

const majorityInCache = "a majority has it in the page cache"

// patience bounds a start, or a change to a topic.
const patience = 3 * time.Minute

// await calls check until it returns nil, and less often the longer that takes.
func await(ctx context.Context, what string, check func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for began := time.Now(); ; {
		err := check(ctx)
		if err == nil {
			return nil
		}
		if sleep.For(ctx, max(10*time.Millisecond, time.Since(began)/32)) != nil {
			return fmt.Errorf("waiting for %s: %w: %w", what, ctx.Err(), err)
		}
	}
}
