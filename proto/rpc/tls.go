package rpc

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
)

// modern returns a copy of config that insists on TLS 1.3.
func modern(config *tls.Config) *tls.Config {
	config = config.Clone()
	config.MinVersion = tls.VersionTLS13
	return config
}

// recordReader ends every read at the end of a TLS record. crypto/tls keeps its input buffer for the life of
// a connection, and that grows to more than twice the size of a record if it ever holds parts of two.
type recordReader struct {
	net.Conn
	in   *bufio.Reader
	left int // of the current record
}

func byRecord(socket net.Conn) net.Conn {
	return &recordReader{Conn: socket, in: bufio.NewReaderSize(socket, 1<<10)}
}

func (r *recordReader) Read(p []byte) (int, error) {
	if r.left == 0 {
		header, err := r.in.Peek(5) // type, version and length
		if err != nil {
			return 0, err
		}
		r.left = len(header) + int(binary.BigEndian.Uint16(header[3:]))
	}
	n, err := r.in.Read(p[:min(len(p), r.left)])
	r.left -= n
	return n, err
}

func clientHandshake(ctx context.Context, socket net.Conn, config *tls.Config, address string) (net.Conn, error) {
	config = modern(config)
	if config.ServerName == "" {
		config.ServerName, _, _ = net.SplitHostPort(address) // it has been dialled, so it splits
	}
	limited, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	secure := tls.Client(socket, config)
	err := secure.HandshakeContext(limited)
	switch {
	case err == nil:
		return secure, nil
	case limited.Err() != nil:
		return nil, fmt.Errorf("no answer to the TLS handshake within %v", dialTimeout)
	}
	return nil, fmt.Errorf("TLS handshake: %w", err)
}

// explainHandshake returns the cause and the cure of an error that comes of how either side's TLS is set up,
// and nil for any other. Its code is final, because trying again would only hide it.
func explainHandshake(address string, err error) *errcode.Error {
	fail := func(format string, args ...any) *errcode.Error {
		return errcode.New(errcode.Unauthenticated, "TLS with %s failed: %s", address, fmt.Sprintf(format, args...))
	}
	if record, ok := errors.AsType[tls.RecordHeaderError](err); ok && record.Conn != nil {
		return fail("the server does not speak TLS; turn TLS off in the client, or give the server a certificate")
	}
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		return fail("the server's certificate is signed by an unknown authority; give the client that authority's certificate")
	}
	if wrong, ok := errors.AsType[x509.HostnameError](err); ok {
		return fail("the server's certificate is for another name (%q); connect by a name that it has, or issue one for %q", wrong.Error(), wrong.Host)
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](err); ok && invalid.Reason == x509.Expired {
		return fail("the server's certificate has expired or is not yet valid (%s); renew it, or correct this machine's clock", invalid.Detail)
	}
	if unverified, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fail("the server's certificate is not acceptable (%q); issue it again", unverified.Err.Error())
	}
	// crypto/tls exports no type for an alert that it has received.
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" {
		switch text := alert.Err.Error(); {
		case strings.Contains(text, "certificate"):
			return fail("the server refused the client's certificate (%s); give the client a current one from an authority that the server trusts", text)
		case strings.Contains(text, "protocol version"):
			return fail("the server does not offer TLS 1.3; check that the address is of a Perigee server")
		}
	}
	return nil
}
