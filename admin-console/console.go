// Package console runs Perigee's web console: pages for operators, and the JSON API behind them.
//
// A console stores nothing, so any number may serve one cluster. It has no login: whoever can reach its
// address can change the cluster. docs/console.md is its manual.
package console

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/perigeemq/perigee/admin-console/internal/api"
	"github.com/perigeemq/perigee/admin-console/internal/monitor"
	"github.com/perigeemq/perigee/admin-console/internal/web"
	"github.com/perigeemq/perigee/proto/names"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

// Config configures a console. The zero value of each field means its default.
type Config struct {
	// Listen is the address to serve on; port 0 picks a free one.
	Listen string `toml:"listen" help:"address to serve the pages and the API on (default 127.0.0.1:7875)"`
	// NameServers need not be up yet.
	NameServers []string `toml:"nameserver" help:"NameServers of the cluster (default: PERIGEE_NAMESERVER, else 127.0.0.1:7870)"`
	// Hosts guards against DNS rebinding: a request that names any other host is refused.
	Hosts []string `toml:"hosts" help:"host names that the console is reached by, besides localhost and the address it listens on"`
	// SampleInterval is the time between two points of a chart, which has 180.
	SampleInterval time.Duration `toml:"sample_interval" help:"how often throughput and lag are sampled, from 100ms to 10m (default 5s)"`
	// Logger gets a line for each change that is asked for. The default discards them.
	Logger *slog.Logger `toml:"-"`
}

func (c Config) check() error {
	if c.SampleInterval < 100*time.Millisecond || c.SampleInterval > 10*time.Minute {
		return fmt.Errorf("sample_interval is %s; it must be from 100ms to 10m", c.SampleInterval)
	}
	for _, address := range c.NameServers {
		if err := names.CheckAddress("nameserver", address); err != nil {
			return err
		}
	}
	for _, host := range c.Hosts {
		if net.ParseIP(host) == nil && (host == "" || strings.ContainsAny(host, ":/* ")) {
			return fmt.Errorf("hosts has %q; give a name such as console.example.com, with no scheme, port or wildcard", host)
		}
	}
	return nil
}

// Server is a running console.
type Server struct {
	address string
	close   func() error
}

// Start starts a console, and returns once it serves.
func Start(config Config) (*Server, error) {
	config.Listen = cmp.Or(config.Listen, "127.0.0.1:7875")
	config.SampleInterval = cmp.Or(config.SampleInterval, 5*time.Second)
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	if err := config.check(); err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return nil, err
	}
	listenHost, _, _ := net.SplitHostPort(config.Listen)
	cluster := monitor.Start(perigee.Config{NameServers: config.NameServers}, config.SampleInterval, config.Logger)
	requests, cancel := context.WithCancel(context.Background())
	server := &http.Server{
		Handler:           web.New(api.New(cluster), append([]string{listenHost}, config.Hosts...), config.Logger),
		BaseContext:       func(net.Listener) context.Context { return requests },
		ErrorLog:          slog.NewLogLogger(config.Logger.Handler(), slog.LevelWarn),
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       time.Minute,
		WriteTimeout:      web.LongestRequest + time.Minute,
		IdleTimeout:       2 * time.Minute,
		MaxHeaderBytes:    64 << 10,
	}
	served := make(chan struct{})
	go func() {
		defer close(served)
		_ = server.Serve(listener) // it retries what can pass, and so ends only at Close
	}()
	return &Server{address: listener.Addr().String(), close: sync.OnceValue(func() error {
		cancel()
		err := server.Close()
		<-served
		cluster.Close()
		return err
	})}, nil
}

// Addr returns the HOST:PORT that the console listens on.
func (s *Server) Addr() string { return s.address }

// Close stops the console and ends the requests under way. It may be called more than once.
func (s *Server) Close() error { return s.close() }
