package workflow

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// RetireRequest asks to empty a broker group, so that it can be switched off.
type RetireRequest struct {
	Group string
	// To are the broker groups that take its topics, and the first of them its home role. The default is
	// all the others that are not retired.
	To []string
	// Discard forgets its queues although messages in them are unfinished, unread or kept for ever, or parked beside
	// them, and although another broker group does not answer. Those messages are lost, and readers are told of the gap.
	Discard bool
}

// Retirement is what a broker group still holds.
type Retirement struct {
	Group string
	// Retired is set once the cluster has recorded the retirement. From then on the group gets nothing new.
	Retired bool
	// Home is set while it has the home role.
	Home bool
	// Topics are those with queues on it, by name.
	Topics []RetiringTopic
	// Done means that it can be switched off.
	Done bool
	// Next says in a sentence what is being waited for, or what to do.
	Next string
}

// RetiringTopic is one topic's share in a Retirement.
type RetiringTopic struct {
	Name string
	// Open and Retired count its queues on the broker group. While any is open, the topic has to be moved.
	Open, Retired int
	// Groups are its consumer groups, with what they have left on that broker group.
	Groups []GroupStatus
	// Parked counts its timers, transactions, retries and dead letters there.
	Parked int64
	// Left counts its messages there, by reason.
	Left []Left
	// Waiting says why its queues cannot be forgotten yet. It is empty if they can.
	Waiting string
	// Incomplete is why Groups, Parked and Left may lack something.
	Incomplete error
}

// Retirement returns what a broker group still holds, and changes nothing. Before Retire, that is the plan.
func (r *Runner) Retirement(ctx context.Context, group string) (Retirement, error) {
	return r.retire(ctx, RetireRequest{Group: group}, false)
}

// Retire takes every step that can be taken now: it records the retirement, moves the home role and each topic off
// the group, and forgets the retired queues in which every message is finished. Those can then no longer be
// read. Repeat it until the result is Done. To abort, call admin.Client.CancelRetirement: what has moved stays moved.
//
// In a cluster whose upgrade is not finalized it finalizes that, or fails with admin.ErrUpgradeNeeded.
func (r *Runner) Retire(ctx context.Context, request RetireRequest) (Retirement, error) {
	return r.retire(ctx, request, true)
}

func (r *Runner) retire(ctx context.Context, request RetireRequest, act bool) (Retirement, error) {
	cluster, topics, err := r.catalog(ctx)
	if err != nil {
		return Retirement{}, err
	}
	hosted := func(t admin.Topic) bool { return slices.Contains(t.Hosts(), request.Group) }
	out := Retirement{Group: request.Group, Home: cluster.Home == request.Group, Retired: slices.Contains(cluster.Retired, request.Group)}
	if !out.Home && !slices.Contains(slices.Concat(cluster.BrokerGroups, cluster.Recorded), request.Group) && !slices.ContainsFunc(topics, hosted) {
		return out, errcode.New(errcode.NoBroker, "the cluster has no broker group %.127q; `perigee cluster status` lists the groups", request.Group)
	}
	if request.To, err = heirs(cluster, request); err != nil {
		return out, err
	}
	if act && !out.Retired {
		if _, err := r.client.MarkRetired(ctx, request.Group); err != nil {
			return out, err
		}
		// The group may have been given queues or the home role until the retirement was recorded.
		if cluster, topics, err = r.catalog(ctx); err != nil {
			return Retirement{}, err
		}
		out.Home, out.Retired = cluster.Home == request.Group, true
	}
	return r.empty(ctx, request, out, topics, act)
}

func (r *Runner) catalog(ctx context.Context) (admin.Identity, []admin.Topic, error) {
	cluster, err := r.client.Identity(ctx)
	if err != nil {
		return cluster, nil, err
	}
	topics, err := r.client.Topics(ctx)
	return cluster, topics, err
}

// heirs returns the broker groups that take a retiring one's place.
func heirs(cluster admin.Identity, request RetireRequest) ([]string, error) {
	for _, group := range request.To {
		switch {
		case group == request.Group, slices.Contains(cluster.Active, group):
		case slices.Contains(cluster.Retired, group):
			return nil, errcode.New(errcode.InvalidArgument, "broker group %s is retired itself, and cannot take the place of %s", group, request.Group)
		default:
			return nil, errcode.New(errcode.NoBroker, "no broker is registered for broker group %.127q; `perigee cluster status` lists the groups", group)
		}
	}
	to := request.To
	if len(to) == 0 {
		to = slices.DeleteFunc(slices.Clone(cluster.Active), func(g string) bool { return g == request.Group })
	}
	if len(to) == 0 || slices.Contains(to, request.Group) {
		return nil, errcode.New(errcode.InvalidArgument, "broker group %s needs another to take its place; start one, or migrate to another cluster", request.Group)
	}
	return to, nil
}

// empty completes out with what the group still holds. If act is set, it first takes the steps that are due.
func (r *Runner) empty(ctx context.Context, request RetireRequest, out Retirement, topics []admin.Topic, act bool) (_ Retirement, err error) {
	// Until the retirement is recorded, a change that is not yet published may be placing queues on the group.
	changing := !out.Retired && slices.ContainsFunc(topics, func(t admin.Topic) bool { return t.Change != nil && t.Change.To == nil })
	all := topics
	topics = slices.DeleteFunc(slices.Clone(all), func(t admin.Topic) bool { return !slices.Contains(t.Hosts(), request.Group) })
	if act && out.Home {
		if err := r.client.MoveHome(ctx, request.To[0]); err != nil {
			return out, fmt.Errorf("move the home role to broker group %s: %w", request.To[0], err)
		}
		out.Home = false
	}
	for _, topic := range topics {
		var share RetiringTopic
		if act {
			share, err = r.evict(ctx, topic, request)
		} else {
			share = r.share(ctx, topic, request.Group)
		}
		if err != nil && !errors.Is(err, perigee.ErrTopicNotFound) {
			return out, fmt.Errorf("topic %s: %w", topic.Name, err)
		}
		if share.Open+share.Retired > 0 {
			out.Topics = append(out.Topics, share)
		}
	}
	var senders, silent []string
	if !out.Home && len(out.Topics) == 0 {
		if act { // the NameServers may be behind, so the home has the last word
			left, err := r.client.MarkRetired(ctx, request.Group)
			if changing = left > 0; err != nil {
				return out, err
			}
		}
		if senders, silent, err = r.shipments(ctx, request, all); err != nil {
			return out, err
		}
	}
	switch out.Done = !out.Home && len(out.Topics) == 0 && !changing && len(senders)+len(silent) == 0; {
	case out.Done && out.Retired:
		out.Next = fmt.Sprintf("Broker group %s is retired and holds nothing. It gets nothing new, and can be switched off.", request.Group)
	case out.Done:
		out.Next = fmt.Sprintf("Broker group %s holds nothing. Retire it before you switch it off, or new topics may be placed on it.", request.Group)
	case len(senders) > 0:
		out.Next = fmt.Sprintf("Keep broker group %s running: timers, transactions or retries from %s are on their way.", request.Group, brief(senders))
	case len(silent) > 0 && !changing:
		out.Next = fmt.Sprintf("Keep broker group %s running: %s does not answer, and may have timers, transactions or retries on their way to it. "+
			"Start that, or give it up with `perigee cluster forget`.", request.Group, brief(silent))
	case len(out.Topics) == 0 && !out.Home:
		out.Next = fmt.Sprintf("Keep broker group %s running: a topic is being expanded or moved, and may get queues on it.", request.Group)
	case len(out.Topics) == 0:
		out.Next = fmt.Sprintf("Keep broker group %s running: it has the home role.", request.Group)
	default:
		first := out.Topics[0]
		if held, holds := holding(first.Left); holds && first.Waiting == held.what() {
			first.Waiting = held.String()
		}
		out.Next = fmt.Sprintf("Keep broker group %s running: it has queues of %d topic(s). Topic %s: %s.",
			request.Group, len(out.Topics), first.Name, cmp.Or(first.Waiting, "its queues can be forgotten"))
	}
	return out, nil
}

// shipments returns the broker groups that have parked messages on their way to a retiring one, and those that may have.
func (r *Runner) shipments(ctx context.Context, request RetireRequest, topics []admin.Topic) (senders, silent []string, err error) {
	senders, silent, err = r.client.Shipments(ctx, request.Group)
	if request.Discard {
		return slices.DeleteFunc(senders, func(g string) bool { return g == request.Group }), nil, err
	}
	if err != nil || len(silent) == 0 {
		return senders, nil, err
	}
	cluster, err := r.client.Identity(ctx)
	return senders, slices.DeleteFunc(silent, func(g string) bool { // those that may well be switched off
		hosts := func(t admin.Topic) bool { return slices.Contains(t.Hosts(), g) }
		return g == request.Group || slices.Contains(cluster.Retired, g) && !slices.ContainsFunc(topics, hosts)
	}), err
}

// evict takes the steps that are due for one topic, and returns what is left of it.
func (r *Runner) evict(ctx context.Context, topic admin.Topic, request RetireRequest) (RetiringTopic, error) {
	if countOn(topic.Queues, request.Group) > 0 && topic.Change == nil && topic.Successor == nil {
		_, err := r.client.MoveTopic(ctx, admin.ChangeSpec{Topic: topic.Name, Groups: request.To, FromEpoch: topic.LayoutEpoch})
		if err != nil && !errors.Is(err, perigee.ErrChangeConflict) { // after a conflict, the next call looks again
			return RetiringTopic{}, err
		}
		if topic, err = r.client.Topic(ctx, topic.Name); err != nil {
			return RetiringTopic{}, err
		}
	}
	share := r.share(ctx, topic, request.Group)
	if share.Open > 0 || share.Retired == 0 || share.Waiting != "" && !request.Discard {
		return share, nil
	}
	// A group that has not run since the move has offsets only here, and would be forgotten with them.
	for _, g := range share.Groups {
		if err := r.client.SpreadGroup(ctx, g.Name, topic.Name); err != nil && !request.Discard && !errors.Is(err, perigee.ErrGroupNotFound) {
			return RetiringTopic{}, err
		}
	}
	drop := r.client.DropQueues
	if request.Discard {
		drop = r.client.ForgetQueues
	}
	dropped, err := drop(ctx, topic, request.Group)
	if err == nil {
		return r.share(ctx, dropped, request.Group), nil
	}
	// A consumer group may have joined or sought since the count, or another runner may have dropped the queues.
	if now, lookUp := r.client.Topic(ctx, topic.Name); lookUp == nil && (errors.Is(err, perigee.ErrChangeConflict) || countOn(now.Retired, request.Group) == 0) {
		return r.share(ctx, now, request.Group), nil
	}
	return RetiringTopic{}, err
}

func countOn(queues []admin.Queue, group string) (n int) {
	for _, q := range queues {
		if q.Group == group {
			n++
		}
	}
	return n
}

func (r *Runner) share(ctx context.Context, topic admin.Topic, host string) RetiringTopic {
	share := RetiringTopic{Name: topic.Name, Open: countOn(topic.Queues, host), Retired: countOn(topic.Retired, host)}
	if share.Open+share.Retired == 0 {
		return share
	}
	var err error
	p := retiring(topic, host)
	if share.Groups, err = r.leftBehind(ctx, p, topic, []string{host}); err == nil {
		r.paces.estimate(paceKey{topic: topic.Generation, layoutEpoch: topic.LayoutEpoch, host: host}, share.Groups, time.Now())
		share.Parked, err = r.parked(ctx, topic, []string{host})
	}
	if err == nil {
		share.Left, err = r.count(ctx, p, topic, []string{host})
	}
	share.Incomplete = err
	held, holds := holding(share.Left)
	switch left := waiting(share.Groups); {
	case share.Open > 0 && topic.Successor != nil:
		share.Waiting = "it has migrated away; delete it here once `perigee migrate status` shows nothing that it waits for, and the clients have the new address"
	case share.Open > 0 && topic.Change != nil:
		share.Waiting = "another change of it is under way"
	case share.Open > 0:
		share.Waiting = "it has to be moved"
	case err != nil:
		share.Waiting = err.Error()
	case len(left) > 0:
		share.Waiting = brief(left) + " must drain its retired queues"
	case share.Parked > 0:
		share.Waiting = fmt.Sprintf("%d timers, transactions, retries or dead letters are still there", share.Parked)
	case holds:
		share.Waiting = held.what()
	}
	return share
}
