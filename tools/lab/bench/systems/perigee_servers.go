package systems

import (
	"context"
	"errors"
	"fmt"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
)

// perigeeServers are a NameServer and one broker group, of any build, and this build's admin client.
type perigeeServers struct {
	Admin *admin.Client

	programs procs.Servers
	setup    Setup
	bed      *testbed.Cluster // nil when stopped
}

func (c *perigeeServers) connect(ctx context.Context) (err error) {
	c.disconnect()
	config := perigee.Config{NameServers: c.bed.Addresses()}
	if c.Admin, err = admin.Connect(ctx, config); err != nil {
		return err
	}
	return await(ctx, "the leader to register", func(ctx context.Context) error {
		status, err := c.Admin.ClusterStatus(ctx)
		if err == nil && (len(status.Groups) == 0 || !status.Writable()) {
			return errors.New("the cluster is not writable")
		}
		return err
	})
}

func (c *perigeeServers) disconnect() {
	if c.Admin != nil {
		c.Admin.Close()
	}
	c.Admin = nil
}

// restart stops the brokers cleanly, calls meanwhile with each one's data directory, and starts them. It
// returns the time from the first start until a leader takes writes.
func (c *perigeeServers) restart(ctx context.Context, meanwhile func(dir string) error) (time.Duration, error) {
	c.bed.StopBrokers()
	for _, dir := range c.DataDirs() {
		if err := meanwhile(dir); err != nil {
			return 0, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	start := time.Now()
	for _, b := range c.bed.AllBrokers() {
		if err := b.Start(ctx); err != nil {
			return 0, err
		}
	}
	// The testbed's own wait looks too seldom to time a restart.
	for ctx.Err() == nil && c.bed.Crashes() == nil {
		if _, status := c.bed.Leader(ctx, c.bed.Groups[0]); status != nil && status.Refusal == nil {
			break
		}
		time.Sleep(time.Millisecond)
	}
	took := time.Since(start)
	if err := errors.Join(c.bed.Crashes(), c.bed.AwaitHealthy(ctx)); err != nil {
		return 0, err
	}
	return took, c.connect(ctx)
}

// DataDirs are the brokers'.
func (c *perigeeServers) DataDirs() (dirs []string) {
	for _, b := range c.bed.AllBrokers() {
		dirs = append(dirs, b.Dir())
	}
	return dirs
}

// Heap returns the largest heap that a broker's status reports.
func (c *perigeeServers) Heap(ctx context.Context) (largest int64) {
	for _, b := range c.bed.AllBrokers() {
		if status, err := b.Status(ctx); err == nil {
			largest = max(largest, status.HeapBytes)
		}
	}
	return largest
}

// LeaderPid is the process of the broker that leads, or zero.
func (c *perigeeServers) LeaderPid(ctx context.Context) int {
	if leader, _ := c.bed.Leader(ctx, c.bed.Groups[0]); leader != nil {
		return leader.Pid()
	}
	return 0
}

func (c *perigeeServers) create(ctx context.Context, topic traffic.Topic) error {
	_, err := c.Admin.CreateTopic(ctx, admin.TopicSpec{Name: topic.Name, Queues: topic.Queues})
	return err
}

// Stored implements Cluster.
func (c *perigeeServers) Stored(ctx context.Context, topic traffic.Topic) (int64, error) {
	description, err := c.Admin.DescribeTopic(ctx, topic.Name)
	var stored int64
	for _, r := range description.Ranges {
		if r.Err != nil {
			return 0, fmt.Errorf("queue %d: %w", r.ID, r.Err)
		}
		stored += r.End
	}
	return stored, err
}

// pids has the brokers first, and nothing when the servers are stopped.
func (c *perigeeServers) pids() (pids []int) {
	if c.bed == nil {
		return nil
	}
	for _, b := range c.bed.AllBrokers() {
		pids = append(pids, b.Pid())
	}
	return append(pids, c.bed.NameServers[0].Pid())
}

func (c *perigeeServers) stop() {
	c.disconnect()
	if c.bed != nil {
		c.bed.Close()
		c.bed = nil
	}
}
