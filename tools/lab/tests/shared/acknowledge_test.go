package shared_test

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
	"github.com/perigeemq/perigee/tools/perigeetest"
)

// Acknowledgements that wait together share a call. None may get another's result, or fail because another gave up.
func TestConcurrentAcknowledgementsHaveTheirOwnResults(t *testing.T) {
	const messages, returned = 300, 100
	b := newBed(t, perigeetest.Config{Groups: 2}, 4)
	b.wantNothing()
	b.send(0, messages, 4)
	deliveries := b.receive(messages, time.Hour)
	for _, d := range deliveries[:returned] {
		fixture.Get(b.Client.GiveBack(b.Ctx, d.Token))(t)
	}
	again := b.receive(returned, time.Hour)

	var callers sync.WaitGroup
	for i, d := range deliveries[returned:] {
		callers.Go(func() {
			impatient, cancel := context.WithTimeout(b.Ctx, time.Duration(i)*10*time.Microsecond)
			defer cancel()
			_, _ = b.Client.Acknowledge(impatient, d.Token)
		})
		callers.Go(func() {
			if _, err := b.Client.Acknowledge(b.Ctx, d.Token); err != nil {
				t.Errorf("a lease that holds got %v", err)
			}
		})
		callers.Go(func() {
			results, _ := b.Client.Acknowledge(b.Ctx, d.Token, deliveries[i%returned].Token)
			if results[0] != nil || !errors.Is(results[1], perigee.ErrLeaseLost) {
				t.Errorf("a lease that holds and one that has ended got %v", results)
			}
		})
	}
	callers.Wait()
	for _, d := range again {
		fixture.Get(b.Client.Acknowledge(b.Ctx, d.Token))(t)
	}
	b.untilFinished()
}
