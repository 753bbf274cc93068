package testbed

import (
	"context"
	"fmt"
)

// NameServer is one NameServer, across its restarts.
type NameServer struct {
	server
	Address string
	// RocketMQAddress is empty without Config.RocketMQ.
	RocketMQAddress string

	ports []Port
}

func (c *Cluster) newNameServer(number int) (ns *NameServer, err error) {
	ns = &NameServer{server: c.newServer(fmt.Sprint("nameserver", number))}
	addresses := []*string{&ns.Address}
	if c.config.RocketMQ {
		addresses = append(addresses, &ns.RocketMQAddress)
	}
	ns.ports, err = c.reserve(ns.Host(), NameServerRole, addresses)
	return ns, err
}

// Start returns once the NameServer listens.
func (ns *NameServer) Start(ctx context.Context) error {
	args := append(ns.cluster.config.securityFlags(), "--listen="+ns.Address)
	if ns.RocketMQAddress != "" {
		args = append(args, "--rocketmq-listen="+ns.RocketMQAddress)
	}
	return ns.start(ctx, Server{Role: NameServerRole, Args: args, Ports: ns.ports, Program: ns.Programs.NameServer})
}
