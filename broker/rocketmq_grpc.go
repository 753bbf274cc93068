package broker

import (
	"context"

	"github.com/perigeemq/perigee/broker/internal/cluster/locate"
	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/gateway"
	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/grpc"
	"github.com/perigeemq/perigee/internal/callers"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

// grpcEdge is the listener for RocketMQ 5's clients. Its zero value is one that is off.
type grpcEdge struct {
	pool    *rpc.Pool
	gateway *gateway.Gateway
	server  *grpc.Server
}

// close runs while the broker still serves, since the gateway's members leave their groups by calling it.
func (e *grpcEdge) close() (err error) {
	if e.server != nil {
		err = e.server.Close()
	}
	if e.gateway != nil {
		e.gateway.Close()
		e.pool.Close()
	}
	return err
}

// startCallers returns the clients with which a front end calls the cluster as its users.
func (b *Broker) startCallers() *callers.Pool {
	c := &b.config
	client := perigee.Config{IgnoreEnv: true, OtherNameServers: c.OtherNameServers, Dial: c.Network.Dial}
	if b.security.Client().TLS != nil {
		client.CAFile = c.TLSCA
	}
	connect := func(ctx context.Context, config perigee.Config) (callers.Client, error) {
		config.NameServers = *b.nameServers.Load()
		return callers.ConnectWithAdmin(ctx, config)
	}
	return callers.Start(client, b.security.Users(), connect)
}

func (b *Broker) serveGRPC() error {
	c, e := &b.config, &b.grpc
	if c.RocketMQGRPCListen == "" {
		return nil
	}
	listener, err := c.Network.Listener(c.RocketMQGRPCListen)
	if err != nil {
		return err
	}
	e.pool = rpc.NewPool(b.security.Client())
	routes := locate.NewRoutes(e.pool)
	e.gateway = gateway.New(gateway.Config{
		Callers: b.startCallers(), MaxBody: c.MaxBody, Logger: c.Logger,
		AutoCreate: func(ctx context.Context) (on bool) {
			_ = routes.Ask(ctx, locate.Cluster{NameServers: *b.nameServers.Load()}, nil, func(known *wire.RouteResponse) error {
				on = known.Cluster.AutoCreate
				return nil
			})
			return on
		},
	})
	e.server, err = grpc.Serve(listener, grpc.Config{
		Methods: e.gateway.Methods(), TLS: b.security.ServerTLS(), Users: b.security.Users(), Limits: c.rocketMQLimits(), MaxMessage: c.MaxBody + batch.Slack,
		Observe: b.metrics.observeCall, Logger: c.Logger,
	})
	return err
}

// rocketMQRefusals adds up those of both protocols.
func (b *Broker) rocketMQRefusals() (connections, calls uint64) {
	connections, calls = b.rocketMQ.server.Refusals()
	moreConnections, moreCalls := b.grpc.server.Refusals()
	return connections + moreConnections, calls + moreCalls
}
