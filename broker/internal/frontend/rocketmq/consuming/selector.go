package consuming

import (
	"context"
	"strings"

	"github.com/perigeemq/perigee/broker/internal/core/filter"
	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// selector is a subscription's expression, compiled.
type selector struct {
	expression string
	stored     *wire.Filter
	// compiled is nil if every message matches, or if there is a fault.
	compiled *filter.Filter
	fault    error
}

func newSelector(kind, expression string) selector {
	s := selector{expression: expression, stored: &wire.Filter{}}
	switch expression = strings.TrimSpace(expression); {
	case kind == "SQL92":
		s.stored.SQL = expression
	case kind != "TAG" && kind != "":
		s.fault = errcode.New(errcode.BadFilter, "a filter is of type TAG or SQL92, not %.30q", kind)
		return s
	default:
		s.stored.Tags = filter.TagsOf(expression)
	}
	s.compiled, s.fault = filter.CompileForRocketMQ(s.stored)
	return s
}

// checkSubscription lets the Java client refuse to start with a bad SQL92 filter.
func (s *Service) checkSubscription(_ context.Context, r *remoting.Request) (remoting.Response, error) {
	body, err := remoting.DecodeBody[struct {
		Group        string                `json:"group"`
		Subscription remoting.Subscription `json:"subscriptionData"`
	}](r)
	if err == nil {
		err = mayRead(r.User, body.Group, body.Subscription.Topic)
	}
	if err == nil {
		err = newSelector(body.Subscription.Type, body.Subscription.Expression).fault
	}
	return remoting.Response{}, err
}

func retryTopic(group string) string { return remoting.RetryPrefix + group }

// mayRead returns why a user may not read a topic as a group.
func mayRead(user *auth.User, group, topic string) error {
	if err := user.Group(auth.Consume, group); err != nil || topic == retryTopic(group) {
		return err
	}
	return remoting.MayReadTopic(user, topic)
}
