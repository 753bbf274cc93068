package outbox

import (
	"context"

	"github.com/perigeemq/perigee/proto/rpc"
)

// WithClient returns life unchanged: NewDirectory takes the configuration itself.
func WithClient(life context.Context, _ rpc.ClientConfig) context.Context { return life }
