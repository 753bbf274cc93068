package broker

import (
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
)

// brokerMetrics is what the broker tells Prometheus.
type brokerMetrics struct{}

func (m *brokerMetrics) init() {}

func (m *brokerMetrics) observeCall(string, time.Duration, errcode.Code) {}

func (m *brokerMetrics) close() error { return nil }

func (b *Broker) serveMetrics(*services) error { return nil }
