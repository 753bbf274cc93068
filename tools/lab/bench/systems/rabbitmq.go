package systems

import (
	"context"
	"embed"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/jvm"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

const rabbitClientVersion = "1.13.1"

//go:embed rabbitjava
var rabbitSources embed.FS

// RabbitMQ is RabbitMQ Streams, driven by its Java client in a process of its own.
func RabbitMQ() System {
	version := rabbitVersion
	if _, err := rabbitOnPath(); err == nil {
		version = "from PATH"
	}
	return System{
		Name: "rabbitmq", Version: version, JIT: true, Acknowledges: majorityInCache,
		Notes: "a stream for each queue; Java stream client " + rabbitClientVersion + "; sub-entry batches in bursts",
		Install: func(ctx context.Context, cache string) (_ Start, err error) {
			var in rabbitInstallation
			if in.server, err = installRabbit(ctx, cache); err != nil {
				return nil, err
			}
			if in.java, err = jvm.Tool("java"); err != nil {
				return nil, err
			}
			jars, err := jvm.ClassPath(ctx, cache, "com.rabbitmq:stream-client:"+rabbitClientVersion, "org.slf4j:slf4j-simple:1.7.36")
			if err != nil {
				return nil, err
			}
			in.classPath, err = compileDriver(ctx, cache, jars, rabbitSources, "rabbitjava")
			return in.start, err
		},
	}
}

type rabbitInstallation struct{ server, java, classPath string }

// rabbitCluster pauses only its client. The nodes would take each other for dead, and cost little when idle.
type rabbitCluster struct {
	*javaDriver
	servers *procs.Group
	topics  []traffic.Topic
}

func (in rabbitInstallation) start(ctx context.Context, setup Setup) (Cluster, error) {
	if setup.Sync {
		return nil, fmt.Errorf("%w: a stream never waits for its disk", ErrNoSuchMode)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	servers, err := procs.NewGroup()
	if err != nil {
		return nil, err
	}
	c := &rabbitCluster{servers: servers}
	address, err := startRabbitNodes(ctx, servers, in.server, setup)
	if err == nil {
		c.javaDriver, err = launchDriver(ctx, setup.Dir, func(port, noise string) (procs.Spec, error) {
			return procs.Spec{Path: in.java, Log: filepath.Join(setup.Dir, "driver.log"), Args: slices.Concat(driverJVM, []string{
				"-Djava.io.tmpdir=" + setup.Dir, "-XX:-UsePerfData", "-cp", in.classPath,
				"RabbitDriver", port, noise, portOf(address), strconv.Itoa(setup.Replicas),
			})}, nil
		})
	}
	if err != nil {
		servers.Close()
		return nil, err
	}
	return c, nil
}

func (c *rabbitCluster) forStreams(ctx context.Context, verb string, topic traffic.Topic) error {
	return c.tell(ctx, fmt.Sprintf("%s %s %d", verb, topic.Name, topic.Queues))
}

func (c *rabbitCluster) Create(ctx context.Context, topic traffic.Topic) error {
	if err := c.forStreams(ctx, "create", topic); err != nil {
		return err
	}
	c.topics = append(c.topics, topic)
	return await(ctx, "every replica", func(ctx context.Context) error { return c.forStreams(ctx, "replicated", topic) })
}

func (c *rabbitCluster) Clear(ctx context.Context) error {
	for ; len(c.topics) > 0; c.topics = c.topics[1:] {
		if err := c.forStreams(ctx, "delete", c.topics[0]); err != nil {
			return err
		}
	}
	return nil
}

func (c *rabbitCluster) Pids() (servers []int, client int) { return c.servers.Pids(), c.pid() }

func (c *rabbitCluster) Close() {
	c.close()
	c.servers.Close()
}
