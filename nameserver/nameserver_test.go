package nameserver_test

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/perigeemq/perigee/nameserver"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	stub "github.com/perigeemq/perigee/proto/wire/nameserver"
)

var watch = &wire.WatchRegistrationRequest{Broker: &wire.BrokerRef{Group: "a", Node: "n1", Instance: 1}, WaitMs: 30_000}

// startWithBroker starts a NameServer, and registers the broker of watch.
func startWithBroker(t *testing.T, config nameserver.Config) (*nameserver.Server, stub.Client) {
	t.Helper()
	config.Listen = "127.0.0.1:0"
	server, err := nameserver.Start(config)
	if err != nil {
		t.Fatal(err)
	}
	pool := rpc.NewPool(rpc.ClientConfig{})
	t.Cleanup(func() {
		if err := errors.Join(pool.Close(), server.Close()); err != nil {
			t.Error(err)
		}
	})
	client := stub.MustNewClient("nameserver", pool.Options()...)
	response, err := rpc.Call(t.Context(), server.Addr(), client.Heartbeat, &wire.HeartbeatRequest{
		Group: "a", Node: "n1", Instance: 1, Revision: 1,
		Info:    &wire.BrokerInfo{Cluster: "perigee", ClusterID: 7, Address: "127.0.0.1:1"},
		Catalog: &wire.CatalogDelta{ClusterID: 7, Version: 1, Home: "a"},
	})
	if err != nil || !response.Registered {
		t.Fatalf("registering gave %v, %v", response, err)
	}
	return server, client
}

func TestRoutesLastUntilTheBrokerUnregisters(t *testing.T) {
	server, client := startWithBroker(t, nameserver.Config{})
	route, err := rpc.Call(t.Context(), server.Addr(), client.Route, &wire.RouteRequest{})
	if err != nil || route.Cluster.Groups[0].Replicas[0].Address != "127.0.0.1:1" {
		t.Fatalf("got %v, %v", route, err)
	}
	brief := &wire.WatchRegistrationRequest{Broker: watch.Broker, WaitMs: 1}
	if response, err := rpc.Call(t.Context(), server.Addr(), client.WatchRegistration, brief); err != nil || !response.Registered {
		t.Fatalf("a watch that ran out gave %v, %v", response, err)
	}
	if response, err := rpc.Call(t.Context(), server.Addr(), client.WatchRegistration, &wire.WatchRegistrationRequest{}); err != nil || response.Registered {
		t.Errorf("a watch of no broker gave %v, %v", response, err)
	}
	if _, err := rpc.Call(t.Context(), server.Addr(), client.Unregister, watch.Broker); err != nil {
		t.Fatal(err)
	}
	if _, err := rpc.Call(t.Context(), server.Addr(), client.Route, &wire.RouteRequest{}); !errors.Is(err, errcode.NoBroker) {
		t.Errorf("got %v; want NoBroker", err)
	}
}

func TestExpiryEndsTheWatch(t *testing.T) {
	server, client := startWithBroker(t, nameserver.Config{ScanInterval: 5 * time.Millisecond, BrokerExpiry: 50 * time.Millisecond})
	if response, err := rpc.Call(t.Context(), server.Addr(), client.WatchRegistration, watch); err != nil || response.Registered {
		t.Errorf("got %v, %v; want word of the expiry", response, err)
	}
}

func TestBadConfigs(t *testing.T) {
	server, _ := startWithBroker(t, nameserver.Config{})
	if _, err := nameserver.Start(nameserver.Config{Listen: server.Addr()}); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a port in use gave %v", err)
	}
	if _, err := nameserver.Start(nameserver.Config{Listen: "127.0.0.1:0", ScanInterval: -1}); err == nil {
		t.Error("a negative interval was accepted")
	}
}
