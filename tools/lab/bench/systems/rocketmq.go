package systems

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/jvm"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
	"github.com/perigeemq/perigee/tools/lab/internal/rocketmq"
)

//go:embed java
var javaDriver embed.FS

const (
	// The binary form of headers is cheaper than the default, JSON.
	rocketBinary = "-Drocketmq.serialize.type=ROCKETMQ"
	// A broker deletes no file until it is this old.
	rocketFirstCleaning = 62 * time.Second
)

// rocketJVM is what RocketMQ's own start script gives a broker, with 2 GiB of heap for 8, and not touched ahead.
var rocketJVM = strings.Fields(`-server -Xms2g -Xmx2g -XX:+UseG1GC -XX:G1HeapRegionSize=16m -XX:G1ReservePercent=25
	-XX:InitiatingHeapOccupancyPercent=30 -XX:SoftRefLRUPolicyMSPerMB=0 -XX:MaxDirectMemorySize=15g ` + rocketBinary)

var rocketSettings = []string{
	// Large pulls and large steps of replication: the defaults are 32 messages and 32 KiB.
	"maxTransferCountOnMessageInMemory=8192", "maxTransferBytesOnMessageInMemory=1048576",
	"maxTransferCountOnMessageInDisk=8192", "maxTransferBytesOnMessageInDisk=1048576", "haTransferBatchSize=1048576",
	// Under load it waits, as the others do, instead of refusing.
	"brokerFastFailureEnable=false", "osPageCacheBusyTimeOutMills=30000", "syncFlushTimeout=30000", "slaveTimeout=30000",
	// No work for features that are not measured.
	"messageIndexEnable=false", "timerWheelEnable=false", "autoCreateTopicEnable=false", "useEpollNativeSelector=true",
	// Clear can have files deleted at any hour.
	"cleanResourceInterval=500", "deleteWhen=0;1;2;3;4;5;6;7;8;9;10;11;12;13;14;15;16;17;18;19;20;21;22;23",
}

// RocketMQ is Apache RocketMQ, driven by its Java client in a process of its own. With gather, the client
// holds single messages for a millisecond to batch them, which only some machines repay.
func RocketMQ(gather bool) System {
	name, singles := "rocketmq", "gathered for 1 ms"
	if !gather {
		name, singles = "rocketmq-solo", "sent at once"
	}
	return System{
		Name: name, Version: rocketmq.Version, JIT: true,
		Notes: "Java client; BatchCQ topics; explicit batches; single messages " + singles + "; pull consumer; key index off; a master and slaves, acknowledged by a majority",
		Install: func(ctx context.Context, cache string) (Start, error) {
			in, err := rocketmq.Install(ctx, cache)
			if err != nil {
				return nil, err
			}
			sources, err := fs.Sub(javaDriver, "java")
			if err != nil {
				return nil, err
			}
			in.ClassPath, err = jvm.Compile(ctx, cache, in.ClassPath, sources)
			return func(ctx context.Context, setup Setup) (Cluster, error) { return startRocketMQ(ctx, in, setup, gather) }, err
		},
	}
}

type rocketCluster struct {
	servers *rocketmq.Cluster
	started time.Time
	driver  *procs.Group
	address string // the driver's
}

func startRocketMQ(ctx context.Context, in rocketmq.Installation, setup Setup, gather bool) (Cluster, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	config := rocketmq.Config{Dir: setup.Dir, Replicas: setup.Replicas, Settings: rocketSettings, JVM: rocketJVM}
	if setup.Sync {
		config.Settings = slices.Concat(config.Settings, []string{"flushDiskType=SYNC_FLUSH"})
	}
	driver, err := procs.NewGroup()
	if err != nil {
		return nil, err
	}
	servers, err := in.Start(ctx, config)
	if err != nil {
		driver.Close()
		return nil, err
	}
	c := &rocketCluster{servers: servers, started: time.Now(), driver: driver}
	if err := c.startDriver(ctx, in, setup.Dir, gather); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *rocketCluster) startDriver(ctx context.Context, in rocketmq.Installation, dir string, gather bool) error {
	noise := filepath.Join(dir, "noise")
	if err := errors.Join(os.WriteFile(noise, traffic.Noise(), 0o644), c.driver.Assign(&c.address)); err != nil {
		return err
	}
	_, port, _ := strings.Cut(c.address, ":")
	spec, err := in.Spec(filepath.Join(dir, "driver"), append([]string{
		"-Xms2g", "-Xmx2g", "-XX:+UseParallelGC", rocketBinary, fmt.Sprint("-Dbench.gather=", gather),
		"Driver", port, c.servers.NameServer, rocketmq.BrokerName, noise,
	}, c.servers.Brokers...)...)
	if err != nil {
		return err
	}
	if err := c.driver.Start(spec); err != nil {
		return err
	}
	if err := c.driver.AwaitListening(ctx, c.address); err != nil {
		return err
	}
	return await(ctx, "the brokers", func(ctx context.Context) error { return c.tell(ctx, "ready") })
}

// ask sends a request to java/Driver.java, and returns the numbers of its reply.
func (c *rocketCluster) ask(ctx context.Context, request string) ([]int64, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", c.address)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if _, err := fmt.Fprintln(conn, request); err != nil {
		return nil, err
	}
	reply, err := io.ReadAll(conn)
	if err != nil {
		return nil, err
	}
	fields, ok := strings.CutPrefix(string(reply), "ok ")
	if !ok {
		return nil, fmt.Errorf("the driver answers %q with %q", request, strings.TrimSpace(fields))
	}
	var numbers []int64
	for field := range strings.FieldsSeq(fields) {
		n, err := strconv.ParseInt(field, 10, 64)
		if err != nil {
			return nil, err
		}
		numbers = append(numbers, n)
	}
	return numbers, nil
}

func (c *rocketCluster) tell(ctx context.Context, request string) error {
	_, err := c.ask(ctx, request)
	return err
}

func (c *rocketCluster) do(ctx context.Context, verb string, j traffic.Job, argument int64) (traffic.Outcome, error) {
	reply, err := c.ask(ctx, fmt.Sprintf("%s %s %d %d %d %d %t %d %d", verb, j.Topic.Name, j.Topic.Queues, j.First, j.Messages, j.Size, j.Keyed, j.Cap, argument))
	if err != nil {
		return traffic.Outcome{}, err
	}
	outcome := traffic.Outcome{Messages: reply[0], Elapsed: time.Duration(reply[1]), Tally: traffic.Tally(reply[2])}
	for _, latency := range reply[3:] {
		outcome.Latencies = append(outcome.Latencies, time.Duration(latency))
	}
	return outcome, nil
}

func (c *rocketCluster) Send(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	return c.do(ctx, "send", job, 0)
}

func (c *rocketCluster) Call(ctx context.Context, job traffic.Job, callers int) (traffic.Outcome, error) {
	return c.do(ctx, "call", job, int64(callers))
}

func (c *rocketCluster) Consume(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	return c.do(ctx, "consume", job, 0)
}

func (c *rocketCluster) Relay(ctx context.Context, job traffic.Job, interval time.Duration) (traffic.Outcome, error) {
	return c.do(ctx, "relay", job, int64(interval))
}

func (c *rocketCluster) Create(ctx context.Context, topic traffic.Topic) error {
	if err := c.tell(ctx, fmt.Sprintf("create %s %d", topic.Name, topic.Queues)); err != nil {
		return err
	}
	return await(ctx, "the topic's route", func(ctx context.Context) error {
		_, err := c.Stored(ctx, topic)
		return err
	})
}

func (c *rocketCluster) Stored(ctx context.Context, topic traffic.Topic) (int64, error) {
	reply, err := c.ask(ctx, fmt.Sprintf("stored %s %d", topic.Name, topic.Queues))
	if err != nil {
		return 0, err
	}
	return reply[0], nil
}

// Clear lets the shared log expire, since a restart would lose what the JVMs have compiled. The empty
// topics stay: a broker without timers fails to delete one.
func (c *rocketCluster) Clear(ctx context.Context) error {
	expired := func(context.Context) error {
		for _, store := range c.servers.Stores {
			// The file that is being written stays, and the next.
			if files, _ := filepath.Glob(filepath.Join(store, "commitlog", "*")); len(files) > 2 {
				return fmt.Errorf("%s is left", files[0])
			}
		}
		return nil
	}
	if time.Since(c.started) < rocketFirstCleaning || expired(ctx) == nil {
		return nil
	}
	return errors.Join(c.tell(ctx, "set fileReservedTime 0"), await(ctx, "the log to expire", expired), c.tell(ctx, "set fileReservedTime 72"))
}

func (c *rocketCluster) Pids() (servers []int, client int) {
	return c.servers.Pids(), c.driver.Pids()[0]
}

func (c *rocketCluster) Close() {
	c.driver.Close()
	c.servers.Close()
}
