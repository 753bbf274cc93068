package consumers

import (
	"slices"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/wire"
)

// SkipTarget is the message that an operator wants a group to pass over.
type SkipTarget struct {
	Group string
	Queue wire.QueueRef
	// Reader names a member of a broadcast group.
	Reader string
	// Offset is nil for the message that is failing.
	Offset *int64
	// OnlyFailing refuses a message that is not failing, or has been skipped. Without it, an offset that a description
	// showed for a retry comes to stand for another message once that retry is gone.
	OnlyFailing bool
}

func (t SkipTarget) errOvertaken(offset int64) error {
	return errcode.New(errcode.AlreadyDecided, "offset %d of queue %d is already skipped, or no longer fails in group %s, so this skip made no dead letter", offset, t.Queue.Queue, t.Group)
}

// Victim is the message that a skip concerns.
type Victim struct {
	wire.Failing
	// Lane is empty unless it is a retry.
	Lane string
	// Placed parts this reading of the message from one after a seek, or by a later group of the same name.
	Placed int64
	// Reported is set if its owner says that it is failing, and Skipped if it has been skipped before.
	Reported, Skipped bool
}

// Victim returns the message that a target stands for, or why it cannot be skipped.
func (t *Table) Victim(target SkipTarget) (v Victim, err error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	g, s, err := t.skippable(target.Group, target.Queue.TopicID, target.Reader)
	if err != nil {
		return v, err
	}
	v.Placed = s.Placed
	q, offset := queueOf(s, target.Queue.Queue), target.Offset
	track := q.Main
	// The failing message that a description shows may be a retry.
	if retry := q.Retries.Progress.Failing; track.Progress.Failing == nil && (offset == nil || retry != nil && retry.Offset == *offset) {
		track, v.Lane = q.Retries, g.Name
	}
	p := track.Progress
	switch {
	case p.Failing != nil && (offset == nil || *offset == p.Failing.Offset):
		v.Failing, v.Reported = *p.Failing, true
	case offset == nil:
		return v, t.errNoneFailing(target)
	case target.OnlyFailing:
		return v, target.errOvertaken(*offset)
	case *offset < p.Offset || covers(p.Done, *offset):
		return v, errFinished(g, *offset, q.Queue)
	default:
		v.Failing = wire.Failing{Offset: *offset, Error: skippedText}
	}
	if v.Skipped = covers(track.Skipped, v.Offset); v.Skipped && target.OnlyFailing {
		return v, target.errOvertaken(v.Offset)
	}
	if v.Skipped || v.Offset == p.Offset {
		return v, nil
	}
	return v, checkSkipRoom(track)
}

// OwnerOf returns the member that owns the queue of v, if any does, or an error if v is no longer to be skipped.
func (t *Table) OwnerOf(target SkipTarget, v *Victim) (instance int64, name string, err error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	g, s, err := t.skippable(target.Group, target.Queue.TopicID, target.Reader)
	if err != nil {
		return 0, "", err
	}
	q := queueOf(s, target.Queue.Queue)
	switch p := trackOf(q, v.Lane != "").Progress; {
	case s.Placed != v.Placed:
		return 0, "", errcode.New(errcode.GroupConflict, "offset %d of queue %d was not skipped, because group %s was moved meanwhile", v.Offset, q.Queue, g.Name)
	case v.Offset < p.Offset || covers(p.Done, v.Offset):
		return 0, "", errFinished(g, v.Offset, q.Queue)
	}
	if k := keeperOfMessage(q, v.Lane != "", v.Offset); k != nil {
		return 0, "", errcode.New(errcode.GroupConflict, "offset %d of queue %d was not skipped, and is no dead letter: it has already been delivered to member %s of group %s",
			v.Offset, q.Queue, g.member(k.Instance).Name, g.Name)
	}
	if q.Owner == 0 {
		return 0, "", nil
	}
	return q.Owner, g.member(q.Owner).Name, nil
}

func (t *Table) errNoneFailing(target SkipTarget) error {
	return errcode.New(errcode.MessageNotFound, "no message is failing in queue %d of topic %s for group %s; to skip one all the same, give its offset",
		target.Queue.Queue, t.TopicName(target.Queue.TopicID), target.Group)
}

func errFinished(g *group, offset int64, queue int32) error {
	if !g.Ordered && !g.Broadcast { // its failed messages leave their queue
		return errcode.New(errcode.MessageNotFound, "group %s has already finished offset %d of queue %d or made a retry of it, so this skip made no dead letter; "+
			"a retry still arrives, and can be skipped only while `perigee group describe` shows it as failing", g.Name, offset, queue)
	}
	return errcode.New(errcode.MessageNotFound, "group %s has already finished offset %d of queue %d, so this skip made no dead letter", g.Name, offset, queue)
}

// skippable returns the one subscription that a skip concerns.
func (t *Table) skippable(name string, topicID int64, reader string) (*group, *groupstate.Subscription, error) {
	g, err := t.group(name)
	if err != nil {
		return nil, nil, err
	}
	if g.Protocol != "" {
		return nil, nil, errcode.New(errcode.Unsupported, "group %s has %s consumers, which cannot be told to skip a message; seek past it with `perigee group seek`", g.Name, g.Protocol)
	}
	subscriptions, err := t.subscriptions(g, topicID, reader)
	if err != nil {
		return nil, nil, err
	}
	if len(subscriptions) > 1 {
		return nil, nil, errcode.New(errcode.InvalidArgument, "each member of broadcast group %s has its own offsets; name one", g.Name)
	}
	return g, subscriptions[0], nil
}

func trackOf(q *groupstate.Queue, retry bool) *groupstate.Track {
	if retry {
		return q.Retries
	}
	return q.Main
}

func covers(spans []*wire.Span, offset int64) bool {
	return slices.ContainsFunc(spans, func(s *wire.Span) bool { return s.First <= offset && offset < s.End })
}

func checkSkipRoom(track *groupstate.Track) error {
	if len(track.Skipped) >= maxSkipped {
		return errcode.New(errcode.LimitReached, "%d skipped messages lie beyond the queue's offset, which is the limit; skip the one at offset %d, or seek",
			maxSkipped, track.Progress.Offset)
	}
	return nil
}

// skip notes a message that has been dead-lettered, for the queue's owner to count as finished.
func (t *Table) skip(e replication.Entry, skip *groupstate.Skip) (frame.Struct, error) {
	g, s, err := t.skippable(skip.Group, skip.Queue.TopicID, skip.Reader)
	if err != nil {
		return nil, err
	}
	q := queueOf(s, skip.Queue.Queue)
	track := trackOf(q, skip.Retry)
	if skip.Message.End <= track.Progress.Offset || covers(track.Skipped, skip.Message.First) {
		return nil, nil
	}
	// Every skip is of one message, so a skip at the offset itself is bounded too.
	if err := checkSkipRoom(track); err != nil && skip.Message.First != track.Progress.Offset {
		return nil, err
	}
	g.keepQueue(s, q)
	track.Skipped = append(slices.Clip(track.Skipped), skip.Message)
	reviewSuspects(track)
	g.announce(stampOf(e))
	return nil, nil
}
