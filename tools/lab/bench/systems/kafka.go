package systems

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"golang.org/x/sync/errgroup"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/jvm"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

const (
	kafkaVersion        = "4.4.0"
	kafkaManyPartitions = 64
)

// kafkaJVM is what Kafka's own start script gives a broker, less the JMX port.
var kafkaJVM = strings.Fields(`-server -Xms1G -Xmx1G -XX:+UseG1GC -XX:MaxGCPauseMillis=20 -XX:InitiatingHeapOccupancyPercent=35
	-XX:+ExplicitGCInvokesConcurrent -XX:MaxInlineLevel=15 -Djava.awt.headless=true -Dorg.slf4j.simpleLogger.defaultLogLevel=warn`)

// kafkaSettings let the kernel size the sockets' buffers, and free a deleted topic's space at once. Followers
// begin to fetch a new topic at once, where by default they may wait for a second of a short run. The hours
// keep a cluster that was paused from taking its own members for dead.
const kafkaSettings = `
process.roles=broker,controller
controller.listener.names=CONTROLLER
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT
auto.create.topics.enable=false
socket.send.buffer.bytes=-1
socket.receive.buffer.bytes=-1
replica.socket.receive.buffer.bytes=-1
replica.fetch.backoff.ms=10
replica.fetch.wait.max.ms=100
log.segment.delete.delay.ms=20
log.initial.task.delay.ms=100
broker.session.timeout.ms=7200000
controller.quorum.fetch.timeout.ms=7200000
connections.max.idle.ms=7200000
`

// Kafka is Apache Kafka in KRaft mode.
func Kafka() System {
	return System{
		Name: "kafka", Version: kafkaVersion, JIT: true,
		Notes:        "franz-go, idempotent, with pooled records; partitions read without a group",
		Acknowledges: "every in-sync replica has it in the page cache (acks=all; min.insync.replicas is a majority)",
		Install: func(ctx context.Context, cache string) (Start, error) {
			java, err := jvm.Tool("java")
			if err != nil {
				return nil, err
			}
			classPath, err := jvm.ClassPath(ctx, cache, "org.apache.kafka:kafka_2.13:"+kafkaVersion, "org.slf4j:slf4j-simple:1.7.36")
			return func(ctx context.Context, setup Setup) (Cluster, error) {
				servers, err := procs.NewGroup()
				if err != nil {
					return nil, err
				}
				c := &kafkaCluster{servers: servers, setup: setup}
				if err := c.start(ctx, java, classPath); err != nil {
					c.Close()
					return nil, err
				}
				return c, nil
			}, err
		},
	}
}

type kafkaCluster struct {
	traffic.Loops
	servers *procs.Group
	setup   Setup
	admin   *kadm.Client
	topics  []string
}

func (c *kafkaCluster) start(ctx context.Context, java, classPath string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	n := c.setup.Replicas
	brokers, controllers, voters := make([]string, n), make([]string, n), make([]string, n)
	for i := range n {
		if err := c.servers.Assign(&brokers[i], &controllers[i]); err != nil {
			return err
		}
		voters[i] = fmt.Sprintf("%d@%s", i, controllers[i])
	}
	base := func(i int) string { return filepath.Join(c.setup.Dir, fmt.Sprintf("n%d", i)) }
	var formatting errgroup.Group
	for i := range n {
		config := kafkaSettings + fmt.Sprintf(
			"node.id=%d\nlog.dirs=%s\ncontroller.quorum.voters=%s\nlisteners=PLAINTEXT://%s,CONTROLLER://%s\nmin.insync.replicas=%d\n",
			i, base(i), strings.Join(voters, ","), brokers[i], controllers[i], n/2+1)
		formatting.Go(func() error {
			if err := os.WriteFile(base(i)+".properties", []byte(config), 0o644); err != nil {
				return err
			}
			output, err := exec.CommandContext(ctx, java, "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-cp", classPath, "kafka.tools.StorageTool",
				"format", "--cluster-id", "PerigeeBenchmarkKafkaA", "--config", base(i)+".properties").CombinedOutput()
			if err != nil {
				return fmt.Errorf("formatting the storage: %w: %q", err, output[max(len(output)-400, 0):])
			}
			return nil
		})
	}
	if err := formatting.Wait(); err != nil {
		return err
	}
	for i := range n {
		args := slices.Concat(kafkaJVM, []string{"-Djava.io.tmpdir=" + c.setup.Dir, "-XX:-UsePerfData", "-cp", classPath, "kafka.Kafka", base(i) + ".properties"})
		if err := c.servers.Start(procs.Spec{Path: java, Args: args, Log: base(i) + ".log"}); err != nil {
			return err
		}
	}
	if err := c.servers.AwaitListening(ctx, brokers...); err != nil {
		return err
	}
	client := kafkaClient{brokers}
	c.Client = client
	conn, err := client.dial(ctx)
	if err != nil {
		return err
	}
	c.admin = kadm.NewClient(conn)
	c.admin.SetTimeoutMillis(int32(patience.Milliseconds()))
	return nil
}

func (c *kafkaCluster) Create(ctx context.Context, topic traffic.Topic) error {
	err := await(ctx, "every broker", func(ctx context.Context) error {
		brokers, err := c.admin.ListBrokers(ctx)
		if err == nil && len(brokers) < c.setup.Replicas {
			return fmt.Errorf("%d have joined", len(brokers))
		}
		return err
	})
	if err != nil {
		return err
	}
	settings := make(map[string]*string)
	if c.setup.Sync {
		settings["flush.messages"] = new("1")
	}
	// An index is a sparse file of 10 MiB, and its first use has the kernel read ahead through it. With many
	// partitions that is gibibytes of zeros.
	if topic.Queues >= kafkaManyPartitions {
		settings["segment.index.bytes"] = new("65536")
	}
	if _, err := c.admin.CreateTopic(ctx, int32(topic.Queues), int16(c.setup.Replicas), settings, topic.Name); err != nil {
		return err
	}
	c.topics = append(c.topics, topic.Name)
	return await(ctx, "every partition's leader", func(ctx context.Context) error {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		_, err := c.Stored(ctx, topic)
		return err
	})
}

func (c *kafkaCluster) Stored(ctx context.Context, topic traffic.Topic) (int64, error) {
	ends, err := c.admin.ListEndOffsets(ctx, topic.Name)
	if err := errors.Join(err, ends.Error()); err != nil {
		return 0, err
	}
	if len(ends[topic.Name]) != topic.Queues {
		return 0, fmt.Errorf("%d of %d partitions answer", len(ends[topic.Name]), topic.Queues)
	}
	var stored int64
	ends.Each(func(end kadm.ListedOffset) { stored += end.Offset })
	return stored, nil
}

func (c *kafkaCluster) Clear(ctx context.Context) error {
	for ; len(c.topics) > 0; c.topics = c.topics[1:] {
		if _, err := c.admin.DeleteTopic(ctx, c.topics[0]); err != nil {
			return err
		}
		err := await(ctx, "the topic's files to go", func(context.Context) error {
			if left, _ := filepath.Glob(filepath.Join(c.setup.Dir, "n*", c.topics[0]+"-*")); len(left) > 0 {
				return fmt.Errorf("%s is left", left[0])
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *kafkaCluster) Pids() (servers []int, client int) { return c.servers.Pids(), os.Getpid() }

func (c *kafkaCluster) SetSync(sync bool) { c.setup.Sync = sync }

func (c *kafkaCluster) Pause()  { c.servers.Pause() }
func (c *kafkaCluster) Resume() { c.servers.Resume() }

func (c *kafkaCluster) Close() {
	if c.admin != nil {
		c.admin.Close()
	}
	c.servers.Close()
}

type kafkaClient struct{ brokers []string }

func (c kafkaClient) dial(ctx context.Context, options ...kgo.Opt) (*kgo.Client, error) {
	conn, err := kgo.NewClient(append(options, kgo.SeedBrokers(c.brokers...), kgo.MetadataMinAge(50*time.Millisecond), kgo.DisableClientMetrics())...)
	if err != nil {
		return nil, err
	}
	if err := await(ctx, "a broker", conn.Ping); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}
