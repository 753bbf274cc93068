package systems

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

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
	return in.With(ctx, cache, driverSources)
}

// javaDriver is RocketMQ's Java client in a process of its own. It does not know whose servers it talks to.
type javaDriver struct {
	process *procs.Group
	address string
}

type driverConfig struct {
	dir, nameServer, brokerName string
	// brokers must all have registered, and the others must follow the first, before the driver is ready.
	brokers []string
	gather  bool
}

// startDriver leaves no process if it fails.
func startDriver(ctx context.Context, in rocketmq.Installation, config driverConfig) (*javaDriver, error) {
	process, err := procs.NewGroup()
	if err != nil {
		return nil, err
	}
	d := &javaDriver{process: process}
	if err := d.start(ctx, in, config); err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func (d *javaDriver) start(ctx context.Context, in rocketmq.Installation, config driverConfig) error {
	noise := filepath.Join(config.dir, "noise")
	if err := errors.Join(os.WriteFile(noise, traffic.Noise(), 0o644), d.process.Assign(&d.address)); err != nil {
		return err
	}
	_, port, _ := strings.Cut(d.address, ":")
	spec, err := in.Spec(filepath.Join(config.dir, "driver"), append([]string{
		"-Xms2g", "-Xmx2g", "-XX:+UseParallelGC", rocketBinary, fmt.Sprint("-Dbench.gather=", config.gather),
		"Driver", port, config.nameServer, config.brokerName, noise,
	}, config.brokers...)...)
	if err != nil {
		return err
	}
	if err := d.process.Start(spec); err != nil {
		return err
	}
	if err := d.process.AwaitListening(ctx, d.address); err != nil {
		return err
	}
	return await(ctx, "the brokers", func(ctx context.Context) error { return d.tell(ctx, "ready") })
}

// ask sends a request to java/Driver.java, and returns the numbers of its reply.
func (d *javaDriver) ask(ctx context.Context, request string) ([]int64, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", d.address)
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

func (d *javaDriver) tell(ctx context.Context, request string) error {
	_, err := d.ask(ctx, request)
	return err
}

func (d *javaDriver) do(ctx context.Context, verb string, j traffic.Job, argument int64) (traffic.Outcome, error) {
	reply, err := d.ask(ctx, fmt.Sprintf("%s %s %d %d %d %d %t %d %d", verb, j.Topic.Name, j.Topic.Queues, j.First, j.Messages, j.Size, j.Keyed, j.Cap, argument))
	if err != nil {
		return traffic.Outcome{}, err
	}
	outcome := traffic.Outcome{Messages: reply[0], Elapsed: time.Duration(reply[1]), Tally: traffic.Tally(reply[2])}
	if paced := reply[3:]; len(paced) > 0 {
		outcome.Late = time.Duration(paced[0])
		for _, latency := range paced[1:] {
			outcome.Latencies = append(outcome.Latencies, time.Duration(latency))
		}
	}
	return outcome, nil
}

func (d *javaDriver) Send(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	return d.do(ctx, "send", job, 0)
}

func (d *javaDriver) Call(ctx context.Context, job traffic.Job, callers int) (traffic.Outcome, error) {
	return d.do(ctx, "call", job, int64(callers))
}

func (d *javaDriver) Consume(ctx context.Context, job traffic.Job) (traffic.Outcome, error) {
	return d.do(ctx, "consume", job, 0)
}

func (d *javaDriver) Relay(ctx context.Context, job traffic.Job, interval time.Duration) (traffic.Outcome, error) {
	return d.do(ctx, "relay", job, int64(interval))
}

func (d *javaDriver) Stored(ctx context.Context, topic traffic.Topic) (int64, error) {
	reply, err := d.ask(ctx, fmt.Sprintf("stored %s %d", topic.Name, topic.Queues))
	if err != nil {
		return 0, err
	}
	return reply[0], nil
}

// awaitRoute waits until the client has found a new topic.
func (d *javaDriver) awaitRoute(ctx context.Context, topic traffic.Topic) error {
	return await(ctx, "the topic's route", func(ctx context.Context) error {
		_, err := d.Stored(ctx, topic)
		return err
	})
}

func (d *javaDriver) pid() int { return d.process.Pids()[0] }

func (d *javaDriver) Pause()  { d.process.Pause() }
func (d *javaDriver) Resume() { d.process.Resume() }

func (d *javaDriver) close() { d.process.Close() }
