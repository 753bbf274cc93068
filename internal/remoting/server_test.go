package remoting

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/proto/rpc"
)

const patience = time.Minute

// The requests of the server under test.
const (
	echo  RequestCode = 1 + iota
	hold              // until the rig's release is closed
	large             // its reply has 1 MiB
	panics
	refuse // and GoIgnoresStatus
	stall  // inline, until the release
	beat   // a heartbeat
	pooled // an echo whose body is given away
)

type rig struct {
	*Server
	t       *testing.T
	tls     *tls.Config
	release chan struct{}
	closed  chan struct{} // gets one for each held request whose connection has closed

	mu  sync.Mutex
	log bytes.Buffer
}

func (r *rig) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(line)
}

func (r *rig) logged(text string) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return strings.Count(r.log.String(), text)
}

// onBothTransports runs a test on netpoll and on TLS. Afterwards the server must hold nothing.
func onBothTransports(t *testing.T, limits rpc.Limits, test func(*testing.T, *rig)) {
	t.Parallel()
	for _, transport := range []string{"plain", "tls"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			r := &rig{t: t, release: make(chan struct{}), closed: make(chan struct{}, 2*MaxHeld)}
			config := Config{Limits: limits, Logger: slog.New(slog.NewTextHandler(r, nil)), Routes: r.table()}
			if transport == "tls" {
				files := authtest.New(t)
				security, err := auth.Open(files.Config())
				must(t, err)
				defer security.Close()
				config.TLS, r.tls = security.ServerTLS(), files.ClientTLS()
			}
			listener, err := net.Listen("tcp", "127.0.0.1:0")
			must(t, err)
			r.Server, err = Serve(listener, config)
			must(t, err)
			defer func() {
				if must(t, r.Close()); r.used.Load() != 0 {
					t.Errorf("the closed server counts %d bytes in flight", r.used.Load())
				}
			}()
			test(t, r)
		})
	}
}

func (r *rig) table() []Route {
	return []Route{
		{Code: echo, Needs: AnyUser, Inline: func(req *Request, reply Reply) { reply.Send(&Response{Body: req.Body}) }},
		{Code: pooled, Needs: AnyUser, Inline: func(req *Request, reply Reply) {
			reply.Send(&Response{Body: append(rpc.GetBuffer(len(req.Body)), req.Body...), Pooled: true})
		}},
		{Code: large, Needs: AnyUser, Inline: func(_ *Request, reply Reply) { reply.Send(&Response{Body: make([]byte, 1<<20)}) }},
		{Code: stall, Needs: AnyUser, Inline: func(req *Request, reply Reply) {
			select {
			case <-r.release:
			case <-req.Conn.Context().Done():
			}
			reply.Send(&Response{})
		}},
		{Code: beat, Needs: AnyUser, Handle: func(_ context.Context, req *Request) (Response, error) {
			_, err := ParseHeartbeat(req)
			return Response{}, err
		}},
		{Code: panics, Needs: AnyUser, Handle: func(context.Context, *Request) (Response, error) { panic("on purpose") }},
		{Code: refuse, Needs: AnyUser, GoIgnoresStatus: true, Inline: func(_ *Request, reply Reply) { reply.Fail(errors.New("no")) }},
		{Code: hold, Needs: AnyUser, Handle: func(_ context.Context, req *Request) (Response, error) {
			req.Conn.OnClose(func() { r.closed <- struct{}{} })
			select {
			case <-r.release:
			case <-req.Conn.Context().Done():
			}
			return Response{Body: req.Body}, nil
		}},
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			r.t.Fatalf("waited in vain until %s", what)
		}
	}
}

type client struct {
	net.Conn
	t *testing.T
}

func (r *rig) dial() client {
	conn, err := net.Dial("tcp", r.listener.Addr().String())
	must(r.t, err)
	r.t.Cleanup(func() { conn.Close() })
	must(r.t, conn.SetDeadline(time.Now().Add(patience)))
	if r.tls == nil {
		return client{conn, r.t}
	}
	config := r.tls.Clone()
	config.ServerName = "127.0.0.1"
	return client{tls.Client(conn, config), r.t}
}

func (c client) send(code RequestCode, opaque int32, body []byte) {
	c.t.Helper()
	_, err := c.Write(AppendRequest(nil, JSON, code, opaque, nil, body))
	must(c.t, err)
}

func (c client) expect(opaque int32, status Status) *Frame {
	c.t.Helper()
	data := make([]byte, 4)
	_, err := io.ReadFull(c, data)
	must(c.t, err)
	data = append(data, make([]byte, be.Uint32(data))...)
	_, err = io.ReadFull(c, data[4:])
	must(c.t, err)
	f := new(Frame)
	if must(c.t, f.Parse(data)); f.Opaque != opaque || Status(f.Code) != status || !f.IsResponse() {
		c.t.Fatalf("got status %d (%s) for request %d, and expected %d for %d", f.Code, f.Remark, f.Opaque, status, opaque)
	}
	return f
}

func (c client) works() {
	c.t.Helper()
	c.send(echo, -1, nil)
	c.expect(-1, Success)
}

func (c client) expectClosed(why string) {
	c.t.Helper()
	if _, err := c.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		c.t.Fatalf("%s: the connection is still open: %v", why, err)
	}
}

func TestFramesArriveInAnyPieces(t *testing.T) {
	onBothTransports(t, rpc.Limits{}, func(t *testing.T, r *rig) {
		c := r.dial()
		for i, size := range []int{0, 100, smallFrame, 3 * readSize, MaxFrame - 200} {
			body := bytes.Repeat([]byte{byte(i + 1)}, size)
			frame := AppendRequest(nil, Encoding(i%2), echo, int32(i), nil, body)
			for n := 1; len(frame) > 0; n += 1 + n/4 {
				written, err := c.Write(frame[:min(n, len(frame))])
				must(t, err)
				frame = frame[written:]
			}
			if !bytes.Equal(c.expect(int32(i), Success).Body, body) {
				t.Fatalf("a body of %d bytes came back changed", size)
			}
		}
	})
}

func TestRepliesOfAnySizeLeaveWholeAndInOrder(t *testing.T) {
	onBothTransports(t, rpc.Limits{}, func(t *testing.T, r *rig) {
		c, noise := r.dial(), rand.NewChaCha8([32]byte{})
		var bodies [][]byte
		for i := range 60 {
			body := make([]byte, rand.New(noise).IntN(2*pooledFrame>>(i%12)))
			_, _ = noise.Read(body)
			c.send([]RequestCode{pooled, echo}[i%5/4], int32(i), body)
			bodies = append(bodies, body)
		}
		for i, body := range bodies {
			if !bytes.Equal(c.expect(int32(i), Success).Body, body) {
				t.Fatalf("reply %d, of %d bytes, came back changed", i, len(body))
			}
		}
	})
}

func TestRepliesThatTakeTheirShareLeaveRoomForMany(t *testing.T) {
	c := newConn(&Server{config: Config{Limits: rpc.Limits{BytesInFlight: defaultBytesInFlight}}}, nil)
	if share := c.Share(); share < pooledFrame {
		t.Errorf("an idle connection's share is %d bytes", share)
	}
	for range 64 {
		c.enqueue(outgoing{}, &Response{Body: make([]byte, c.Share())})
	}
	must(t, c.Congested())
}

func TestClaimsTakeOnlyMemoryThatCanBeSpared(t *testing.T) {
	const limit, conns = 16 * pooledFrame, 100
	s := &Server{config: Config{Limits: rpc.Limits{BytesInFlight: limit}}}
	frame := AppendRequest(nil, JSON, echo, 1, nil, make([]byte, pooledFrame-200))
	for range conns {
		newConn(s, nil).feed(frame[:ownReadSize])
	}
	if used := s.used.Load(); used < pooledFrame || used > limit/4+conns*2*ownReadSize {
		t.Errorf("frames that have hardly begun hold %d bytes of %d", used, limit)
	}
}

func TestABadFrameClosesOnlyItsConnection(t *testing.T) {
	onBothTransports(t, rpc.Limits{}, func(t *testing.T, r *rig) {
		bystander := r.dial()
		for name, frame := range malformedFrames {
			c := r.dial()
			_, err := c.Write(frame)
			must(t, err)
			c.expectClosed(name)
			bystander.works()
		}
		whole := AppendRequest(nil, JSON, echo, 1, nil, make([]byte, 10_000))
		for _, cut := range []int{0, 3, prefixSize, 20, len(whole) - 1} {
			c := r.dial()
			_, err := c.Write(whole[:cut])
			must(t, errors.Join(err, c.Close()))
		}
		bystander.works()
		r.await("the truncated frames are dropped", func() bool { return len(r.connections()) == 1 && r.used.Load() == 0 })
	})
}

func TestFailuresAreAnsweredOrLogged(t *testing.T) {
	onBothTransports(t, rpc.Limits{}, func(t *testing.T, r *rig) {
		c := r.dial()
		for range 100 {
			c.send(PopMessage, 1, nil)
			c.expect(1, NotSupported)
		}
		if n := r.logged("request=PopMessage"); n == 0 || n > 50 {
			t.Errorf("100 unsupported requests were logged %d times", n)
		}
		c.send(beat, 2, []byte(`{"clientID":7}`))
		if c.expect(2, SystemError); r.logged("cannot parse a RocketMQ request") != 1 {
			t.Error("the malformed heartbeat was not logged")
		}
		c.send(panics, 2, nil)
		c.expect(2, SystemError)
		c.send(refuse, 3, nil)
		c.expect(3, SystemError)
		_, err := c.Write(append(framed(JSON, `{"code":5,"language":"GO","opaque":4}`, ""), framed(JSON, `{"code":1,"flag":2,"opaque":5}`, "")...))
		must(t, err)
		if c.works(); r.logged("cannot be told") != 1 {
			t.Error("the failure that Go's client would take for a success was not logged")
		}
	})
}

func TestHeldRequests(t *testing.T) {
	onBothTransports(t, rpc.Limits{}, func(_ *testing.T, r *rig) {
		greedy, c := r.dial(), r.dial()
		for i := range int32(MaxHeld + 1) {
			greedy.send(hold, i, nil)
		}
		greedy.expect(MaxHeld, SystemBusy)
		greedy.Close()
		r.await("every callback has run", func() bool { return len(r.closed) == MaxHeld })

		c.send(hold, 1, []byte("kept"))
		c.works()
		close(r.release)
		if body := c.expect(1, Success).Body; string(body) != "kept" {
			r.t.Errorf("the held request has the body %q", body)
		}
	})
}

func TestWithoutRoomARequestIsRefused(t *testing.T) {
	onBothTransports(t, rpc.Limits{BytesInFlight: 8 << 20}, func(_ *testing.T, r *rig) {
		c := r.dial()
		for i := range int32(7) {
			c.send(hold, i, make([]byte, 1<<20))
			c.works()
		}
		c.send(echo, 7, make([]byte, 2<<20))
		c.expect(7, SystemBusy)
		// Before 5.3.0 a producer would not try again after that.
		for version, want := range map[int]Status{409: ServiceNotAvailable, busyRetriedFrom: SystemBusy} {
			_, err := c.Write(framed(JSON, fmt.Sprintf(`{"code":310,"version":%d,"opaque":8}`, version), string(make([]byte, 2<<20))))
			must(r.t, err)
			c.expect(8, want)
		}
		c.works()
		if _, requests := r.Refusals(); requests != 3 {
			r.t.Errorf("%d refusals are counted", requests)
		}
	})
}

func TestNothingIsReadBehindASlowInlineHandler(t *testing.T) {
	onBothTransports(t, rpc.Limits{}, func(t *testing.T, r *rig) {
		c := r.dial()
		c.send(hold, 1, make([]byte, 8<<20))
		c.send(stall, 2, nil)
		ahead := AppendRequest(nil, JSON, echo, 3, nil, make([]byte, 1<<20))
		for sent := 0; ; sent++ {
			if sent == 48 {
				t.Fatal("the server took 48 MiB that it could not look at")
			}
			must(t, c.SetWriteDeadline(time.Now().Add(200*time.Millisecond)))
			if _, err := c.Write(ahead); errors.Is(err, os.ErrDeadlineExceeded) {
				break
			} else if err != nil {
				t.Fatalf("a client that only had to wait: %v", err)
			}
		}
		r.await("it is stalled", func() bool { return len(r.connections()) == 1 && r.connections()[0].held.Load() == 1 })
		// The other direction is not held up.
		r.connections()[0].Notify(echo, nil, make([]byte, 15<<20))
		_, err := io.CopyN(io.Discard, c, 15<<20)
		must(t, err)
		r.dial().works()
	})
}

func TestDecodedJSONCountsAsMemory(t *testing.T) {
	onBothTransports(t, rpc.Limits{BytesInFlight: 32 << 20}, func(_ *testing.T, r *rig) {
		c := r.dial()
		heartbeat := func(subscription string, count int) []byte {
			return []byte(`{"clientID":"c","consumerDataSet":[{"subscriptionDataSet":[{}` + strings.Repeat(","+subscription, count) + `]}]}`)
		}
		c.send(beat, 1, heartbeat(`{"topic":"orders","subString":"*","expressionType":"TAG","subVersion":1}`, 14_000))
		c.expect(1, Success)
		c.send(beat, 2, heartbeat(`{}`, 340_000))
		c.expect(2, SystemBusy)
	})
}

func TestStrangersLeaveRoomForUsers(t *testing.T) {
	const limit = 4 * MaxFrame
	security, err := auth.Open(authtest.New(t).Config())
	must(t, err)
	defer security.Close()
	r := &rig{t: t}
	r.Server = &Server{config: Config{Users: security.Users(), Limits: rpc.Limits{BytesInFlight: limit}, Logger: slog.New(slog.DiscardHandler)}, unsupported: &route{}}
	frame := AppendRequest(nil, JSON, echo, 1, nil, make([]byte, MaxFrame-200))
	var strangers []*Conn
	for range 8 {
		c := newConn(r.Server, &net.TCPAddr{})
		c.writePieces = func([][]byte) error { return nil }
		c.feed(frame[:len(frame)-1])
		strangers = append(strangers, c)
	}
	r.workers.Wait()
	if used := r.used.Load(); used < MaxFrame/2 || used > limit/4+8*smallFrame {
		t.Errorf("unfinished frames of strangers hold %d bytes of %d", used, limit)
	}
	for _, c := range strangers {
		c.dropPartial()
	}
	if used, unsigned := r.used.Load(), r.unsigned.Load(); used != 0 || unsigned != 0 {
		t.Errorf("%d bytes are still counted, %d of them unsigned", used, unsigned)
	}
}

func TestAClientThatDoesNotReadIsDropped(t *testing.T) {
	const limit = 8 << 20
	onBothTransports(t, rpc.Limits{BytesInFlight: limit}, func(t *testing.T, r *rig) {
		deaf := r.dial()
		deaf.works()
		r.await("it is dropped", func() bool {
			_, _ = deaf.Write(AppendRequest(nil, JSON, large, 1, nil, nil))
			if used := r.used.Load(); used > 2*limit {
				t.Fatalf("the server holds %d bytes", used)
			}
			return len(r.connections()) == 0
		})
		r.await("its replies are freed", func() bool { return r.used.Load() == 0 })
		r.dial().works()
	})
}

func TestAStalledFrameGivesUpItsMemory(t *testing.T) {
	onBothTransports(t, rpc.Limits{BytesInFlight: 8 << 20}, func(t *testing.T, r *rig) {
		c := r.dial()
		frame := AppendRequest(nil, JSON, echo, 1, nil, make([]byte, 5<<20))
		_, err := c.Write(frame[:len(frame)-1])
		must(t, err)
		c.expectClosed("a stalled frame")
	})
}

func TestConnectionsAreLimited(t *testing.T) {
	onBothTransports(t, rpc.Limits{Connections: 1}, func(_ *testing.T, r *rig) {
		first := r.dial()
		first.works()
		r.dial().expectClosed("one too many")
		if connections, _ := r.Refusals(); connections != 1 {
			r.t.Errorf("%d refusals are counted", connections)
		}
		first.Close()
		r.await("there is room", func() bool { return len(r.connections()) == 0 })
		r.dial().works()
	})
}

func TestOnlyIdleConnectionsAreClosed(t *testing.T) {
	onBothTransports(t, rpc.Limits{IdleTimeout: time.Second}, func(_ *testing.T, r *rig) {
		polling := r.dial()
		polling.send(hold, 1, nil)
		polling.works()
		r.dial().expectClosed("idle")
		close(r.release)
		polling.expect(1, Success)
	})
}

func TestARouteMustDeclareItsRights(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	if _, err := Serve(listener, Config{Routes: []Route{{Code: echo, Inline: func(*Request, Reply) {}}}}); err == nil {
		t.Error("it was served")
	}
}
