package nameserver_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/nameserver"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	stub "github.com/perigeemq/perigee/proto/wire/nameserver"
)

func startSecure(t *testing.T, files *authtest.Files, users string) authtest.Service {
	t.Helper()
	server, err := nameserver.Start(nameserver.Config{Listen: "127.0.0.1:0", TLSCert: files.Cert, TLSKey: files.Key, TLSCA: files.CA, AuthFile: users})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { server.Close() })
	return authtest.Service{Info: stub.NewServiceInfo(), Address: server.Addr()}
}

func TestEveryRPCNeedsItsRight(t *testing.T) {
	files := authtest.New(t, authtest.User{Name: "none"}, authtest.User{Name: "shop", Topics: authtest.Rights{Send: []string{"orders"}}})
	callers := map[string]rpc.ClientConfig{"broker": files.Certified(t, authtest.Server), "certified admin": files.Certified(t, authtest.Admin)}
	for _, name := range []string{authtest.Server, authtest.Admin, authtest.Monitor, "none", "shop"} {
		callers[name] = files.Client(name)
	}
	seeAll := []string{"broker", "certified admin", authtest.Server, authtest.Admin, authtest.Monitor}
	startSecure(t, files, files.Users).Walk(t, callers, []authtest.Case{
		{Method: "Heartbeat", Allowed: []string{"broker"}},
		{Method: "WatchRegistration", Allowed: []string{"broker"}},
		{Method: "Unregister", Allowed: []string{"broker"}},
		{Method: "Route", Allowed: slices.Concat(seeAll, []string{"none", "shop"})},
		{Method: "Route", Request: &wire.RouteRequest{Topics: []string{"orders"}}, Allowed: slices.Concat(seeAll, []string{"shop"})},
		{Method: "Route", Request: &wire.RouteRequest{Topics: []string{"orders", "wages"}}, Allowed: seeAll},
		{Method: "Route", Request: &wire.RouteRequest{Describe: true}, Allowed: seeAll},
	})
}

func TestTLSAloneKeepsClientsFromRegistering(t *testing.T) {
	files := authtest.New(t)
	service := startSecure(t, files, "")
	if err := service.Call(t.Context(), files.Client(""), "Unregister", watch.Broker); !errors.Is(err, errcode.Forbidden) {
		t.Errorf("a caller without a certificate got %v", err)
	}
	if err := service.Call(t.Context(), files.Certified(t, ""), "Unregister", watch.Broker); err != nil {
		t.Errorf("a server got %v", err)
	}
}

func TestExposureWithoutUsersIsRefused(t *testing.T) {
	const here, everywhere = "127.0.0.1:0", "0.0.0.0:0"
	for key, config := range map[string]nameserver.Config{
		"listen":          {Listen: everywhere},
		"rocketmq_listen": {Listen: here, RocketMQListen: everywhere},
		"metrics_listen":  {Listen: here, MetricsListen: everywhere},
	} {
		server, err := nameserver.Start(config)
		if err == nil {
			server.Close()
		}
		if err == nil || !strings.HasPrefix(err.Error(), key+" is") {
			t.Errorf("%s: got %v", key, err)
		}
	}
}
