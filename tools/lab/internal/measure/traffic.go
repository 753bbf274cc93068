package measure

import (
	"context"
	"errors"
	"sync"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

const trafficSenders = 4

// Sends sums up blocking sends.
type Sends struct {
	Acknowledged int     `json:"acknowledged"`
	Failed       int     `json:"failed"`
	FirstError   string  `json:"first_error,omitempty"`
	SlowestMs    float64 `json:"slowest_ms"`
}

// traffic is a few goroutines that each make a keyed, blocking send every millisecond.
type traffic struct {
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu    sync.Mutex
	sends Sends
	// resumed is when the first send that began after mark was acknowledged.
	mark, resumed time.Time
}

func (r *rig) startTraffic() *traffic {
	ctx, cancel := context.WithCancel(context.Background())
	t := &traffic{cancel: cancel}
	for sender := range trafficSenders {
		t.running.Go(func() {
			m := perigee.Message{Topic: topic, Body: make([]byte, 128)}
			for i := sender; ; i += trafficSenders {
				m.Key = keys[i%len(keys)]
				began := time.Now()
				_, err := r.producer.Send(ctx, &m)
				if ctx.Err() != nil {
					return
				}
				t.note(began, err)
				time.Sleep(time.Millisecond)
			}
		})
	}
	return t
}

func (t *traffic) note(began time.Time, err error) {
	now := time.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sends.SlowestMs = max(t.sends.SlowestMs, milliseconds(now.Sub(began)))
	if err != nil {
		if t.sends.Failed++; t.sends.Failed == 1 {
			t.sends.FirstError = err.Error()
		}
		return
	}
	if t.sends.Acknowledged++; t.resumed.IsZero() && began.After(t.mark) {
		t.resumed = now
	}
}

// awaitSend returns the time at which a send that began after the call was acknowledged.
func (r *rig) awaitSend(ctx context.Context, t *traffic) (at time.Time, err error) {
	t.mu.Lock()
	t.mark, t.resumed = time.Now(), time.Time{}
	t.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	err = r.Await(ctx, func() error {
		t.mu.Lock()
		defer t.mu.Unlock()
		if at = t.resumed; at.IsZero() {
			return errors.New("no send succeeds")
		}
		return nil
	})
	return at, err
}

func (t *traffic) stop() Sends {
	t.cancel()
	t.running.Wait()
	return t.sends
}
