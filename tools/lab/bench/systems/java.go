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
	"strconv"
	"strings"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/traffic"
	"github.com/perigeemq/perigee/tools/lab/internal/jvm"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

//go:embed javaloops
var loopSources embed.FS

// driverJVM is the options of every Java client.
var driverJVM = []string{"-Xms2g", "-Xmx2g", "-XX:+UseParallelGC"}

// compileDriver adds the shared loops, and the programs in a directory of sources, to a client library's class path.
func compileDriver(ctx context.Context, cache, classPath string, sources fs.FS, dir string) (string, error) {
	loops, err1 := fs.Sub(loopSources, "javaloops")
	own, err2 := fs.Sub(sources, dir)
	if err := errors.Join(err1, err2); err != nil {
		return "", err
	}
	classPath, err := jvm.Compile(ctx, cache, classPath, loops)
	if err != nil {
		return "", err
	}
	return jvm.Compile(ctx, cache, classPath, own)
}

// javaDriver is a Java client in a process of its own, which runs javaloops/Requests.java.
type javaDriver struct {
	process *procs.Group
	address string
}

// driverSpec describes a driver that listens on a port, and cuts its bodies from the file noise.
type driverSpec func(port, noise string) (procs.Spec, error)

// launchDriver returns once the driver answers "ready". It leaves no process if it fails.
func launchDriver(ctx context.Context, dir string, describe driverSpec) (*javaDriver, error) {
	process, err := procs.NewGroup()
	if err != nil {
		return nil, err
	}
	d := &javaDriver{process: process}
	if err := d.start(ctx, dir, describe); err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func (d *javaDriver) start(ctx context.Context, dir string, describe driverSpec) error {
	noise := filepath.Join(dir, "noise")
	if err := errors.Join(os.WriteFile(noise, traffic.Noise(), 0o644), d.process.Assign(&d.address)); err != nil {
		return err
	}
	spec, err := describe(portOf(d.address), noise)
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

func portOf(address string) string {
	_, port, _ := strings.Cut(address, ":")
	return port
}

// ask sends a request to the driver, and returns the numbers of its reply.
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
	reply, err := d.ask(ctx, fmt.Sprintf("%s %s %d %t %d %d %d %t %d %d",
		verb, j.Topic.Name, j.Topic.Queues, j.Topic.Style == traffic.Prompt, j.First, j.Messages, j.Size, j.Keyed, j.Cap, argument))
	if err != nil {
		return traffic.Outcome{}, err
	}
	outcome := traffic.Outcome{Messages: reply[0], Elapsed: time.Duration(reply[1]), Tally: traffic.Tally(reply[2]), Disordered: int(reply[3])}
	if paced := reply[4:]; len(paced) > 0 {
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

func (d *javaDriver) pid() int { return d.process.Pids()[0] }

func (d *javaDriver) Pause()  { d.process.Pause() }
func (d *javaDriver) Resume() { d.process.Resume() }

func (d *javaDriver) close() { d.process.Close() }
