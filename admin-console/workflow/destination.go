package workflow

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/proto/errcode"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// This file checks the cluster that a migration is to go to.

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

// addresses returns first and then the rest of more, as far as a catalog takes them.
func addresses(first, more []string) (all []string) {
	for _, address := range slices.Concat(first, more) {
		if len(all) < maxLinkAddresses && !slices.Contains(all, address) {
			all = append(all, address)
		}
	}
	return all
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
