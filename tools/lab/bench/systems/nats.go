package systems

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

const natsVersion = "v2.15.3"

// NATS is JetStream. With asyncPersist, a stream of one replica acknowledges before it writes, so that a crash
// of the process loses acknowledged messages. That is a weaker rule than the other systems', and no target's.
func NATS(asyncPersist bool) System {
	system := System{
		Name: "nats", Version: natsVersion,
		Notes: "file store; one stream with a subject for each queue; fast batch publish; an ordered consumer, or a durable one with explicit acks",
		Install: func(ctx context.Context, cache string) (Start, error) {
			program, err := installNATS(ctx, filepath.Join(cache, "nats-"+natsVersion))
			return func(ctx context.Context, setup Setup) (Cluster, error) {
				return startNATS(ctx, program, setup, asyncPersist)
			}, err
		},
	}
	if asyncPersist {
		system.Name, system.Notes = "nats-async", "as nats, but with persist_mode async, which acknowledges from the server's own memory"
	}
	return system
}

func installNATS(ctx context.Context, dir string) (program string, err error) {
	program = filepath.Join(dir, "nats-server")
	if _, err := os.Stat(program); err == nil {
		return program, nil
	}
	// Named with a version, it is built with its own dependencies and not with the workspace's.
	cmd := exec.CommandContext(ctx, "go", "install", "github.com/nats-io/nats-server/v2@"+natsVersion)
	cmd.Env = append(os.Environ(), "GOBIN="+dir)
	if output, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("cannot build nats-server: %w\n%s", err, output)
	}
	return program, nil
}

type natsCluster struct {
	traffic.Loops
	servers *procs.Group
	// addresses are by server name.
	addresses map[string]string
	admin     jetstream.JetStream
	template  jetstream.StreamConfig
	streams   []string
}

func startNATS(ctx context.Context, program string, setup Setup, asyncPersist bool) (Cluster, error) {
	if asyncPersist && (setup.Replicas > 1 || setup.Sync) {
		return nil, fmt.Errorf("%w: async persistence is for one replica without sync", ErrNoSuchMode)
	}
	servers, err := procs.NewGroup()
	if err != nil {
		return nil, err
	}
	c := &natsCluster{
		servers: servers, addresses: make(map[string]string),
		template: jetstream.StreamConfig{Storage: jetstream.FileStorage, Replicas: setup.Replicas, AllowBatchPublish: true},
	}
	c.Client = natsClient{c}
	if asyncPersist {
		c.template.PersistMode = jetstream.AsyncPersistMode
	}
	if err := c.start(ctx, program, setup); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *natsCluster) start(ctx context.Context, program string, setup Setup) (err error) {
	clients, routes := make([]string, setup.Replicas), make([]string, setup.Replicas)
	for i := range clients {
		if err := c.servers.Assign(&clients[i], &routes[i]); err != nil {
			return err
		}
	}
	for i, address := range clients {
		name := fmt.Sprintf("n%d", i+1)
		c.addresses[name] = address
		base := filepath.Join(setup.Dir, name)
		store := fmt.Sprintf("store_dir: %q", base)
		if setup.Sync {
			store += ", sync_interval: always"
		}
		config := fmt.Sprintf("server_name: %s\nlisten: %q\njetstream { %s }\n", name, address, store)
		if setup.Replicas > 1 {
			config += fmt.Sprintf("cluster { name: bench, listen: %q, compression: off, routes: [\"nats://%s\"] }\n",
				routes[i], strings.Join(routes, `", "nats://`))
		}
		if err := os.WriteFile(base+".conf", []byte(config), 0o644); err != nil {
			return err
		}
		if err := c.servers.Start(procs.Spec{Path: program, Args: []string{"-c", base + ".conf"}, Log: base + ".log"}); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := c.servers.AwaitListening(ctx, clients...); err != nil {
		return err
	}
	c.admin, err = dialNATS(clients[0])
	return err
}

func dialNATS(address string) (jetstream.JetStream, error) {
	conn, err := nats.Connect(address, nats.NoReconnect())
	if err != nil {
		return nil, err
	}
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(time.Minute), jetstream.WithPublishAsyncMaxPending(1<<20))
	if err != nil {
		conn.Close()
	}
	return js, err
}

// dialLeader connects to the server that leads a stream or a consumer, which spares each message a hop.
func (c *natsCluster) dialLeader(info *jetstream.ClusterInfo) (jetstream.JetStream, error) {
	if len(c.addresses) == 1 {
		return dialNATS(c.addresses["n1"])
	}
	if info == nil || c.addresses[info.Leader] == "" {
		return nil, fmt.Errorf("no server leads: %+v", info)
	}
	return dialNATS(c.addresses[info.Leader])
}

func (c *natsCluster) Create(ctx context.Context, topic traffic.Topic) error {
	config := c.template
	config.Name, config.Subjects = topic.Name, []string{topic.Name + ".*"}
	c.streams = append(c.streams, topic.Name)
	return await(ctx, "the stream", func(ctx context.Context) error {
		// A cluster that has no leader yet does not answer.
		ctx, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, err := c.admin.CreateStream(ctx, config)
		return err
	})
}

func (c *natsCluster) Handle(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	return traffic.Handle(ctx, job, natsClient{c}.handle)
}

func (c *natsCluster) Stored(ctx context.Context, topic traffic.Topic) (int64, error) {
	stream, err := c.admin.Stream(ctx, topic.Name)
	if err != nil {
		return 0, err
	}
	return int64(stream.CachedInfo().State.LastSeq), nil
}

func (c *natsCluster) Clear(ctx context.Context) error {
	for ; len(c.streams) > 0; c.streams = c.streams[1:] {
		if err := c.admin.DeleteStream(ctx, c.streams[0]); err != nil {
			return err
		}
	}
	return nil
}

func (c *natsCluster) Pids() (servers []int, client int) { return c.servers.Pids(), os.Getpid() }

func (c *natsCluster) Close() {
	if c.admin != nil {
		c.admin.Conn().Close()
	}
	c.servers.Close()
}
