// Package perigee is the Go client of the Perigee message queue.
//
// Connect returns a Client, from which producers and consumers are made. In every config struct the zero
// value of a field means its default, and all fields are checked at construction. Errors work with
// errors.Is. Package admin manages topics and clusters.
package perigee

import (
	"context"
	"log/slog"

	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// Config says how to reach a cluster.
type Config struct {
	// NameServers are HOST:PORT addresses, 32 at most. Any one is enough, and the others are learned from it.
	// The default is the comma-separated list in PERIGEE_NAMESERVER, or else 127.0.0.1:7870.
	NameServers []string
	// Logger gets notes on what the client works around by itself. The default discards them.
	Logger *slog.Logger
}

// Client holds the routes and connections that its producers and consumers share. It is safe for
// concurrent use, and one is enough for a process.
type Client struct {
	cluster *cluster.Cluster
}

// Connect returns a client, or ErrNoNameServer if no NameServer answers. A cluster that has no brokers yet
// is no error. The context bounds only this call.
func Connect(ctx context.Context, config Config) (*Client, error) {
	c, err := cluster.Connect(ctx, cluster.Config(config))
	if err != nil {
		return nil, err
	}
	return &Client{cluster: c}, nil
}

// SetNameServers replaces the client's NameServers while it runs.
func (c *Client) SetNameServers(addresses []string) error { return c.cluster.SetNameServers(addresses) }

// Close closes the connections. Close producers and consumers first: what they still have under way fails
// with ErrClosed.
func (c *Client) Close() error { return c.cluster.Close() }
