// Package nameserver runs a NameServer, which tells clients where the brokers and topics of one cluster are.
//
// NameServers share nothing and store nothing. Every broker reports to all of them, so any one is enough,
// and one that restarts is complete again within a second or two.
package nameserver

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/cloudwego/kitex/server"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/rpc"
	stub "github.com/perigeemq/perigee/proto/wire/nameserver"
)

// Config configures a NameServer. The zero value of each field means its default.
type Config struct {
	// Listen is the address to serve on; port 0 picks a free one. Default 127.0.0.1:7870.
	Listen string `toml:"listen" help:"address to serve brokers and clients on"`
	// ScanInterval is how often silent brokers are looked for. Default 10 s.
	ScanInterval time.Duration `toml:"scan_interval" help:"how often to look for silent brokers"`
	// BrokerExpiry is how long a broker may be silent before it is dropped. Keep it well above the
	// brokers' heartbeat interval. Default 120 s.
	BrokerExpiry time.Duration `toml:"broker_expiry" help:"how long a broker may be silent before it is dropped"`

	RocketMQListen string `toml:"rocketmq_listen" help:"address to serve RocketMQ's clients on, by convention port 9876 (default: off)"`

	TLSCert              string `toml:"tls_cert" help:"PEM file of this server's certificate; with it every listener takes only TLS"`
	TLSKey               string `toml:"tls_key" help:"PEM file of the certificate's key"`
	TLSCA                string `toml:"tls_ca" help:"PEM file of the authorities that sign the servers' certificates"`
	AuthFile             string `toml:"auth_file" help:"TOML file of users and their rights; with it every call needs credentials"`
	AllowUnauthenticated bool   `toml:"allow_unauthenticated" help:"listen beyond loopback although there is no auth_file"`

	MetricsListen string `toml:"metrics_listen" help:"address to serve metrics, health and readiness on (default: off)"`
	Pprof         bool   `toml:"pprof" help:"serve Go's profiles on metrics_listen too"`

	MaxConnections int           `toml:"max_connections" help:"most connections to one listener (default 10000)"`
	IdleTimeout    time.Duration `toml:"idle_timeout" help:"how long a connection may go without a request (default 5m)"`

	// Logger defaults to one that discards.
	Logger *slog.Logger `toml:"-"`
}

// DefaultConfig returns the defaults, spelt out.
func DefaultConfig() Config {
	return Config{Listen: "127.0.0.1:7870", ScanInterval: 10 * time.Second, BrokerExpiry: 120 * time.Second}
}

func (c *Config) limits() rpc.Limits {
	return rpc.Limits{Connections: c.MaxConnections, IdleTimeout: c.IdleTimeout}
}

// openSecurity reads the certificates and users, and checks that no listener is exposed without them.
func (c *Config) openSecurity() (*auth.Security, error) {
	security, err := auth.Open(auth.Config{
		TLSCert: c.TLSCert, TLSKey: c.TLSKey, TLSCA: c.TLSCA, AuthFile: c.AuthFile, AllowUnauthenticated: c.AllowUnauthenticated,
		Role: auth.NameServer, Logger: c.Logger,
	})
	if err != nil {
		return nil, err
	}
	err = cmp.Or(
		security.CheckExposure("listen", c.Listen), security.CheckExposure("rocketmq_listen", c.RocketMQListen),
		security.CheckExposure("metrics_listen", c.MetricsListen),
	)
	if err != nil {
		return nil, errors.Join(err, security.Close())
	}
	return security, nil
}

// Server is a running NameServer.
type Server struct {
	address  string
	security *auth.Security
	metrics  serverMetrics
	rocketMQ rocketMQEdge
	rpc      *rpc.Server
	stopScan context.CancelFunc
	scanner  sync.WaitGroup
}

// Start starts a NameServer, and returns once it serves.
func Start(config Config) (*Server, error) {
	defaults := DefaultConfig()
	config.Listen = cmp.Or(config.Listen, defaults.Listen)
	config.ScanInterval = cmp.Or(config.ScanInterval, defaults.ScanInterval)
	config.BrokerExpiry = cmp.Or(config.BrokerExpiry, defaults.BrokerExpiry)
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	if config.ScanInterval < 0 || config.BrokerExpiry < 0 {
		return nil, fmt.Errorf("scan_interval (%s) and broker_expiry (%s) must be positive", config.ScanInterval, config.BrokerExpiry)
	}

	security, err := config.openSecurity()
	if err != nil {
		return nil, err
	}
	listener, err := rpc.Listen(config.Listen)
	if err != nil {
		return nil, errors.Join(err, security.Close())
	}
	s := &Server{address: listener.Addr().String(), security: security}
	service := newService(config.Logger)
	s.metrics.init()
	serving := rpc.ServerConfig{
		Logger: config.Logger, TLS: security.SharedTLS(), Authenticate: security.Guard(rules),
		Limits: config.limits(), Observe: s.metrics.observeCall,
	}
	s.rpc, err = rpc.Serve(listener, serving, func(kitex server.Server) error {
		return stub.RegisterService(kitex, service)
	})
	if err != nil {
		return nil, errors.Join(err, security.Close())
	}
	ctx, cancel := context.WithCancel(context.Background())
	s.stopScan = cancel
	s.scanner.Go(func() { service.scan(ctx, config.ScanInterval, config.BrokerExpiry) })
	if err := errors.Join(s.serveRocketMQ(&config, service), s.serveMetrics(&config, service)); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// Addr returns the address that the server listens on.
func (s *Server) Addr() string { return s.address }

// Close stops the server and frees its port. It may be called more than once.
func (s *Server) Close() error {
	s.stopScan()
	s.scanner.Wait()
	return errors.Join(s.rocketMQ.close(), s.rpc.Close(), s.metrics.close(), s.security.Close())
}
