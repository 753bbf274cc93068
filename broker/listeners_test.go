package broker

import (
	"math"
	"testing"

	"github.com/perigeemq/perigee/proto/rpc"
)

func TestRocketMQsListenersShareOneListenersFiles(t *testing.T) {
	c := Config{MaxConnections: math.MaxInt, RocketMQListen: "127.0.0.1:0", RocketMQGRPCListen: "127.0.0.1:0"}
	if got := c.rocketMQLimits().Connections; got != rpc.MaxConnections()/2 {
		t.Errorf("each may hold %d connections, of %d for both", got, rpc.MaxConnections())
	}
	c.MaxConnections = 5
	if got := c.rocketMQLimits().Connections; got != 5 {
		t.Errorf("a limit of 5 became %d", got)
	}
}
