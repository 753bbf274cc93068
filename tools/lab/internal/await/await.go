// Package await lets a test wait for a condition.
package await

import (
	"errors"
	"testing"
	"time"
)

// Patience bounds a wait. It is long, because test machines are busy, and only a test that fails waits it out.
const Patience = 3 * time.Minute

const interval = 5 * time.Millisecond

// NoError returns once check does not fail. If that takes too long, the test ends with check's last error.
func NoError(t testing.TB, check func() error) {
	t.Helper()
	// The pauses grow, so that a long wait does not take the processor from what it waits for.
	for began, pause := time.Now(), interval; ; pause = min(pause+interval/2, 10*interval) {
		err := check()
		if err == nil {
			return
		}
		if time.Since(began) > Patience {
			t.Fatalf("after %v: %v", Patience, err)
		}
		time.Sleep(pause)
	}
}

// Until is NoError for a condition, which what describes.
func Until(t testing.TB, what string, holds func() bool) {
	t.Helper()
	unmet := errors.New("still waiting: " + what)
	NoError(t, func() error {
		if holds() {
			return nil
		}
		return unmet
	})
}
