package remoting

import (
	"crypto/tls"
	"fmt"
	"net"

	"github.com/perigeemq/perigee/proto/ondemand"
	"github.com/perigeemq/perigee/proto/rpc"
)

const (
	// ownReadSize is the buffer that each connection keeps.
	ownReadSize = 8 << 10
	// readSize is the one that it borrows while more keeps coming.
	readSize = 64 << 10
)

// attach gives the connection its socket, and returns its reader, which has to run once. Plaintext moves to
// netpoll, read on demand like the native listeners'. Either way nothing is read while the reader serves a
// request, so what a client sends ahead waits in the kernel. On an error the socket is closed.
func (c *Conn) attach(socket net.Conn) (read func(), err error) {
	if config := c.server.config.TLS; config != nil {
		secure := tls.Server(socket, config)
		c.writePieces = func(pieces [][]byte) error {
			_, err := (*net.Buffers)(&pieces).WriteTo(secure)
			return err
		}
		// Closing the TLS connection would write to a client that may not be reading.
		c.hangUp = func() { socket.Close() }
		return func() { c.readTLS(secure) }, nil
	}
	tcp, ok := socket.(*net.TCPConn)
	if !ok {
		socket.Close()
		return nil, fmt.Errorf("cannot serve a %T", socket)
	}
	polled, err := ondemand.Open(tcp)
	if err != nil {
		return nil, err
	}
	c.writePieces, c.hangUp = polled.WritePieces, func() { polled.Close() }
	return func() { c.read(polled, func() { c.readBurst(polled) }) }, nil
}

func (c *Conn) readTLS(secure *tls.Conn) {
	c.reading.set(c.server.now())
	if err := secure.Handshake(); err != nil {
		c.server.warn(&c.server.malformed, c, "a RocketMQ client failed the TLS handshake", "error", err)
		return
	}
	c.reading.set(0)
	c.read(secure, func() {})
}

// read serves the stream until it ends, and calls more after a read that filled the buffer.
func (c *Conn) read(stream net.Conn, more func()) {
	for own := make([]byte, ownReadSize); c.ctx.Err() == nil; {
		buffer := c.reader.room()
		if buffer == nil {
			buffer = own
		}
		n, err := stream.Read(buffer)
		if c.feed(buffer[:n]); err != nil {
			return
		}
		if n == len(own) {
			more()
		}
	}
}

// readBurst serves what has arrived in larger pieces, if the server has memory to spare. It does not wait for
// more, and leaves an error for the next read to find.
func (c *Conn) readBurst(polled *ondemand.Conn) {
	s := c.server
	if c.reader.room() != nil || !s.canSpare(readSize) {
		return
	}
	s.used.Add(readSize)
	defer s.used.Add(-readSize)
	buffer := rpc.GetBuffer(readSize)[:readSize]
	defer rpc.PutBuffer(buffer)
	for n := readSize; n == readSize && c.reader.room() == nil && c.ctx.Err() == nil; {
		n, _ = polled.ReadAtLeast(buffer, 0)
		c.feed(buffer[:n])
	}
}
