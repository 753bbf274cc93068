package bench

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/perigeemq/perigee/tools/lab/bench/report"
	"github.com/perigeemq/perigee/tools/lab/bench/systems"
)

// profile starts CPU profiles of Perigee's client and brokers, if they are asked for. The brokers' side of it
// is in broker/cmd/perigee-broker/profile.go.
func (r *run) profile(ctx context.Context, row report.Row) (stop func(context.Context) error, err error) {
	perigee, ok := r.cluster.(*systems.PerigeeCluster)
	if !ok || !perigee.Profiled || r.number == 0 {
		return func(context.Context) error { return nil }, nil
	}
	base := filepath.Join(r.Profiles, fmt.Sprintf("%s-x%d-run%d", row, r.setup.Replicas, r.number))
	if err := perigee.StartProfile(ctx, base+"-client.prof"); err != nil {
		return nil, err
	}
	servers, _ := perigee.Pids()
	brokers := servers[:r.setup.Replicas]
	signal := func(s syscall.Signal) (err error) {
		for _, pid := range brokers {
			err = errors.Join(err, syscall.Kill(pid, s))
		}
		return err
	}
	started := signal(syscall.SIGUSR1)
	return func(ctx context.Context) error {
		err := errors.Join(started, signal(syscall.SIGUSR2), perigee.StopProfile(ctx))
		leader := perigee.LeaderPid(ctx)
		for i, pid := range brokers {
			name := fmt.Sprintf("follower%d", i+1)
			if pid == leader {
				name = "leader"
			}
			err = errors.Join(err, collect(ctx, filepath.Join(r.setup.Dir, fmt.Sprintf("%d.prof", pid)), base+"-"+name+".prof"))
		}
		return err
	}, nil
}

// collect moves a file that is about to appear, also across file systems.
func collect(ctx context.Context, from, to string) error {
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		content, err := os.ReadFile(from)
		if err == nil {
			return errors.Join(os.WriteFile(to, content, 0o644), os.Remove(from))
		}
		if !errors.Is(err, fs.ErrNotExist) || ctx.Err() != nil || time.Now().After(deadline) {
			return err
		}
	}
}
