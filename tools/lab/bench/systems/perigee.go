package systems

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
)

// Perigee is the checkout that holds the working directory. With profiles, its brokers can write CPU profiles.
func Perigee(profiles bool) System {
	commit, _ := exec.Command("git", "describe", "--always", "--dirty").Output() // an archive has no version
	return System{
		Name: "perigee", Version: strings.TrimSpace(string(commit)),
		Notes: "default settings in the brokers and the producer; SendAsync, Send, Poll without a group and with ReuseMemory, and Handle",
		Install: func(ctx context.Context, cache string) (Start, error) {
			dir, tags := filepath.Join(cache, "perigee"), []string(nil)
			if profiles {
				dir, tags = dir+"-profile", []string{"profile"}
			}
			servers, err := procs.Build(ctx, dir, tags...)
			return func(ctx context.Context, setup Setup) (Cluster, error) {
				c := &PerigeeCluster{servers: servers, setup: setup}
				return c, c.Renew(ctx)
			}, err
		},
	}
}

// PerigeeCluster is a NameServer and one broker group, with what the workloads for Perigee alone need.
type PerigeeCluster struct {
	traffic.Loops
	Admin *admin.Client

	servers procs.Servers
	setup   Setup
	bed     *testbed.Cluster // nil when closed
	client  *perigee.Client
}

// Renew replaces the cluster with an empty one, whose brokers get flags.
func (c *PerigeeCluster) Renew(ctx context.Context, flags ...string) (err error) {
	c.Close()
	if err := errors.Join(os.RemoveAll(c.setup.Dir), os.MkdirAll(c.setup.Dir, 0o755)); err != nil {
		return err
	}
	if c.setup.Sync {
		flags = append(flags, "--flush=sync")
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	c.bed, err = testbed.Start(ctx, testbed.Config{
		Servers: c.servers, Dir: c.setup.Dir, Replicas: c.setup.Replicas, Direct: true,
		Flags: flags, Env: []string{"PERIGEE_PROFILE_DIR=" + c.setup.Dir},
	})
	if err != nil {
		return err
	}
	if err = c.connect(ctx); err != nil {
		c.Close()
	}
	return err
}

func (c *PerigeeCluster) connect(ctx context.Context) (err error) {
	c.disconnect()
	config := perigee.Config{NameServers: c.bed.Addresses()}
	if c.client, err = perigee.Connect(ctx, config); err != nil {
		return err
	}
	c.Client = perigeeClient{c.client}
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

func (c *PerigeeCluster) disconnect() {
	if c.client != nil {
		c.client.Close()
	}
	if c.Admin != nil {
		c.Admin.Close()
	}
	c.client, c.Admin = nil, nil
}

// Restart stops the brokers cleanly, calls meanwhile with each one's data directory, and starts them. It
// returns the time from the first start until a leader takes writes.
func (c *PerigeeCluster) Restart(ctx context.Context, meanwhile func(dir string) error) (time.Duration, error) {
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
func (c *PerigeeCluster) DataDirs() (dirs []string) {
	for _, b := range c.bed.AllBrokers() {
		dirs = append(dirs, b.Dir())
	}
	return dirs
}

// Heap returns the largest heap that a broker's status reports.
func (c *PerigeeCluster) Heap(ctx context.Context) (largest int64) {
	for _, b := range c.bed.AllBrokers() {
		if status, err := b.Status(ctx); err == nil {
			largest = max(largest, status.HeapBytes)
		}
	}
	return largest
}

// LeaderPid is the process of the broker that leads, or zero.
func (c *PerigeeCluster) LeaderPid(ctx context.Context) int {
	if leader, _ := c.bed.Leader(ctx, c.bed.Groups[0]); leader != nil {
		return leader.Pid()
	}
	return 0
}

// Handle implements traffic.Handler.
func (c *PerigeeCluster) Handle(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	return traffic.Handle(ctx, job, perigeeClient{c.client}.handle)
}

// Create implements Cluster.
func (c *PerigeeCluster) Create(ctx context.Context, topic traffic.Topic) error {
	_, err := c.Admin.CreateTopic(ctx, admin.TopicSpec{Name: topic.Name, Queues: topic.Queues})
	return err
}

// Stored implements Cluster.
func (c *PerigeeCluster) Stored(ctx context.Context, topic traffic.Topic) (int64, error) {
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

// Clear starts afresh, since a deleted topic's messages stay in the shared log until they expire.
func (c *PerigeeCluster) Clear(ctx context.Context) error {
	return errors.Join(c.bed.Crashes(), c.Renew(ctx))
}

// Pids implements Cluster. The brokers come first.
func (c *PerigeeCluster) Pids() (servers []int, client int) {
	for _, b := range c.bed.AllBrokers() {
		servers = append(servers, b.Pid())
	}
	return append(servers, c.bed.NameServers[0].Pid()), os.Getpid()
}

// Close implements Cluster.
func (c *PerigeeCluster) Close() {
	c.disconnect()
	if c.bed != nil {
		c.bed.Close()
		c.bed = nil
	}
}
