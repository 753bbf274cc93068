package workflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// A migration's steps:
//
//  1. Propose it in the old catalog.
//  2. Create the successor, and subscribe the consumer groups to it.
//  3. Seal: the old queues close, and clients follow. From here on it cannot be aborted.
//  4. Write a done flag for each group that has drained, on the new cluster and then on the old.
//  5. Once all have, and nothing wanted or parked is left, mark both ends finished, in the same order.

const (
	// maxLinkAddresses is how many NameServers a catalog records for the other cluster.
	maxLinkAddresses = 16
	// maxQueues is the most that a topic may have.
	maxQueues = 1 << 16
)

// destination is the cluster that a request names, found fit for its topic.
type destination struct {
	link   admin.Link
	groups []string
}

func (r *Runner) examine(ctx context.Context, request Request) (topic admin.Topic, to destination, err error) {
	switch {
	case len(request.NameServers) == 0:
		return topic, to, errcode.New(errcode.InvalidArgument, "a migration needs the address of a NameServer of the new cluster")
	case len(request.Groups) > 0:
		return topic, to, errcode.New(errcode.InvalidArgument, "a migration uses every broker group of the new cluster; move the topic there afterwards")
	case request.Queues < 0 || request.Queues > maxQueues:
		return topic, to, errcode.New(errcode.InvalidArgument, "a topic has from 1 to %d queues, not %d", maxQueues, request.Queues)
	}
	if topic, err = r.requested(ctx, request); err != nil {
		return topic, to, err
	}
	here, err := r.client.Identity(ctx)
	if err != nil {
		return topic, to, err
	}
	target, err := r.client.ConnectTo(ctx, request.NameServers)
	if err != nil {
		return topic, to, onTarget(err)
	}
	defer target.Close()
	there, err := target.Identity(ctx)
	if err != nil {
		return topic, to, onTarget(err)
	}
	to = destination{admin.Link{ClusterID: there.ID, NameServers: addresses(request.NameServers, there.NameServers)}, there.Active}
	begun := topic.Successor
	if topic.Change != nil {
		begun = topic.Change.To
	}
	switch {
	case there.ID == here.ID:
		return topic, to, errcode.New(errcode.InvalidArgument, "%s is a NameServer of this very cluster; `perigee topic move` moves a topic within one", request.NameServers[0])
	case len(there.Active) == 0:
		return topic, to, errcode.New(errcode.NoBroker, "no broker is registered with the new cluster, or only retired ones; start its brokers")
	case begun != nil && begun.ClusterID == there.ID:
		return topic, to, nil
	case begun != nil:
		return topic, to, errcode.New(errcode.ChangeConflict, "topic %s is already migrating, or has migrated, to the cluster at %s", topic.Name, strings.Join(begun.NameServers, ","))
	case request.FromEpoch != 0 && request.FromEpoch != topic.LayoutEpoch:
		return topic, to, errcode.New(errcode.ChangeConflict, "nothing was changed: the queues of topic %s have changed since the plan; plan again", topic.Name)
	case arriving(topic):
		return topic, to, errcode.New(errcode.ChangeConflict, "topic %s is still migrating into this cluster; finish that first", topic.Name)
	}
	existing, err := target.Topic(ctx, topic.Name)
	switch {
	case errors.Is(err, perigee.ErrTopicNotFound):
	case err != nil:
		return topic, to, onTarget(err)
	case !succeeds(existing, here.ID, topic):
		return topic, to, errNameTaken(topic.Name)
	}
	return topic, to, nil
}

func onTarget(err error) error { return fmt.Errorf("the new cluster: %w", err) }

func errNameTaken(name string) error {
	return errcode.New(errcode.TopicExists, "the new cluster already has a topic %s; delete it there first", name)
}

// addresses returns first and then the rest of more, as far as a catalog takes them.
func addresses(first, more []string) (all []string) {
	for _, address := range slices.Concat(first, more) {
		if len(all) < maxLinkAddresses && !slices.Contains(all, address) {
			all = append(all, address)
		}
	}
	return all
}

// succeeds reports whether candidate was created by some attempt to migrate topic from a cluster.
func succeeds(candidate admin.Topic, clusterID int32, topic admin.Topic) bool {
	return candidate.Origin != nil && candidate.Origin.ClusterID == clusterID && candidate.Origin.Generation == topic.Generation
}

func (r *Runner) planMigration(ctx context.Context, request Request) (Plan, error) {
	topic, to, err := r.examine(ctx, request)
	if err != nil {
		return Plan{}, err
	}
	plan := admin.ChangePlan{Kind: admin.ChangeMigrate, Topic: topic.Name, FromEpoch: topic.LayoutEpoch, Before: topic.Queues, KeysMoved: 1}
	for id := range cmp.Or(request.Queues, len(topic.Queues)) {
		plan.After = append(plan.After, admin.Queue{ID: id, Group: to.groups[id%len(to.groups)], FirstEpoch: 1})
	}
	plan.Readers, plan.Incomplete = r.client.Readers(ctx, topic.Name)
	p, err := r.migrating(ctx, topic)
	if err != nil {
		return Plan{}, err
	}
	p.discarded = p.discarded || request.Discard
	left, err := r.count(ctx, p, topic, topic.Hosts())
	plan.Incomplete = cmp.Or(plan.Incomplete, err)
	return Plan{ChangePlan: plan, Left: left}, nil
}

func (r *Runner) startMigration(ctx context.Context, request Request) (Status, error) {
	topic, to, err := r.examine(ctx, request)
	if err != nil {
		return Status{}, err
	}
	proposed, err := r.client.ProposeMigration(ctx, topic, to.link, request.Queues)
	if errors.Is(err, perigee.ErrOutcomeUnknown) {
		return Status{}, errPending(topic.Name, "may be", err)
	} else if err != nil {
		return Status{}, err
	}
	status, err := r.advance(ctx, proposed, request.Discard)
	if err != nil {
		err = r.failedStart(ctx, proposed, !Migrating(topic), err)
	}
	return status, err
}

// advance takes the steps of a migration that are due. For any other topic it only returns the status.
func (r *Runner) advance(ctx context.Context, topic admin.Topic, discard bool) (_ Status, err error) {
	if Migrating(topic) && topic.Successor == nil {
		if topic, err = r.seal(ctx, topic); err != nil {
			return Status{}, err
		}
	}
	if discard && topic.Successor != nil && !topic.Successor.Discard {
		if topic, err = r.discard(ctx, topic); err != nil {
			return Status{}, err
		}
	}
	status := r.status(ctx, topic)
	if !Migrating(topic) || status.Incomplete != nil {
		return status, nil
	}
	var flags []string
	released := releasedIn(topic)
	for _, g := range status.Groups {
		if g.Done && !released[g.Name] {
			flags = append(flags, g.Name)
		}
	}
	finished := r.mayFinish(status)
	if finished {
		// A retry may have left the parked ones for a lane between the two counts.
		status = r.status(ctx, topic)
		finished = r.mayFinish(status)
	}
	if len(flags) == 0 && !finished {
		return status, nil
	}
	if topic, err = r.mark(ctx, topic, admin.Link{Released: flags, Finished: finished}, finished && atLoss(status.Left)); err != nil {
		return Status{}, err
	}
	if status.Topic = topic; finished {
		status = r.status(ctx, topic)
	}
	return status, nil
}

// mayFinish reports whether a migration has nothing left to wait for.
func (r *Runner) mayFinish(s Status) bool {
	_, holds := holding(s.Left)
	return s.Incomplete == nil && !holds && s.Parked == 0 && len(r.awaited(s)) == 0
}

// awaited returns the groups that a migration waits for. After a discard those are the ones that are still draining,
// whose messages it would be a waste to lose.
func (r *Runner) awaited(s Status) []GroupStatus {
	discarded := s.Topic.Successor != nil && s.Topic.Successor.Discard
	return slices.DeleteFunc(slices.Clone(s.Groups), func(g GroupStatus) bool {
		return g.Done || discarded && (g.Members == 0 || r.paces.stalled(keyOf(s.Topic), g.Name, time.Now()))
	})
}

func atLoss(all []Left) bool {
	return slices.ContainsFunc(all, func(l Left) bool { return l.Reason != ReasonFinished })
}

// discard records that all is given up which a topic that has migrated away still has here.
func (r *Runner) discard(ctx context.Context, topic admin.Topic) (_ admin.Topic, err error) {
	if topic.Successor.Finished {
		s := r.status(ctx, topic)
		if _, holds := holding(s.Left); !holds {
			return topic, s.Incomplete
		}
		// Readers on the new cluster are told, unless it has deleted the topic since.
		if _, err := r.mark(ctx, topic, admin.Link{Finished: true}, true); err != nil && !errors.Is(err, perigee.ErrTopicNotFound) {
			return topic, err
		}
	}
	if topic, err = r.client.MarkMigration(ctx, topic, admin.Link{ClusterID: topic.Successor.ClusterID, Discard: true}); err == nil {
		topic.Successor.Discard = true // a home of the first release does not keep it, so there it holds for this call
	}
	return topic, err
}

// seal takes steps 2 and 3.
func (r *Runner) seal(ctx context.Context, topic admin.Topic) (admin.Topic, error) {
	to := *topic.Change.To
	target, err := r.client.Linked(ctx, to)
	if err != nil {
		return topic, onTarget(err)
	}
	if topic.Change.Step == admin.StepProposed {
		successor, err := r.createSuccessor(ctx, target, topic)
		if err != nil {
			return topic, err
		}
		if to.Generation = successor.Generation; topic.Paused && !successor.Paused {
			if err := target.PauseTopic(ctx, topic.Name); err != nil {
				return topic, onTarget(err)
			}
		}
		if err := r.carryGroups(ctx, target, topic, nil); err != nil {
			return topic, err
		}
	}
	sealed, err := r.client.SealMigration(ctx, topic, to)
	if errors.Is(err, perigee.ErrChangeAborted) {
		_ = r.dropSuccessor(ctx, topic.Name, to) // failing that, the next attempt or abort does it
	}
	return sealed, err
}

// createSuccessor returns the topic on the new cluster that belongs to this attempt.
func (r *Runner) createSuccessor(ctx context.Context, target *admin.Client, topic admin.Topic) (admin.Topic, error) {
	here, err := r.client.Identity(ctx)
	if err != nil {
		return admin.Topic{}, err
	}
	origin := admin.Link{ClusterID: here.ID, NameServers: addresses(here.NameServers, nil), Generation: topic.Generation, Epoch: topic.Change.Epoch}
	retention, err := r.retentionOf(ctx, topic)
	if err != nil {
		return admin.Topic{}, err
	}
	for range 20 {
		created, err := target.CreateTopic(ctx, admin.TopicSpec{Name: topic.Name, Queues: topic.Change.QueuesAfter, Origin: &origin, Retention: retention})
		if err == nil {
			return created, nil
		} else if !errors.Is(err, perigee.ErrTopicExists) {
			return created, onTarget(err)
		}
		existing, err := target.Topic(ctx, topic.Name)
		switch {
		case errors.Is(err, perigee.ErrTopicNotFound): // the NameServers have yet to hear of another runner's
			if err := sleep.For(ctx, 50*time.Millisecond); err != nil {
				return existing, err
			}
		case err != nil:
			return existing, onTarget(err)
		case !succeeds(existing, here.ID, topic):
			return existing, errNameTaken(topic.Name)
		case existing.Origin.Epoch == origin.Epoch && existing.Retention == retention:
			return existing, nil
		case existing.Origin.Epoch == origin.Epoch: // the retention has changed since another runner created it
			change := admin.RetentionChange{Age: &retention.Age, Bytes: &retention.Bytes, DropUnread: &retention.DropUnread}
			if existing, err = target.SetRetention(ctx, existing, change); err != nil {
				return existing, onTarget(err)
			}
			return existing, nil
		case existing.Origin.Epoch > origin.Epoch:
			return existing, errcode.New(errcode.ChangeAborted, "this attempt to migrate topic %s was aborted, and another has begun", topic.Name)
		default:
			if err := deleteUnused(ctx, target, existing); err != nil {
				return existing, err
			}
		}
	}
	return admin.Topic{}, errcode.New(errcode.ChangeConflict, "topic %s keeps being created and deleted on the new cluster; resume the migration later", topic.Name)
}

// retentionOf returns the retention of a topic's successor: its own, and for ever also if that is the brokers' default.
func (r *Runner) retentionOf(ctx context.Context, topic admin.Topic) (admin.Retention, error) {
	retention := topic.Retention
	if retention.Age != 0 {
		return retention, nil
	}
	left, err := r.client.Leftover(ctx, topic, topic.Hosts())
	if left.KeptForever {
		retention.Age = admin.Forever
	}
	if errors.Is(err, admin.ErrUpgradeNeeded) { // those brokers keep nothing for ever
		err = nil
	}
	return retention, err
}

// dropSuccessor deletes what an aborted attempt, or one before it, created on the new cluster.
func (r *Runner) dropSuccessor(ctx context.Context, name string, attempt admin.Link) error {
	topic, err := r.client.Topic(ctx, name)
	if err != nil {
		return err
	}
	here, err := r.client.Identity(ctx)
	if err != nil {
		return err
	}
	target, err := r.client.Linked(ctx, attempt)
	if err != nil {
		return onTarget(err)
	}
	existing, err := target.Topic(ctx, name)
	switch {
	case errors.Is(err, perigee.ErrTopicNotFound):
		return nil
	case err != nil:
		return onTarget(err)
	case !succeeds(existing, here.ID, topic) || existing.Origin.Epoch > attempt.Epoch:
		return nil
	}
	return deleteUnused(ctx, target, existing)
}

// deleteUnused deletes a successor that was never published, unless somebody has sent to it directly.
func deleteUnused(ctx context.Context, target *admin.Client, topic admin.Topic) error {
	d, err := target.DescribeTopic(ctx, topic.Name)
	if errors.Is(err, perigee.ErrTopicNotFound) || err == nil && d.Generation != topic.Generation {
		return nil
	} else if err != nil {
		return onTarget(err)
	}
	for _, q := range slices.Concat(d.Ranges, d.RetiredRanges) {
		if q.Err != nil {
			return onTarget(q.Err)
		}
		if q.End > 0 {
			return errcode.New(errcode.TopicExists, "topic %s on the new cluster is left from an aborted migration, but has been sent to; delete it there yourself", topic.Name)
		}
	}
	return target.DeleteGeneration(ctx, topic)
}

// mark takes step 4, or 5. The old cluster comes last, since its catalog says what is still to do. With lossy
// set, wanted messages stay behind.
func (r *Runner) mark(ctx context.Context, topic admin.Topic, marks admin.Link, lossy bool) (admin.Topic, error) {
	here, err := r.client.Identity(ctx)
	if err != nil {
		return topic, err
	}
	to := *topic.Successor
	target, err := r.client.Linked(ctx, to)
	if err != nil {
		return topic, onTarget(err)
	}
	// A group may have subscribed since step 2.
	if len(marks.Released) > 0 || lossy && !to.Finished {
		names := marks.Released
		if lossy {
			names = nil // those that were given up have no flag
		}
		if err := r.carryGroups(ctx, target, topic, names); err != nil {
			return topic, err
		}
	}
	if marks.Finished && !to.Finished {
		if err := r.client.CarryDiscards(ctx, topic, target); err != nil {
			return topic, err
		}
	}
	if successor := (admin.Topic{Name: topic.Name, Generation: to.Generation}); lossy {
		err = r.client.FinishAtLoss(ctx, topic, target)
	} else {
		_, err = target.MarkMigration(ctx, successor, admin.Link{ClusterID: here.ID, Released: marks.Released, Finished: marks.Finished})
	}
	if err != nil {
		return topic, onTarget(err)
	}
	marks.ClusterID = to.ClusterID
	return r.client.MarkMigration(ctx, topic, marks)
}

func (r *Runner) releaseMigrating(ctx context.Context, topic admin.Topic, group string) error {
	// A flag cannot be taken back, so a mistyped name must not get one.
	_, err := r.client.DescribeGroup(ctx, group)
	if errors.Is(err, perigee.ErrGroupNotFound) {
		if target, linking := r.client.Linked(ctx, *topic.Successor); linking == nil {
			_, err = target.DescribeGroup(ctx, group)
		}
	}
	marks := admin.Link{ClusterID: topic.Successor.ClusterID, Released: []string{group}, Abandoned: []string{group}}
	if err == nil && topic.Successor.Finished {
		_, err = r.client.MarkMigration(ctx, topic, marks)
	} else if err == nil {
		_, err = r.mark(ctx, topic, marks, false)
	}
	return err
}

// arriving reports whether a topic is the new end of a migration that has not finished.
func arriving(topic admin.Topic) bool { return topic.Origin != nil && !topic.Origin.Finished }

// releaseArriving writes the done flag on the new cluster. A group that has it can only be waiting for a change here.
func (r *Runner) releaseArriving(ctx context.Context, topic admin.Topic, group string) error {
	_, err := r.client.DescribeGroup(ctx, group)
	if err == nil && slices.Contains(topic.Origin.Released, group) {
		return r.client.ReleaseGroup(ctx, group, topic.Name)
	} else if err == nil {
		_, err = r.client.MarkMigration(ctx, topic, admin.Link{ClusterID: topic.Origin.ClusterID, Released: []string{group}})
	}
	return err
}
