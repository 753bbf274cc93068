package testbed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/tools/lab/internal/links"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

const stopTimeout = 30 * time.Second

// server is what brokers and NameServers share: a process that can be ended and started again.
type server struct {
	Name string
	// Programs, if set, is what Start runs on a bed of processes. Released is as in Server. Change either to upgrade
	// the server, or to put it back.
	Programs procs.Servers
	Released bool

	cluster *Cluster
	latest  atomic.Pointer[run] // nil before the first start
	// excuses holds what the server may give as its reason for exiting with an error, given the faults that are on.
	excuses   []string
	excusesMu sync.Mutex
}

type run struct {
	Process
	asked atomic.Bool   // to end
	over  chan struct{} // closed once the end has been dealt with
}

func (c *Cluster) newServer(name string) server {
	return server{Name: c.config.Prefix + name, Programs: c.config.Servers, Released: c.config.Released, cluster: c}
}

// reserve returns a port for each of addresses, and sets that to the advertised one.
func (c *Cluster) reserve(host links.Host, role Role, addresses []*string) (ports []Port, err error) {
	for _, address := range addresses {
		port, err := c.Bed.Port(host, role)
		if err != nil {
			return nil, err
		}
		*address, ports = port.Advertise, append(ports, port)
	}
	return ports, nil
}

func (s *server) String() string { return s.Name }

// Host is the server's name in the bed.
func (s *server) Host() links.Host { return links.Host(s.Name) }

// SetClock makes the server's wall clock jump to the true time plus ahead, also for its later runs.
func (s *server) SetClock(ahead time.Duration) error { return s.cluster.Bed.SetClock(s.Host(), ahead) }

// start returns once the server listens, or has exited for a reason that a fault excuses.
func (s *server) start(ctx context.Context, spec Server) error {
	s.Kill() // waits until the end of the last run has been dealt with
	spec.Host, spec.Released = s.Host(), s.Released
	p, err := s.cluster.Bed.StartServer(ctx, spec)
	if err != nil {
		return err
	}
	r := &run{Process: p, over: make(chan struct{})}
	s.latest.Store(r)
	go func() {
		defer close(r.over)
		if err := p.Wait(); !r.asked.Load() && !s.excused(err) {
			s.cluster.noteCrash(fmt.Errorf("%s ended unasked: %w", s.Name, cmp.Or(err, errors.New("exit status 0"))))
		}
	}()
	if p.Running() {
		return nil
	}
	<-r.over
	return s.cluster.Crashes()
}

// excused reports whether the end of a run was the right answer to a fault.
func (s *server) excused(end error) bool {
	failure, ok := errors.AsType[*Failure](end)
	if !ok {
		return false
	}
	s.excusesMu.Lock()
	defer s.excusesMu.Unlock()
	return slices.ContainsFunc(s.excuses, func(excuse string) bool { return strings.Contains(failure.Words, excuse) })
}

func (s *server) setExcuse(excuse string, valid bool) {
	s.excusesMu.Lock()
	defer s.excusesMu.Unlock()
	if s.excuses = slices.DeleteFunc(s.excuses, func(e string) bool { return e == excuse }); valid {
		s.excuses = append(s.excuses, excuse)
	}
}

// end ends the latest run, unless it is over.
func (s *server) end(how func(Process)) {
	r := s.latest.Load()
	if r == nil {
		return
	}
	if r.Running() {
		r.asked.Store(true)
		how(r.Process)
	}
	<-r.over
}

// Running reports whether the server's process exists, paused or not.
func (s *server) Running() bool {
	r := s.latest.Load()
	return r != nil && r.Running()
}

// AwaitExit waits until the latest run has ended, or ctx has.
func (s *server) AwaitExit(ctx context.Context) error {
	select {
	case <-s.latest.Load().over:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%s is still running: %w", s.Name, ctx.Err())
	}
}

// Kill is kill -9.
func (s *server) Kill() { s.end(Process.Kill) }

// Terminate sends SIGTERM and waits. Anything but a timely exit with status zero counts as a crash.
func (s *server) Terminate() {
	s.end(func(p Process) {
		ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
		defer cancel()
		if err := p.Terminate(ctx); err != nil && !s.excused(err) {
			s.cluster.noteCrash(fmt.Errorf("%s did not stop cleanly: %w", s.Name, err))
		}
	})
}

func (s *server) Pause()  { s.latest.Load().Pause() }
func (s *server) Resume() { s.latest.Load().Resume() }
