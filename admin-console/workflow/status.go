package workflow

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

// Phase is where a topic's latest workflow stands.
type Phase string

// The phases.
const (
	// PhaseNone means that the topic's layout has never been changed.
	PhaseNone Phase = "none"
	// PhaseProposed means that a migration is recorded, and the new cluster is being set up.
	PhaseProposed Phase = "proposed"
	// PhaseSwitching means that the brokers are closing the old layout. It lasts milliseconds, and 12 s at most
	// while the home group has a leader.
	PhaseSwitching Phase = "switching"
	// PhaseDraining means that the new queues take writes, and something is left on the old ones.
	PhaseDraining Phase = "draining"
	PhaseDone     Phase = "done"
	PhaseAborted  Phase = "aborted"
)

// Status is the state of a topic's latest workflow.
type Status struct {
	Topic admin.Topic
	// Change is the one under way, or else the last. It is zero in PhaseNone.
	Change    admin.Change
	Phase     Phase
	Abortable bool
	// Groups are the topic's consumer groups, by name. A migration that is done has none. Nothing drains for a change that
	// is not published, so it has only those that have yet to drain an earlier one.
	Groups []GroupStatus
	// Parked counts, in a migration, the timers, transactions, retries and dead letters left on the old cluster.
	Parked int64
	// Left counts, in a migration, the messages that the old cluster has, by reason.
	Left []Left
	// Next says in a sentence what is being waited for, or what to do.
	Next string
	// Incomplete is set if some broker group did not answer, so that more may be left than is shown.
	Incomplete error
}

// GroupStatus is what a consumer group has left from before a change.
type GroupStatus struct {
	Name string
	// Ordered groups get the new queues only once they are Done.
	Ordered bool
	// Paused groups drain nothing until they are resumed. It may be unset for one that is Done.
	Paused  bool
	Members int
	// Remaining counts the messages that it has yet to finish.
	Remaining int64
	// Done means that it has drained the old queues, or was released by force.
	Done bool
	// Rate is in messages a second, and Estimate is how long the rest takes at that rate. Both come from this
	// runner's earlier looks at the topic, and are zero before the second, or if nothing moves.
	Rate     float64
	Estimate time.Duration
}

// Status returns the state of a topic's latest workflow. A broker group that is down is no error.
func (r *Runner) Status(ctx context.Context, name string) (Status, error) {
	topic, err := r.client.Topic(ctx, name)
	if err != nil {
		return Status{}, err
	}
	return r.status(ctx, topic), nil
}

// List returns the Status of every topic whose layout is changing or has changed, by name. It asks the
// brokers about each of them.
func (r *Runner) List(ctx context.Context) ([]Status, error) {
	topics, err := r.client.Topics(ctx)
	var all []Status
	for _, topic := range topics {
		if phaseOf(topic) != PhaseNone {
			all = append(all, r.status(ctx, topic))
		}
	}
	return all, err
}

// Migrating reports whether a topic has begun to migrate away, and has not finished.
func Migrating(topic admin.Topic) bool {
	return topic.Change != nil && topic.Change.Kind == admin.ChangeMigrate || topic.Successor != nil && !topic.Successor.Finished
}

func latest(topic admin.Topic) admin.Change {
	switch {
	case topic.Change != nil:
		return *topic.Change
	case len(topic.History) > 0:
		return topic.History[len(topic.History)-1]
	}
	return admin.Change{}
}

// phaseOf goes by the catalog alone, which does not say when an expansion or a move has drained.
func phaseOf(topic admin.Topic) Phase {
	switch latest(topic).Step {
	case admin.StepProposed:
		return PhaseProposed
	case admin.StepPreparing, admin.StepFencing:
		return PhaseSwitching
	case admin.StepAborted:
		return PhaseAborted
	case admin.StepPublished:
		if topic.Successor != nil && topic.Successor.Finished {
			return PhaseDone
		}
		return PhaseDraining
	}
	return PhaseNone
}

func (r *Runner) status(ctx context.Context, topic admin.Topic) Status {
	s := Status{Topic: topic, Change: latest(topic), Phase: phaseOf(topic), Abortable: topic.Change != nil}
	switch {
	case topic.Successor != nil:
		s.Incomplete = r.countMigrating(ctx, &s)
	case s.Phase != PhaseNone:
		s.Groups, s.Incomplete = r.beforeFences(ctx, topic)
		if s.Phase == PhaseDraining && s.Incomplete == nil && len(waiting(s.Groups)) == 0 {
			s.Phase = PhaseDone
		}
		if s.Change.Step != admin.StepPublished {
			s.Groups = slices.DeleteFunc(s.Groups, func(g GroupStatus) bool { return g.Done || len(topic.Fences) == 0 })
		}
	}
	if s.Incomplete == nil {
		r.paces.estimate(keyOf(topic), s.Groups, time.Now())
	}
	s.Next = s.next(r.awaited(s))
	return s
}

// countMigrating fills in what the old cluster has of a topic that has migrated away.
func (r *Runner) countMigrating(ctx context.Context, s *Status) error {
	topic, hosts := s.Topic, s.Topic.Hosts()
	p, err := r.migrating(ctx, topic)
	if err == nil && !p.over {
		if s.Groups, err = r.leftBehind(ctx, p, topic, hosts); err == nil {
			s.Parked, err = r.parked(ctx, topic, hosts)
		}
	}
	if err == nil {
		s.Left, err = r.count(ctx, p, topic, hosts)
	}
	return err
}

// waiting returns the names of the groups that are not done.
func waiting(groups []GroupStatus) (names []string) {
	for _, g := range groups {
		if !g.Done {
			names = append(names, g.Name)
		}
	}
	return names
}

// next returns the sentence for Status.Next. awaited are the groups that the workflow waits for.
func (s *Status) next(awaited []GroupStatus) string {
	held, holds := holding(s.Left)
	switch left := waiting(awaited); {
	case s.Phase == PhaseNone && arriving(s.Topic):
		return fmt.Sprintf("The topic is migrating in. The cluster at %s has the status.", strings.Join(s.Topic.Origin.NameServers, ","))
	case s.Phase == PhaseNone:
		return "The topic has the queues that it was created with."
	case s.Phase == PhaseProposed:
		return "The new cluster is not set up yet, and clients notice nothing. Resume the migration, or abort it."
	case s.Phase == PhaseSwitching:
		return "The brokers are switching to the new layout."
	case s.Phase == PhaseAborted && len(left) > 0:
		return fmt.Sprintf("The change was aborted (%s). The topic takes writes on the queues that it had. An earlier change still waits for %s.", s.Change.Reason, brief(left))
	case s.Phase == PhaseAborted:
		return fmt.Sprintf("The change was aborted (%s). The topic takes writes on the queues that it had.", s.Change.Reason)
	case s.Phase == PhaseDone && s.Topic.Successor != nil:
		next := fmt.Sprintf("The topic lives on the cluster at %s.", strings.Join(s.Topic.Successor.NameServers, ","))
		if holds {
			next += fmt.Sprintf(" Keep the old cluster running: %v.", held)
		}
		return next
	case s.Phase == PhaseDone:
		return "Every consumer group has drained the old layout."
	case s.Incomplete != nil:
		return "Waiting for a broker group that does not answer."
	case slices.ContainsFunc(awaited, func(g GroupStatus) bool { return g.Paused }):
		paused := slices.DeleteFunc(slices.Clone(awaited), func(g GroupStatus) bool { return !g.Paused })
		return fmt.Sprintf("The drain waits for a group that is paused: %s. It goes on when that is resumed.", brief(waiting(paused)))
	case slices.ContainsFunc(awaited, func(g GroupStatus) bool { return g.Members == 0 }):
		idle := slices.DeleteFunc(slices.Clone(awaited), func(g GroupStatus) bool { return g.Members > 0 })
		return fmt.Sprintf("No consumer is running for %s. Start one, or release the group if it is abandoned.", brief(waiting(idle)))
	case len(left) > 0:
		return fmt.Sprintf("Waiting for %s to drain the old queues.", brief(left))
	case holds:
		return fmt.Sprintf("Keep the old cluster running: %v.", held)
	case s.Parked > 0:
		return fmt.Sprintf("Waiting for %d timers, transactions, retries or dead letters to leave the old cluster.", s.Parked)
	}
	return "Nothing is left to wait for. Resume the migration to finish it."
}

// brief names the first few of a list.
func brief(names []string) string {
	const most = 5
	if len(names) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}
