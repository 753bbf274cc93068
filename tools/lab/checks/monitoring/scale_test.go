package monitoring

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

var (
	manyQueues = flag.Int("queues", 50_000, "queues in BenchmarkScrape, all read by one group")
	manyGroups = flag.Int("groups", 9_999, "further consumer groups in BenchmarkScrape")
)

// BenchmarkScrape times scrapes of a large broker, and the slowest of the sends that go on beside them. It
// then sends for as long without scrapes, to compare.
func BenchmarkScrape(b *testing.B) {
	r := newRig(b, 1, nil)
	r.CreateTopic(b, "wide", *manyQueues)
	r.CreateTopic(b, "orders", 8)
	fixture.Must(b, r.consumer(b, reading("wide", "wide")).Close(r.ctx))
	var joins errgroup.Group
	joins.SetLimit(32)
	for i := range *manyGroups {
		joins.Go(func() error {
			consumer, err := r.client.NewConsumer(r.ctx, reading(fmt.Sprint("g", i), "orders"))
			if err != nil {
				return err
			}
			return consumer.Close(r.ctx)
		})
	}
	fixture.Must(b, joins.Wait())
	leader := r.leader()
	r.send(b, "orders", 1, 1)

	slowestSend := func(during func()) (milliseconds float64) {
		var sender errgroup.Group
		var over atomic.Bool
		sender.Go(func() error {
			for ; !over.Load(); time.Sleep(time.Millisecond) {
				began := time.Now()
				if _, err := r.producer.Send(r.ctx, &perigee.Message{Topic: "orders"}); err != nil {
					return err
				}
				milliseconds = max(milliseconds, time.Since(began).Seconds()*1000)
			}
			return nil
		})
		during()
		over.Store(true)
		fixture.Must(b, sender.Wait())
		return milliseconds
	}
	b.ReportMetric(slowestSend(func() {
		for b.Loop() {
			response, err := http.Get("http://" + string(leader) + "/metrics")
			fixture.Must(b, err)
			_, err = io.Copy(io.Discard, response.Body)
			fixture.Must(b, errors.Join(err, response.Body.Close()))
		}
	}), "ms/slowest-send")
	b.ReportMetric(slowestSend(func() { time.Sleep(b.Elapsed()) }), "ms/slowest-send-unscraped")
}
