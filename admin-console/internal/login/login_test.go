package login

import (
	"errors"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/internal/auth/authtest"
)

// newGate returns a gate whose clock the test moves, and the secret of authtest.Admin.
func newGate(t *testing.T) (g *Gate, clock *time.Time, secret string) {
	t.Helper()
	files := authtest.New(t)
	security, err := auth.Open(auth.Config{AuthFile: files.Users})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { security.Close() })
	g, clock = New(security.Users()), new(time.Now())
	g.now = func() time.Time { return *clock }
	return g, clock, files.Secret(authtest.Admin)
}

func TestASessionExpiresEvenIfUsed(t *testing.T) {
	g, clock, secret := newGate(t)
	token := g.Begin(authtest.Admin, secret)
	*clock = clock.Add(Lifetime - time.Second)
	if user, ok := g.Resume(token); !ok || user.Name() != authtest.Admin {
		t.Fatalf("a second before its end, the session gives %v, %t", user, ok)
	}
	*clock = clock.Add(time.Second)
	if _, ok := g.Resume(token); ok {
		t.Error("the session outlives its lifetime")
	}
}

func TestTheOldestSessionsMakeRoom(t *testing.T) {
	g, clock, secret := newGate(t)
	var tokens []string
	for range maxSessionsOfUser + 2 {
		*clock = clock.Add(time.Second)
		tokens = append(tokens, g.Begin(authtest.Admin, secret))
	}
	for i, token := range tokens {
		if _, ok := g.Resume(token); ok != (i >= 2) {
			t.Errorf("session %d is valid: %t", i, ok)
		}
	}
	for i := range maxSessions {
		g.Begin(fmt.Sprint("user", i), secret)
	}
	if len(g.sessions) != maxSessions {
		t.Errorf("there are %d sessions", len(g.sessions))
	}
}

func TestFailuresAreThrottledBySource(t *testing.T) {
	g, clock, secret := newGate(t)
	try := func(from, secret string) (throttled bool) {
		_, err := g.Verify(netip.MustParseAddr(from), authtest.Admin, secret)
		_, throttled = errors.AsType[*ThrottledError](err)
		return throttled
	}
	for i := range freeFailures {
		if try("2001:db8::1", secret) || try(fmt.Sprint("2001:db8::", i), "wrong") {
			t.Fatalf("throttled after %d failures", i)
		}
	}
	if !try("2001:db8::ffff", secret) {
		t.Error("the right secret is told from a wrong one although its network is throttled")
	}
	if try("2001:db8:0:1::1", secret) || try("192.0.2.1", secret) {
		t.Error("another source is throttled too")
	}
	*clock = clock.Add(failureInterval)
	if try("2001:db8::1", "wrong") || !try("2001:db8::1", "wrong") {
		t.Error("an interval later, there is not exactly one more try")
	}
}

func TestManySourcesFillNoMemoryAndEscapeNoThrottle(t *testing.T) {
	failures, now := throttle{}, time.Now()
	from := netip.MustParseAddr("198.18.0.0")
	for range maxSources + freeFailures {
		failures.add(from, now)
		from = from.Next()
	}
	if len(failures) > maxSources+1 || failures.wait(from, now) <= 0 {
		t.Errorf("%d sources are held, and a new one waits %v", len(failures), failures.wait(from, now))
	}
	if wait := failures.wait(from, now.Add(failureInterval)); wait > 0 || len(failures) > 1 {
		t.Errorf("after they are forgiven, %d are held, and a new one waits %v", len(failures), wait)
	}
}
