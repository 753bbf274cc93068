package perigeetest_test

import (
	"fmt"
	"os"
	"slices"
	"testing"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

func send(t *testing.T, c *perigeetest.Cluster, body string) {
	t.Helper()
	producer, err := c.Connect(t).NewProducer(perigee.ProducerConfig{})
	if err != nil {
		t.Fatal(err)
	}
	defer producer.Close(t.Context())
	if _, err := producer.Send(t.Context(), &perigee.Message{Topic: "orders", Key: "k", Body: []byte(body)}); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, c *perigeetest.Cluster, want ...string) {
	t.Helper()
	found, err := c.Admin(t).Find(t.Context(), admin.Query{Topic: "orders", Key: "k"})
	var got []string
	for _, m := range found.Messages {
		got = append(got, string(m.Body))
	}
	if err != nil || !slices.Equal(got, want) {
		t.Fatalf("got %q, %v; want %q", got, err, want)
	}
}

func TestServersComeBackWhereTheyWere(t *testing.T) {
	t.Parallel()
	c := perigeetest.Start(t, perigeetest.Config{})
	c.CreateTopic(t, "orders", 2)
	send(t, c, "before")
	node := c.Leader("a")
	node.Stop()
	c.StopNameServer()
	node.Start()
	c.StartNameServer()
	c.WaitReady()
	send(t, c, "after")
	expect(t, c, "before", "after")
}

func TestAWipedLeaderRejoins(t *testing.T) {
	t.Parallel()
	c := perigeetest.Start(t, perigeetest.Config{Groups: 2, Replicas: 3})
	status, err := c.Admin(t).ClusterStatus(t.Context())
	if err != nil || !status.Writable() || len(status.Groups) != 2 || len(status.Groups[1].Replicas) != 3 {
		t.Fatalf("straight after Start, the status is %+v, %v", status, err)
	}
	c.CreateTopic(t, "orders", 1)
	topic, err := c.Admin(t).DescribeTopic(t.Context(), "orders")
	if err != nil {
		t.Fatal(err)
	}
	group := topic.Queues[0].Group
	send(t, c, "before")
	old := c.Leader(group)
	old.Wipe()
	if _, err := os.Stat(old.Dir()); !os.IsNotExist(err) {
		t.Fatalf("the wiped directory gave %v", err)
	}
	if c.Leader(group) == old {
		t.Fatal("the stopped node still leads")
	}
	send(t, c, "after")
	old.Start()
	c.WaitReady()
	if err := c.Admin(t).TransferLeadership(t.Context(), group, old.Name()); err != nil {
		t.Fatal(err)
	}
	if got := c.Leader(group); got != old {
		t.Fatalf("%s leads; want %s", got.Name(), old.Name())
	}
	expect(t, c, "before", "after")
}

func ExampleStart() {
	_ = func(t *testing.T) { // func TestOrders
		cluster := perigeetest.Start(t, perigeetest.Config{Replicas: 3})
		cluster.CreateTopic(t, "orders", 4)
		producer, err := cluster.Connect(t).NewProducer(perigee.ProducerConfig{})
		if err != nil {
			t.Fatal(err)
		}
		defer producer.Close(t.Context())

		cluster.Leader("a").Stop()
		fmt.Println(producer.Send(t.Context(), &perigee.Message{Topic: "orders", Body: []byte("still taken")}))
	}
}
