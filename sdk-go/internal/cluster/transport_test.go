//go:build unix

package cluster

import (
	"net"
	"testing"

	"github.com/perigeemq/perigee/sdk-go/internal/fake"
)

func TestAnotherPoolGetsTheDialer(t *testing.T) {
	ns := fake.StartNameServer(t)
	ns.Publish(fake.Cluster(1))
	c, err := Connect(t.Context(), Config{NameServers: []string{ns.Addr}, Dial: new(net.Dialer).DialContext})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	if c.ClientConfig().Dial == nil {
		t.Fatal("a backup through this configuration would bypass the application's dialer")
	}
}

func TestAnotherPoolGetsNoSecretThatItsClusterWouldNot(t *testing.T) {
	own, other := fake.StartNameServer(t), fake.StartNameServer(t)
	own.Publish(fake.Cluster(1))
	other.Publish(fake.Cluster(1))
	c, err := Connect(t.Context(), Config{NameServers: []string{own.Addr}, User: "alice", Secret: "her secret", NamedOnly: true, IgnoreEnv: true})
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()
	unnamed, err := c.ConnectTo(t.Context(), []string{other.Addr})
	if err != nil {
		t.Fatal(err)
	}
	defer unnamed.Close()
	if c.ClientConfig().Credentials == nil {
		t.Error("a backup of the client's own cluster would go without credentials")
	}
	if unnamed.ClientConfig().Credentials != nil {
		t.Error("a backup would give the secret to a cluster that is not named")
	}
}
