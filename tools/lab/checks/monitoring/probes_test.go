package monitoring

import (
	"errors"
	"log/slog"
	"net/http"
	"testing"

	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/nameserver"
	"github.com/perigeemq/perigee/tools/lab/internal/await"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

func (g target) awaitProbe(t *testing.T, path string, want int) {
	t.Helper()
	await.NoError(t, func() error { return g.probe(path, want) })
}

// The test does what Kubernetes does: it stops the next replica as soon as the last one is ready.
func TestReadinessPacesARollingRestart(t *testing.T) {
	t.Parallel()
	r := newRig(t, 3, nil)
	r.CreateTopic(t, "orders", 2)
	for _, replica := range r.brokers {
		replica.awaitProbe(t, "/readyz", http.StatusOK)
	}
	for i, node := range r.Nodes("a") {
		if node.Stop(); i == 1 {
			node.Wipe()
		}
		r.send(t, "orders", 400, 64<<10)
		missed, _ := r.leader().scrape(t).sum("perigee_log_bytes")
		node.Start()
		replica := r.brokers[node.Name()]
		replica.awaitProbe(t, "/readyz", http.StatusOK)
		if holds, _ := replica.scrape(t).sum("perigee_log_bytes"); holds < missed {
			t.Errorf("%s is ready with %v of %v bytes", node.Name(), holds, missed)
		}
	}

	nodes := r.Nodes("a")
	last := r.brokers[nodes[2].Name()]
	nodes[0].Stop()
	nodes[1].Stop()
	last.awaitProbe(t, "/readyz", http.StatusServiceUnavailable)
	last.is(t, "perigee_replica_ready", 0)
	fixture.Must(t, last.probe("/healthz", http.StatusOK)) // a restart would not bring the majority back
	nodes[0].Start()
	last.awaitProbe(t, "/readyz", http.StatusOK)
	last.is(t, "perigee_replica_ready", 1)
}

func TestNeitherKindOfServerWaitsForTheOtherToBeReady(t *testing.T) {
	t.Parallel()
	start := func() *nameserver.Server {
		s, err := nameserver.Start(nameserver.Config{Listen: anyPort, MetricsListen: anyPort})
		fixture.Must(t, err)
		t.Cleanup(func() { fixture.Must(t, s.Close()) })
		return s
	}
	lonely := target(start().MetricsAddr())
	fixture.Must(t, errors.Join(lonely.probe("/readyz", http.StatusServiceUnavailable), lonely.probe("/healthz", http.StatusOK)))

	stopped := start()
	fixture.Must(t, stopped.Close())
	b, err := broker.Start(broker.Config{
		Dir: t.TempDir(), Listen: anyPort, PeerListen: anyPort, MetricsListen: anyPort, NameServers: []string{stopped.Addr()},
		SegmentSize: 1 << 20, Logger: slog.New(slog.DiscardHandler),
	})
	fixture.Must(t, err)
	defer b.Close()
	target(b.MetricsAddr()).awaitProbe(t, "/readyz", http.StatusOK)

	served := start()
	fixture.Must(t, b.SetNameServers([]string{served.Addr()}))
	target(served.MetricsAddr()).is(t, "perigee_nameserver_has_leader", 1)
	target(served.MetricsAddr()).reaches(t, "perigee_nameserver_catalog_version", 1)
	fixture.Must(t, target(served.MetricsAddr()).probe("/readyz", http.StatusOK))

	lonely.awaitProbe(t, "/readyz", http.StatusOK)
}

// Package metrics walks its routes. This shows that each server hands it the certificate and the users.
func TestServersGuardTheirListeners(t *testing.T) {
	t.Parallel()
	f := authtest.New(t)
	names, err := nameserver.Start(nameserver.Config{
		Listen: anyPort, MetricsListen: anyPort, Pprof: true, TLSCert: f.Cert, TLSKey: f.Key, TLSCA: f.CA, AuthFile: f.Users,
	})
	fixture.Must(t, err)
	defer names.Close()
	b, err := broker.Start(broker.Config{
		Dir: t.TempDir(), Listen: anyPort, PeerListen: anyPort, NameServers: []string{names.Addr()}, SegmentSize: 1 << 20,
		MetricsListen: anyPort, Pprof: true, TLSCert: f.Cert, TLSKey: f.Key, TLSCA: f.CA, AuthFile: f.Users, Logger: slog.New(slog.DiscardHandler),
	})
	fixture.Must(t, err)
	defer b.Close()

	client := &http.Client{Transport: &http.Transport{TLSClientConfig: f.ClientTLS()}}
	for _, address := range []string{names.MetricsAddr(), b.MetricsAddr()} {
		for _, c := range []struct {
			path, user string
			want       int
		}{
			{"/healthz", "", 200}, {"/metrics", "", 401}, {"/metrics", authtest.Monitor, 200},
			{"/debug/pprof/heap", authtest.Monitor, 403}, {"/debug/pprof/heap", authtest.Admin, 200},
		} {
			request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "https://"+address+c.path, nil)
			fixture.Must(t, err)
			request.SetBasicAuth(c.user, f.Secret(c.user))
			response, err := client.Do(request)
			fixture.Must(t, err)
			if response.Body.Close(); response.StatusCode != c.want {
				t.Errorf("%s%s answers user %q with %d, want %d", address, c.path, c.user, response.StatusCode, c.want)
			}
		}
	}
}
