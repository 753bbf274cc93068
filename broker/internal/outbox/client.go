package outbox

import (
	"context"

	"github.com/perigeemq/perigee/proto/rpc"
)

type clientKey struct{}

// WithClient returns a life for NewDirectory that says how to call other servers.
func WithClient(life context.Context, config rpc.ClientConfig) context.Context {
	return context.WithValue(life, clientKey{}, config)
}

func clientOf(life context.Context) rpc.ClientConfig {
	config, _ := life.Value(clientKey{}).(rpc.ClientConfig)
	return config
}
