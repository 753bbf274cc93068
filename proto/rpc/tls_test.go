//go:build unix

package rpc

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
)

// issue makes a certificate, which is an authority's own if there is no signer.
func issue(t testing.TB, signer *tls.Certificate, ip string, life time.Duration) *tls.Certificate {
	t.Helper()
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{NotBefore: time.Now().Add(-2 * time.Hour), NotAfter: time.Now().Add(life), IsCA: signer == nil, BasicConstraintsValid: true}
	template.Subject.CommonName = rand.Text()
	if signer == nil {
		signer = &tls.Certificate{Leaf: template, PrivateKey: private}
	} else {
		template.IPAddresses = []net.IP{net.ParseIP(ip)}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, public, signer.PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		t.Fatal(err)
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: leaf}
}

func trusting(authority *tls.Certificate) *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AddCert(authority.Leaf)
	return pool
}

func serverTLS(own *tls.Certificate) *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{*own}}
}

func clientTLS(authority, own *tls.Certificate) ClientConfig {
	config := &tls.Config{RootCAs: trusting(authority), ClientSessionCache: tls.NewLRUClientSessionCache(1)}
	if own != nil {
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own, nil }
	}
	return ClientConfig{TLS: func() *tls.Config { return config }}
}

func secured(t testing.TB) setup {
	authority := issue(t, nil, "", time.Hour)
	return setup{server: ServerConfig{TLS: serverTLS(issue(t, authority, "127.0.0.1", time.Hour))}, client: clientTLS(authority, nil)}
}

func TestAFailedHandshakeNamesItsCause(t *testing.T) {
	t.Parallel()
	authority, stranger := issue(t, nil, "", time.Hour), issue(t, nil, "", time.Hour)
	good := issue(t, authority, "127.0.0.1", time.Hour)
	mutual := serverTLS(good)
	mutual.ClientAuth, mutual.ClientCAs = tls.RequireAndVerifyClientCert, trusting(authority)
	for _, c := range []struct {
		says   string
		server *tls.Config
		client ClientConfig
	}{
		{"the server requires TLS", serverTLS(good), ClientConfig{}},
		{"does not speak TLS", nil, clientTLS(authority, nil)},
		{"unknown authority", serverTLS(good), clientTLS(stranger, nil)},
		{"for another name", serverTLS(issue(t, authority, "127.0.0.9", time.Hour)), clientTLS(authority, nil)},
		{"has expired", serverTLS(issue(t, authority, "127.0.0.1", -time.Hour)), clientTLS(authority, nil)},
		{"certificate required", mutual, clientTLS(authority, nil)},
		{"refused the client's certificate", mutual, clientTLS(authority, issue(t, stranger, "127.0.0.1", time.Hour))},
		{"expired certificate", mutual, clientTLS(authority, issue(t, authority, "127.0.0.1", -time.Hour))},
	} {
		f := setup{server: ServerConfig{TLS: c.server}, client: c.client}.serve(t, "127.0.0.1:0", &echo{send: accept})
		for _, size := range []int{1, 8 << 20} {
			if err := f.send(t.Context(), make([]byte, size)); !errors.Is(err, errcode.Unauthenticated) || !strings.Contains(err.Error(), c.says) {
				t.Errorf("%d bytes: got %v (%v), want Unauthenticated and %q", size, err, errcode.Of(err), c.says)
			}
		}
		if c.server != nil {
			eventually(t, "both failures were counted", func() bool { return f.server.Stats().FailedHandshakes == 2 })
		}
	}
}

func TestOlderTLSIsRefused(t *testing.T) {
	t.Parallel()
	s := secured(t)
	f := s.serve(t, "127.0.0.1:0", &echo{send: accept})
	config := s.client.TLS().Clone()
	config.MaxVersion = tls.VersionTLS12
	if conn, err := tls.Dial("tcp", f.address, config); err == nil {
		conn.Close()
		t.Error("TLS 1.2 was accepted")
	}
}

func TestASilentPeerIsDropped(t *testing.T) {
	onBoth(t, func(t *testing.T, s setup) {
		s.timeouts = timeouts{greeting: time.Millisecond, frame: time.Hour}
		f := s.serve(t, "127.0.0.1:0", &echo{})
		conn := setup{}.dial(t, f)
		if _, err := io.ReadAll(conn); err != nil {
			t.Errorf("the server did not close the connection: %v", err)
		}
	})
}

// dial opens a connection that the test speaks on by hand.
func (s setup) dial(t *testing.T, f *fixture) net.Conn {
	t.Helper()
	socket, err := net.Dial("tcp", f.address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { socket.Close() })
	_ = socket.SetDeadline(time.Now().Add(time.Minute))
	if s.client.TLS == nil {
		return socket
	}
	conn, err := clientHandshake(t.Context(), socket, s.client.TLS(), f.address)
	if err != nil {
		t.Fatal(err)
	}
	return conn
}
