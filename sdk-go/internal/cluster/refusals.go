package cluster

import (
	"context"
	"errors"
	"time"

	"github.com/cloudwego/kitex/client/callopt"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/broker"
)

// rotationPatience is how long a broker group may refuse a secret from a file before that is final. The
// servers' copy and the client's do not change at one moment, and Kubernetes takes over a minute for either.
const rotationPatience = 2 * time.Minute

func isRefusal(err error) bool {
	return errors.Is(err, errcode.Unauthenticated) || errors.Is(err, errcode.Forbidden)
}

// outwait returns an Unauthenticated error as one to retry, for as long as a rotation may explain it.
func (g *Group) outwait(err error) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.refusedSince.IsZero() {
		g.refusedSince = time.Now()
	}
	if g.cluster.credentials.secretFile == "" || time.Since(g.refusedSince) > rotationPatience {
		return err
	}
	return rotating{err}
}

// rotating has the code Busy for the retry loops, which go by errcode.Of. For errors.Is, and so for the
// application, it stays Unauthenticated.
type rotating struct{ error }

func (r rotating) Unwrap() error { return r.error }

func (r rotating) As(target any) bool {
	coded, ok := target.(**errcode.Error)
	if ok {
		*coded = errcode.Wrap(errcode.Busy, r.error)
	}
	return ok
}

// refreshTopics asks for the routes of topics. A NameServer refuses the whole request for one topic that the
// user has lost its rights on, which must not keep the others from being refreshed.
func (c *Cluster) refreshTopics(topics []string) error {
	_, err := c.ask(c.life, &wire.RouteRequest{Topics: topics}, nil)
	switch {
	case !errors.Is(err, errcode.Forbidden) || len(topics) == 0:
		return err
	case len(topics) == 1:
		return c.refreshTopics(nil) // its route stays, and the brokers say why it is of no use
	}
	half := len(topics) / 2
	if err := c.refreshTopics(topics[:half]); err != nil {
		return err
	}
	return c.refreshTopics(topics[half:])
}

// wholeStatus is a stub whose Status fails for a user without the monitor right. A broker tells such a user
// only who leads, which is enough for a probe, and would look like a broken broker to anyone else.
type wholeStatus struct{ broker.Client }

func (s wholeStatus) Status(ctx context.Context, req *wire.Empty, options ...callopt.Option) (*wire.BrokerStatus, error) {
	status, err := s.Client.Status(ctx, req, options...)
	if err == nil && status.Refusal != nil && status.Refusal.Code == wire.Code_Forbidden {
		return nil, status.Refusal
	}
	return status, err
}
