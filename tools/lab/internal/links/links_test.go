package links

import (
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// connect returns both ends of a connection from this process to the host "server".
func connect(t *testing.T, n *Network) (f *Forwarder, caller, server net.Conn) {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("links needs Linux to tell who is calling")
	}
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	defer listener.Close()
	f, err = n.Forward("server", "127.0.0.1:0", listener.Addr().String())
	must(err)
	t.Cleanup(f.Close)
	caller, err = net.Dial("tcp", f.Addr())
	must(err)
	server, err = listener.Accept()
	must(err)
	t.Cleanup(func() {
		caller.Close()
		server.Close()
	})
	return f, caller, server
}

// receive reads one byte. A slow machine can only make a wrong success rarer, never fail a right outcome.
func receive(conn net.Conn, expected bool) error {
	patience := 50 * time.Millisecond
	if expected {
		patience = time.Minute
	}
	if err := conn.SetReadDeadline(time.Now().Add(patience)); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 1))
	return err
}

func TestRules(t *testing.T) {
	for name, test := range map[string]struct {
		self            Host
		rules           []Rule
		request, answer bool
	}{
		"both ways":            {"a", Between([]Host{"a"}, []Host{"server"}), false, false},
		"requests":             {"a", []Rule{{From: "a", To: "server"}}, false, true},
		"answers":              {"a", []Rule{{From: "server", To: "a"}}, true, false},
		"calls the other way":  {"a", []Rule{{From: "server", To: "a", Calls: true}}, true, true},
		"another caller":       {"a", Between([]Host{"b", Clients}, []Host{"server"}), true, true},
		"an unattached caller": {Clients, Between([]Host{Clients}, []Host{"server"}), false, false},
		"slow":                 {"a", []Rule{{From: "a", To: "server", Delay: time.Millisecond}}, true, true},
	} {
		t.Run(name, func(t *testing.T) {
			var n Network
			if test.self != Clients {
				n.Attach(test.self, os.Getpid())
			}
			_, caller, server := connect(t, &n)
			heal := n.Impose(test.rules...)
			var held []net.Conn
			for _, way := range []struct {
				from, to net.Conn
				open     bool
			}{{caller, server, test.request}, {server, caller, test.answer}} {
				if _, err := way.from.Write([]byte{1}); err != nil {
					t.Fatal(err)
				}
				err := receive(way.to, way.open)
				if way.open && err != nil || !way.open && !errors.Is(err, os.ErrDeadlineExceeded) {
					t.Fatalf("a way that is open=%v gave %v", way.open, err)
				}
				if !way.open {
					held = append(held, way.to)
				}
			}
			heal()
			for _, conn := range held {
				if err := receive(conn, true); err != nil {
					t.Fatalf("held bytes did not arrive after healing: %v", err)
				}
			}
		})
	}
}

func TestClosedForwarderLooksLikeADeadProcess(t *testing.T) {
	var n Network
	f, caller, server := connect(t, &n)
	// Until a byte has passed, the forwarder may still be dialling, and would reset the caller.
	if _, err := server.Write([]byte{1}); err != nil {
		t.Fatal(err)
	}
	if err := receive(caller, true); err != nil {
		t.Fatal(err)
	}
	f.Close()
	if err := receive(caller, true); !errors.Is(err, io.EOF) {
		t.Errorf("the open connection gave %v", err)
	}
	if _, err := net.Dial("tcp", f.Addr()); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a new connection gave %v", err)
	}
}
