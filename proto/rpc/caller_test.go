//go:build unix

package rpc

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
)

// userPermit forbids the sends that say "forbidden", and leaves the user's name in the context.
type userPermit string

type userKeyInTest struct{}

func (p userPermit) Authorize(ctx context.Context, method string, request frame.Struct) (context.Context, error) {
	if send, ok := request.(*wire.SendRequest); !ok || method != "Send" || string(send.Envelopes) == "forbidden" {
		return nil, errcode.New(errcode.Forbidden, "no")
	}
	return context.WithValue(ctx, userKeyInTest{}, p), nil
}

func TestEveryCallIsAuthenticatedAndAuthorized(t *testing.T) {
	onBoth(t, func(t *testing.T, s setup) {
		var mu sync.Mutex
		var observed []string
		s.server.Observe = func(method string, _ time.Duration, code errcode.Code) {
			mu.Lock()
			defer mu.Unlock()
			observed = append(observed, fmt.Sprint(method, " ", code))
		}
		s.server.Authenticate = func(c Caller) (Permit, error) {
			if c.Secret != "sesame" || c.Certified || c.Address == nil {
				return nil, errors.New("wrong secret")
			}
			return userPermit(c.User), nil
		}
		secret := "sesame"
		s.client.Credentials = func() (string, string) { return "ali", secret }
		var handled atomic.Int32
		f := s.serve(t, "127.0.0.1:0", &echo{send: func(ctx context.Context, _ *wire.SendRequest) error {
			handled.Add(1)
			if user := ctx.Value(userKeyInTest{}); user != userPermit("ali") {
				return fmt.Errorf("the user is %v", user)
			}
			return nil
		}})
		for _, c := range []struct {
			secret, data string
			want         errcode.Code
		}{
			{"sesame", "", 0},
			{"sesame", "forbidden", errcode.Forbidden},
			{"barley", "", errcode.Unauthenticated}, // on a connection that has been let in before
			{"barley", strings.Repeat("x", 15<<20), errcode.Unauthenticated},
			{strings.Repeat("barley", 400), "", errcode.InvalidArgument},
			{"sesame", "", 0},
		} {
			secret = c.secret
			if err := f.send(t.Context(), []byte(c.data)); errcode.Of(err) != c.want || err != nil && strings.Contains(err.Error(), c.secret) {
				t.Errorf("%.9s with %d bytes: got %v, want %v", c.secret, len(c.data), err, c.want)
			}
		}
		mu.Lock()
		defer mu.Unlock()
		want := []string{"Send code 0", "Send Forbidden", "unknown Unauthenticated", "unknown Unauthenticated", "Send code 0"}
		if !slices.Equal(observed, want) || handled.Load() != 2 || f.server.Stats().Unauthenticated != 2 {
			t.Errorf("observed %q, handled %d, %+v", observed, handled.Load(), f.server.Stats())
		}
	})
}

func TestOnlyATrustedCertificateMakesACallerCertified(t *testing.T) {
	t.Parallel()
	authority := issue(t, nil, "", time.Hour)
	own := issue(t, authority, "127.0.0.1", time.Hour)
	for _, c := range []struct {
		policy tls.ClientAuthType
		shown  *tls.Certificate
		want   bool
	}{{tls.VerifyClientCertIfGiven, own, true}, {tls.VerifyClientCertIfGiven, nil, false}, {tls.RequestClientCert, own, false}} {
		var certified atomic.Bool
		s := setup{client: clientTLS(authority, c.shown), server: ServerConfig{TLS: serverTLS(own), Authenticate: func(c Caller) (Permit, error) {
			certified.Store(c.Certified)
			return nil, nil
		}}}
		s.server.TLS.ClientAuth, s.server.TLS.ClientCAs = c.policy, trusting(authority)
		if err := s.serve(t, "127.0.0.1:0", &echo{send: accept}).send(t.Context(), nil); err != nil || certified.Load() != c.want {
			t.Errorf("%v: certified is %v, %v", c.policy, certified.Load(), err)
		}
	}
}
