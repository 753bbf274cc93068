package auth

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"time"
)

// identity is one version of the TLS files.
type identity struct {
	certificate *tls.Certificate // nil for an Edge that has only tls_ca
	authorities *x509.CertPool   // nil for an Edge without tls_ca
}

func (s *Security) loadIdentity(files fileSet) error {
	c := &s.config
	// All are read before any is judged, so that a change to any of them is noticed after a failure.
	var faults []error
	read := func(key, path string) []byte {
		if path == "" {
			return nil
		}
		text, err := files.read(path)
		if err != nil {
			faults = append(faults, fmt.Errorf("%s: cannot read %.200q: %w", key, firstLine(path), err))
		}
		return text
	}
	certificate, key, authorities := read("tls_cert", c.TLSCert), read("tls_key", c.TLSKey), read("tls_ca", c.TLSCA)
	err := errors.Join(faults...)
	if err != nil {
		return err
	}
	id := &identity{}
	if c.TLSCA != "" {
		if id.authorities, err = parseAuthorities(authorities); err != nil {
			return fmt.Errorf("tls_ca: %s: %w", c.TLSCA, err)
		}
	}
	if c.TLSCert != "" {
		if id.certificate, err = c.keyPair(certificate, key, id.authorities); err != nil {
			return err
		}
	}
	s.identity.Store(id)
	return nil
}

// firstLine keeps a key that was pasted in place of its path out of an error.
func firstLine(path string) string {
	line, _, _ := bytes.Cut([]byte(path), []byte("\n"))
	return string(line)
}

func (c *Config) keyPair(certificate, key []byte, authorities *x509.CertPool) (*tls.Certificate, error) {
	chain, err := parseCertificates(certificate)
	if err == nil {
		err = checkChain(chain, authorities, c.Role)
	}
	if err != nil {
		return nil, fmt.Errorf("tls_cert: %s: %w", c.TLSCert, err)
	}
	if bytes.Contains(key, []byte("ENCRYPTED")) {
		return nil, fmt.Errorf("tls_key: %s: the key has a passphrase; take it off with openssl pkey", c.TLSKey)
	}
	pair, err := tls.X509KeyPair(trimLines(certificate), trimLines(key))
	if err != nil {
		return nil, fmt.Errorf("tls_key: %s is not the PEM key of %s: %w", c.TLSKey, c.TLSCert, err)
	}
	return &pair, nil
}

// checkChain finds now what would otherwise fail every handshake.
func checkChain(chain []*x509.Certificate, authorities *x509.CertPool, role Role) error {
	leaf := chain[0]
	if now := time.Now(); now.Before(leaf.NotBefore) || now.After(leaf.NotAfter) {
		return fmt.Errorf("the certificate is valid only from %s to %s", leaf.NotBefore.Format(time.RFC3339), leaf.NotAfter.Format(time.RFC3339))
	}
	if role == Edge {
		return nil
	}
	if !slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageServerAuth) || role == Broker && !slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageClientAuth) {
		return errors.New("the first certificate is not a server's; issue it with extendedKeyUsage=serverAuth,clientAuth")
	}
	if len(leaf.DNSNames)+len(leaf.IPAddresses) == 0 {
		return errors.New("the certificate names no host; issue it with a subjectAltName")
	}
	between := x509.NewCertPool()
	for _, certificate := range chain[1:] {
		between.AddCert(certificate)
	}
	if _, err := leaf.Verify(x509.VerifyOptions{Roots: authorities, Intermediates: between}); err != nil {
		return fmt.Errorf("tls_ca does not vouch for the certificate: %w", err)
	}
	return nil
}

// parseAuthorities returns the certificates of a PEM text. Unlike AppendCertsFromPEM, it skips no damaged one.
func parseAuthorities(text []byte) (*x509.CertPool, error) {
	certificates, err := parseCertificates(text)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	for _, certificate := range certificates {
		pool.AddCert(certificate)
	}
	return pool, nil
}

func parseCertificates(text []byte) ([]*x509.Certificate, error) {
	var certificates []*x509.Certificate
	for block, rest := pem.Decode(trimLines(text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			continue
		}
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("certificate %d: %w", len(certificates)+1, err)
		}
		certificates = append(certificates, certificate)
	}
	switch begun := bytes.Count(text, []byte("-----BEGIN CERTIFICATE-----")); {
	case begun == 0:
		return nil, errors.New("there is no -----BEGIN CERTIFICATE----- line; the file must be PEM")
	case begun != len(certificates):
		return nil, fmt.Errorf("%d certificates begin, but only %d are whole PEM blocks", begun, len(certificates))
	}
	return certificates, nil
}

// trimLines takes off the indentation that PEM gets on its way through YAML, and evens out the ends of lines.
func trimLines(text []byte) []byte {
	var trimmed []byte
	for line := range bytes.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' || r == '\r' }) {
		trimmed = append(append(trimmed, bytes.TrimSpace(line)...), '\n')
	}
	return trimmed
}

func (s *Security) hasCertificate() bool { return s != nil && s.config.TLSCert != "" }

// ServerTLS is for a listener that only clients call. It asks for no certificate, so that a browser shows no
// dialog. It is nil without TLS.
func (s *Security) ServerTLS() *tls.Config {
	if !s.hasCertificate() {
		return nil
	}
	return &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.identity.Load().certificate, nil },
	}
}

// SharedTLS is for a listener that both clients and servers call. Servers show their certificate. It is nil
// without TLS.
func (s *Security) SharedTLS() *tls.Config { return s.mutualTLS(tls.VerifyClientCertIfGiven) }

// PeerTLS is for a listener that only servers may call. It is nil without TLS.
func (s *Security) PeerTLS() *tls.Config { return s.mutualTLS(tls.RequireAndVerifyClientCert) }

func (s *Security) mutualTLS(policy tls.ClientAuthType) *tls.Config {
	if !s.hasCertificate() {
		return nil
	}
	return &tls.Config{
		MinVersion: tls.VersionTLS12,
		GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
			id := s.identity.Load()
			authorities := id.authorities
			if authorities == nil {
				authorities = x509.NewCertPool() // nil would mean the system's
			}
			return &tls.Config{
				MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{*id.certificate},
				ClientAuth: policy, ClientCAs: authorities, VerifyConnection: requireServerUsage,
				SessionTicketsDisabled: true,
			}, nil
		},
	}
}

// requireServerUsage keeps a client's certificate from passing as a server's where one authority signs both.
func requireServerUsage(state tls.ConnectionState) error {
	if len(state.PeerCertificates) > 0 && !slices.Contains(state.PeerCertificates[0].ExtKeyUsage, x509.ExtKeyUsageServerAuth) {
		return errors.New("the caller's certificate is not a server's: it lacks the serverAuth usage")
	}
	return nil
}

func (s *Security) clientTLS() *tls.Config {
	id := s.identity.Load()
	config := &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: id.authorities}
	if s.config.Role == Broker {
		config.Certificates = []tls.Certificate{*id.certificate}
	}
	return config
}
