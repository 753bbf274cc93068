// Package workflow expands, moves and migrates topics, and retires broker groups, without breaking the order
// of any key.
//
//	runner := workflow.New(client)
//	plan, err := runner.Plan(ctx, workflow.Request{Kind: admin.ChangeExpand, Topic: "orders", Queues: 16})
//	status, err := runner.Start(ctx, plan.Request)
//
// Every step is recorded in the clusters' catalogs and is safe to repeat. So any process can go on where
// another stopped, and several may do so at once. The brokers finish an expansion or a move by themselves.
// A migration needs Resume, or a Run somewhere, until it is done.
package workflow

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

const (
	// runInterval is how often Run looks at migrations under way, and so about how long a group that has
	// drained waits for its done flag. idleInterval is how often it looks for new ones.
	runInterval  = 500 * time.Millisecond
	idleInterval = 2 * time.Second
)

// Runner runs workflows on one cluster, which is the old one in a migration. It is safe for concurrent use.
// All that it remembers is how fast groups have been draining.
type Runner struct {
	client *admin.Client
	paces  paces
}

// New returns a runner, which works until client is closed.
func New(client *admin.Client) *Runner { return &Runner{client: client} }

// Request asks for a change of one topic.
type Request struct {
	Kind  admin.ChangeKind
	Topic string
	// Queues is how many take writes afterwards. For a move or a migration, the default is as many as now.
	Queues int
	// Groups are the broker groups for the new queues of an expansion or a move. The default is all.
	Groups []string
	// NameServers are those of the cluster to migrate to, as the applications can reach them.
	NameServers []string
	// FromEpoch is set by Plan. With it, starting a change twice makes one change, and
	// a plan that another change has overtaken fails with perigee.ErrChangeConflict.
	FromEpoch int
	// Generation is set by Plan. With it, a topic that has been made anew since is refused in the same way.
	Generation int64
	// Discard has a migration give up the wanted messages that it leaves behind, as Runner.Discard does.
	Discard bool
}

// Plan is what a request would do. For a migration, the placement in After is only an example.
type Plan struct {
	admin.ChangePlan
	// Request starts just this plan.
	Request Request
	// Left counts, for a migration, the messages that the old cluster has now, by reason.
	Left []Left
}

// Plan checks a request and changes nothing.
func (r *Runner) Plan(ctx context.Context, request Request) (Plan, error) {
	topic, err := r.requested(ctx, request)
	if err != nil {
		return Plan{}, err
	}
	var plan Plan
	if request.Kind == admin.ChangeMigrate {
		plan, err = r.planMigration(ctx, request)
	} else {
		plan.ChangePlan, err = r.change(ctx, request, true)
	}
	if err != nil {
		return Plan{}, err
	}
	request.FromEpoch, request.Generation = plan.FromEpoch, topic.Generation
	plan.Request = request
	return plan, nil
}

// requested returns the topic that a request is for.
func (r *Runner) requested(ctx context.Context, request Request) (admin.Topic, error) {
	topic, err := r.client.Topic(ctx, request.Topic)
	if err == nil && request.Generation != 0 && request.Generation != topic.Generation {
		err = errcode.New(errcode.ChangeConflict, "nothing was changed: topic %s has id %d now, not %d; plan again", topic.Name, topic.Generation, request.Generation)
	}
	return topic, err
}

// Start returns once the new queues take writes. Consumer groups may then still have old ones to drain.
//
// A migration that fails before then is aborted, so that no other process carries it out later. If that fails too, or
// ctx was cancelled, the error says that it is pending.
func (r *Runner) Start(ctx context.Context, request Request) (Status, error) {
	if request.Kind == admin.ChangeMigrate {
		return r.startMigration(ctx, request)
	}
	if _, err := r.requested(ctx, request); err != nil {
		return Status{}, err
	}
	if _, err := r.change(ctx, request, false); err != nil {
		return Status{}, err
	}
	return r.Status(ctx, request.Topic)
}

func (r *Runner) change(ctx context.Context, request Request, dryRun bool) (admin.ChangePlan, error) {
	spec := admin.ChangeSpec{Topic: request.Topic, Queues: request.Queues, Groups: request.Groups, FromEpoch: request.FromEpoch, DryRun: dryRun}
	switch {
	case len(request.NameServers) > 0:
		return admin.ChangePlan{}, errcode.New(errcode.InvalidArgument, "only a migration takes another cluster's NameServers")
	case request.Discard:
		return admin.ChangePlan{}, errcode.New(errcode.InvalidArgument, "only a migration can discard; an expansion or a move keeps every message")
	case request.Kind == admin.ChangeExpand:
		return r.client.ExpandTopic(ctx, spec)
	case request.Kind == admin.ChangeMove:
		return r.client.MoveTopic(ctx, spec)
	}
	return admin.ChangePlan{}, errcode.New(errcode.InvalidArgument, "%.40q is no kind of change; use expand, move or migrate", request.Kind)
}

// Resume takes every step of a topic's workflow that can be taken now. It does not wait for consumers.
func (r *Runner) Resume(ctx context.Context, name string) (Status, error) {
	topic, err := r.client.Topic(ctx, name)
	if err != nil {
		return Status{}, err
	}
	return r.advance(ctx, topic, false)
}

// Discard is Resume for a migration that is to wait no longer for messages that are unfinished, that no consumer group
// has read, or that are kept for ever. They stay on the old cluster, and readers on the new one are told of the gap. That
// is recorded, and cannot be taken back. The migration still waits for what is parked, and for a running group as long as
// its backlog shrinks.
//
// In a cluster whose upgrade is not finalized it finalizes that, or fails with admin.ErrUpgradeNeeded.
func (r *Runner) Discard(ctx context.Context, name string) (Status, error) {
	topic, err := r.client.Topic(ctx, name)
	if err != nil {
		return Status{}, err
	}
	if !Migrating(topic) && topic.Successor == nil {
		return Status{}, errcode.New(errcode.ChangeConflict, "topic %s is not migrating away from this cluster, so nothing is left behind", name)
	}
	return r.advance(ctx, topic, true)
}

// Abort takes back a change whose Status is Abortable: one that is not yet published. For a migration it
// also deletes the empty topic on the new cluster, and can be repeated until that has worked.
func (r *Runner) Abort(ctx context.Context, name string) (Status, error) {
	topic, err := r.client.AbortChange(ctx, name)
	if errors.Is(err, perigee.ErrChangeConflict) {
		if now, lookUp := r.client.Topic(ctx, name); lookUp == nil && phaseOf(now) == PhaseAborted {
			topic, err = now, nil
		}
	}
	if err != nil {
		return Status{}, err
	}
	if to := latest(topic).To; to != nil {
		if err := r.dropSuccessor(ctx, name, *to); err != nil {
			return Status{}, fmt.Errorf("the migration is aborted, but topic %s may be left on the new cluster; abort again to delete it: %w", name, err)
		}
	}
	return r.status(ctx, topic), nil
}

// Run resumes every migration away from this cluster, also those that others start, until ctx ends.
// It logs a failure once, and tries again. logger may be nil.
func (r *Runner) Run(ctx context.Context, logger *slog.Logger) {
	var failing map[string]bool
	for {
		pause, failed := idleInterval, make(map[string]bool)
		topics, _ := r.client.Topics(ctx) // the client has logged that
		for _, topic := range topics {
			if !Migrating(topic) {
				continue
			}
			pause = runInterval
			if _, err := r.advance(ctx, topic, false); err != nil && ctx.Err() == nil {
				if failed[topic.Name] = true; !failing[topic.Name] && logger != nil {
					logger.Warn("a migration is held up", "topic", topic.Name, "error", err)
				}
			}
		}
		failing = failed
		if sleep.For(ctx, pause) != nil {
			return
		}
	}
}
