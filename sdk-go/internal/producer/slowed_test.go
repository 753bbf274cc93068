package producer

import (
	"testing"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
)

func TestRefusedQueuesTakeTurnsAtTheRate(t *testing.T) {
	s, now := slowdown{batchBytes: 1000}, time.Now()
	refusal := &errcode.Error{RetryAfter: 10 * time.Millisecond, Rate: 10_000}
	for i := range 20 {
		want := min(refusal.RetryAfter+time.Duration(i)*100*time.Millisecond, longestTurn)
		if got := s.turn(1000, refusal, now).Sub(now); got != want {
			t.Errorf("queue %d rests for %v, want %v", i, got, want)
		}
	}
	now = now.Add(slowedFor)
	if got := s.turn(1000, refusal, now).Sub(now); got != refusal.RetryAfter {
		t.Errorf("after all the turns, a queue rests for %v", got)
	}
}
