// Package slips_test starts, points and restores real servers wrongly, as an operator might, with flags and commands
// alone. With -release the same tests run the last release, which fails them.
package slips_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/tools/lab/internal/await"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

var onRelease = flag.Bool("release", false, "run the last release instead of the present code")

func TestMain(m *testing.M) { fixture.Main(m) }

// site is a NameServer, and the brokers and commands that are pointed at it.
type site struct {
	t          *testing.T
	programs   procs.Servers
	dir        string
	ports      *procs.Ports
	nameServer *server
}

// begin lets the test run beside the others, and returns a site whose NameServer runs.
func begin(t *testing.T) *site {
	t.Helper()
	build := fixture.Programs
	if *onRelease {
		build = fixture.Released
	}
	programs := build(t)
	t.Parallel()
	return (&site{t: t, programs: programs, ports: fixture.Ports(t)}).another()
}

// another returns a second site in the same test.
func (s *site) another() *site {
	next := *s
	next.dir = s.t.TempDir()
	next.nameServer = &server{site: &next, program: s.programs.NameServer}
	fixture.Must(s.t, s.ports.Assign(&next.nameServer.listen))
	next.nameServer.start()
	return &next
}

// server is a NameServer or a broker, across its runs.
type server struct {
	site               *site
	program            string
	dir, node          string
	listen, peerListen string
	flags              []string
	process            *procs.Process
	log                string
}

// broker returns one that has not been started.
func (s *site) broker(group, node string, flags ...string) *server {
	b := &server{site: s, program: s.programs.Broker, node: node}
	fixture.Must(s.t, s.ports.Assign(&b.listen, &b.peerListen))
	b.dir = filepath.Join(s.t.TempDir(), "data")
	b.flags = append([]string{"--group", group, "--node", node, "--election-timeout", "1s"}, flags...)
	return b
}

// trio starts the three founders of a group.
func (s *site) trio(group string) []*server {
	brokers := []*server{s.broker(group, "n1"), s.broker(group, "n2"), s.broker(group, "n3")}
	var peers []string
	for _, b := range brokers {
		peers = append(peers, b.node+"="+b.peerListen)
	}
	for _, b := range brokers {
		b.flags = append(b.flags, "--peers", strings.Join(peers, ","))
		b.start()
	}
	return brokers
}

// grow adds two replicas to a lone group.
func (s *site) grow(group string) (added []*server) {
	for _, node := range []string{"n2", "n3"} {
		added = append(added, s.broker(group, node, "--join").start())
		s.eventually("cluster", "add-replica", group, node)
	}
	return added
}

// start runs the server with further flags, which beat its own.
func (v *server) start(flags ...string) *server {
	t := v.site.t
	t.Helper()
	args := []string{"--listen", v.listen}
	if v.dir != "" {
		args = append(args, "--dir", v.dir, "--peer-listen", v.peerListen, "--nameserver", v.site.nameServer.listen)
	}
	log := filepath.Join(t.TempDir(), "log")
	process := fixture.Launch(t, procs.Spec{Path: v.program, Args: slices.Concat(args, v.flags, flags), Log: log})
	v.process, v.log = process, log
	if err := process.AwaitListening(t.Context(), v.listen); process.Running() {
		fixture.Must(t, err)
	}
	return v
}

func (v *server) stop() { fixture.Must(v.site.t, v.process.Terminate(v.site.t.Context())) }

func kill(servers ...*server) {
	for _, v := range servers {
		v.process.Kill()
	}
}

func start(servers ...*server) {
	for _, v := range servers {
		v.start()
	}
}

func (v *server) wipe() { fixture.Must(v.site.t, os.RemoveAll(v.dir)) }

// take replaces the directory of a stopped broker by a copy of another.
func (v *server) take(dir string) *server {
	v.wipe()
	fixture.Must(v.site.t, os.CopyFS(v.dir, os.DirFS(dir)))
	return v
}

// exits waits until the broker has ended by itself, with an error that has all the words.
func (v *server) exits(words ...string) {
	t := v.site.t
	t.Helper()
	select {
	case <-v.process.Done():
	case <-time.After(fixture.Patience):
		t.Fatalf("the broker at %s is still running", v.listen)
	}
	text, err := os.ReadFile(v.log)
	fixture.Must(t, err)
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	for _, word := range words {
		if end := v.process.Wait(); end == nil || !strings.Contains(lines[len(lines)-1], word) {
			t.Fatalf("the broker ended with %v and %q, which lacks %q", end, lines[len(lines)-1], word)
		}
	}
}

func (v *server) awaitLog(words string) {
	v.site.t.Helper()
	await.NoError(v.site.t, fixture.LogHas(v.log, words, 1))
}

// try runs a command. The error has all that it wrote.
func (s *site) try(input string, args ...string) (string, error) {
	output, err := fixture.Command(s.t.Context(), s.programs, []string{s.nameServer.listen}, input, args...)
	if err != nil {
		err = fmt.Errorf("%w%s", err, output)
	}
	return output, err
}

// poll waits for a check that runs a command.
func (s *site) poll(check func() error) {
	s.t.Helper()
	pace := time.Tick(fixture.CommandPoll)
	await.NoError(s.t, func() error {
		err := check()
		if err != nil {
			<-pace
		}
		return err
	})
}

func (s *site) eventually(args ...string) {
	s.t.Helper()
	s.poll(func() error { _, err := s.try("", args...); return err })
}

// healthy waits until the status is 0 and shows the groups.
func (s *site) healthy(groups ...string) {
	s.t.Helper()
	s.poll(func() error {
		output, err := s.try("", "cluster", "status", "--json")
		for _, group := range groups {
			if err == nil && !strings.Contains(strings.ReplaceAll(output, " ", ""), `"name":"`+group+`"`) {
				err = fmt.Errorf("the status lacks group %s: %s", group, output)
			}
		}
		return err
	})
}

// troubled waits until the status fails, and has the words.
func (s *site) troubled(words string) {
	s.t.Helper()
	s.poll(func() error {
		output, err := s.try("", "cluster", "status")
		if err != nil && strings.Contains(err.Error(), words) {
			return nil
		}
		return fmt.Errorf("the status is not a failure with %q: %s %w", words, output, err)
	})
}

// lines returns n bodies with a prefix.
func lines(prefix string, n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, "%s-%d\n", prefix, i)
	}
	return text.String()
}

// seed makes the topic "orders" with one queue on a group, once that runs, and sends bodies to it.
func (s *site) seed(group, bodies string) {
	s.t.Helper()
	s.healthy(group)
	_, err := s.try("", "topic", "create", "orders", "--queues", "1", "--broker-groups", group)
	fixture.Must(s.t, err)
	s.send(bodies)
}

func (s *site) send(bodies string) {
	s.t.Helper()
	_, err := s.try(bodies, "send", "orders")
	fixture.Must(s.t, err)
}

// holds waits until the topic has exactly these bodies.
func (s *site) holds(bodies string) {
	s.t.Helper()
	s.poll(func() error {
		output, err := s.try("", "consume", "orders", "--idle", "300ms")
		if err == nil && output != bodies {
			err = fmt.Errorf("the topic holds %d messages, from %.20q on; want %d", strings.Count(output, "\n"), output, strings.Count(bodies, "\n"))
		}
		return err
	})
}

// goesOn checks that the topic holds what it did, and that it keeps what is sent now.
func (s *site) goesOn(before string) {
	s.t.Helper()
	s.holds(before)
	s.send(lines("later", 500))
	s.holds(before + lines("later", 500))
}

func (s *site) restartNameServer() {
	kill(s.nameServer)
	s.nameServer.start()
}

var first = lines("first", 1000)
