// Package testbed is a cluster on a Bed, and the means to mistreat it. It has the bed of real processes.
package testbed

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire/broker"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

// Config describes a cluster. Each count defaults to one.
type Config struct {
	// Bed defaults to Processes that the cluster has to itself. Only those take Servers, Dir, Direct and Env, which
	// are as in ProcessConfig.
	Bed     Bed
	Servers procs.Servers
	Dir     string
	Direct  bool
	Env     []string

	// Prefix begins the name of each server, to tell the clusters of one bed apart.
	Prefix                        string
	Groups, Replicas, NameServers int
	// Released starts every server as the last release.
	Released bool
	// Flags are given to every broker.
	Flags []string
	// Poll is the pause between two looks at a condition. The default is 20 ms.
	Poll time.Duration
	// Security, if set, gives every server TLS and users.
	Security *authtest.Files
	// RocketMQ makes every server listen for RocketMQ's clients too.
	RocketMQ bool
	// GRPC makes every broker listen for RocketMQ 5's clients.
	GRPC bool
}

// Cluster is safe for concurrent use, but each of its servers must be started and stopped by one goroutine at a time.
type Cluster struct {
	Bed Bed
	// Network is the bed's.
	Network     Network
	NameServers []*NameServer
	// Groups are the names of the broker groups. The first is the home.
	Groups []string

	config Config
	own    *Processes // nil if the bed was given
	pool   *rpc.Pool
	stub   broker.Client

	mu      sync.Mutex
	brokers []*Broker // removed ones too
	stray   *Broker
	crashes []error
}

// Start returns once every group has a leader and all its replicas.
func Start(ctx context.Context, config Config) (*Cluster, error) {
	c := &Cluster{config: config, Bed: config.Bed}
	if c.Bed == nil {
		var err error
		if c.own, err = NewProcesses(ProcessConfig{Servers: config.Servers, Dir: config.Dir, Direct: config.Direct, Env: config.Env}); err != nil {
			return nil, err
		}
		c.Bed = c.own
	}
	c.Network, c.pool = c.Bed, rpc.NewPool(c.probe())
	c.stub = broker.MustNewClient("broker", c.pool.Options()...)
	if err := c.start(ctx); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) start(ctx context.Context) error {
	for i := range cmp.Or(c.config.NameServers, 1) {
		ns, err := c.newNameServer(i + 1)
		if err != nil {
			return err
		}
		c.NameServers = append(c.NameServers, ns)
		if err := ns.Start(ctx); err != nil {
			return err
		}
	}
	for i := range cmp.Or(c.config.Groups, 1) {
		group := string(rune('a' + i))
		c.Groups = append(c.Groups, group)
		for range cmp.Or(c.config.Replicas, 1) {
			if _, err := c.newBroker(group); err != nil {
				return err
			}
		}
		if err := c.Found(ctx, group); err != nil {
			return err
		}
	}
	return c.AwaitHealthy(ctx)
}

// Found starts the brokers of a group, whose disks must be empty, as its founders. They keep the given flags.
func (c *Cluster) Found(ctx context.Context, group string, flags ...string) error {
	var peers []string
	for _, b := range c.Brokers(group) {
		peers = append(peers, b.Node+"="+b.PeerAddress)
	}
	for _, b := range c.Brokers(group) {
		b.founding = append([]string{"--peers=" + strings.Join(peers, ",")}, flags...)
		if err := b.Start(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Stray returns a broker that is no part of the cluster, but takes itself for one. It has neither peers nor --join.
// It is the same one each time, with a new disk.
func (c *Cluster) Stray(group, node string) (_ *Broker, err error) {
	c.mu.Lock()
	if c.stray == nil {
		c.stray, err = c.placeBroker("stray")
	}
	b := c.stray
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	b.Group, b.Node = group, node
	return b, b.Wipe()
}

// Join starts a new broker that waits to be added to a group. From now on the group is not healthy without it.
func (c *Cluster) Join(ctx context.Context, group string) (*Broker, error) {
	b, err := c.newBroker(group)
	if err != nil {
		return nil, err
	}
	return b, b.Start(ctx)
}

// Retire kills a broker, and stops counting it as a part of its group.
func (c *Cluster) Retire(b *Broker) {
	b.Kill()
	c.mu.Lock()
	defer c.mu.Unlock()
	b.retired = true
}

// Brokers returns the brokers of a group in order of creation, whether or not they are running.
func (c *Cluster) Brokers(group string) []*Broker {
	return slices.DeleteFunc(c.AllBrokers(), func(b *Broker) bool { return b.Group != group })
}

// AllBrokers is Brokers for every group.
func (c *Cluster) AllBrokers() []*Broker {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.brokers), func(b *Broker) bool { return b.retired })
}

// Addresses returns those of the NameServers.
func (c *Cluster) Addresses() []string {
	var addresses []string
	for _, ns := range c.NameServers {
		addresses = append(addresses, ns.Address)
	}
	return addresses
}

// RocketMQAddresses returns those of the NameServers for RocketMQ's clients, if Config.RocketMQ is set.
func (c *Cluster) RocketMQAddresses() []string {
	var addresses []string
	for _, ns := range c.NameServers {
		addresses = append(addresses, ns.RocketMQAddress)
	}
	return addresses
}

func (c *Cluster) noteCrash(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.crashes = append(c.crashes, err)
}

// Crashes returns an error that names every server which has ended unasked or badly, or nil.
func (c *Cluster) Crashes() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return errors.Join(c.crashes...)
}

// Panics returns an error that names every log with a panic in it, even one that was recovered from, or nil.
func (c *Cluster) Panics() error { return c.Bed.Panics() }

func (c *Cluster) servers() []*server {
	c.mu.Lock()
	defer c.mu.Unlock()
	var servers []*server
	for _, b := range c.brokers {
		servers = append(servers, &b.server)
	}
	if c.stray != nil {
		servers = append(servers, &c.stray.server)
	}
	for _, ns := range c.NameServers {
		servers = append(servers, &ns.server)
	}
	return servers
}

// StopBrokers sends SIGTERM to all brokers at once, and waits for them.
func (c *Cluster) StopBrokers() {
	var stopping sync.WaitGroup
	for _, b := range c.AllBrokers() {
		stopping.Go(b.Terminate)
	}
	stopping.Wait()
}

// DumpGoroutines ends every broker with its goroutines in its log.
func (c *Cluster) DumpGoroutines() {
	for _, b := range c.AllBrokers() {
		b.end(Process.Quit)
	}
}

// Close kills whatever still runs. It leaves the directory.
func (c *Cluster) Close() {
	for _, s := range c.servers() {
		s.Kill()
	}
	c.pool.Close()
	if c.own != nil {
		c.own.Close()
	}
}
