package api

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/internal/callers"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

type TimersQuery struct {
	TopicRef
	Key   string `query:"key" doc:"A message's key, exactly. Look-up keys do not count."`
	After string `query:"after" doc:"The next field of the page before."`
	Limit int    `query:"limit" doc:"50 by default, 500 at most. A page of large messages holds fewer."`
}

type Timers struct {
	Timers []Timer `json:"timers" doc:"Broker group by broker group, and in each in the order in which they were set."`
	Next   string  `json:"next,omitempty" doc:"Set if a page follows."`
}

type Timer struct {
	ID      string    `json:"id"`
	Set     time.Time `json:"set"`
	Due     time.Time `json:"due"`
	Owner   string    `json:"owner,omitempty" doc:"The user who set it."`
	Message Content   `json:"message"`
}

func (s *Service) Timers(ctx context.Context, in TimersQuery) (out Timers, err error) {
	query := perigee.TimerQuery{Topic: in.Topic, Key: in.Key, After: in.After}
	if query.Limit, err = checkLimit(in.Limit); err != nil {
		return out, err
	}
	client, err := s.admin(ctx)
	if err != nil {
		return out, err
	}
	page, err := client.Timers(ctx, query)
	return Timers{Next: page.Next, Timers: convert(page.Timers, func(t perigee.Timer) Timer {
		return Timer{ID: t.ID.String(), Set: t.Set.UTC(), Due: t.Due.UTC(), Owner: t.Owner, Message: Content{t.Message}}
	})}, err
}

type CancelTimersRequest struct {
	TopicRef
	ID  string `json:"id,omitempty" doc:"One timer."`
	Key string `json:"key,omitempty" doc:"Instead of id: every pending timer with this key."`
}

type Cancelled struct {
	Cancelled int `json:"cancelled" doc:"How many timers this request stopped."`
}

// cancelledOf puts the count in the error, since a failure has no other place for it.
func cancelledOf(count int, err error) (Cancelled, error) {
	if err != nil && count > 0 {
		err = fmt.Errorf("cancelled %d, but not all: %w", count, err)
	}
	return Cancelled{count}, err
}

// CancelTimers is an operator's change if an admin asks. Any other user cancels as a producer does.
func (s *Service) CancelTimers(ctx context.Context, in CancelTimersRequest) (Cancelled, error) {
	if (in.ID == "") == (in.Key == "") {
		return Cancelled{}, invalid("give either an id or a key")
	}
	cancel := func(c *admin.Client) (int, error) { return c.CancelTimers(ctx, in.Topic, in.Key) }
	own := func(ctx context.Context, p *perigee.Producer) (int, error) {
		return p.CancelTimers(ctx, in.Topic, in.Key)
	}
	if in.ID != "" {
		id, err := perigee.ParseTimerID(strings.TrimSpace(in.ID))
		if err != nil {
			return Cancelled{}, err
		}
		cancel = func(c *admin.Client) (int, error) { return c.CancelTimer(ctx, in.Topic, id) }
		own = func(ctx context.Context, p *perigee.Producer) (int, error) { return p.CancelTimerOf(ctx, in.Topic, id) }
	}
	if !auth.UserOf(ctx).May(auth.Admin) {
		var count int
		err := s.asCaller(ctx, func(ctx context.Context, c callers.Client) (err error) {
			count, err = own(ctx, c.Producer)
			return err
		})
		return cancelledOf(count, err)
	}
	client, err := s.admin(ctx)
	if err != nil {
		return Cancelled{}, err
	}
	return cancelledOf(cancel(client))
}
