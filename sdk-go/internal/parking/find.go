package parking

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// quickPatience is how long a broker group is waited for while a timer may as well be on another.
const quickPatience = time.Second

// Cancel withdraws a delayed message, on the broker group that gave out its id or wherever it was carried.
func (s *Sender) Cancel(ctx context.Context, id ID) error {
	if s.life.Err() != nil {
		return cluster.ErrClosed
	}
	quick := cluster.Policy{Timeout: s.config.RequestTimeout, Patience: quickPatience}
	var unsure error
	// The second round also finds a timer that was carried on while the first went by.
	for _, policy := range []cluster.Policy{quick, s.policy()} {
		place, err := s.locate(ctx, id)
		if err == nil {
			_, err = cluster.CallWith(ctx, place.Group, policy, s.cluster.Schedule.CancelTimer, &wire.CancelTimerRequest{ClusterID: place.ClusterID, ID: place.ID})
		}
		if answered(err) || errors.Is(err, errcode.InvalidArgument) || ctx.Err() != nil {
			return err
		}
		found := s.cancelCarried(ctx, id, policy)
		if answered(found) {
			return found
		}
		if unsure = err; errors.Is(err, errcode.MessageNotFound) && !errors.Is(found, errcode.MessageNotFound) {
			unsure = found
		}
	}
	return unsure
}

// answered reports whether the outcome of a cancellation came from the broker group that had the timer last.
func answered(err error) bool { return err == nil || errors.Is(err, errcode.AlreadyDecided) }

// cancelCarried asks every broker group. It fails with MessageNotFound only if all that are registered say so.
func (s *Sender) cancelCarried(ctx context.Context, id ID, policy cluster.Policy) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		calls   sync.WaitGroup
		mu      sync.Mutex
		settled bool
		outcome error = errcode.New(errcode.MessageNotFound, "no broker group has that timer")
	)
	note := func(err error) {
		mu.Lock()
		defer mu.Unlock()
		if !settled && !errors.Is(err, errcode.MessageNotFound) {
			if outcome, settled = err, answered(err); settled {
				cancel()
			}
		}
	}
	origin := id.in(nil)
	for _, c := range s.explore(ctx) {
		calls.Go(func() {
			survey, err := c.Survey(ctx, false)
			if err != nil {
				note(err)
				return
			}
			request := &wire.CancelTimerRequest{
				ClusterID: survey.Cluster.ID, ID: origin.ID, Issuer: &wire.Issuer{ClusterID: origin.ClusterID, Group: int32(id.parts.Group)},
			}
			for _, g := range survey.Cluster.Groups {
				calls.Go(func() {
					_, err := cluster.CallWith(ctx, c.Group(g.Name), policy, s.cluster.Schedule.CancelTimer, request)
					note(err)
				})
			}
		})
	}
	calls.Wait()
	return outcome
}

// explore returns the clusters that migrations link with the sender's, as far as their NameServers answer. It
// reads a catalog only if that has changed.
func (s *Sender) explore(ctx context.Context) []*cluster.Cluster {
	known := func(id int32) bool { return s.relative(id) != nil }
	for seen := make(map[*cluster.Cluster]bool); ; {
		all := s.cluster.Relatives()
		i := slices.IndexFunc(all, func(c *cluster.Cluster) bool { return !seen[c] })
		if i < 0 {
			return all
		}
		c := all[i]
		seen[c] = true
		quick, cancel := context.WithTimeout(ctx, 2*quickPatience)
		if survey, err := c.Survey(quick, false); err == nil {
			if version := survey.Cluster.CatalogVersion; s.exploredAt(c) != version && c.Explore(quick, known) == nil {
				s.mu.Lock()
				s.explored[c] = version
				s.mu.Unlock()
			}
		}
		cancel()
	}
}

func (s *Sender) exploredAt(c *cluster.Cluster) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.explored[c]
}

// relative returns the cluster with an id, if the sender has met it.
func (s *Sender) relative(id int32) *cluster.Cluster {
	for _, c := range s.cluster.Relatives() {
		if c.KnownID() == id {
			return c
		}
	}
	return nil
}

func (s *Sender) locate(ctx context.Context, id ID) (Place, error) {
	if s.life.Err() != nil {
		return Place{}, cluster.ErrClosed
	}
	// A group that was sent to is known even while the NameServers do not list it, as during its restart.
	s.mu.Lock()
	for key := range s.lines {
		if key.group.Hash == id.parts.Group && uint32(key.clusterID) == id.parts.Cluster {
			s.mu.Unlock()
			return id.in(key.group), nil
		}
	}
	s.mu.Unlock()
	clusterID := int32(id.parts.Cluster)
	if id != (ID{}) && s.relative(clusterID) == nil {
		s.explore(ctx)
	}
	return Locate(ctx, cmp.Or(s.relative(clusterID), s.cluster), id)
}
