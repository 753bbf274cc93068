package systems

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/perigeemq/perigee/tools/lab/internal/cached"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

const (
	rabbitVersion = "4.2.5"
	// rabbitSparePorts are for the listeners that come and go: one for each replica of a stream until its leader has
	// connected, and those of the Erlang nodes that a starting server runs for a moment.
	rabbitSparePorts = 100
)

// rabbitKernel configures every Erlang node. A replica's listener takes no address, so all are bound to the
// loopback device. The syslog library opens its socket although it is not used.
const rabbitKernel = `[{kernel, [
  {inet_default_listen_options, [{bind_to_device, <<"lo">>}]},
  {inet_dist_use_interface, {127,0,0,1}}, {inet_dist_listen_min, %s}, {inet_dist_listen_max, %s}
]}, {syslog, [{protocol, {rfc3164, udp, [{ip, {127,0,0,1}}]}}]}].
`

const rabbitSettings = `listeners.tcp = none
log.console = true
log.console.level = warning
log.file = false
stream.heartbeat = 0
stream.advertised_host = 127.0.0.1
cluster_formation.peer_discovery_backend = classic_config
`

func rabbitOnPath() (string, error) { return exec.LookPath("rabbitmq-server") }

// installRabbit returns the server's start script: the one on PATH, or else conda-forge's, which it puts in cache.
func installRabbit(ctx context.Context, cache string) (string, error) {
	if script, err := rabbitOnPath(); err == nil {
		return script, nil
	}
	dir := filepath.Join(cache, "rabbitmq-"+rabbitVersion)
	script := filepath.Join(dir, "bin", "rabbitmq-server")
	if _, err := os.Stat(script); err == nil {
		return script, nil
	}
	err := cached.Run(ctx, cache, "micromamba", "create", "--yes", "--quiet", "--prefix", dir, "--channel", "conda-forge", "rabbitmq-server="+rabbitVersion)
	if err != nil {
		return "", fmt.Errorf("%w; put micromamba on PATH, or rabbitmq-server and Erlang", err)
	}
	return script, nil
}

// startRabbitNodes starts a port mapper and a cluster in servers, and returns the address of a node's stream listener.
func startRabbitNodes(ctx context.Context, servers *procs.Group, script string, setup Setup) (string, error) {
	var mapper string
	streams, distribution, spare := make([]string, setup.Replicas), make([]string, setup.Replicas), make([]string, rabbitSparePorts)
	err := servers.Assign(&mapper)
	for _, addresses := range [][]string{streams, distribution, spare} {
		for i := range addresses {
			err = errors.Join(err, servers.Assign(&addresses[i]))
		}
	}
	low, high := portOf(spare[0]), portOf(spare[len(spare)-1])
	file := func(name string) string { return filepath.Join(setup.Dir, name) }
	node := func(i int) string { return fmt.Sprintf("n%d@localhost", i) }
	settings := rabbitSettings + fmt.Sprintf("stream.replication.port_range.min = %s\nstream.replication.port_range.max = %s\n", low, high)
	for i := range setup.Replicas {
		settings += fmt.Sprintf("cluster_formation.classic_config.nodes.%d = %s\n", i+1, node(i))
	}
	env := []string{
		"PATH=" + filepath.Dir(script) + string(os.PathListSeparator) + os.Getenv("PATH"), "HOME=" + setup.Dir,
		"ERL_EPMD_ADDRESS=127.0.0.1", "ERL_EPMD_PORT=" + portOf(mapper), "ERL_CRASH_DUMP_SECONDS=0",
		fmt.Sprintf("ERL_AFLAGS=-start_epmd false -config %q", file("kernel")),
		// Neither file exists. They keep those of an installed server out.
		"RABBITMQ_CONF_ENV_FILE=" + file("env.conf"), "RABBITMQ_ADVANCED_CONFIG_FILE=" + file("advanced.config"),
		"RABBITMQ_ENABLED_PLUGINS_FILE=" + file("plugins"), "RABBITMQ_MNESIA_BASE=" + file("data"), "RABBITMQ_LOG_BASE=" + setup.Dir,
		// With this the script becomes the server, instead of leaving it to a child.
		"RABBITMQ_ALLOW_INPUT=1",
	}
	err = errors.Join(err,
		os.WriteFile(file("kernel.config"), fmt.Appendf(nil, rabbitKernel, low, high), 0o644),
		os.WriteFile(file("plugins"), []byte("[rabbitmq_stream].\n"), 0o644),
		os.WriteFile(file(".erlang.cookie"), []byte(rand.Text()), 0o400))
	if err != nil {
		return "", err
	}
	if err := servers.Start(procs.Spec{Path: "env", Args: []string{"epmd"}, Env: env, Log: file("epmd.log")}); err != nil {
		return "", err
	}
	if err := servers.AwaitListening(ctx, mapper); err != nil {
		return "", err
	}
	for i, address := range streams {
		base := file(fmt.Sprintf("n%d", i))
		if err := os.WriteFile(base+".conf", []byte(settings+"stream.listeners.tcp.1 = "+address+"\n"), 0o644); err != nil {
			return "", err
		}
		own := []string{"RABBITMQ_NODENAME=" + node(i), "RABBITMQ_DIST_PORT=" + portOf(distribution[i]), "RABBITMQ_CONFIG_FILE=" + base + ".conf"}
		if err := servers.Start(procs.Spec{Path: script, Args: []string{"-noinput"}, Env: append(own, env...), Log: base + ".log"}); err != nil {
			return "", err
		}
	}
	return streams[0], servers.AwaitListening(ctx, append([]string{mapper}, streams...)...)
}
