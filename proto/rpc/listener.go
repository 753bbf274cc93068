//go:build unix

package rpc

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"
)

// Listen listens on a TCP address, and says in plain words why it cannot.
func Listen(address string) (net.Listener, error) {
	ln, err := net.Listen("tcp", address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("cannot listen on %s: %w; stop the program that holds the port, or choose another", address, syscall.EADDRINUSE)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot listen on %s: %w", address, err)
	}
	return ln, nil
}

// pollListener is a netpoll.Listener. Netpoll's own closes its descriptor twice for each Close, and Kitex
// calls Close twice, so it would close whatever file or socket took that number in between.
type pollListener struct {
	file    *os.File
	fd      int
	address net.Addr

	polled chan struct{} // closed once netpoll has asked for the descriptor
	once   sync.Once

	mu       sync.Mutex
	released bool
}

func newPollListener(ln net.Listener) (*pollListener, error) {
	defer ln.Close()
	tcp, ok := ln.(*net.TCPListener)
	if !ok {
		return nil, fmt.Errorf("cannot serve on a %T", ln)
	}
	file, err := tcp.File()
	if err != nil {
		return nil, err
	}
	l := &pollListener{file: file, fd: int(file.Fd()), address: ln.Addr(), polled: make(chan struct{})}
	if err := syscall.SetNonblock(l.fd, true); err != nil {
		l.release()
		return nil, err
	}
	return l, nil
}

func (l *pollListener) Addr() net.Addr { return l.address }

func (l *pollListener) Fd() int {
	l.once.Do(func() { close(l.polled) })
	return l.fd
}

// Close does nothing, because netpoll still uses the descriptor after Kitex calls it. See release.
func (l *pollListener) Close() error { return nil }

func (l *pollListener) release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.released = true
	l.file.Close()
}

// Accept returns nil, nil when nobody is waiting, as netpoll expects.
func (l *pollListener) Accept() (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.released {
		return nil, nil
	}
	fd, peer, err := syscall.Accept(l.fd)
	if errors.Is(err, syscall.EAGAIN) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	syscall.CloseOnExec(fd)
	_ = syscall.SetsockoptInt(fd, syscall.IPPROTO_TCP, syscall.TCP_NODELAY, 1) // fails only if the peer has gone
	conn := &acceptedConn{fd: fd, local: l.address}
	switch peer := peer.(type) {
	case *syscall.SockaddrInet4:
		conn.remote = net.TCPAddr{IP: peer.Addr[:], Port: peer.Port}
	case *syscall.SockaddrInet6:
		conn.remote = net.TCPAddr{IP: peer.Addr[:], Port: peer.Port}
	}
	return conn, nil
}

// acceptedConn hands a descriptor to netpoll, which calls only these three methods and then owns it.
type acceptedConn struct {
	net.Conn
	fd     int
	local  net.Addr
	remote net.TCPAddr
}

func (c *acceptedConn) Fd() int              { return c.fd }
func (c *acceptedConn) LocalAddr() net.Addr  { return c.local }
func (c *acceptedConn) RemoteAddr() net.Addr { return &c.remote }
