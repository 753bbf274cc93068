package cli

import (
	"bytes"
	"context"
	"fmt"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

// submitDelayed sends m as a timer. SendAt waits for its result, so many run at once.
func (s *sender) submitDelayed(ctx context.Context, line int, m *perigee.Message) error {
	select {
	case s.timers <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	delayed, due := *m, time.Now().Add(s.options.delay)
	delayed.Body = bytes.Clone(m.Body)
	s.pending.Add(1)
	send := func() {
		defer func() { <-s.timers }()
		ctx, cancel := s.finishing(ctx)
		defer cancel()
		timer, err := s.producer.SendAt(ctx, &delayed, due)
		s.settle(line, err, func() (receiptJSON, string) {
			return receiptJSON{Line: line, Timer: timer.String(), Due: formatTime(due)}, fmt.Sprintf("due at %s, timer %s", formatTime(due), timer)
		})
	}
	// The first goes alone, so that a missing topic fails once.
	if s.routed {
		go send()
	} else {
		s.routed = true
		send()
	}
	return nil
}
