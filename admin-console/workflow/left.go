package workflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// Reason is why messages are still on queues that a retirement or a migration leaves behind.
type Reason string

// The reasons. A message has the first that fits it.
const (
	// ReasonUnfinished means that a consumer group has yet to finish them.
	ReasonUnfinished Reason = "unfinished"
	// ReasonUnread means that they lie before where every consumer group began, or that the topic has no group.
	ReasonUnread Reason = "unread"
	// ReasonForever means that the topic keeps them for ever.
	ReasonForever Reason = "forever"
	// ReasonFinished messages hold nothing up.
	ReasonFinished Reason = "finished"
	// ReasonUnknown has no count. The brokers cannot yet say whether some of the messages are wanted.
	ReasonUnknown Reason = "unknown"
)

// Left counts the messages that would be left behind for one reason.
type Left struct {
	Reason   Reason
	Messages int64
	// Holds means that the retirement or migration waits for them.
	Holds bool
	// Next says what resolves that, or else what becomes of them.
	Next string
}

// String says what they are, and what comes next.
func (l Left) String() string { return l.what() + "; " + l.Next }

func (l Left) what() string {
	switch l.Reason {
	case ReasonUnread:
		return fmt.Sprintf("no consumer group has read %d message(s) there", l.Messages)
	case ReasonForever:
		return fmt.Sprintf("%d message(s) there are kept for ever", l.Messages)
	case ReasonUnknown:
		return "it is not known whether the messages there are wanted"
	}
	return fmt.Sprintf("%d message(s) there are %s", l.Messages, l.Reason)
}

// holding returns the first of all that holds a workflow up.
func holding(all []Left) (Left, bool) {
	i := slices.IndexFunc(all, func(l Left) bool { return l.Holds })
	if i < 0 {
		return Left{}, false
	}
	return all[i], true
}

// parting describes a topic that leaves some queues, by a retirement or a migration, and what an operator has given up
// of them. The brokers decide what is wanted. This type only turns their counts into advice.
type parting struct {
	topic string
	// discard is the command that gives everything up, and release the one that does so for a group, less its name.
	discard, release string
	// discarded is set once everything is given up, and abandoned says whether a group's share is. It may be nil.
	discarded bool
	abandoned func(group string) bool
	// over is set if consumers no longer come to the queues.
	over bool
}

func retiring(topic admin.Topic, host string) parting {
	return parting{
		topic: topic.Name, discard: "perigee cluster retire " + names.Quote(host) + " --discard",
		release: "perigee group forget --topic " + names.Quote(topic.Name),
	}
}

// migrating returns the parting of a topic that migrates away, or is about to.
func (r *Runner) migrating(ctx context.Context, topic admin.Topic) (parting, error) {
	// Below feature version 2 the catalog cannot tell a release by force from a done flag that was earned.
	forced := false
	if to := topic.Successor; to != nil && (to.Finished || len(to.Released) > 0) {
		cluster, err := r.client.Identity(ctx)
		if err != nil {
			return parting{}, err
		}
		forced = !cluster.Finalized
	}
	return migrationOf(topic, forced), nil
}

// migrationOf returns the parting of a topic that migrates away. With forced, every group that has a done flag counts
// as released by force.
func migrationOf(topic admin.Topic, forced bool) parting {
	name := names.Quote(topic.Name)
	p := parting{topic: topic.Name, discard: "perigee migrate resume --topic " + name + " --discard", release: "perigee migrate release --topic " + name + " --group"}
	if to := topic.Successor; to != nil {
		abandoned, released := setOf(to.Abandoned), setOf(to.Released)
		p.discarded, p.over = to.Discard, to.Finished
		p.abandoned = func(group string) bool { return abandoned[group] || forced && (to.Finished || released[group]) }
	}
	return p
}

func (p parting) gaveUp(group string) bool { return p.abandoned != nil && p.abandoned(group) }

// count asks some broker groups what the topic has there.
func (r *Runner) count(ctx context.Context, p parting, topic admin.Topic, hosts []string) ([]Left, error) {
	leftover, err := r.client.Leftover(ctx, topic, hosts)
	if !errors.Is(err, admin.ErrUpgradeNeeded) {
		return p.describe(leftover), err
	}
	next := fmt.Sprintf("upgrade the brokers, which are too old to say, or give up whatever is unread: `%s`", p.discard)
	if p.discarded || p.over {
		next = givenUp
	}
	return append(p.describe(leftover), Left{Reason: ReasonUnknown, Holds: next != givenUp, Next: next}), nil
}

const givenUp = "an operator has given them up"

// describe returns an entry for each reason that has messages.
func (p parting) describe(l admin.Leftover) (all []Left) {
	add := func(reason Reason, messages int64, holds bool, remedies ...string) {
		left := Left{Reason: reason, Messages: messages, Next: givenUp}
		if left.Holds = holds && !p.discarded; left.Holds {
			if p.over {
				remedies = []string{fmt.Sprintf("the migration is over, but `perigee message find %s` still finds them here", names.Quote(p.topic))}
			}
			left.Next = strings.Join(append(remedies, fmt.Sprintf("or give them up: `%s`", p.discard)), ", ")
		}
		if messages > 0 || reason == ReasonUnknown {
			all = append(all, left)
		}
	}
	behind := slices.DeleteFunc(slices.Clone(l.Groups), p.gaveUp)
	switch {
	case len(behind) > 0:
		add(ReasonUnfinished, l.Unfinished, true, "let "+brief(behind)+" finish them", fmt.Sprintf("end a group that is abandoned: `%s %s`", p.release, names.Quote(behind[0])))
	case l.KeptForever: // a release gives up only that group's claim
		l.Forever += l.Unfinished
	default:
		add(ReasonUnfinished, l.Unfinished, false)
	}
	remedies := []string{fmt.Sprintf("read them: `perigee consume %s --group NEW --from earliest`", names.Quote(p.topic))}
	if !l.KeptForever {
		remedies = append(remedies, "wait until they expire")
	}
	add(ReasonUnread, l.Unread, true, remedies...)
	add(ReasonForever, l.Forever, true, "nothing copies them, so keep their brokers running")
	if l.Finished > 0 {
		all = append(all, Left{Reason: ReasonFinished, Messages: l.Finished, Next: "they go with the old queues"})
	}
	if l.Unknown {
		add(ReasonUnknown, 0, true, "wait until the topic's broker groups have heard from each other")
	}
	return all
}
