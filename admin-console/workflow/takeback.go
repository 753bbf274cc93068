package workflow

import (
	"context"
	"errors"
	"fmt"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// takeBackTimeout bounds each step of taking back a migration, whose own time may be up by then.
const takeBackTimeout = 3 * time.Second

// failedStart aborts a migration that has failed before its seal. own is false if another call proposed the migration, and
// then it is left pending. The result wraps cause, and says what has become of the migration.
func (r *Runner) failedStart(ctx context.Context, proposed admin.Topic, own bool, cause error) error {
	if errors.Is(cause, perigee.ErrChangeAborted) {
		return cause
	}
	interrupted := errors.Is(ctx.Err(), context.Canceled)
	ctx = context.WithoutCancel(ctx)
	here, cancel := context.WithTimeout(ctx, takeBackTimeout)
	defer cancel()
	now := proposed
	if !interrupted {
		var err error
		if now, err = r.client.Topic(here, proposed.Name); err != nil {
			return errPending(proposed.Name, "may be", cause)
		}
	}
	switch {
	case now.Generation != proposed.Generation || now.Change == nil && now.Successor == nil:
		return cause
	case now.Successor != nil:
		return fmt.Errorf("topic %s takes its writes on the new cluster, but its migration is held up: %w", now.Name, cause)
	case interrupted || !own || proposed.Change == nil || now.Change.Epoch != proposed.Change.Epoch:
		return errPending(now.Name, "is", cause)
	}
	aborted, err := r.client.AbortChange(here, now.Name)
	if err != nil {
		return errPending(now.Name, "may be", cause)
	}
	there, cancel := context.WithTimeout(ctx, takeBackTimeout)
	defer cancel()
	if to := latest(aborted).To; to != nil && r.dropSuccessor(there, now.Name, *to) != nil {
		return fmt.Errorf("the migration is aborted, and topic %s stays here; an empty one may be left on the new cluster until it is started or aborted again: %w", now.Name, cause)
	}
	return fmt.Errorf("the migration is aborted, and topic %s stays here: %w", now.Name, cause)
}

func errPending(topic, certainty string, cause error) error {
	return fmt.Errorf("the migration of topic %s %s pending, and a running console carries it out unless it is aborted: %w", topic, certainty, cause)
}
