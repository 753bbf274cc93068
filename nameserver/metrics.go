package nameserver

import (
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
)

// serverMetrics is what the NameServer tells Prometheus.
type serverMetrics struct{}

func (m *serverMetrics) init() {}

func (m *serverMetrics) observeCall(string, time.Duration, errcode.Code) {}

func (m *serverMetrics) close() error { return nil }

func (s *Server) serveMetrics(*Config, *service) error { return nil }
