// Package authtest writes what a secure cluster needs into a directory: an authority, one certificate for
// all servers on loopback, and a users file.
//
//	files := authtest.New(t, authtest.User{Name: "shop", Topics: authtest.Rights{Send: []string{"orders"}}})
//	config.TLSCert, config.TLSKey, config.TLSCA, config.AuthFile = files.Cert, files.Key, files.CA, files.Users
package authtest

import (
	"crypto/rand"
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/rpc"
)

// The users that every file has, each with the cluster right of its name.
const (
	Server  = "server"
	Admin   = "admin"
	Monitor = "monitor"
)

// User is an entry of the users file. One without Secrets gets a random one.
type User struct {
	Name    string   `toml:"name"`
	Secrets []string `toml:"secrets"`
	Cluster []string `toml:"cluster,omitempty"`
	Topics  Rights   `toml:"topics,omitempty"`
	Groups  Rights   `toml:"groups,omitempty"`
}

// Rights lists names, and patterns that end in *.
type Rights struct {
	Send    []string `toml:"send,omitempty"`
	Consume []string `toml:"consume,omitempty"`
	Admin   []string `toml:"admin,omitempty"`
}

// Files is the paths of the files, and what is in them.
type Files struct {
	Cert, Key, CA, Users string
	Authority            *Authority

	mu    sync.Mutex
	users []User
}

// New is Write into a directory of the test's.
func New(t testing.TB, users ...User) *Files {
	t.Helper()
	files, err := Write(t.TempDir(), users...)
	if err != nil {
		t.Fatal(err)
	}
	return files
}

// Write writes the files, with these users after Server, Admin and Monitor.
func Write(dir string, users ...User) (*Files, error) {
	f := &Files{
		Cert: filepath.Join(dir, "server.pem"), Key: filepath.Join(dir, "server.key"),
		CA: filepath.Join(dir, "ca.pem"), Users: filepath.Join(dir, "users.toml"),
	}
	var err error
	if f.Authority, err = NewAuthority(); err != nil {
		return nil, err
	}
	var builtIn []User
	for _, name := range []string{Server, Admin, Monitor} {
		builtIn = append(builtIn, User{Name: name, Cluster: []string{name}})
	}
	err = errors.Join(os.MkdirAll(dir, 0o700), Replace(f.CA, f.Authority.PEM), f.Renew(f.Authority), f.SetUsers(append(builtIn, users...)...))
	return f, err
}

// Renew replaces the servers' certificate and key with new ones from an authority.
func (f *Files) Renew(authority *Authority) error {
	certificate, key, err := authority.Issue(ServerTemplate())
	if err != nil {
		return err
	}
	return errors.Join(Replace(f.Cert, certificate), Replace(f.Key, key))
}

// SetUsers adds users, or replaces those of the same names, and writes the users file again.
func (f *Files) SetUsers(users ...User) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, user := range users {
		if len(user.Secrets) == 0 {
			user.Secrets = []string{rand.Text()}
		}
		if err := Replace(f.SecretFile(user.Name), []byte(user.Secrets[0]+"\n")); err != nil {
			return err
		}
		if at := f.index(user.Name); at >= 0 {
			f.users[at] = user
		} else {
			f.users = append(f.users, user)
		}
	}
	text, err := toml.Marshal(struct {
		Users []User `toml:"user"`
	}{f.users})
	if err != nil {
		return err
	}
	return Replace(f.Users, text)
}

func (f *Files) index(name string) int {
	return slices.IndexFunc(f.users, func(u User) bool { return u.Name == name })
}

// Secret returns a user's first secret, or nothing for an unknown user.
func (f *Files) Secret(name string) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	if at := f.index(name); at >= 0 {
		return f.users[at].Secrets[0]
	}
	return ""
}

// SecretFile returns the path of a file that holds what Secret returns.
func (f *Files) SecretFile(name string) string {
	return filepath.Join(filepath.Dir(f.Users), name+".secret")
}

// Config names all the files.
func (f *Files) Config() auth.Config {
	return auth.Config{TLSCert: f.Cert, TLSKey: f.Key, TLSCA: f.CA, AuthFile: f.Users}
}

// ClientTLS trusts the authority, and shows no certificate.
func (f *Files) ClientTLS() *tls.Config { return &tls.Config{RootCAs: f.Authority.Pool()} }

// Client calls over TLS as a user.
func (f *Files) Client(name string) rpc.ClientConfig {
	return rpc.ClientConfig{TLS: f.ClientTLS, Credentials: func() (string, string) { return name, f.Secret(name) }}
}

// Replace changes a file in one step.
func Replace(path string, content []byte) error {
	if err := os.WriteFile(path+".new", content, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}
