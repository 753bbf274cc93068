package deploy_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
)

const source = "../../../deploy"

func makeSecrets(t *testing.T, dir, hosts string) (output string, err error) {
	t.Helper()
	if _, err := exec.LookPath("openssl"); err != nil {
		t.Skip("there is no openssl on PATH")
	}
	text, err := exec.CommandContext(t.Context(), source+"/make-secrets.sh", dir, hosts).CombinedOutput()
	return string(text), err
}

func serverCertificate(t *testing.T, secrets string) *x509.Certificate {
	t.Helper()
	pair, err := tls.LoadX509KeyPair(filepath.Join(secrets, "server", "server.pem"), filepath.Join(secrets, "server", "server.key"))
	fixture.Must(t, err)
	return pair.Leaf
}

func authority(t *testing.T, secrets string) *x509.CertPool {
	pool := x509.NewCertPool()
	pool.AppendCertsFromPEM([]byte(readText(t, filepath.Join(secrets, "ca.pem"))))
	return pool
}

// cluster is a running set-up.
type cluster struct {
	network
	bin, secrets string
	servers      []server
	logs         []string
}

func start(t *testing.T, bin, name string, read func(*testing.T, string) []server) *cluster {
	files := map[string]string{}
	entries, err := os.ReadDir(filepath.Join(source, name))
	fixture.Must(t, err)
	for _, entry := range entries {
		if !entry.IsDir() { // an operator's own secrets stay where they are
			files[entry.Name()] = readText(t, filepath.Join(source, name, entry.Name()))
		}
	}
	dir := dirOf(t, files)
	c := &cluster{bin: bin, secrets: filepath.Join(dir, "secrets")}
	if output, err := makeSecrets(t, c.secrets, filepath.Join(dir, "hosts.txt")); err != nil {
		t.Fatal(err, output)
	}
	described := read(t, dir)
	c.network = newNetwork(t, described, serverCertificate(t, c.secrets))
	for _, s := range described {
		s = c.relocate(s)
		log := filepath.Join(dir, s.host+"-"+s.command[0]+".log")
		process, err := procs.Start(procs.Spec{Path: filepath.Join(bin, s.command[0]), Args: s.command[1:], Env: s.env, Log: log})
		fixture.Must(t, err)
		c.servers, c.logs = append(c.servers, s), append(c.logs, log)
		t.Cleanup(func() {
			if process.Kill(); t.Failed() {
				t.Logf("%s on %s:\n%.4000s", s.command[0], s.host, readText(t, log))
			}
		})
	}
	return c
}

// await asks, as a user if one is named, until it gets a status and a text.
func (c *cluster) await(url, user string, status int, text string) {
	c.t.Helper()
	client := http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: authority(c.t, c.secrets)}, DisableKeepAlives: true}}
	ctx, cancel := context.WithTimeout(c.t.Context(), fixture.Patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	fixture.Must(c.t, err)
	if user != "" {
		request.SetBasicAuth(user, strings.TrimSpace(readText(c.t, filepath.Join(c.secrets, user+".secret"))))
	}
	var last string
	for tick := time.Tick(100 * time.Millisecond); ctx.Err() == nil; <-tick {
		response, err := client.Do(request)
		if err != nil {
			if last == "" {
				last = err.Error()
			}
			continue
		}
		body, _ := io.ReadAll(response.Body)
		response.Body.Close()
		if response.StatusCode == status && strings.Contains(string(body), text) {
			return
		}
		last = fmt.Sprint(response.Status, " ", string(body))
	}
	c.t.Fatalf("%s gives %s, and not %d with %q", url, last, status, text)
}

// perigee runs the command, and expects it to print a text.
func (c *cluster) perigee(env []string, want string, args ...string) {
	c.t.Helper()
	log := filepath.Join(c.t.TempDir(), "output")
	process, err := procs.Start(procs.Spec{Path: filepath.Join(c.bin, "perigee"), Args: append(args, "--timeout=1m"), Env: env, Log: log})
	fixture.Must(c.t, err)
	select {
	case <-process.Done():
	case <-time.After(fixture.Patience):
		process.Kill()
	}
	if output := readText(c.t, log); !strings.Contains(output, want) {
		c.t.Fatalf("perigee %v does not print %q (%v):\n%s", args, want, process.Wait(), output)
	}
}

func TestEachSetUpSendsAndConsumes(t *testing.T) {
	t.Parallel()
	bin := filepath.Dir(fixture.Programs(t).Command)

	for name, read := range map[string]func(*testing.T, string) []server{"compose": readCompose, "kubernetes": readKubernetes, "systemd": readSystemd} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := start(t, bin, name, read)
			running := func(program string) server {
				return c.servers[slices.IndexFunc(c.servers, func(s server) bool { return s.command[0] == program })]
			}
			for _, s := range c.servers {
				for _, p := range s.probes {
					c.await(p.scheme+"://"+c.resolve(fmt.Sprint(s.host, ":", p.port))+p.path, "", http.StatusOK, "")
				}
			}
			console := running("perigee-console")
			api := "https://" + c.resolve(console.host+":7875") + "/api/v1"
			c.await(api+"/overview", "", http.StatusUnauthorized, "")
			c.await(api+"/overview", "monitor", http.StatusOK, `"brokers_up":3`)

			stranger := []string{"PERIGEE_NAMESERVER=" + c.resolve(running("perigee-nameserver").host+":7870"), "PERIGEE_TLS_CA=" + filepath.Join(c.secrets, "ca.pem")}
			c.perigee(stranger, "needs a user", "topic", "list")
			client := console.env // as in the console's container
			if name == "systemd" {
				client = slices.Concat(stranger, []string{"PERIGEE_USER=admin", "PERIGEE_SECRET_FILE=" + filepath.Join(c.secrets, "admin.secret")})
			}
			c.perigee(client, "orders", "topic", "create", "orders")
			c.perigee(client, "", "send", "orders", "through "+name)
			c.perigee(client, "through "+name, "consume", "orders", "--group=billing", "--max=1")
			c.await(api+"/topics/orders/messages", "admin", http.StatusOK, "through "+name)

			for _, log := range c.logs {
				if text := readText(t, log); strings.Contains(text, "names no setting") || strings.Contains(text, "in the clear") {
					t.Errorf("%s has a warning about its settings", filepath.Base(log))
				}
			}
		})
	}
}

func TestMakeSecretsRenewsOnlyTheCertificate(t *testing.T) {
	t.Parallel()
	hosts := dirOf(t, map[string]string{"first": "a.example", "second": "# more\r\na.example\r\n\r\n192.0.2.7\r\n2001:db8::7\r\n", "bad": "a.example:7870\n"})
	secrets := filepath.Join(t.TempDir(), "with space")
	run := func(list string) (users string) {
		if output, err := makeSecrets(t, secrets, filepath.Join(hosts, list)); err != nil {
			t.Fatal(err, output)
		}
		return readText(t, filepath.Join(secrets, "server", "users.toml"))
	}
	users, roots := run("first"), authority(t, secrets)
	if run("second") != users {
		t.Error("a second run changes the users")
	}
	if output, err := makeSecrets(t, secrets, filepath.Join(hosts, "bad")); err == nil || !strings.Contains(output, "leave out any port") {
		t.Errorf("a host with a port gives %v: %s", err, output)
	}
	if output, err := makeSecrets(t, hosts, filepath.Join(hosts, "first")); err == nil || !strings.Contains(output, "name a new directory") {
		t.Errorf("a directory of other files gives %v: %s", err, output)
	}
	for _, host := range []string{"a.example", "192.0.2.7", "2001:db8::7", "localhost"} {
		_, err := serverCertificate(t, secrets).Verify(x509.VerifyOptions{Roots: roots, DNSName: host})
		fixture.Must(t, err)
	}
	if info, err := os.Stat(secrets); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("others can enter the directory: %v, %v", info, err)
	}
}

func TestMakeSecretsKeepsOtherAuthorities(t *testing.T) {
	t.Parallel()
	hosts := filepath.Join(dirOf(t, map[string]string{"hosts": "a.example"}), "hosts")
	ours, theirs := t.TempDir(), t.TempDir()
	run := func(secrets string) (trusted string) {
		if output, err := makeSecrets(t, secrets, hosts); err != nil {
			t.Fatal(err, output)
		}
		return readText(t, filepath.Join(secrets, "server", "ca.pem"))
	}
	own, other := run(ours), run(theirs)
	for before, want := range map[string]string{own + other: own + other, other: other + "\n" + own} {
		fixture.Must(t, os.WriteFile(filepath.Join(ours, "server", "ca.pem"), []byte(before), 0o600))
		if got := run(ours); got != want {
			t.Errorf("after a renewal the servers trust\n%s\nand not\n%s", got, want)
		}
	}
}
