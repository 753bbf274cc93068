// Package admin manages a Perigee cluster: its topics, broker groups and consumer groups, and look-ups of
// stored messages. Errors match those of package perigee.
//
// A call retries through a failover. It gives up when its context ends, or after 15 s of failures.
package admin

import (
	"context"
	"sync"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// describePolicy is for a call whose result may lack a broker group's share. It retries for about one failover.
var describePolicy = cluster.Policy{Patience: 3 * time.Second}

// Client is safe for concurrent use.
type Client struct {
	cluster *cluster.Cluster
	shared  bool // another client owns cluster
}

// Connect returns a client, or perigee.ErrNoNameServer if no NameServer answers.
func Connect(ctx context.Context, config perigee.Config) (*Client, error) {
	c, err := cluster.Connect(ctx, cluster.Config(config))
	if err != nil {
		return nil, err
	}
	return &Client{cluster: c}, nil
}

// ConnectTo returns a client of another cluster, such as the target of a migration, with the TLS settings, user
// and secret of c. With perigee.Config.NamedOnly, a cluster that is not named gets no credentials.
func (c *Client) ConnectTo(ctx context.Context, nameServers []string) (*Client, error) {
	other, err := c.cluster.ConnectTo(ctx, nameServers)
	if err != nil {
		return nil, err
	}
	return &Client{cluster: other}, nil
}

// LogInTo is that of perigee.Client.
func (c *Client) LogInTo(ctx context.Context, nameServers []string, user string, secret perigee.Secret) error {
	return c.cluster.LogInTo(ctx, nameServers, user, secret)
}

// Close ends the calls under way and closes the connections.
func (c *Client) Close() error {
	if c.shared {
		return nil
	}
	return c.cluster.Close()
}

// inParallel calls fn for each item, and returns the results in the items' order.
func inParallel[Item, Result any](items []Item, fn func(Item) (Result, error)) ([]Result, []error) {
	results, errs := make([]Result, len(items)), make([]error, len(items))
	var calls sync.WaitGroup
	for i, item := range items {
		calls.Go(func() { results[i], errs[i] = fn(item) })
	}
	calls.Wait()
	return results, errs
}
