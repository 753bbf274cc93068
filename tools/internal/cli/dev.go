package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	console "github.com/perigeemq/perigee/admin-console"
	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/tools/internal/localcluster"
)

const (
	defaultPort = 7870
	// consolePortOffset gives the console of a cluster on the default port its own default, 7875.
	consolePortOffset = 5
	// devRocketMQ is where RocketMQ's clients look by convention. With --port, dev keeps within its range.
	devRocketMQ = "127.0.0.1:9876"
	// devGRPC is that of RocketMQ 5's clients. Many programs like this port, so dev does without it if it is taken.
	devGRPC = "127.0.0.1:8081"
	// shapeFile is where dev remembers how many brokers a directory is for.
	shapeFile = "dev.json"
	// devSegmentSize keeps down the disk space that a broker reserves before it has any messages.
	devSegmentSize = 128 << 20
	// devPatience bounds the start, recovery included.
	devPatience = 5 * time.Minute
)

type devShape struct {
	Groups   int `json:"groups"`
	Replicas int `json:"replicas"`
}

func (a *app) devCommand() *cobra.Command {
	config := localcluster.Config{RocketMQ: true}
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a local cluster in one process",
		Long: `Runs a NameServer, brokers and the web console on loopback ports from --port up to 99 above it,
until interrupted. RocketMQ's clients are served on 9876, or with --port at 76 above it, and
its gRPC clients on 8081, or at 6 above.
A topic is created by its first send. The directory remembers its groups and replicas.`,
		Example: "  perigee dev\n  perigee dev --dir /tmp/six --groups 2 --replicas 3",
		Args:    arguments(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			remembered, err := readShape(config.Dir)
			if err != nil {
				return err
			}
			if !cmd.Flags().Changed("groups") {
				config.Groups = cmp.Or(remembered.Groups, 1)
			}
			if !cmd.Flags().Changed("replicas") {
				config.Replicas = cmp.Or(remembered.Replicas, 1)
			}
			if !cmd.Flags().Changed("port") {
				config.RocketMQListen = devRocketMQ
				if trial, err := net.Listen("tcp", devGRPC); err != nil {
					a.note("%s is taken, so RocketMQ's gRPC clients are served on port %d.", devGRPC, defaultPort+localcluster.GRPCPort)
				} else if trial.Close() == nil {
					config.GRPCListen = devGRPC
				}
			}
			if err := config.Check(); err != nil {
				return usageError{err}
			}
			if remembered != (devShape{}) && (config.Groups < remembered.Groups || config.Replicas != remembered.Replicas) {
				return usagef("%s holds %s of %s, and only groups can be added; leave out --groups and --replicas, or choose another --dir",
					config.Dir, count(remembered.Groups, "group"), count(remembered.Replicas, "replica"))
			}
			return a.runDev(cmd.Context(), config, remembered)
		},
	}
	flags := cmd.Flags()
	pathFlag(flags, &config.Dir, "dir", "perigee-data", "`directory` for the data")
	flags.IntVar(&config.Port, "port", defaultPort, "the NameServer's port; 0 picks free ports for all")
	flags.IntVar(&config.Groups, "groups", 0, "broker groups (default: as before, else 1)")
	flags.IntVar(&config.Replicas, "replicas", 0, "brokers in each group (default: as before, else 1)")
	return cmd
}

func (a *app) runDev(ctx context.Context, config localcluster.Config, remembered devShape) error {
	// Replicas that start or stop together warn of each other, so warnings show only in between.
	var level slog.LevelVar
	level.Set(slog.LevelError)
	config.Logger = slog.New(slog.NewTextHandler(a.stderr, &slog.HandlerOptions{Level: &level}))
	if a.verbose {
		config.Logger = a.logger
	}
	config.Broker = func(b *broker.Config) { b.AutoCreateTopics, b.SegmentSize = true, devSegmentSize }
	// A new directory gets its shape first, so that a start which is cut short cannot leave data without one.
	if remembered == (devShape{}) {
		if err := writeShape(config); err != nil {
			return err
		}
	}
	starting, cancel := context.WithTimeout(ctx, devPatience)
	defer cancel()
	cluster, err := localcluster.Start(starting, config)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("%w\nIs perigee dev or RocketMQ running already? --port moves all of its ports", err)
	}
	if err != nil {
		return err
	}
	if remembered.Groups != 0 && remembered.Groups != config.Groups {
		err = writeShape(config)
	}
	var web *console.Server
	if err == nil {
		web, err = startDevConsole(cluster, config)
	}
	if err == nil {
		err = a.printDev(cluster, config, "http://"+web.Addr())
	}
	if err == nil {
		level.Set(slog.LevelWarn)
		select {
		case <-ctx.Done():
			a.note("Stopping. The data stays in %s.", config.Dir)
		case err = <-cluster.Failed():
		}
		level.Set(slog.LevelError)
	}
	if web != nil {
		err = cmp.Or(err, web.Close())
	}
	return cmp.Or(err, cluster.Close())
}

func startDevConsole(cluster *localcluster.Cluster, config localcluster.Config) (*console.Server, error) {
	if config.Port != 0 {
		config.Port += consolePortOffset
	}
	web, err := console.Start(console.Config{
		Listen: fmt.Sprintf("127.0.0.1:%d", config.Port), NameServers: []string{cluster.NameServer()}, SampleInterval: 2 * time.Second, Logger: config.Logger,
	})
	if err != nil {
		return nil, fmt.Errorf("cannot start the console: %w\n--port moves all of the ports", err)
	}
	return web, nil
}

func (a *app) printDev(cluster *localcluster.Cluster, config localcluster.Config, consoleURL string) error {
	type brokerJSON struct {
		Group   string `json:"broker_group"`
		Node    string `json:"node"`
		Address string `json:"address"`
		Dir     string `json:"dir"`
	}
	var brokers []brokerJSON
	for _, node := range cluster.Nodes("") {
		brokers = append(brokers, brokerJSON{node.Group(), node.Name(), node.Addr(), node.Dir()})
	}
	if a.json {
		err := a.printJSON(struct {
			NameServer string       `json:"nameserver"`
			RocketMQ   string       `json:"rocketmq_nameserver"`
			GRPC       string       `json:"rocketmq_grpc"`
			Console    string       `json:"console"`
			Brokers    []brokerJSON `json:"brokers"`
		}{cluster.NameServer(), cluster.RocketMQNameServer(), cluster.Nodes("")[0].GRPCAddr(), consoleURL, brokers})
		return cmp.Or(err, a.out.Flush())
	}
	t := a.table("SERVER", "ADDRESS", "DATA")
	t.row("NameServer", cluster.NameServer(), "")
	t.row("NameServer for RocketMQ clients", cluster.RocketMQNameServer(), "")
	t.row("endpoint for RocketMQ gRPC clients", cluster.Nodes("")[0].GRPCAddr(), "")
	t.row("console", consoleURL, "")
	for _, b := range brokers {
		t.row("broker "+b.Group+"/"+b.Node, b.Address, b.Dir)
	}
	if err := t.end(); err != nil {
		return err
	}
	var export string
	if config.Port != defaultPort {
		export = "  export PERIGEE_NAMESERVER=" + cluster.NameServer() + "\n"
	}
	a.note("\nPerigee is ready. Ctrl-C stops it. In another terminal, try:\n%s  perigee send orders hello\n  perigee consume orders --max 1", export)
	return nil
}

// readShape returns the zero shape for a directory that dev has not used.
func readShape(dir string) (shape devShape, err error) {
	path := filepath.Join(dir, shapeFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return shape, nil
	}
	if err != nil {
		return shape, err
	}
	if err := json.Unmarshal(text, &shape); err != nil || shape.Groups < 1 || shape.Replicas < 1 {
		return shape, fmt.Errorf("%s is damaged; delete it, and give --groups and --replicas as at the first start", path)
	}
	if entries, err := os.ReadDir(dir); err == nil && !slices.ContainsFunc(entries, fs.DirEntry.IsDir) {
		return devShape{}, nil // no broker ever started here
	}
	return shape, nil
}

func writeShape(config localcluster.Config) error {
	text, err := json.Marshal(devShape{config.Groups, config.Replicas})
	if err == nil {
		err = os.MkdirAll(config.Dir, 0o755)
	}
	if err != nil {
		return err
	}
	path := filepath.Join(config.Dir, shapeFile)
	if err := os.WriteFile(path+".new", append(text, '\n'), 0o644); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
