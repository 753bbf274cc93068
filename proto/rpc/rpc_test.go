//go:build unix

package rpc

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cloudwego/kitex/server"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/broker"
	"github.com/perigeemq/perigee/proto/wire/nameserver"
)

// echo is a broker whose Send does what the test says.
type echo struct {
	wire.Broker
	send func(context.Context, *wire.SendRequest) error
	pull *wire.PullResponse
}

func (e *echo) Send(ctx context.Context, req *wire.SendRequest) (*wire.SendResponse, error) {
	return &wire.SendResponse{}, e.send(ctx, req)
}

func (e *echo) Pull(context.Context, *wire.PullRequest) (*wire.PullResponse, error) {
	return e.pull, nil
}

type fixture struct {
	address string
	server  *Server
	pool    *Pool
	stub    broker.Client
}

func serve(t *testing.T, address string, handler *echo) *fixture {
	t.Helper()
	return setup{}.serve(t, address, handler)
}

// setup is how the two ends of a fixture are configured.
type setup struct {
	server   ServerConfig
	client   ClientConfig
	timeouts timeouts
}

func (s setup) serve(t testing.TB, address string, handler wire.Broker) *fixture {
	t.Helper()
	ln, err := Listen(address)
	if err != nil {
		t.Fatal(err)
	}
	f := &fixture{address: ln.Addr().String()}
	s.server.Logger = cmp.Or(s.server.Logger, slog.New(slog.DiscardHandler))
	f.server, err = serveWith(ln, s.server, cmp.Or(s.timeouts, defaultTimeouts), func(s server.Server) error { return broker.RegisterService(s, handler) })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := f.server.Close(); err != nil {
			t.Error(err)
		}
	})
	return f.with(t, s.client)
}

// with returns the fixture as another client sees it.
func (f *fixture) with(t testing.TB, config ClientConfig) *fixture {
	pool := NewPool(config)
	t.Cleanup(func() { pool.Close() })
	return &fixture{f.address, f.server, pool, broker.MustNewClient("broker", pool.Options()...)}
}

// onBoth runs a test in plaintext and over TLS.
func onBoth(t *testing.T, test func(*testing.T, setup)) {
	t.Parallel()
	t.Run("plaintext", func(t *testing.T) { t.Parallel(); test(t, setup{}) })
	t.Run("tls", func(t *testing.T) { t.Parallel(); test(t, secured(t)) })
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !done(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never came about that %s", what)
		}
	}
}

func (f *fixture) send(ctx context.Context, data []byte) error {
	_, err := Call(ctx, f.address, f.stub.Send, &wire.SendRequest{Envelopes: data})
	return err
}

func accept(context.Context, *wire.SendRequest) error { return nil }

func TestBinaryFieldsOfEverySizeArriveWhole(t *testing.T) { onBoth(t, binaryFieldsArriveWhole) }

func binaryFieldsArriveWhole(t *testing.T, s setup) {
	noise := make([]byte, 5<<20)
	rand.NewChaCha8([32]byte{}).Read(noise) //nolint:errcheck // it cannot fail
	sizes := []int{0, 1, 4095, 4096, 4097, 3, 70_000, len(noise), 2}
	handler := &echo{pull: &wire.PullResponse{Queues: []*wire.Pulled{{End: 9}}}}
	for _, size := range sizes {
		handler.pull.Queues[0].Batches = append(handler.pull.Queues[0].Batches, &wire.StoredBatch{Data: noise[:size]})
	}
	handler.send = func(ctx context.Context, req *wire.SendRequest) error {
		Recycle(ctx)
		if !bytes.Equal(req.Envelopes, noise[:len(req.Envelopes)]) {
			return errors.New("the request changed on its way")
		}
		return nil
	}
	f := s.serve(t, "127.0.0.1:0", handler)
	pulled, err := Call(t.Context(), f.address, f.stub.Pull, &wire.PullRequest{})
	if err != nil || pulled.Queues[0].End != 9 {
		t.Fatal(err)
	}
	for i, size := range sizes {
		if err := f.send(t.Context(), noise[:size]); err != nil {
			t.Errorf("%d bytes: %v", size, err)
		}
		if !bytes.Equal(pulled.Queues[0].Batches[i].Data, noise[:size]) {
			t.Errorf("a reply's field of %d bytes changed on its way", size)
		}
	}
}

func TestErrorsSayWhetherTheRequestMayHaveActed(t *testing.T) {
	entered := make(chan struct{})
	f := serve(t, "127.0.0.1:0", &echo{send: func(ctx context.Context, req *wire.SendRequest) error {
		switch string(req.Envelopes) {
		case "refuse":
			return &errcode.Error{Code: errcode.NotLeader, Message: "no", Leader: "there"}
		case "panic":
			panic("boom")
		case "hang":
			close(entered)
			<-ctx.Done()
		}
		return nil
	}})
	ctx, cancel := context.WithCancel(t.Context())
	go func() { <-entered; cancel() }()
	if err := f.send(ctx, []byte("hang")); !errors.Is(err, errcode.OutcomeUnknown) || !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled in flight: %v", err)
	}
	if err := f.send(ctx, nil); !errors.Is(err, errcode.Unreachable) {
		t.Errorf("cancelled beforehand: %v", err)
	}
	if e, _ := errors.AsType[*errcode.Error](f.send(t.Context(), []byte("refuse"))); e.Code != errcode.NotLeader || e.Leader != "there" || e.Message != "no" {
		t.Errorf("refused: %+v", e)
	}
	if err := f.send(t.Context(), []byte("panic")); !errcode.Of(err).Uncertain() {
		t.Errorf("panicked: %v", err)
	}
	if err := f.send(t.Context(), make([]byte, MaxFrame)); !errors.Is(err, errcode.TooLarge) {
		t.Errorf("too large: %v", err)
	}
	other := nameserver.MustNewClient("nameserver", f.pool.Options()...)
	if _, err := Call(t.Context(), f.address, other.Route, &wire.RouteRequest{}); !errors.Is(err, errcode.Unsupported) {
		t.Errorf("the wrong kind of server: %v", err)
	}
	if err := f.send(t.Context(), nil); err != nil {
		t.Errorf("afterwards: %v", err)
	}
	if err := f.server.Close(); err != nil {
		t.Fatal(err)
	}
	fresh := NewPool(ClientConfig{})
	defer fresh.Close()
	if _, err := Call(t.Context(), f.address, broker.MustNewClient("broker", fresh.Options()...).Send, &wire.SendRequest{}); !errors.Is(err, errcode.Unreachable) {
		t.Errorf("nothing listening: %v", err)
	}
}

// rawCall frames the arguments of a Pull by hand.
func rawCall(args string) []byte {
	const header = "\x10\x00\x00\x00" + "\x00\x00\x00\x01" + "\x00\x01" + "\x00\x00\x00\x00"
	body := header + "\x80\x01\x00\x01" + "\x00\x00\x00\x04Pull" + "\x00\x00\x00\x01" + args
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(body))), body...)
}

func TestBadFramesCloseOnlyTheirConnection(t *testing.T) {
	f := serve(t, "127.0.0.1:0", &echo{send: accept})
	for says, data := range map[string][]byte{
		"over the limit of 16777216": []byte("\x7f\xff\xff\xff\x10\x00\x00\x00"),
		"over the limit of 2048":     []byte("\x00\x10\x00\x00\x10\x00\x00\x00\x00\x00\x00\x01\xff\xff"),
		"ends within its header":     []byte("\x00\x00\x00\x0a\x10\x00\x00\x00\x00\x00\x00\x01\x00\x01"),
		"does not speak":             []byte("GET / HTTP/1.1\r\n\r\n"),
		"a count of 2147483647":      rawCall("\x0c\x00\x01" + "\x0f\x00\x02\x0c\x7f\xff\xff\xff" + "\x00\x00"),
		"a length of 2147483647":     rawCall("\x0c\x00\x01" + "\x0b\x00\x09\x7f\xff\xff\xff" + "\x00\x00"),
	} {
		conn, err := net.Dial("tcp", f.address)
		if err != nil {
			t.Fatal(err)
		}
		if _, err := conn.Write(data); err != nil {
			t.Fatal(err)
		}
		reply, _ := io.ReadAll(conn) // returns only once the server has closed
		conn.Close()
		if !strings.Contains(string(reply), says) {
			t.Errorf("the reply %q does not say %q", reply, says)
		}
		if err := f.send(t.Context(), nil); err != nil {
			t.Errorf("after %q: %v", says, err)
		}
	}
}

func TestAPortInUseIsNamed(t *testing.T) {
	f := serve(t, "127.0.0.1:0", &echo{send: accept})
	if _, err := Listen(f.address); !errors.Is(err, syscall.EADDRINUSE) || !strings.Contains(err.Error(), f.address) {
		t.Errorf("got %v", err)
	}
}
