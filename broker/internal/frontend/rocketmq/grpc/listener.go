package grpc

import (
	"bufio"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
)

const (
	// greeting is how long a connection has to make its first authenticated call.
	greeting = 10 * time.Second
	// tlsHandshake is the first byte that a TLS client sends.
	tlsHandshake = 0x16
	// acceptPause follows a failure to accept, as when the process has no file left.
	acceptPause = 100 * time.Millisecond
)

func (s *Server) accept() {
	for {
		socket, err := s.listener.Accept()
		switch {
		case err != nil:
			if errors.Is(err, net.ErrClosed) || sleep.For(s.life, acceptPause) != nil {
				return
			}
			s.config.Logger.Debug("cannot accept a gRPC client", "error", err)
		case s.connections.Load() >= int64(s.limits.Connections):
			s.turnedAway.Add(1)
			socket.Close()
		default:
			s.connections.Add(1)
			s.running.Go(func() {
				defer s.connections.Add(-1)
				newConn(s, socket).serve()
			})
		}
	}
}

// open waits for the first byte, which tells TLS from plaintext.
func (s *Server) open(socket net.Conn) (net.Conn, error) {
	peeked := peekedConn{socket, bufio.NewReader(socket)}
	switch first, err := peeked.reader.Peek(1); {
	case err != nil:
		return nil, err
	case first[0] == tlsHandshake:
		secured := tls.Server(peeked, s.tls)
		return secured, secured.Handshake()
	case s.config.TLS != nil:
		return nil, errors.New("the server has a certificate, and takes no plaintext")
	}
	return peeked, nil
}

type peekedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c peekedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

// serverTLS offers HTTP/2 with the server's certificate, or with one that it makes up if there is none.
func serverTLS(own *tls.Config) *tls.Config {
	madeUp := sync.OnceValues(unsignedTLS)
	return &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (config *tls.Config, err error) {
		switch config = own; {
		case own == nil:
			config, err = madeUp()
		case own.GetConfigForClient != nil:
			config, err = own.GetConfigForClient(hello)
		}
		if err != nil {
			return nil, err
		}
		config = config.Clone()
		config.NextProtos = []string{"h2"}
		return config, nil
	}}
}

func unsignedTLS() (*tls.Config, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{Subject: pkix.Name{CommonName: "perigee"}, NotAfter: time.Now().AddDate(10, 0, 0)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}}}, err
}
