package monitoring

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/nameserver"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/await"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/lab/internal/procs"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

const anyPort = "127.0.0.1:0"

// rig is one broker group, and a NameServer, that serve metrics.
type rig struct {
	*perigeetest.Cluster
	ctx        context.Context
	client     *perigee.Client
	producer   *perigee.Producer
	nameServer target
	brokers    map[string]target // by node
}

func newRig(t testing.TB, replicas int, adjust func(*broker.Config)) *rig {
	ports, err := procs.ReservePorts()
	fixture.Must(t, err)
	t.Cleanup(func() { ports.Close() })
	names, err := nameserver.Start(nameserver.Config{Listen: anyPort, MetricsListen: anyPort})
	fixture.Must(t, err)
	t.Cleanup(func() { fixture.Must(t, names.Close()) })

	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), 2*fixture.Patience)
	t.Cleanup(cancel)
	r := &rig{ctx: ctx, nameServer: target(names.MetricsAddr()), brokers: make(map[string]target)}
	r.Cluster = perigeetest.Start(t, perigeetest.Config{Replicas: replicas, RocketMQ: true, Broker: func(c *broker.Config) {
		fixture.Must(t, ports.Assign(&c.MetricsListen))
		r.brokers[c.Node], c.NameServers = target(c.MetricsListen), append(c.NameServers, names.Addr())
		if adjust != nil {
			adjust(c)
		}
	}})
	r.client = r.Connect(t)
	r.producer, err = r.client.NewProducer(perigee.ProducerConfig{})
	fixture.Must(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(ctx, time.Second) // the brokers may be stopped
		defer cancel()
		fixture.Must(t, r.producer.Close(ctx))
	})
	return r
}

func (r *rig) leader() target { return r.brokers[r.Leader("a").Name()] }

func (r *rig) follower() *perigeetest.Node {
	nodes := r.Nodes("a")
	if nodes[0] == r.Leader("a") {
		return nodes[1]
	}
	return nodes[0]
}

func (r *rig) send(t testing.TB, topic string, count, size int) {
	t.Helper()
	messages, body := make([]perigee.Message, count), make([]byte, size)
	for i := range messages {
		messages[i] = perigee.Message{Topic: topic, Tag: "paid", Body: body}
	}
	_, err := r.producer.SendBatch(r.ctx, messages)
	fixture.Must(t, err)
}

// target is a metrics_listen address.
type target string

// probe returns an error unless the path answers with that status.
func (g target) probe(path string, want int) error {
	response, err := http.Get("http://" + string(g) + path)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != want {
		return fmt.Errorf("%s%s answers %d, want %d", g, path, response.StatusCode, want)
	}
	return nil
}

type families map[string]*dto.MetricFamily

func (g target) scrape(t testing.TB) families {
	t.Helper()
	response, err := http.Get("http://" + string(g) + "/metrics")
	fixture.Must(t, err)
	defer response.Body.Close()
	parser := expfmt.NewTextParser(model.LegacyValidation)
	scraped, err := parser.TextToMetricFamilies(response.Body)
	fixture.Must(t, err)
	return scraped
}

// sum adds up the series of a selector such as "name label=value". A histogram stands for its count.
func (f families) sum(selector string) (sum float64, series int) {
	words := strings.Fields(selector)
	for _, m := range f[words[0]].GetMetric() {
		matched := 0
		for _, label := range m.Label {
			if slices.Contains(words[1:], label.GetName()+"="+label.GetValue()) {
				matched++
			}
		}
		if matched == len(words)-1 {
			sum += m.Gauge.GetValue() + m.Counter.GetValue() + float64(m.Histogram.GetSampleCount())
			series++
		}
	}
	return sum, series
}

// await waits until a selector has series, and their sum is from least to most.
func (g target) await(t testing.TB, selector string, least, most float64) {
	t.Helper()
	await.NoError(t, func() error {
		if sum, series := g.scrape(t).sum(selector); series == 0 || sum < least || sum > most {
			return fmt.Errorf("%s is %v in %d series, want %v to %v", selector, sum, series, least, most)
		}
		return nil
	})
}

func (g target) is(t testing.TB, selector string, want float64) {
	t.Helper()
	g.await(t, selector, want, want)
}

func (g target) reaches(t testing.TB, selector string, least float64) {
	t.Helper()
	g.await(t, selector, least, math.Inf(1))
}
