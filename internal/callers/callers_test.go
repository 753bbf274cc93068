package callers

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/proto/errcode"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestThePoolIsBounded(t *testing.T) {
	t.Parallel()
	files := authtest.New(t)
	security, err := auth.Open(auth.Config{AuthFile: files.Users, Logger: slog.New(slog.DiscardHandler)})
	must(t, err)
	defer security.Close()
	p := Start(perigee.Config{}, security.Users(), Connect)
	defer p.Close()
	p.limit, p.connect = 2, func(ctx context.Context, _ perigee.Config) (Client, error) {
		<-ctx.Done()
		return Client{}, ctx.Err()
	}
	acquire := func(user string) (use, error) {
		return p.acquire(Login{user, perigee.Secret(files.Secret(user))}, func() {})
	}
	first, err := acquire(authtest.Admin)
	must(t, err)
	second, err := acquire(authtest.Monitor)
	must(t, err)
	if _, err := acquire(authtest.Server); !errors.Is(err, errcode.Busy) {
		t.Fatalf("a third user gets %v while two are served", err)
	}
	p.release(first)
	third, err := acquire(authtest.Server)
	must(t, err)
	if first.life.Err() == nil || second.life.Err() != nil {
		t.Error("the third user has not taken the place of the idle one")
	}
	p.release(second)
	p.sweep(time.Now().Add(2 * idleFor))
	if second.life.Err() == nil || third.life.Err() != nil {
		t.Error("time has not ended just the idle one")
	}
	p.release(third)
}
