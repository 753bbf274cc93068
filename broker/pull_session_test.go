package broker_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
)

func (g *guarded) opening(topics ...int64) *wire.PullRequest {
	request := &wire.PullRequest{ClusterID: g.cluster, Open: true}
	for _, id := range topics {
		request.Cursors = append(request.Cursors, &wire.Cursor{TopicID: id})
	}
	return request
}

func TestAPullSessionIsItsUsersAlone(t *testing.T) {
	t.Parallel()
	g := startGuarded(t)
	admin, reader := g.as(t, authtest.Admin), g.as(t, "reader")
	id := ask(t, g, admin.broker.Pull, g.opening(g.wages)).Session
	ask(t, g, admin.broker.Send, g.send(t, g.wages))

	next := &wire.PullRequest{ClusterID: g.cluster, Session: id, Turn: 1}
	for _, request := range []*wire.PullRequest{next, {ClusterID: g.cluster, Session: id, Turn: 1, Hurry: true}} {
		if got := ask(t, g, reader.broker.Pull, request); got.Session != 0 || len(got.Queues) > 0 {
			t.Errorf("another user got %v", got)
		}
	}
	replacing := g.opening(g.orders)
	replacing.Session = id
	own := ask(t, g, reader.broker.Pull, replacing).Session
	if got := ask(t, g, admin.broker.Pull, next); id == 0 || got.Session != id || len(got.Queues) != 1 {
		t.Errorf("after another user had named its session, the owner got %v", got)
	}

	adding := &wire.PullRequest{ClusterID: g.cluster, Session: own, Turn: 1, Cursors: g.opening(g.wages).Cursors}
	if _, err := rpc.Call(t.Context(), g.Addr(), reader.broker.Pull, adding); !errors.Is(err, errcode.Forbidden) {
		t.Errorf("adding a cursor without the right gave %v", err)
	}
	const future = 1 << 40
	adding.Cursors = g.opening(future).Cursors
	for _, request := range []*wire.PullRequest{adding, g.opening(g.orders, future)} {
		if ask(t, g, reader.broker.Pull, request).Session != 0 {
			t.Error("a session took a cursor whose right cannot be judged yet")
		}
	}
}

func TestAPullSessionDoesNotOutlastItsRights(t *testing.T) {
	t.Parallel()
	g := startGuarded(t)
	reader := g.as(t, "reader")
	next := &wire.PullRequest{ClusterID: g.cluster, Session: ask(t, g, reader.broker.Pull, g.opening(g.orders)).Session, Turn: 1, WaitMs: 20}
	if ask(t, g, reader.broker.Pull, next).Session == 0 {
		t.Fatal("the reader has no session")
	}
	users := roster()
	demoted := &users[slices.IndexFunc(users, func(u authtest.User) bool { return u.Name == "reader" })]
	demoted.Secrets, demoted.Topics.Consume = []string{g.files.Secret("reader")}, []string{"other"}
	if err := g.files.SetUsers(users...); err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); ; {
		if next.Turn++; ask(t, g, reader.broker.Pull, next).Session == 0 {
			break
		} else if time.Now().After(deadline) {
			t.Fatal("the session is still served")
		}
	}
	if _, err := rpc.Call(t.Context(), g.Addr(), reader.broker.Pull, g.opening(g.orders)); !errors.Is(err, errcode.Forbidden) {
		t.Errorf("opening another gave %v", err)
	}
}

func TestOneUserLeavesRoomForTheSessionsOfOthers(t *testing.T) {
	t.Parallel()
	g := startGuarded(t)
	admin, reader := g.as(t, authtest.Admin), g.as(t, "reader")
	large := g.opening(g.orders)
	large.Cursors[0].Lane = strings.Repeat("x", 8<<20)
	for n := 0; ask(t, g, admin.broker.Pull, large).Session != 0; n++ {
		if n == 20 {
			t.Fatal("there is no end to one user's sessions")
		}
	}
	for n := 0; ask(t, g, admin.broker.Pull, g.opening(g.orders)).Session != 0; n++ {
		if n == 2000 {
			t.Fatal("there is no end to one user's sessions")
		}
	}
	if ask(t, g, reader.broker.Pull, g.opening(g.orders)).Session == 0 {
		t.Error("another user gets no session")
	}
}
