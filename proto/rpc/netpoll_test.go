//go:build unix

package rpc

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"testing"

	"github.com/cloudwego/gopkg/protocol/thrift"
	"github.com/cloudwego/kitex/server"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/broker"
)

func TestPlaintextRunsOnNetpollAtBothEnds(t *testing.T) {
	onBoth(t, func(t *testing.T, s setup) {
		f := s.serve(t, "127.0.0.1:0", &echo{send: accept})
		want := Transports{Netpoll: 1}
		if s.server.TLS != nil {
			want = Transports{Go: 1}
		}
		if err := f.send(t.Context(), nil); err != nil || f.server.Transports() != want || f.pool.Transports() != want {
			t.Errorf("the server has %+v and the client %+v, want %+v: %v", f.server.Transports(), f.pool.Transports(), want, err)
		}
	})
}

// wrapping hides that its connections are TCP sockets.
type wrapping struct{ net.Listener }

func (w wrapping) Accept() (net.Conn, error) {
	conn, err := w.Listener.Accept()
	return struct{ net.Conn }{conn}, err
}

func TestAnyListenerIsServed(t *testing.T) {
	ln, err := Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s, err := Serve(wrapping{ln}, ServerConfig{}, func(s server.Server) error { return broker.RegisterService(s, &echo{send: accept}) })
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	f := (&fixture{address: ln.Addr().String()}).with(t, ClientConfig{})
	if err := f.send(t.Context(), zeros[:1<<20]); err != nil || s.Transports() != (Transports{Go: 1}) {
		t.Errorf("%+v, %v", s.Transports(), err)
	}
}

func TestThePoolKeepsAConnectionForEachCallInFlight(t *testing.T) {
	const calls = 32 + 8
	handler := &hoarder{release: make(chan struct{})}
	f := setup{}.serve(t, "127.0.0.1:0", handler)
	for round := range int32(2) {
		var callers sync.WaitGroup
		for range calls {
			callers.Go(func() {
				if err := f.send(t.Context(), nil); err != nil {
					t.Error(err)
				}
			})
		}
		eventually(t, "all were held", func() bool { return handler.entered.Load() == (round+1)*calls })
		for range calls {
			handler.release <- struct{}{}
		}
		callers.Wait()
	}
	if made := f.pool.Transports().Netpoll; made != calls {
		t.Errorf("two rounds of %d calls made %d connections", calls, made)
	}
}

// slicer answers a pull with MaxBytes of its data, from the offset in WaitMs.
type slicer struct {
	wire.Broker
	data  []byte
	after func()
}

func (s *slicer) Pull(ctx context.Context, req *wire.PullRequest) (*wire.PullResponse, error) {
	if s.after != nil {
		AfterReply(ctx, s.after)
	}
	return &wire.PullResponse{Queues: []*wire.Pulled{{Batches: []*wire.StoredBatch{{Data: s.data[req.WaitMs:][:req.MaxBytes]}}}}}, nil
}

func (*slicer) Send(context.Context, *wire.SendRequest) (*wire.SendResponse, error) {
	return &wire.SendResponse{}, nil
}

func TestRepliesOutliveTheCallsAfterThem(t *testing.T) {
	onBoth(t, func(t *testing.T, s setup) {
		random := rand.NewChaCha8([32]byte{1})
		noise := make([]byte, 2<<20)
		random.Read(noise) //nolint:errcheck // it cannot fail
		f, pick := s.serve(t, "127.0.0.1:0", &slicer{data: noise}), rand.New(random)
		var kept [8]struct {
			loan      Loan
			got, want []byte
		}
		for i := range 200 {
			k := &kept[pick.IntN(len(kept))]
			if !bytes.Equal(k.got, k.want) {
				t.Fatalf("a reply of %d bytes had changed by call %d", len(k.want), i)
			}
			k.loan.Return()
			ctx, req := t.Context(), &wire.PullRequest{WaitMs: pick.Int32N(1 << 20), MaxBytes: pick.Int32N(1<<20) >> (4 * pick.IntN(3))}
			if pick.IntN(4) > 0 {
				ctx = Borrow(ctx, &k.loan)
			}
			reply, err := Call(ctx, f.address, f.stub.Pull, req)
			if err != nil {
				t.Fatal(err)
			}
			k.got, k.want = reply.Queues[0].Batches[0].Data, noise[req.WaitMs:][:req.MaxBytes]
		}
	})
}

// mapping maps size bytes of a file that has only the first sound of them. The rest faults.
func mapping(t *testing.T, size, sound int) []byte {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "mapped"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	data, err := syscall.Mmap(int(file.Fd()), 0, size, syscall.PROT_READ, syscall.MAP_SHARED)
	if err = errors.Join(err, file.Truncate(int64(sound))); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = syscall.Munmap(data) })
	return data
}

func TestAFieldThatFaultsFailsOnlyItsCall(t *testing.T) {
	onBoth(t, func(t *testing.T, s setup) {
		const sound = 8 << 20
		replied := make(chan struct{}, 1)
		handler := &slicer{data: mapping(t, 12<<20, sound), after: func() { replied <- struct{}{} }}
		f := s.serve(t, "127.0.0.1:0", handler)
		// Copied by the encoder, by reference, and faulting only once the socket has been full.
		for _, field := range []wire.PullRequest{{WaitMs: sound, MaxBytes: 100}, {WaitMs: sound, MaxBytes: 5000}, {MaxBytes: 12 << 20}} {
			if err := f.send(t.Context(), handler.data[field.WaitMs:][:field.MaxBytes]); !errors.Is(err, errcode.Unreachable) {
				t.Errorf("a request of %d bytes: %v", field.MaxBytes, err)
			}
			if err := f.pull(t, &field); !errors.Is(err, errcode.OutcomeUnknown) {
				t.Errorf("a reply of %d bytes: %v", field.MaxBytes, err)
			}
			<-replied
			if err := errors.Join(f.send(t.Context(), handler.data[:sound]), f.pull(t, &wire.PullRequest{MaxBytes: sound})); err != nil {
				t.Errorf("the sound part: %v", err)
			}
			<-replied
		}
	})
}

func TestACancelledRequestIsNotReadAgain(t *testing.T) {
	t.Parallel()
	ln, err := Listen("127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer ln.Close()
	f := (&fixture{address: ln.Addr().String()}).with(t, ClientConfig{})
	data := make([]byte, 15<<20) // more than the kernel takes
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result := make(chan error)
	go func() { result <- f.send(ctx, data) }()
	peer, err := ln.Accept()
	if err != nil {
		t.Fatal(err)
	}
	defer peer.Close()
	if _, err := io.CopyN(io.Discard, peer, 1<<20); err != nil {
		t.Fatal(err)
	}
	cancel()
	if err := <-result; !errors.Is(err, errcode.Unreachable) || !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	for i := range data {
		data[i] = 0xff
	}
	if rest, _ := io.ReadAll(peer); bytes.IndexByte(rest, 0xff) >= 0 {
		t.Error("what was stored after the call had returned was sent")
	}
}

func TestAReplyToAnotherCallIsNotTaken(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(*message){
		"sequence id": func(m *message) { m.seq++ },
		"method":      func(m *message) { m.method = "Pull" },
		"type":        func(m *message) { m.kind = thrift.CALL },
		"nothing":     func(*message) {},
	} {
		ln, err := Listen("127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { ln.Close() })
		f, result := (&fixture{address: ln.Addr().String()}).with(t, ClientConfig{}), make(chan error)
		go func() { result <- f.send(t.Context(), nil) }()
		peer, err := ln.Accept()
		if err != nil {
			t.Fatal(err)
		}
		request, err := nextReply(t, peer)
		head, _, malformed := openMessage(request.payload)
		if err = errors.Join(err, malformed); err != nil {
			t.Fatal(err)
		}
		m := message{head.method, thrift.REPLY, head.seq, &wire.BrokerSendResult{Success: &wire.SendResponse{}}}
		change(&m)
		size, _ := m.size()
		reply, _ := replyFrame(m, size, 0)
		write(t, peer, reply.scratch)
		peer.Close() // a close right behind a reply must not hide it
		if err := <-result; name == "nothing" && err != nil || name != "nothing" && !errors.Is(err, errcode.OutcomeUnknown) {
			t.Errorf("with another %s: %v", name, err)
		}
	}
}

func BenchmarkCall(b *testing.B) {
	f := setup{}.serve(b, "127.0.0.1:0", &recycler{})
	pull := func(size int32) error {
		var loan Loan
		defer loan.Return()
		_, err := Call(Borrow(b.Context(), &loan), f.address, f.stub.Pull, &wire.PullRequest{MaxBytes: size})
		return err
	}
	for _, c := range []struct {
		name string
		call func() error
	}{
		{"send 256 B", func() error { return f.send(b.Context(), zeros[:256]) }},
		{"send 1 MiB", func() error { return f.send(b.Context(), zeros[:1<<20]) }},
		{"pull 1 MiB", func() error { return pull(1 << 20) }},
	} {
		b.Run(c.name, func(b *testing.B) {
			for b.ReportAllocs(); b.Loop(); {
				if err := c.call(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

type recycler struct{ hoarder }

func (*recycler) Send(ctx context.Context, _ *wire.SendRequest) (*wire.SendResponse, error) {
	Recycle(ctx)
	return &wire.SendResponse{}, nil
}
