// Package testbed is a cluster of real processes on loopback, and the means to mistreat it.
//
// Its directory holds NAME.log for every server, and for every broker NAME/data and NAME/faults.
package testbed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire/broker"
	"github.com/perigeemq/perigee/tools/lab/internal/links"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

// Config describes a cluster. Each count defaults to one.
type Config struct {
	Servers procs.Servers
	Dir     string

	Groups, Replicas, NameServers int
	// Direct leaves out the forwarders, and with them their cost and the faults of links.
	Direct bool
	// Flags and Env are given to every broker.
	Flags, Env []string
	// Security, if set, gives every server TLS and users.
	Security *authtest.Files
	// RocketMQ makes every server listen for RocketMQ's clients too.
	RocketMQ bool
}

// Cluster is safe for concurrent use, but each of its servers must be started and stopped by one goroutine at a time.
type Cluster struct {
	// Network lies in front of every broker, but not of the NameServers.
	Network     links.Network
	NameServers []*NameServer
	// Groups are the names of the broker groups. The first is the home.
	Groups []string

	config Config
	ports  *procs.Ports
	pool   *rpc.Pool
	stub   broker.Client

	mu      sync.Mutex
	brokers []*Broker // removed ones too
	crashes []error
}

// Start returns once every group has a leader and all its replicas.
func Start(ctx context.Context, config Config) (*Cluster, error) {
	ports, err := procs.ReservePorts()
	if err != nil {
		return nil, err
	}
	c := &Cluster{config: config, ports: ports, pool: rpc.NewPool(config.client())}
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
		var peers []string
		for range cmp.Or(c.config.Replicas, 1) {
			b, err := c.newBroker(group)
			if err != nil {
				return err
			}
			peers = append(peers, b.Node+"="+b.PeerAddress)
		}
		for _, b := range c.Brokers(group) {
			b.peers = peers
			if err := b.Start(ctx); err != nil {
				return err
			}
		}
	}
	return c.AwaitHealthy(ctx)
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
func (c *Cluster) Panics() error {
	var panics []error
	for _, s := range c.servers() {
		panics = append(panics, s.findPanic())
	}
	return errors.Join(panics...)
}

func (c *Cluster) servers() []*server {
	c.mu.Lock()
	defer c.mu.Unlock()
	var servers []*server
	for _, b := range c.brokers {
		servers = append(servers, &b.server)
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
		b.end((*procs.Process).Quit)
	}
}

// Close kills whatever still runs. It leaves the directory.
func (c *Cluster) Close() {
	for _, s := range c.servers() {
		s.Kill()
	}
	c.pool.Close()
	c.ports.Close()
}

// NameServer is one NameServer, across its restarts.
type NameServer struct {
	server
	Address string
	// RocketMQAddress is empty without Config.RocketMQ.
	RocketMQAddress string
}

func (c *Cluster) newNameServer(number int) (*NameServer, error) {
	ns := &NameServer{server: server{Name: fmt.Sprintf("nameserver%d", number), Programs: c.config.Servers, cluster: c}}
	if c.config.RocketMQ {
		return ns, c.ports.Assign(&ns.Address, &ns.RocketMQAddress)
	}
	return ns, c.ports.Assign(&ns.Address)
}

// Start returns once the NameServer listens.
func (ns *NameServer) Start(ctx context.Context) error {
	args, last := append(ns.cluster.config.securityFlags(), "--listen="+ns.Address), ns.Address
	if ns.RocketMQAddress != "" {
		args, last = append(args, "--rocketmq-listen="+ns.RocketMQAddress), ns.RocketMQAddress
	}
	p, err := ns.spawn(procs.Spec{Path: ns.Programs.NameServer, Args: args}, func() {})
	if err != nil {
		return err
	}
	return p.AwaitListening(ctx, last)
}

// AssignAddress sets address to one of the cluster's reserved ports, for another process.
func (c *Cluster) AssignAddress(address *string) error { return c.ports.Assign(address) }
