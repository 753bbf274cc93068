package nameserver

import (
	"slices"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/wire"
)

// rules has the rule of every RPC.
var rules = auth.Rules{
	"Heartbeat":         auth.ServersOnly,
	"WatchRegistration": auth.ServersOnly,
	"Unregister":        auth.ServersOnly,
	"Route":             auth.On(mayAskRoutes),
}

// mayAskRoutes goes by the names alone, so a refusal does not say whether a topic exists. Every user may learn
// where the brokers are.
func mayAskRoutes(user *auth.User, req *wire.RouteRequest) error {
	if req.Describe {
		return user.Cluster(auth.Monitor)
	}
	for _, name := range req.Topics {
		if err := user.Topic(auth.Monitor, name); err != nil {
			return err
		}
	}
	return nil
}

// visibleTopics returns those that a user has a right on.
func visibleTopics(user *auth.User, topics []*wire.Topic) []*wire.Topic {
	if user.May(auth.Monitor) {
		return topics
	}
	return slices.DeleteFunc(slices.Clone(topics), func(t *wire.Topic) bool { return !user.MayTopic(auth.Monitor, t.Name) })
}
