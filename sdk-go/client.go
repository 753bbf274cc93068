// Package perigee is the Go client of the Perigee message queue.
//
// Connect returns a Client, from which producers and consumers are made. In every config struct the zero
// value of a field means its default, and all fields are checked at construction. Errors work with
// errors.Is. Package admin manages topics and clusters.
package perigee

import (
	"context"
	"crypto/tls"
	"log/slog"
	"net"

	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/requests"
	"github.com/perigeemq/perigee/sdk-go/internal/shared"
)

// Secret is a string that prints, logs and marshals as [redacted].
type Secret = cluster.Secret

// Config says how to reach a cluster, and any other that its topics migrate to.
type Config struct {
	// NameServers are HOST:PORT addresses, 32 at most. Any one is enough, and the others are learned from it.
	// The default is the comma-separated list in PERIGEE_NAMESERVER, or else 127.0.0.1:7870.
	NameServers []string

	// TLS, if set, is used for every connection. Leave its ServerName empty, so that each server is checked
	// against its own address. The default is plaintext, unless there is a CAFile.
	TLS *tls.Config
	// CAFile is a PEM file of the authorities to trust. It turns TLS on, takes the place of TLS.RootCAs, and is
	// read again each second. If TLS is nil too, the default is PERIGEE_TLS_CA.
	CAFile string
	// User is a name in the servers' users file. The default is PERIGEE_USER.
	User string
	// Secret is the user's secret, for the life of the client. Without TLS it crosses the network in the clear.
	// If SecretFile is empty too, the defaults are PERIGEE_SECRET and PERIGEE_SECRET_FILE.
	Secret Secret
	// SecretFile holds the secret instead, and is read again each second. Brokers that begin to refuse it are
	// tried for two minutes more, in case the file is about to change.
	SecretFile string
	// OtherNameServers are those of clusters that topics migrate to or from, and that may be given User and its
	// secret. A cluster that is not named gets them only if its certificate is from CAFile or TLS.RootCAs, or if it
	// proves that it has the secret already. The default is the comma-separated list in PERIGEE_OTHER_NAMESERVERS.
	OtherNameServers []string
	// NamedOnly withholds them from every cluster that is not named here, even one given to admin's ConnectTo. It is
	// for a service that takes such addresses from its own users.
	NamedOnly bool
	// IgnoreEnv takes no default from the environment, for a program that uses more than one cluster.
	IgnoreEnv bool
	// NoAutoCreate makes a send to a missing topic fail with ErrTopicNotFound, even where the cluster would create it.
	NoAutoCreate bool

	// Dial opens every connection, for example through a proxy. The network is "tcp", and ctx ends after 3 s at the
	// latest. TLS, if it is on, is laid over the result. The default is a net.Dialer's DialContext. A plaintext
	// connection runs on netpoll only if it is a *net.TCPConn.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)

	// Logger gets notes on what the client works around by itself. The default discards them.
	Logger *slog.Logger
}

// Client holds the routes and connections that its producers and consumers share. It is safe for
// concurrent use, and one is enough for a process.
type Client struct {
	cluster *cluster.Cluster
	replier *requests.Replier
	acks    shared.Acknowledger
}

// Connect returns a client, or ErrNoNameServer if no NameServer answers, or ErrUnauthenticated. A cluster that
// has no brokers yet is no error. The context bounds only this call.
func Connect(ctx context.Context, config Config) (*Client, error) {
	c, err := cluster.Connect(ctx, cluster.Config(config))
	if err != nil {
		return nil, err
	}
	return &Client{cluster: c, replier: requests.NewReplier(c)}, nil
}

// SetNameServers replaces the client's NameServers while it runs.
func (c *Client) SetNameServers(addresses []string) error { return c.cluster.SetNameServers(addresses) }

// LogInTo gives the client another user for the cluster at nameServers, which topics migrate to or from. It fails
// with ErrUnauthenticated if that cluster refuses the user. The secret goes to no other cluster.
func (c *Client) LogInTo(ctx context.Context, nameServers []string, user string, secret Secret) error {
	return c.cluster.LogInTo(ctx, nameServers, user, secret)
}

// Close closes the connections. Close producers and consumers first: what they still have under way fails
// with ErrClosed.
func (c *Client) Close() error { return c.cluster.Close() }
