package main_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
)

// patience bounds every wait. It is long, because test machines are busy.
const patience = 2 * time.Minute

// bin holds the three programs, built from this tree.
var bin string

func TestMain(m *testing.M) {
	var err error
	if bin, err = os.MkdirTemp("", "perigee-bin-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(bin)
	const module = "github.com/perigeemq/perigee/"
	build := exec.Command("go", "build", "-buildvcs=false", "-o", bin+"/", ".", module+"broker/cmd/perigee-broker", module+"nameserver/cmd/perigee-nameserver")
	if output, err := build.CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v\n%s", err, output))
	}
	m.Run()
}

// command keeps the developer's own PERIGEE_ variables, and so their cluster, out of a test.
func command(t *testing.T, program string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, filepath.Join(bin, program), args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool { return strings.HasPrefix(pair, "PERIGEE_") })
	return cmd
}

// cli runs perigee against the NameServer at an address.
type cli struct {
	*testing.T
	nameServer string
}

type result struct {
	stdout, stderr string
	code           int
}

func (c cli) command(args ...string) *exec.Cmd {
	return command(c.T, "perigee", append([]string{"--nameserver", c.nameServer, "--timeout", "1m"}, args...)...)
}

func runCommand(t *testing.T, cmd *exec.Cmd, stdin string) result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); err != nil && cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// expect checks the exit code, and that standard error has each of the phrases.
func (r result) expect(t *testing.T, code int, phrases ...string) result {
	t.Helper()
	if r.code != code || slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(r.stderr, p) }) {
		t.Fatalf("exit code %d; want %d and %q\nstandard error: %s", r.code, code, phrases, r.stderr)
	}
	return r
}

func (c cli) try(stdin string, args ...string) result {
	c.Helper()
	return runCommand(c.T, c.command(args...), stdin)
}

// run returns the standard output of a command that must succeed.
func (c cli) run(stdin string, args ...string) string {
	c.Helper()
	return c.try(stdin, args...).expect(c.T, 0).stdout
}

// until repeats a command until its result is the one wanted.
func (c cli) until(wanted func(result) bool, args ...string) {
	c.Helper()
	var last result
	if !eventually(func() bool { last = c.try("", args...); return wanted(last) }) {
		c.Fatalf("perigee %v still gives %+v", args, last)
	}
}

func succeeds(r result) bool { return r.code == 0 }

func eventually(holds func() bool) bool {
	deadline, tick := time.After(patience), time.Tick(20*time.Millisecond)
	for !holds() {
		select {
		case <-tick:
		case <-deadline:
			return false
		}
	}
	return true
}

func decodeLines[T any](t *testing.T, text string) []T {
	t.Helper()
	var values []T
	for line := range strings.Lines(text) {
		var value T
		if err := json.Unmarshal([]byte(line), &value); err != nil {
			t.Fatalf("%.200q: %v", line, err)
		}
		values = append(values, value)
	}
	return values
}

// process is a program that runs in the background, until the test ends at the latest.
type process struct {
	t              *testing.T
	cmd            *exec.Cmd
	stdout, stderr output
	exited         chan struct{}
}

type output struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(p)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

func start(t *testing.T, cmd *exec.Cmd) *process {
	t.Helper()
	p := &process{t: t, cmd: cmd, exited: make(chan struct{})}
	if cmd.Stderr = &p.stderr; cmd.Stdout == nil {
		cmd.Stdout = &p.stdout
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		defer close(p.exited)
		_ = cmd.Wait() // ProcessState has the result
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill() // it may have exited
		if <-p.exited; t.Failed() {
			t.Logf("%v wrote:\n%s", cmd.Args, &p.stderr)
		}
	})
	return p
}

// await waits until a stream of the process matches a pattern, and returns the last group or else the match.
func (p *process) await(stream *output, pattern string) string {
	p.t.Helper()
	var match []string
	eventually(func() (over bool) {
		select {
		case <-p.exited:
			over = true
		default:
		}
		match = regexp.MustCompile(pattern).FindStringSubmatch(stream.String())
		return match != nil || over
	})
	if match == nil {
		p.t.Fatalf("%v never wrote %s", p.cmd.Args, pattern)
	}
	return match[len(match)-1]
}

func (p *process) wait() result {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(patience):
		p.t.Fatalf("%v does not exit", p.cmd.Args)
	}
	return result{p.stdout.String(), p.stderr.String(), p.cmd.ProcessState.ExitCode()}
}

func (p *process) signal(signal syscall.Signal) *process {
	p.t.Helper()
	must(p.t, p.cmd.Process.Signal(signal))
	return p
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// deadEnd returns an address that refuses connections. Its port stays bound, so no other test gets it.
func deadEnd(t *testing.T) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	near, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	far, err := listener.Accept()
	must(t, err)
	t.Cleanup(func() { must(t, errors.Join(near.Close(), far.Close())) })
	return listener.Addr().String()
}

// pipe returns a pipe whose ends are closed with the test.
func pipe(t *testing.T) (r io.ReadCloser, w *os.File) {
	t.Helper()
	r, w, err := os.Pipe()
	must(t, err)
	t.Cleanup(func() { r.Close(); w.Close() })
	return r, w
}
