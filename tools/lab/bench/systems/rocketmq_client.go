package systems

import (
	"context"
	"embed"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
	"github.com/perigeemq/perigee/tools/lab/internal/rocketmq"
)

//go:embed java
var driverSources embed.FS

// installDriver returns RocketMQ with java/Driver.java.
func installDriver(ctx context.Context, cache string) (rocketmq.Installation, error) {
	in, err := rocketmq.Install(ctx, cache)
	if err != nil {
		return in, err
	}
	in.ClassPath, err = compileDriver(ctx, cache, in.ClassPath, driverSources, "java")
	return in, err
}

type driverConfig struct {
	dir, nameServer, brokerName string
	// brokers must all have registered, and the others must follow the first, before the driver is ready.
	brokers []string
	gather  bool
}

// startDriver starts RocketMQ's Java client, which does not know whose servers it talks to. It leaves no process if it fails.
func startDriver(ctx context.Context, in rocketmq.Installation, config driverConfig) (*javaDriver, error) {
	return launchDriver(ctx, config.dir, func(port, noise string) (procs.Spec, error) {
		return in.Spec(filepath.Join(config.dir, "driver"), slices.Concat(driverJVM, []string{
			rocketBinary, fmt.Sprint("-Dbench.gather=", config.gather), "Driver", port, config.nameServer, config.brokerName, noise,
		}, config.brokers)...)
	})
}

// awaitRoute waits until the client has found a new topic.
func (d *javaDriver) awaitRoute(ctx context.Context, topic traffic.Topic) error {
	return await(ctx, "the topic's route", func(ctx context.Context) error {
		_, err := d.Stored(ctx, topic)
		return err
	})
}
