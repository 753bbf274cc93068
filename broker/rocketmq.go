package broker

import (
	"cmp"
	"errors"
	"sync/atomic"

	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq"
	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/names"
)

// rocketMQEdge is the listener for RocketMQ's clients. Its zero value is one that is off.
type rocketMQEdge struct {
	address atomic.Pointer[string]
	adapter *rocketmq.Adapter
	server  *remoting.Server
}

// advertised may be called at any time, from any goroutine.
func (e *rocketMQEdge) advertised() string {
	if address := e.address.Load(); address != nil {
		return *address
	}
	return ""
}

func (e *rocketMQEdge) close() (err error) {
	if e.server != nil {
		err = e.server.Close()
	}
	if e.adapter != nil {
		e.adapter.Close()
	}
	return err
}

func (b *Broker) serveRocketMQ(s *services) error {
	c, e := &b.config, &b.rocketMQ
	if c.RocketMQListen == "" {
		return nil
	}
	listener, err := c.Network.Listener(c.RocketMQListen)
	if err != nil {
		return err
	}
	address := cmp.Or(c.RocketMQAdvertise, listener.Addr().String())
	if err := names.CheckAddress("rocketmq_advertise", address); err != nil {
		return errors.Join(err, listener.Close())
	}
	storeAddress := rocketmq.StoreAddressOf(address, c.Network, c.Logger)
	storeAddress.Cluster = c.Cluster
	consumers, err := b.rocketMQConsumers(s, storeAddress)
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	e.adapter = rocketmq.New(rocketmq.Config{
		Log: s.log, Topics: b.parts.topics, Sender: s.sender, Reader: s.reader, Home: b.parts.home, Scheduler: s.scheduler, Replies: s.replies,
		Limiter: s.limiter, Audit: s.audit,
		Consumers: consumers, StoreAddress: storeAddress, Client: b.security.Client(), Limits: c.limits(), Logger: c.Logger,
	})
	e.server, err = remoting.Serve(listener, remoting.Config{
		Routes: e.adapter.Routes(), TLS: b.security.ServerTLS(), Users: b.security.Users(), Limits: c.rocketMQLimits(),
		Observe: b.metrics.observeCall, Audit: e.adapter.AuditRequest, Logger: c.Logger,
	})
	e.address.Store(&address)
	return err
}
