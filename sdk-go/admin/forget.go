package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// forgetInterval is how often ForgetBrokerGroups asks how far the home has come, and forgetPatience how long
	// the home may be held up before it gives up waiting. That outlasts a failover.
	forgetInterval = 100 * time.Millisecond
	forgetPatience = 6 * time.Second
)

// Loss is what forgetting some broker groups gives up. How many messages, offsets, timers, transactions and
// dead letters they held is unknown, since only they knew.
type Loss struct {
	// Groups are by name.
	Groups []string
	// Topics are those with queues on them, by name.
	Topics []TopicLoss
	// Finalizes means that the cluster's upgrade is finalized first, after which no server can be put back.
	Finalizes bool
}

// TopicLoss is one topic's share in a Loss.
type TopicLoss struct {
	Name string
	// Open and Retired count its queues that are lost, and Kept those that are not.
	Open, Retired, Kept int
	// AbortsMigration means that its proposed migration is aborted, and has to be started again.
	AbortsMigration bool
}

// PlanForget returns what ForgetBrokerGroups would give up, or why it would refuse, and changes nothing. An unknown
// group is perigee.ErrNoBroker. The home, and a group of which a broker answers, are perigee.ErrInvalidArgument.
func (c *Client) PlanForget(ctx context.Context, groups ...string) (Loss, error) {
	if len(groups) == 0 {
		return Loss{}, errcode.New(errcode.InvalidArgument, "no broker group is named")
	}
	survey, err := c.cluster.Survey(ctx, true)
	if err != nil {
		return Loss{}, err
	}
	loss := Loss{Groups: slices.Compact(slices.Sorted(slices.Values(groups))), Finalizes: feature.Reported(survey.Cluster.CatalogFeatureVersion) < feature.GroupIDs}
	hosts := make(map[string]bool)
	count := func(slots []*wire.Slot) (lost int) {
		for _, slot := range slots {
			if slices.Contains(loss.Groups, slot.Group) {
				hosts[slot.Group] = true
				lost++
			}
		}
		return lost
	}
	for _, t := range survey.Topics {
		share := TopicLoss{Name: t.Name, Open: count(t.Layout.Slots), Retired: count(t.Layout.Retired)}
		share.Kept = len(t.Layout.Slots) + len(t.Layout.Retired) - share.Open - share.Retired
		share.AbortsMigration = share.Open > 0 && t.Change != nil && t.Change.Step == wire.ChangeStep_Proposed
		if share.Open+share.Retired > 0 {
			loss.Topics = append(loss.Topics, share)
		}
	}
	slices.SortFunc(loss.Topics, func(a, b TopicLoss) int { return cmp.Compare(a.Name, b.Name) })
	_, errs := inParallel(loss.Groups, func(group string) (none struct{}, _ error) {
		return none, c.checkLost(ctx, survey.Cluster, group, hosts[group])
	})
	if err := cmp.Or(cmp.Or(errs...), ctx.Err()); err != nil {
		return Loss{}, err
	}
	return loss, nil
}

// checkLost says why a broker group cannot be forgotten. hosts says that a topic has a queue on it.
func (c *Client) checkLost(ctx context.Context, info *wire.Cluster, group string, hosts bool) error {
	if err := names.BrokerGroup.Check(group); err != nil {
		return err
	}
	record := routing.RecordOf(info, group)
	i := slices.IndexFunc(info.Groups, func(g *wire.BrokerGroup) bool { return g.Name == group })
	switch {
	case group == info.Home:
		return errcode.New(errcode.InvalidArgument, "broker group %s is the cluster's home, which decides the list of topics and cannot be forgotten. "+
			"If it is lost, restore it from a backup with `perigee store restore`; if it runs, use `perigee cluster retire %[1]s`", group)
	case record == nil && i < 0 && !hosts:
		return errcode.New(errcode.NoBroker, "the cluster has no broker group %q; `perigee cluster status` lists the groups", group)
	case routing.Forgotten(record):
		return nil
	}
	var replicas []*wire.Replica
	if i >= 0 {
		replicas = info.Groups[i].Replicas
	}
	replicas = withWaiting(replicas, waitingBrokers(c.describeNameServers(ctx, c.cluster.NameServers()))[group])
	for _, r := range c.askReplicas(ctx, group, replicas, true) {
		if errors.Is(r.Err, errcode.Forbidden) {
			return r.Err
		}
		if r.Err == nil {
			return errcode.New(errcode.InvalidArgument, "broker %s/%s still answers at %s, so the group is not lost. `perigee cluster retire %[1]s` empties a running group "+
				"without a loss, and `perigee cluster status` says what one without a leader needs. To give it up all the same, stop its brokers first", group, r.Node, r.Address)
		}
	}
	return nil
}

// ForgetBrokerGroups gives up broker groups that are lost for good, with all that they held, and returns once their
// names are free. It refuses what PlanForget refuses. It is safe to repeat, and cannot be taken back: a broker of
// such a group that returns is refused.
//
// Each topic with an open queue on one of them is moved to its other broker groups, or to all if it has none. What
// those hold stays readable and in order. The home group does that without the caller.
func (c *Client) ForgetBrokerGroups(ctx context.Context, groups ...string) (Loss, error) {
	loss, err := c.PlanForget(ctx, groups...)
	if err != nil {
		return Loss{}, err
	}
	for moved, left := time.Now(), int32(0); ; {
		reply, err := c.setGroupState(ctx, wire.GroupState_Forgotten, loss.Groups...)
		switch {
		case errors.Is(err, errcode.Unsupported):
			return loss, fmt.Errorf("%w. Groups that are lost together are forgotten in one command", err)
		case err != nil:
			return loss, err
		case reply.Topics == 0:
			return loss, nil
		case reply.Waiting == "" || reply.Topics != left:
			moved, left = time.Now(), reply.Topics
		case time.Since(moved) > forgetPatience:
			return loss, errcode.New(errcode.ChangeConflict, "%s is forgotten, but the name is not free until %d more topic(s) have moved, which they do by themselves when they can (%s)",
				strings.Join(loss.Groups, ", "), left, reply.Waiting)
		}
		if err := sleep.For(ctx, forgetInterval); err != nil {
			return loss, err
		}
	}
}

// ForgetMigration gives up the cluster at the other end of a topic's migration, which is lost for good. It
// refuses while a NameServer of that cluster answers.
//
// A topic that has migrated away gets new queues here, and what is parked for it enters them. What the other
// cluster stored is lost. A topic that is migrating in is finished, and every consumer group gets it.
func (c *Client) ForgetMigration(ctx context.Context, name string) (Topic, error) {
	topic, err := c.Topic(ctx, name)
	if err != nil {
		return Topic{}, err
	}
	other := cmp.Or(topic.Successor, topic.Origin)
	if other == nil || other == topic.Origin && other.Finished {
		return Topic{}, errcode.New(errcode.ChangeConflict, "topic %s has not migrated away, and is not migrating in; `perigee migrate abort` takes back a migration that is only proposed", name)
	}
	linked, err := c.Linked(ctx, *other)
	if err == nil {
		_, err = linked.Identity(ctx)
	}
	switch {
	case err == nil:
		return Topic{}, errcode.New(errcode.InvalidArgument, "the cluster at %s still answers, so it is not lost", strings.Join(other.NameServers, ","))
	case ctx.Err() != nil, !errors.Is(err, errcode.NoNameServer) && !errors.Is(err, errcode.NoBroker):
		return Topic{}, fmt.Errorf("cannot tell whether the cluster at %s is lost: %w", strings.Join(other.NameServers, ","), err)
	}
	request := &wire.ForgetMigrationRequest{Name: name, ID: topic.Generation, OtherClusterID: other.ClusterID}
	if other == topic.Origin {
		if request.Discarded, err = c.lossOfOrigin(ctx, topic); err != nil {
			return Topic{}, err
		}
	}
	return callHome(ctx, c, c.cluster.Broker.ForgetMigration, request)
}
