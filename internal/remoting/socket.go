package remoting

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/cloudwego/netpoll"
)

const (
	readSize = 64 << 10
	// tlsReadSize is kept by each TLS connection. Records are at most 16 KiB.
	tlsReadSize = 8 << 10
	// maxBacklog bounds what netpoll has read ahead of one connection's reader.
	maxBacklog = 4 * MaxFrame
)

// attachNetpoll moves a socket from Go's poller to netpoll's, where an idle one costs no goroutine. Nothing is
// served until start is called.
func (c *Conn) attachNetpoll(socket net.Conn) (start func(), err error) {
	fd, err := duplicate(socket)
	if err = errors.Join(err, socket.Close()); err != nil {
		return nil, err
	}
	polled, err := netpoll.NewFDConnection(fd)
	if err != nil {
		return nil, err
	}
	c.socket, c.hangUp = polled, func() { polled.Close() }
	return func() {
		// Neither fails. Netpoll runs the callback only while no drain does.
		_ = polled.AddCloseCallback(func(netpoll.Connection) error { c.ended(); return nil })
		_ = polled.SetOnRequest(func(context.Context, netpoll.Connection) error { c.drain(polled.Reader()); return nil })
		if !polled.IsActive() {
			c.Close() // the peer may have left before there was a callback
		}
	}, nil
}

func duplicate(socket net.Conn) (fd int, err error) {
	tcp, ok := socket.(*net.TCPConn)
	if !ok {
		return 0, fmt.Errorf("cannot serve a %T", socket)
	}
	raw, err := tcp.SyscallConn()
	if err != nil {
		return 0, err
	}
	failure := raw.Control(func(original uintptr) {
		syscall.ForkLock.RLock()
		defer syscall.ForkLock.RUnlock()
		if fd, err = syscall.Dup(int(original)); err == nil {
			syscall.CloseOnExec(fd)
		}
	})
	return fd, errors.Join(failure, err)
}

// drain serves what has arrived. Netpoll cannot be told to stop reading, so the reader never waits: what
// the server has no room for is refused, and a client that outruns even the refusals is dropped.
func (c *Conn) drain(input netpoll.Reader) {
	s, counted := c.server, 0
	for {
		waiting := input.Len()
		total := s.backlog.Add(int64(waiting - counted))
		if counted = waiting; waiting == 0 {
			return
		}
		if waiting > maxBacklog || waiting > smallBacklog && total > s.config.Limits.BytesInFlight {
			c.drop("it sends faster than the server reads")
		}
		// None of these fails within what has arrived.
		if c.ctx.Err() != nil {
			_ = input.Skip(waiting)
		} else {
			data, _ := input.Next(min(waiting, readSize))
			c.feed(data)
		}
		_ = input.Release()
	}
}

// attachTLS is attachNetpoll for TLS, which needs a connection that blocks.
func (c *Conn) attachTLS(socket net.Conn) (start func(), err error) {
	secure := tls.Server(socket, c.server.config.TLS)
	// Closing the TLS connection would write to a client that may not be reading.
	c.socket, c.hangUp = secure, func() { socket.Close() }
	read := func() {
		defer c.ended()
		c.reading.set(c.server.now())
		if err := secure.Handshake(); err != nil {
			c.server.warn(&c.server.malformed, c, "a RocketMQ client failed the TLS handshake", "error", err)
			return
		}
		c.reading.set(0)
		for buffer := make([]byte, tlsReadSize); c.ctx.Err() == nil; {
			n, err := secure.Read(buffer)
			if c.feed(buffer[:n]); err != nil {
				return
			}
		}
	}
	return func() { c.server.workers.Go(read) }, nil
}
