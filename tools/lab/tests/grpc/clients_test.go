package grpc

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/internal/auth/authtest"
	"github.com/perigeemq/perigee/nameserver"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/await"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/lab/internal/outside"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

var (
	java   = outside.Maven("org.apache.rocketmq:rocketmq-client-java:5.2.2")
	python = outside.PyPI("rocketmq-python-client==5.1.2")
	node   = outside.NPM("rocketmq-client-nodejs@1.0.8")
)

func TestMain(m *testing.M) { outside.Main(m, java, python, node) }

func quickChecks(c *broker.Config) {
	c.TransactionCheckAfter, c.TransactionCheckInterval, c.TransactionChecks = 300*time.Millisecond, 500*time.Millisecond, 1000
}

// startCluster has two broker groups, so that the broker which the clients call must reach another.
func startCluster(t *testing.T) (c *fixture.Cluster, endpoint string) {
	c = fixture.Start(t, perigeetest.Config{Groups: 2, RocketMQ: true, Broker: func(c *broker.Config) {
		quickChecks(c)
		c.AutoCreateTopics = true
	}})
	return c, c.Nodes("b")[0].GRPCAddr()
}

// awaitFinished waits until a shared group has nothing left, and so many dead letters.
func awaitFinished(t *testing.T, client *admin.Client, group string, dead int64) {
	t.Helper()
	await.Until(t, "group "+group+" to finish", func() bool {
		d, err := client.DescribeGroup(t.Context(), group)
		page, failure := client.DeadLetters(t.Context(), admin.DeadLetterQuery{DeadLetterBox: admin.DeadLetterBox{Group: group}})
		return err == nil && failure == nil && d.Shared && len(d.Members) == 1 && page.Total == dead &&
			!slices.ContainsFunc(d.Queues, func(q admin.GroupQueue) bool { return q.Lag > 0 })
	})
}

func TestPythonAndNode(t *testing.T) {
	t.Parallel()
	idl := fixture.Get(filepath.Abs("../../../../broker/idl/rocketmq_grpc.proto"))(t)
	for language, test := range map[string]struct {
		kit  *outside.Kit
		main string
		more []string
	}{"python": {python, "python/client.py", []string{"descriptors"}}, "node": {node, "node/client.js", nil}} {
		t.Run(language, func(t *testing.T) {
			t.Parallel()
			test.kit.Need(t)
			c, endpoint := startCluster(t)
			groups := []string{language + "-simple", language + "-push"}
			run := test.kit.Start(t, outside.Program{
				Main: test.main, Scenes: slices.Concat(groups, test.more), Env: []string{"LAB_ENDPOINTS=" + endpoint, "LAB_IDL=" + idl},
			})
			for _, scene := range test.more {
				run.Await(t, scene)
			}
			for _, group := range groups {
				run.Await(t, group)
				awaitFinished(t, c.Admin(t), group, 0)
			}
		})
	}
}

// startSecured returns the endpoint of a broker with TLS and a user who has rights only to the topic and the group "signed".
func startSecured(t *testing.T) (endpoint, secret string) {
	endpoint = "127.0.0.1:8081" // nothing else is in this suite's namespace
	own := authtest.Rights{Send: []string{"signed"}, Consume: []string{"signed"}}
	files := authtest.New(t, authtest.User{Name: "signed", Topics: own, Groups: authtest.Rights{Consume: own.Consume}})
	routes := fixture.StartNameServer(t, nameserver.Config{TLSCert: files.Cert, TLSKey: files.Key, TLSCA: files.CA, AuthFile: files.Users})
	config := broker.Config{RocketMQGRPCListen: endpoint, TLSCert: files.Cert, TLSKey: files.Key, TLSCA: files.CA, AuthFile: files.Users}
	quickChecks(&config)
	fixture.StartBroker(t, routes.Addr(), config)
	operator := fixture.Get(admin.Connect(fixture.Bounded(t), perigee.Config{
		NameServers: []string{routes.Addr()}, CAFile: files.CA, User: authtest.Admin, Secret: perigee.Secret(files.Secret(authtest.Admin)),
	}))(t)
	defer operator.Close()
	await.NoError(t, func() error {
		_, err := operator.CreateTopic(t.Context(), admin.TopicSpec{Name: "signed", Queues: 2})
		return err
	})
	return endpoint, files.Secret("signed")
}

func TestJava(t *testing.T) {
	t.Parallel()
	java.Need(t)
	c, endpoint := startCluster(t)
	client := c.Admin(t)
	for _, group := range []string{"retries", "fifo-retries"} {
		setGroup(t, client, group, admin.GroupSettings{
			Ordered: new(strings.HasPrefix(group, "fifo")), MaxRetries: new(2), RetryDelays: []time.Duration{10 * time.Millisecond},
		})
	}
	c.SendAll(perigee.Message{Topic: "cross-over", Key: "customer", LookupKeys: []string{"k1"}, Headers: []perigee.Header{
		{Name: "note", Value: "first"}, {Name: "note", Value: "second"}, {Name: "empty"}, {Name: "binary", Value: "\xff"},
	}})
	fixture.Get(client.CreateTopic(fixture.Bounded(t), admin.TopicSpec{Name: "quota", Queues: 1}))(t)
	rate := int64(8 << 10)
	fixture.Get(client.SetQuota(fixture.Bounded(t), admin.QuotaTarget{Topic: "quota"}, admin.QuotaChange{SendRate: &rate, ConsumeRate: &rate}))(t)
	secure, secret := startSecured(t)
	traffic, stop := startTraffic(t), filepath.Join(t.TempDir(), "stop")

	scenes := []string{"traffic", "simple", "auto-created", "cross-over", "filters", "timers", "transactions", "retries", "fifo-retries", "signed", "quota", "slow"}
	run := java.Start(t, outside.Program{Sources: []string{"java"}, Main: "Scenarios", Scenes: scenes, Options: []string{
		"-Dlab.endpoints=" + endpoint, "-Dlab.secure=" + secure, "-Dlab.secret=" + secret, "-Dlab.traffic=" + traffic.endpoints, "-Dlab.stop=" + stop,
	}})
	for _, scene := range scenes {
		t.Run(scene, func(t *testing.T) {
			if scene == "traffic" {
				traffic.killAndExpand(t)
				fixture.Must(t, os.WriteFile(stop, nil, 0o600))
			}
			switch run.Await(t, scene); scene {
			case "simple", "slow":
				awaitFinished(t, client, scene, 0)
			case "retries", "fifo-retries":
				awaitFinished(t, client, scene, 1)
			case "cross-over":
				found := fixture.Get(client.Find(fixture.Bounded(t), admin.Query{Topic: scene, Key: "k2"}))(t).Messages
				if len(found) != 1 || found[0].Key != "shop" || found[0].Tag != "answered" || string(found[0].Body) != "from Java" ||
					!slices.Contains(found[0].Headers, perigee.Header{Name: "note", Value: "back"}) {
					t.Errorf("found %+v", found)
				}
			}
		})
	}
}

func setGroup(t *testing.T, client *admin.Client, name string, settings admin.GroupSettings) {
	t.Helper()
	fixture.Get(client.SetGroup(fixture.Bounded(t), name, admin.GroupChange{Set: settings}))(t)
}
