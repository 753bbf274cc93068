package consumer

import (
	"context"
	"log/slog"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// Gap is perigee.Gap.
type Gap struct {
	Topic      string
	Queue      int
	First, End int64
	Lost       bool
	Retries    bool
}

// reportGap tells the application of a gap, unless the stream is no longer read. Messages that the group had
// finished when retention took them are no part of it. Call it without c.mu.
func (c *Consumer) reportGap(s *stream, gap *wire.Gap) {
	c.mu.Lock()
	missed, lost := []span{{first: gap.First, end: gap.End}}, gap.Cause == wire.GapCause_Lost
	if s.stopped {
		missed = nil
	} else if !lost {
		missed = s.ledger.unfinished(missed[0], s.skipped)
	}
	c.mu.Unlock()
	for _, part := range missed {
		c.announceGap(Gap{Topic: s.topic.name, Queue: s.source.Queue, First: part.first, End: part.end, Lost: lost, Retries: s.cursor.Lane != ""})
	}
}

func (c *Consumer) announceGap(g Gap) {
	if c.config.OnGap != nil {
		c.reporting.Lock()
		defer c.reporting.Unlock()
		c.config.OnGap(g)
		return
	}
	if g.First == g.End {
		c.alerts.Warn("a broker group or cluster was lost for good, with an unknown number of messages", "topic", g.Topic, "queue", g.Queue)
		return
	}
	text := "messages were deleted before they were consumed"
	if g.Lost {
		text = "the brokers lost messages that were already fetched; their offsets now hold others"
	}
	c.alerts.Warn(text, "topic", g.Topic, "queue", g.Queue, "retries", g.Retries, "first_offset", g.First, "messages", g.End-g.First)
}

// AnnounceGap tells the application of a gap, for a call that has no consumer.
func AnnounceGap(cl *cluster.Cluster, config Config, g Gap) {
	(&Consumer{config: config, alerts: alertsOf(cl, config.Group)}).announceGap(g)
}

// alertsOf returns the client's logger, unless that would drop a warning.
func alertsOf(cl *cluster.Cluster, group string) *slog.Logger {
	alerts := cl.Logger
	if !alerts.Enabled(context.Background(), slog.LevelWarn) {
		alerts = slog.Default()
	}
	if group != "" {
		alerts = alerts.With("group", group)
	}
	return alerts
}
