package sharing

import (
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/wire"
)

// longestHold is how long a heartbeat is held, if a fifth of a lease is longer.
const longestHold = 5 * time.Second

// Heartbeat is what a member says each time that it is heard. The fields are those of a wire.RenewRequest.
type Heartbeat struct {
	Revision, TopicVersion int64
	TermMs                 int32
	NextRequest            int64
	Holding                []int64
}

// Renew renews all of a member's leases, for which nothing goes through the log. It returns once there is news for the
// member, or after a fifth of a lease.
func (s *Service) Renew(ctx context.Context, c consumers.Client, h Heartbeat) (*wire.RenewResponse, error) {
	heard, err := s.Groups.Hear(c)
	if err == nil {
		err = s.takeBackLost(ctx, c, h)
	}
	if err != nil {
		return nil, err
	}
	var held <-chan time.Time
	for over := false; ; {
		roleChanged := s.Log.Changed()
		n, err := s.Table.Sharing(c.Group).Renewal(c.Instance)
		if deposed := command.CheckTerm(s.Log, heard.Term); deposed != nil {
			return nil, deposed
		}
		if err != nil {
			return nil, err
		}
		// A lease is made shorter only once the member trusts no longer one.
		termMs := n.MemberLeaseMs(n.LeaseMs)
		if termMs > n.LeaseMs || termMs < n.LeaseMs && h.TermMs <= termMs {
			retime := &groupstate.Retime{Group: c.Group, Instance: c.Instance, LeaseMs: termMs}
			if err := command.Commit(ctx, s.Log, command.New(consumers.RetimeMember, retime)); err != nil {
				return nil, err
			}
			continue
		}
		// A lease counts from when its heartbeat came, so a shorter one might be over by now. The next heartbeat gets it.
		if held != nil && termMs < h.TermMs {
			termMs, over = min(h.TermMs, n.LeaseMs), true
		}
		term := time.Duration(termMs) * time.Millisecond
		if over || n.Revision != h.Revision || n.TopicVersion != h.TopicVersion || termMs != h.TermMs {
			return &wire.RenewResponse{
				LeaseMs: int32(s.Groups.Trusted(heard, term).Milliseconds()), Revision: n.Revision, TopicVersion: n.TopicVersion, TermMs: termMs,
				Topics: n.Topics, Revoked: n.Revoked, Settings: n.Settings, Ordered: n.Ordered, Paused: n.Paused,
			}, nil
		}
		if held == nil {
			held = time.After(min(term/5, longestHold))
		}
		select {
		case <-n.Changed:
		case <-roleChanged:
		case <-held:
			over = true
		case <-ctx.Done():
			return nil, errStopping
		}
	}
}

// takeBackLost ends the receives that a member has given up, and gives back what it was leased in replies that never
// reached it. A heartbeat waits for the log only if there is some of that.
func (s *Service) takeBackLost(ctx context.Context, c consumers.Client, h Heartbeat) error {
	group := s.Table.Sharing(c.Group)
	if h.NextRequest <= 1 || !group.Holding(c.Instance, 0).Member {
		return nil
	}
	lost := &chore{abandoned: &abandoned{holder: c.Instance, holding: slices.Sorted(slices.Values(h.Holding)), next: h.NextRequest}}
	if len(lost.abandoned.among(group.Requests(c.Instance))) > 0 {
		return s.do(ctx, c.Group, lost)
	}
	_ = s.begin(c.Group, lost) // a leader that takes no chore has no receive either
	return nil
}
