package systems

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/jvm"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
	"github.com/perigeemq/perigee/tools/lab/internal/rocketmq"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
)

const (
	grpcClient = "org.apache.rocketmq:rocketmq-client-java:5.2.2"
	grpcNotes  = "RocketMQ's gRPC Java client 5.2.2, without TLS; 512 sends or acknowledgements under way; a simple consumer, and a push consumer to handle"
)

//go:embed grpcjava
var grpcSources embed.FS

// grpcDriver is RocketMQ 5's gRPC client in a process of its own. It does not know whose servers it talks to.
type grpcDriver struct{ *javaDriver }

func installGRPCDriver(ctx context.Context, cache string) (in rocketmq.Installation, err error) {
	if in.Java, err = jvm.Tool("java"); err != nil {
		return in, err
	}
	if in.ClassPath, err = jvm.ClassPath(ctx, cache, grpcClient); err != nil {
		return in, err
	}
	in.ClassPath, err = compileDriver(ctx, cache, in.ClassPath, grpcSources, "grpcjava")
	return in, err
}

func startGRPCDriver(ctx context.Context, in rocketmq.Installation, dir, endpoint string) (grpcDriver, error) {
	d, err := launchDriver(ctx, dir, func(port, noise string) (procs.Spec, error) {
		return in.Spec(filepath.Join(dir, "grpc-driver"), slices.Concat(driverJVM, []string{"GrpcDriver", port, noise, endpoint})...)
	})
	return grpcDriver{d}, err
}

// Handle implements traffic.Handler.
func (d grpcDriver) Handle(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	return d.do(ctx, "handle", job, 0)
}

// Clear keeps everything, since this client sends little and its last run's consumers are still closing.
func (grpcDriver) Clear(context.Context) error { return nil }

// PerigeeGRPC is Perigee's listener for RocketMQ 5's clients, driven exactly as RocketMQProxy is.
func PerigeeGRPC() System {
	return System{
		Name: "perigee-grpc", Version: checkoutVersion(), JIT: true, Isolated: true, Acknowledges: majorityInCache,
		Notes: "default settings in the brokers, which index every message's id; the client calls the leader; " + grpcNotes,
		Install: func(ctx context.Context, cache string) (Start, error) {
			servers, err := procs.Build(ctx, filepath.Join(cache, "perigee"))
			if err != nil {
				return nil, err
			}
			client, err := installGRPCDriver(ctx, cache)
			return func(ctx context.Context, setup Setup) (Cluster, error) {
				return startPerigeeGRPC(ctx, client, servers, setup)
			}, err
		},
	}
}

type perigeeGRPCCluster struct {
	grpcDriver
	servers *perigeeServers
}

func startPerigeeGRPC(ctx context.Context, client rocketmq.Installation, programs procs.Servers, setup Setup) (Cluster, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	bed, err := testbed.Start(ctx, testbed.Config{
		Servers: programs, Dir: setup.Dir, Replicas: setup.Replicas, Direct: true, GRPC: true, Flags: []string{flushFlag(setup)},
	})
	if err != nil {
		return nil, err
	}
	c := &perigeeGRPCCluster{servers: &perigeeServers{programs: programs, setup: setup, bed: bed}}
	leader, _, err := bed.AwaitLeader(ctx, bed.Groups[0])
	if err = errors.Join(err, c.servers.connect(ctx)); err == nil {
		c.grpcDriver, err = startGRPCDriver(ctx, client, setup.Dir, leader.GRPCAddress)
	}
	if err != nil {
		c.servers.stop()
		return nil, err
	}
	return c, nil
}

func (c *perigeeGRPCCluster) Create(ctx context.Context, topic traffic.Topic) error {
	return c.servers.create(ctx, topic)
}

func (c *perigeeGRPCCluster) Stored(ctx context.Context, topic traffic.Topic) (int64, error) {
	return c.servers.Stored(ctx, topic)
}

func (c *perigeeGRPCCluster) Pids() (servers []int, client int) { return c.servers.pids(), c.pid() }

func (c *perigeeGRPCCluster) Close() {
	c.close()
	c.servers.stop()
}

// proxySettings come after rocketSettings. A broker leases no message without its timers.
var proxySettings = []string{"timerWheelEnable=true"}

// RocketMQProxy is Apache RocketMQ with its proxy inside the master, which spares each call a hop.
func RocketMQProxy() System {
	return System{
		Name: "rocketmq-proxy", Version: rocketmq.Version, JIT: true, Isolated: true, Acknowledges: majorityInCache,
		Notes: "the proxy in local mode; key index off; a master and slaves; " + grpcNotes,
		Install: func(ctx context.Context, cache string) (Start, error) {
			servers, err1 := rocketmq.InstallWithProxy(ctx, cache)
			admin, err2 := installDriver(ctx, cache)
			client, err3 := installGRPCDriver(ctx, cache)
			return func(ctx context.Context, setup Setup) (Cluster, error) {
				return startProxy(ctx, servers, admin, client, setup)
			}, errors.Join(err1, err2, err3)
		},
	}
}

type proxyCluster struct {
	grpcDriver
	// rocket's driver only makes topics and groups, and counts messages, which gRPC's client cannot.
	rocket *rocketCluster
}

func startProxy(ctx context.Context, servers, admin, client rocketmq.Installation, setup Setup) (Cluster, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	config := rocketmq.Config{Dir: setup.Dir, Replicas: setup.Replicas, Settings: slices.Concat(rocketSettings, proxySettings), JVM: rocketJVM, Proxy: true}
	if setup.Sync {
		config.Settings = append(config.Settings, "flushDiskType=SYNC_FLUSH")
	}
	started, err := servers.Start(ctx, config)
	if err != nil {
		return nil, err
	}
	c := &proxyCluster{rocket: &rocketCluster{servers: started}}
	c.rocket.javaDriver, err = startDriver(ctx, admin, driverConfig{
		dir: setup.Dir, nameServer: started.NameServer, brokerName: rocketmq.BrokerName, brokers: started.Brokers,
	})
	if err != nil {
		started.Close()
		return nil, err
	}
	if c.grpcDriver, err = startGRPCDriver(ctx, client, setup.Dir, started.Proxy); err != nil {
		c.rocket.Close()
		return nil, err
	}
	return c, nil
}

func (c *proxyCluster) Create(ctx context.Context, topic traffic.Topic) error {
	if err := errors.Join(c.rocket.tell(ctx, fmt.Sprintf("create-normal %s %d", topic.Name, topic.Queues)), c.rocket.tell(ctx, "group "+topic.Name)); err != nil {
		return err
	}
	return c.rocket.awaitRoute(ctx, topic)
}

func (c *proxyCluster) Stored(ctx context.Context, topic traffic.Topic) (int64, error) {
	return c.rocket.Stored(ctx, topic)
}

func (c *proxyCluster) Pids() (servers []int, client int) { return c.rocket.servers.Pids(), c.pid() }

func (c *proxyCluster) Pause() {
	c.grpcDriver.Pause()
	c.rocket.Pause()
}

func (c *proxyCluster) Resume() {
	c.rocket.Resume()
	c.grpcDriver.Resume()
}

func (c *proxyCluster) Close() {
	c.close()
	c.rocket.Close()
}
