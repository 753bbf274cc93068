package parking

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

const (
	// checksAtOnce bounds the checks of one broker group that are answered together.
	checksAtOnce = 16
	checkWait    = 10 * time.Second
	// checkPause is how often new broker groups are looked for, and a failed poll is tried again.
	checkPause = time.Second
	// exploreInterval is how often a migration is looked for that no send has come across.
	exploreInterval = 5 * time.Second
)

// Check is a broker's question about an open transaction.
type Check struct {
	ID       ID
	Messages []Timed
	Began    time.Time
	Count    int
}

// ServeChecks polls every broker group, at both ends of any migration, for the checks of a producer group,
// until ctx ends or the cluster is closed. It calls answer for each, several at once.
func (s *Sender) ServeChecks(ctx context.Context, producerGroup string, answer func(context.Context, Check)) {
	var pollers sync.WaitGroup
	defer pollers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ticker := time.NewTicker(checkPause)
	defer ticker.Stop()
	polled := make(map[*cluster.Group]bool)
	pollers.Go(func() {
		for s.explore(ctx); sleep.For(ctx, exploreInterval) == nil; {
			s.explore(ctx)
		}
	})
	for {
		for _, c := range s.cluster.Relatives() {
			quick, cancel := context.WithTimeout(ctx, checkPause)
			info, _ := c.Info(quick) // the next round tries again
			cancel()
			if info == nil {
				continue
			}
			for _, registered := range info.Groups {
				if g := c.Group(registered.Name); !polled[g] {
					polled[g] = true
					pollers.Go(func() { s.pollChecks(ctx, c, g, producerGroup, answer) })
				}
			}
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return
		case <-s.cluster.Done():
			return
		}
	}
}

func (s *Sender) pollChecks(ctx context.Context, c *cluster.Cluster, g *cluster.Group, producerGroup string, answer func(context.Context, Check)) {
	for failing := false; ctx.Err() == nil; {
		checks, err := s.nextChecks(ctx, c, g, producerGroup)
		if err != nil && !failing && ctx.Err() == nil && !errors.Is(err, cluster.ErrClosed) {
			s.cluster.Logger.Warn("cannot poll for transaction checks", "broker_group", g.Name, "error", err)
		}
		var answers sync.WaitGroup
		for _, check := range checks {
			answers.Go(func() { answer(ctx, check) })
		}
		answers.Wait()
		if failing = err != nil; failing {
			_ = sleep.For(ctx, checkPause)
		}
	}
}

func (s *Sender) nextChecks(ctx context.Context, from *cluster.Cluster, g *cluster.Group, producerGroup string) (checks []Check, err error) {
	info, err := from.Info(ctx)
	if err != nil {
		return nil, err
	}
	response, err := cluster.CallWith(ctx, g, cluster.Policy{Hold: checkWait}, s.cluster.Schedule.PollChecks, &wire.PollChecksRequest{
		ClusterID: info.ID, ProducerGroup: producerGroup, Limit: checksAtOnce, WaitMs: int32(checkWait.Milliseconds()),
	})
	if err != nil {
		return nil, err
	}
	for _, c := range response.Checks {
		source := message.Source{Topic: c.Topic}
		decoded, err := source.Append(nil, &wire.StoredBatch{Data: c.Message}, 0)
		if err != nil {
			return checks, err
		}
		checks = append(checks, Check{ID: NewID(info.ID, g, c.ID), Messages: TimedOf(decoded, c.Dues), Began: time.UnixMilli(c.Time), Count: int(c.Check)})
	}
	return checks, nil
}
