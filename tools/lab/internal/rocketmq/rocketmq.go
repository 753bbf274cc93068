// Package rocketmq installs Apache RocketMQ from Maven, and runs a real cluster of it on loopback.
package rocketmq

import (
	"context"
	"embed"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/tools/lab/internal/jvm"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

// Version is the release that Install fetches.
const Version = "5.5.0"

// The names of the cluster, and of its one broker group.
const (
	ClusterName = "DefaultCluster"
	BrokerName  = "broker-a"
)

//go:embed java
var java embed.FS

// Installation is some of RocketMQ's parts, and programs that use them.
type Installation struct{ Java, ClassPath string }

// Install fetches the NameServer, the broker, the client and the admin tools, unless they are in cache.
func Install(ctx context.Context, cache string) (Installation, error) {
	in, err := fetch(ctx, cache, "broker", "namesrv", "client", "tools")
	if err != nil {
		return in, err
	}
	return in.With(ctx, cache, java)
}

func fetch(ctx context.Context, cache string, parts ...string) (in Installation, err error) {
	if in.Java, err = jvm.Tool("java"); err != nil {
		return in, err
	}
	var artifacts []string
	for _, part := range parts {
		artifacts = append(artifacts, "org.apache.rocketmq:rocketmq-"+part+":"+Version)
	}
	in.ClassPath, err = jvm.ClassPath(ctx, cache, artifacts...)
	return in, err
}

// With adds the programs in the directory "java" of files, which it compiles unless they are in cache.
func (in Installation) With(ctx context.Context, cache string, files fs.FS) (Installation, error) {
	sources, err := fs.Sub(files, "java")
	if err != nil {
		return in, err
	}
	in.ClassPath, err = jvm.Compile(ctx, cache, in.ClassPath, sources)
	return in, err
}

// Spec describes a Java process on the class path, whose output goes to home.log and every other file under
// home. The arguments are the JVM's, the main class, and its own.
func (in Installation) Spec(home string, args ...string) (procs.Spec, error) {
	return procs.Spec{Path: in.Java, Log: home + ".log", Args: slices.Concat([]string{
		"-cp", in.ClassPath, "-Duser.home=" + home, "-Djava.io.tmpdir=" + home, "-Drocketmq.home.dir=" + home, "-XX:-UsePerfData",
		// Without these a broker cannot unmap a file.
		"--add-opens=java.base/java.nio=ALL-UNNAMED", "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED", "--add-opens=java.base/jdk.internal.ref=ALL-UNNAMED",
	}, args)}, os.MkdirAll(home, 0o755)
}

// Config describes a cluster.
type Config struct {
	Dir string
	// Replicas are a master and its slaves; the default is a master alone. A majority acknowledges a send.
	Replicas int
	// Settings are lines for every broker's properties file, and JVM are options for its JVM.
	Settings, JVM []string
	// Proxy has the master serve gRPC's clients too. It needs InstallWithProxy.
	Proxy bool
}

// Cluster is a NameServer and one broker group.
type Cluster struct {
	// Proxy is empty unless the Config asks for one.
	NameServer, Proxy string
	// Brokers are addresses and Stores are data directories, the master's first.
	Brokers, Stores []string
	servers         *procs.Group
}

// Start returns once every server listens. The brokers register with the NameServer a little later.
func (in Installation) Start(ctx context.Context, config Config) (*Cluster, error) {
	servers, err := procs.NewGroup()
	if err != nil {
		return nil, err
	}
	c := &Cluster{servers: servers}
	if err := c.start(ctx, in, config); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) start(ctx context.Context, in Installation, config Config) error {
	launch := func(home string, settings []string, args ...string) error {
		spec, err := in.Spec(home, args...)
		if err != nil {
			return err
		}
		if err := os.WriteFile(home+".properties", []byte(strings.Join(settings, "\n")+"\nbindAddress=127.0.0.1\n"), 0o644); err != nil {
			return err
		}
		return c.servers.Start(spec)
	}
	if err := c.servers.Assign(&c.NameServer); err != nil {
		return err
	}
	home := filepath.Join(config.Dir, "namesrv")
	err := launch(home, []string{"listenPort=" + port(c.NameServer)},
		"-Xmx256m", "-XX:TieredStopAtLevel=1", "org.apache.rocketmq.namesrv.NamesrvStartup", "-c", home+".properties")
	if err != nil {
		return err
	}
	// A broker that finds no NameServer at its start tries again only after ten seconds.
	if err := c.servers.AwaitListening(ctx, c.NameServer); err != nil {
		return err
	}

	replicas := max(config.Replicas, 1)
	for i := range replicas {
		// A broker also listens two below its port.
		var second, replication, address string
		if err := c.servers.Assign(&second, &replication, &address); err != nil {
			return err
		}
		home := filepath.Join(config.Dir, fmt.Sprintf("broker%d", i))
		c.Brokers, c.Stores = append(c.Brokers, address), append(c.Stores, filepath.Join(home, "store"))
		settings := []string{
			"brokerClusterName=" + ClusterName, "brokerName=" + BrokerName, fmt.Sprint("brokerId=", i), "namesrvAddr=" + c.NameServer,
			"brokerIP1=127.0.0.1", "brokerIP2=127.0.0.1", "listenPort=" + port(address), "haListenPort=" + port(replication),
			fmt.Sprint("totalReplicas=", replicas), fmt.Sprint("inSyncReplicas=", replicas/2+1),
		}
		switch {
		case i > 0:
			// A slave learns of its master when it registers. haMasterAddress is read too early to have an effect.
			if err := c.servers.AwaitListening(ctx, c.NameServer, c.Brokers[0]); err != nil {
				return err
			}
			settings = append(settings, "brokerRole=SLAVE")
		case replicas > 1:
			settings = append(settings, "brokerRole=SYNC_MASTER")
		}
		program := []string{"LoopbackBroker", "-c", home + ".properties"}
		if i == 0 && config.Proxy {
			if program, err = c.proxyArgs(home); err != nil {
				return err
			}
		}
		if err := launch(home, append(settings, config.Settings...), slices.Concat(config.JVM, program)...); err != nil {
			return err
		}
	}
	if config.Proxy {
		if err := c.servers.AwaitListening(ctx, c.NameServer, c.Proxy); err != nil {
			return err
		}
	}
	return c.servers.AwaitListening(ctx, append([]string{c.NameServer}, c.Brokers...)...)
}

func port(address string) string {
	_, port, _ := net.SplitHostPort(address) // procs made it
	return port
}

// Pids are the servers'.
func (c *Cluster) Pids() []int { return c.servers.Pids() }

// Pause stops the servers until Resume.
func (c *Cluster) Pause()  { c.servers.Pause() }
func (c *Cluster) Resume() { c.servers.Resume() }

// Close kills the servers, and leaves the directory.
func (c *Cluster) Close() { c.servers.Close() }
