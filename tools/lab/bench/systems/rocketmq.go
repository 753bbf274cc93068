package systems

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/rocketmq"
)

const (
	// The binary form of headers is cheaper than the default, JSON.
	rocketBinary = "-Drocketmq.serialize.type=ROCKETMQ"
	// Left alone, a broker deletes no file in its first minute. See LoopbackBroker.java.
	rocketCleaning = "-Dlab.cleanEveryMillis=200"
)

// rocketJVM is what RocketMQ's own start script gives a broker, with 2 GiB of heap for 8, and not touched ahead.
var rocketJVM = strings.Fields(`-server -Xms2g -Xmx2g -XX:+UseG1GC -XX:G1HeapRegionSize=16m -XX:G1ReservePercent=25
	-XX:InitiatingHeapOccupancyPercent=30 -XX:SoftRefLRUPolicyMSPerMB=0 -XX:MaxDirectMemorySize=15g ` + rocketBinary + " " + rocketCleaning)

var rocketSettings = []string{
	// Large pulls and large steps of replication: the defaults are 32 messages and 32 KiB.
	"maxTransferCountOnMessageInMemory=8192", "maxTransferBytesOnMessageInMemory=1048576",
	"maxTransferCountOnMessageInDisk=8192", "maxTransferBytesOnMessageInDisk=1048576", "haTransferBatchSize=1048576",
	// Under load it waits, as the others do, instead of refusing.
	"brokerFastFailureEnable=false", "osPageCacheBusyTimeOutMills=30000", "syncFlushTimeout=30000", "slaveTimeout=30000",
	// No work for features that are not measured.
	"messageIndexEnable=false", "timerWheelEnable=false", "autoCreateTopicEnable=false", "useEpollNativeSelector=true",
	// Clear can have files deleted at any hour. With rocketCleaning, the broker's own timer for that is not needed.
	"cleanResourceInterval=7200000", "deleteCommitLogFilesInterval=0",
	"deleteWhen=0;1;2;3;4;5;6;7;8;9;10;11;12;13;14;15;16;17;18;19;20;21;22;23",
	// A cluster that was paused must not take its own members for dead.
	"haHousekeepingInterval=7200000", "brokerNotActiveTimeoutMillis=7200000", "serverChannelMaxIdleTimeSeconds=7200",
}

// RocketMQ is Apache RocketMQ, driven by its Java client in a process of its own. With gather, the client
// holds single messages for a millisecond to batch them, which only some machines repay.
func RocketMQ(gather bool) System {
	name, singles := "rocketmq", "gathered for 1 ms"
	if !gather {
		name, singles = "rocketmq-solo", "sent at once"
	}
	return System{
		Name: name, Version: rocketmq.Version, JIT: true, Acknowledges: majorityInCache,
		Notes: "Java client; BatchCQ topics; explicit batches; single messages " + singles + "; pull consumer; key index off; a master and slaves",
		Install: func(ctx context.Context, cache string) (Start, error) {
			in, err := installDriver(ctx, cache)
			return func(ctx context.Context, setup Setup) (Cluster, error) { return startRocketMQ(ctx, in, setup, gather) }, err
		},
	}
}

type rocketCluster struct {
	*javaDriver
	servers *rocketmq.Cluster
}

func startRocketMQ(ctx context.Context, in rocketmq.Installation, setup Setup, gather bool) (Cluster, error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	config := rocketmq.Config{Dir: setup.Dir, Replicas: setup.Replicas, Settings: rocketSettings, JVM: rocketJVM}
	if setup.Sync {
		config.Settings = slices.Concat(config.Settings, []string{"flushDiskType=SYNC_FLUSH"})
	}
	servers, err := in.Start(ctx, config)
	if err != nil {
		return nil, err
	}
	c := &rocketCluster{servers: servers}
	c.javaDriver, err = startDriver(ctx, in, driverConfig{
		dir: setup.Dir, nameServer: servers.NameServer, brokerName: rocketmq.BrokerName, brokers: servers.Brokers, gather: gather,
	})
	if err != nil {
		servers.Close()
		return nil, err
	}
	return c, nil
}

func (c *rocketCluster) Create(ctx context.Context, topic traffic.Topic) error {
	if err := c.tell(ctx, fmt.Sprintf("create %s %d", topic.Name, topic.Queues)); err != nil {
		return err
	}
	return c.awaitRoute(ctx, topic)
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
	if expired(ctx) == nil {
		return nil
	}
	return errors.Join(c.tell(ctx, "set fileReservedTime 0"), await(ctx, "the log to expire", expired), c.tell(ctx, "set fileReservedTime 72"))
}

func (c *rocketCluster) Pids() (servers []int, client int) {
	return c.servers.Pids(), c.pid()
}

func (c *rocketCluster) Pause() {
	c.javaDriver.Pause()
	c.servers.Pause()
}

func (c *rocketCluster) Resume() {
	c.servers.Resume()
	c.javaDriver.Resume()
}

func (c *rocketCluster) Close() {
	c.close()
	c.servers.Close()
}
