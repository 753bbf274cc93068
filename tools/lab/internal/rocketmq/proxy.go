package rocketmq

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
)

// InstallWithProxy is Install, and the proxy that serves gRPC's clients.
func InstallWithProxy(ctx context.Context, cache string) (Installation, error) {
	in, err := fetch(ctx, cache, "broker", "namesrv", "proxy")
	if err != nil {
		return in, err
	}
	return in.With(ctx, cache, java)
}

type proxyConfig struct {
	Mode         string `json:"proxyMode"`
	Cluster      string `json:"rocketMQClusterName"`
	NameServer   string `json:"namesrvAddr"`
	BrokerConfig string `json:"brokerConfigPath"`
	Address      string `json:"localServeAddr"`
	GRPCPort     string `json:"grpcServerPort"`
	RemotingPort string `json:"remotingListenPort"`
	Epoll        bool   `json:"enableGrpcEpoll"`
	DumpStacks   bool   `json:"enablePrintJstack"`
}

// proxyArgs returns the main class and the arguments of a proxy that holds the broker of home. No setting moves its
// ports off the wildcard address, so it is refused unless loopback is all that there is.
func (c *Cluster) proxyArgs(home string) ([]string, error) {
	addresses, err := net.InterfaceAddrs()
	for _, address := range addresses {
		if network, ok := address.(*net.IPNet); !ok || !network.IP.IsLoopback() {
			return nil, fmt.Errorf("RocketMQ's proxy would listen on %s; run it in a network namespace that has only loopback", address)
		}
	}
	var remoting string
	if err = errors.Join(err, c.servers.Assign(&c.Proxy, &remoting)); err != nil {
		return nil, err
	}
	text, err := json.Marshal(proxyConfig{
		Mode: "local", Cluster: ClusterName, NameServer: c.NameServer, BrokerConfig: home + ".properties", Address: "127.0.0.1",
		GRPCPort: port(c.Proxy), RemotingPort: port(remoting), Epoll: true,
	})
	return []string{"org.apache.rocketmq.proxy.ProxyStartup", "-pc", home + ".json"}, errors.Join(err, os.WriteFile(home+".json", text, 0o644))
}
