package admin

import "github.com/perigeemq/perigee/proto/rpc"

// Transport returns the client's NameServers, TLS settings and credentials, as a broker.Remote takes them
// for a backup or a restore. They follow the secret file and the CA file until the client is closed.
func (c *Client) Transport() (nameServers []string, config rpc.ClientConfig) {
	return c.cluster.NameServers(), c.cluster.ClientConfig()
}
