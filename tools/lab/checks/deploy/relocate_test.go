package deploy_test

import (
	"crypto/x509"
	"net"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

const everywhere = "0.0.0.0"

var (
	anAddress = regexp.MustCompile(`[A-Za-z0-9.-]+:\d{4}\b`)
	aPath     = regexp.MustCompile(`/(etc|var)/[\w./-]+`)
)

// network has a loopback address for each HOST:PORT that a server of the set-up listens on.
type network struct {
	t           *testing.T
	local       map[string]string
	certificate *x509.Certificate
}

// config returns the file here that stands for the server's --config, if it has one.
func (s server) config(t *testing.T) (file, text string) {
	for _, argument := range s.command {
		if name, ok := strings.CutPrefix(argument, "--config="); ok {
			file = s.path(t, name)
			return file, readText(t, file)
		}
	}
	return "", ""
}

// path fails for what lies outside the server's mounts, which it could not read or write there either.
func (s server) path(t *testing.T, name string) string {
	for dir := name; dir != "/"; dir = path.Dir(dir) {
		if local, ok := s.mounts[dir]; ok {
			return filepath.Join(local, strings.TrimPrefix(name, dir))
		}
	}
	t.Fatalf("%s on %s has no mount for %s", s.command[0], s.host, name)
	return ""
}

func newNetwork(t *testing.T, servers []server, certificate *x509.Certificate) network {
	ports, err := procs.ReservePorts()
	fixture.Must(t, err)
	t.Cleanup(func() { ports.Close() })
	n := network{t: t, local: map[string]string{}, certificate: certificate}
	for _, s := range servers {
		_, config := s.config(t)
		for _, address := range anAddress.FindAllString(strings.Join(slices.Concat(s.command, s.env, []string{config}), " "), -1) {
			if port, ok := strings.CutPrefix(address, everywhere); ok {
				if n.local[s.host+port] != "" {
					t.Fatalf("two listeners share %s", s.host+port)
				}
				var local string
				fixture.Must(t, ports.Assign(&local))
				n.local[s.host+port] = local
			}
		}
	}
	return n
}

// resolve fails for an address at which a caller would find nobody, or a certificate for other names.
func (n network) resolve(address string) string {
	n.t.Helper()
	host, _, _ := net.SplitHostPort(address)
	fixture.Must(n.t, n.certificate.VerifyHostname(host))
	if n.local[address] == "" {
		n.t.Fatalf("nothing listens on %s", address)
	}
	return n.local[address]
}

// relocate rewrites a server's addresses and paths, in its config file too, and nothing else.
func (n network) relocate(s server) server {
	rewrite := func(text string) string {
		text = anAddress.ReplaceAllStringFunc(text, func(address string) string {
			return n.resolve(strings.Replace(address, everywhere, s.host, 1))
		})
		return aPath.ReplaceAllStringFunc(text, func(name string) string { return s.path(n.t, name) })
	}
	if file, text := s.config(n.t); file != "" {
		fixture.Must(n.t, os.WriteFile(file, []byte(rewrite(text)), 0o600))
	}
	s.command, s.env = slices.Clone(s.command), slices.Clone(s.env)
	for _, texts := range [][]string{s.command, s.env} {
		for i := range texts {
			texts[i] = rewrite(texts[i])
		}
	}
	return s
}
