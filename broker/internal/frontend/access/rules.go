// Package access decides what a user may do on a broker's listener for clients.
//
// rules.go has a rule for every RPC, which refuses a call whole, and changes.go says how each is audited. The other files
// wrap the services, for the calls in which each item is judged by itself, and for the lists that show a user only its own.
package access

import (
	"cmp"
	"errors"
	"math"

	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/frame"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
)

// Policy knows what the ids in a request stand for.
type Policy struct {
	Reader *reading.Reader
	Parked *parked.Store
	Users  *auth.Users
	// Client is how this broker calls other servers, and NameServers returns its own.
	Client      rpc.ClientConfig
	NameServers func() []string
}

// Rules returns the rule of every RPC that clients can reach.
func (p *Policy) Rules() auth.Rules {
	admin := auth.Needs(auth.Admin)
	return auth.Rules{
		// A session's id and a writer's are random and never shown, so knowing one is the right to use it.
		"OpenProducer":  sender,
		"CloseProducer": sender,
		"Send":          sender, // and broker.Send
		"Pull":          auth.On(p.pull),
		"QueueRanges": auth.On(func(u *auth.User, r *wire.QueueRangesRequest) error {
			return p.topic(u, auth.Monitor, r.ClusterID, r.TopicID)
		}),
		"TopicTotals": auth.AnyUser, // and broker.TopicTotals
		"Find": auth.On(func(u *auth.User, r *wire.FindRequest) error {
			return p.topic(u, auth.Consume, r.ClusterID, r.TopicID)
		}),
		"Search": auth.On(func(u *auth.User, r *wire.SearchRequest) error {
			return p.topic(u, auth.Consume, r.ClusterID, r.TopicID)
		}),
		"FindByID": auth.On(func(u *auth.User, r *wire.FindByIDRequest) error {
			return p.topic(u, auth.Consume, r.ClusterID, r.TopicID)
		}),

		"CreateTopic":       auth.On(createTopic),
		"DeleteTopic":       auth.On(func(u *auth.User, r *wire.DeleteTopicRequest) error { return u.Topic(auth.Admin, r.Name) }),
		"ChangeLayout":      auth.On(changeLayout),
		"AbortLayoutChange": auth.On(p.abortChange),
		"MarkMigration":     auth.On(p.markMigration),
		"PauseTopic":        auth.On(func(u *auth.User, r *wire.PauseTopicRequest) error { return u.Topic(auth.Admin, r.Name) }),
		"ForgetQueues":      auth.On(func(u *auth.User, r *wire.ForgetQueuesRequest) error { return u.Topic(auth.Admin, r.Name) }),

		"CreateTopicWithRetention": auth.On(createTopic),
		"SetRetention":             auth.On(func(u *auth.User, r *wire.SetRetentionRequest) error { return u.Topic(auth.Admin, r.Name) }),

		"SetQuota":    admin,
		"DeleteQuota": admin,
		"ListQuotas":  auth.AnyUser, // and broker.ListQuotas

		"Status":             auth.AnyUser, // and broker.Status
		"MoveHome":           admin,
		"SetGroupState":      admin,
		"ForgetMigration":    admin,
		"AddReplica":         admin,
		"RemoveReplica":      admin,
		"TransferLeadership": admin,
		"ForceRecover":       admin,
		"Finalize":           admin,
		"BeginBackup":        admin,
		"ReadBackupBase":     admin,
		"ReadBackupLog":      admin,
		"ListBackupObjects":  admin,
		"ReadBackupObject":   admin,

		// A member is known only within its group, so the group's right covers its instance.
		"GetGroupStarts": auth.On(func(u *auth.User, r *wire.GroupStartsRequest) error { return group(u, auth.Consume, r.Group) }),
		"JoinGroup": auth.On(func(u *auth.User, r *wire.JoinGroupRequest) error {
			return member(p, u, r.Member, r.Topics, func(t *wire.MemberTopic) int64 { return t.TopicID })
		}),
		"SyncGroup": auth.On(func(u *auth.User, r *wire.SyncGroupRequest) error { return member(p, u, r.Member, r.Want, topicOf) }),
		"CommitOffsets": auth.On(func(u *auth.User, r *wire.CommitOffsetsRequest) error {
			return member(p, u, r.Member, r.Queues, func(c *wire.QueueCommit) int64 { return topicOf(c.Queue) })
		}),
		"LeaveGroup":    auth.On(func(u *auth.User, r *wire.MemberRef) error { return u.Group(auth.Consume, r.Group) }),
		"ListGroups":    auth.AnyUser, // and groups.ListGroups
		"DescribeGroup": auth.On(func(u *auth.User, r *wire.GroupRef) error { return group(u, auth.Monitor, r) }),
		"TraceMessage": auth.On(func(u *auth.User, r *wire.TraceMessageRequest) error {
			return p.topic(u, auth.Monitor, r.ClusterID, r.TopicID) // it shows only the user's groups
		}),
		"SeekGroup": auth.On(func(u *auth.User, r *wire.SeekGroupRequest) error {
			return p.groupOnTopic(u, auth.Consume, r.Group, r.TopicID) // a consumer seeks its own group
		}),
		"PauseGroup": auth.On(func(u *auth.User, r *wire.PauseGroupRequest) error { return group(u, auth.Admin, r.Group) }),
		"SkipMessage": auth.On(func(u *auth.User, r *wire.SkipMessageRequest) error {
			return p.groupOnTopic(u, auth.Admin, r.Group, topicOf(r.Queue))
		}),
		"DescribeDrain": auth.On(p.describeDrain),
		"ReleaseGroup": auth.On(func(u *auth.User, r *wire.ReleaseGroupRequest) error {
			return p.groupOnTopic(u, auth.Admin, r.Group, r.TopicID)
		}),
		"DeleteGroup": auth.On(func(u *auth.User, r *wire.GroupRef) error { return group(u, auth.Admin, r) }),
		"ForgetSubscription": auth.On(func(u *auth.User, r *wire.ForgetSubscriptionRequest) error {
			return p.groupOnTopic(u, auth.Admin, r.Group, r.TopicID)
		}),

		"JoinShared": auth.On(func(u *auth.User, r *wire.JoinSharedRequest) error {
			return member(p, u, orZero(r.Join).Member, orZero(r.Join).Topics, func(t *wire.MemberTopic) int64 { return t.TopicID })
		}),
		"Receive": auth.On(func(u *auth.User, r *wire.ReceiveRequest) error {
			return member(p, u, r.Member, r.Topics, func(t *wire.ReceiveTopic) int64 { return t.TopicID })
		}),
		// A token is no secret, and gives no right.
		"Settle": auth.On(func(u *auth.User, r *wire.SettleRequest) error {
			ref := &wire.MemberRef{ClusterID: orZero(r.Group).ClusterID, Group: orZero(r.Group).Group}
			return cmp.Or(member(p, u, ref, r.Settlements, (*wire.Settlement).GetTopicID), member(p, u, ref, r.Told, (*wire.SharedGap).GetTopicID))
		}),
		"Renew":    auth.On(func(u *auth.User, r *wire.RenewRequest) error { return u.Group(auth.Consume, orZero(r.Member).Group) }),
		"SetGroup": auth.On(func(u *auth.User, r *wire.SetGroupRequest) error { return group(u, auth.Admin, r.Group) }),

		"DescribeStorage": auth.On(p.describeStorage), // and storage.DescribeStorage
		"PlanPurge": auth.On(func(u *auth.User, r *wire.PlanPurgeRequest) error {
			return p.topic(u, auth.Admin, r.ClusterID, r.TopicID)
		}),
		"Purge": auth.On(func(u *auth.User, r *wire.PurgeRequest) error { return p.topic(u, auth.Admin, r.ClusterID, r.TopicID) }),

		"Park":            sender, // and schedule.Park
		"CancelTimer":     sender, // and schedule.CancelTimer
		"EndTransaction":  sender, // and schedule.EndTransaction
		"PollChecks":      auth.On(func(u *auth.User, r *wire.PollChecksRequest) error { return u.Group(auth.Send, r.ProducerGroup) }),
		"HandBack":        auth.On(p.handBack),
		"ListDeadLetters": auth.On(p.listDeadLetters),
		"SettleDeadLetters": auth.On(func(u *auth.User, r *wire.SettleDeadLettersRequest) error {
			return u.Group(auth.Admin, orZero(r.Box).Group) // and schedule.SettleDeadLetters
		}),
		"CountParked": auth.On(func(u *auth.User, r *wire.CountParkedRequest) error {
			if r.Boxes {
				return u.Cluster(auth.Monitor)
			}
			return p.topic(u, auth.Monitor, r.ClusterID, r.TopicID)
		}),
		"ListTimers": auth.On(p.listTimers),
		"CancelTimers": auth.On(func(u *auth.User, r *wire.CancelTimersRequest) error {
			return p.topic(u, auth.Send, r.ClusterID, r.TopicID) // and the handler leaves other users' timers
		}),
		"SendReply":      auth.On(sendReply),
		"AwaitReplies":   sender, // an inbox is made of the user's name and a secret
		"AcceptShipment": auth.ServersOnly,
	}
}

// topic judges a right on the topic that has an id.
//
// A deleted topic passes, since ids are not used again and the handler has its own answer. One that this
// broker has yet to hear of does not: it might be known by the time the handler looks.
func (p *Policy) topic(u *auth.User, right auth.Right, clusterID int32, id int64) error {
	if u.May(right) {
		return nil
	}
	topic, err := p.Reader.Topics.Topic(id)
	switch {
	case errors.Is(err, errcode.TopicNotFound), err == nil && u.MayTopic(right, topic.Name):
		return nil
	case err != nil:
	case u.MayTopic(auth.Monitor, topic.Name):
		err = u.Topic(right, topic.Name)
	default: // ids can be counted through, so the name is not given away
		err = errcode.New(errcode.Forbidden, "user %q has no right on the topic with id %d", u.Name(), id)
	}
	// The id may be another cluster's, or this replica behind. The caller then needs to hear that instead.
	_, misdirected := p.Reader.Leading(clusterID)
	return cmp.Or(misdirected, err)
}

// orZero stands in for a part that a request lacks. The handler refuses such a request.
func orZero[T any](part *T) *T {
	if part == nil {
		return new(T)
	}
	return part
}

func topicOf(queue *wire.QueueRef) int64 { return orZero(queue).TopicID }

func sender(call auth.Call, _ frame.Struct) error {
	if call.MaySomeTopic(auth.Send) {
		return nil
	}
	return errcode.New(errcode.Forbidden, "user %q lacks the send right on any topic", call.Name())
}

// pull leaves the topics that are not known yet to broker.Pull.
func (p *Policy) pull(u *auth.User, r *wire.PullRequest) error {
	judge := func(right auth.Right, id int64) error {
		if err := p.topic(u, right, r.ClusterID, id); !errors.Is(err, errcode.TopicNotReady) {
			return err
		}
		return nil
	}
	for _, cursor := range r.Cursors {
		if err := judge(auth.Consume, cursor.TopicID); err != nil {
			return err
		}
		if cursor.Lane != "" {
			if err := u.Group(auth.Consume, cursor.Lane); err != nil {
				return err
			}
		}
	}
	for _, watched := range r.Watched {
		if err := judge(auth.Monitor, watched.TopicID); err != nil {
			return err
		}
	}
	return nil
}

const (
	// AutoQueuesPerGroup is how many queues, on each broker group, the right to send allows a topic that a send creates.
	// A front end that creates topics for its clients keeps within it.
	AutoQueuesPerGroup = 8
	// maxAutoQueues bounds the total, since the caller names the groups.
	maxAutoQueues = 64 * AutoQueuesPerGroup
)

// A migration names other NameServers, to which brokers and clients then send messages. So it takes
// more than a right on the topic, here and in changeLayout.
func createTopic(u *auth.User, r *wire.CreateTopicRequest) error {
	switch {
	case r.Origin != nil:
		return u.Cluster(auth.Admin)
	case r.Auto && int(r.Queues) <= min(AutoQueuesPerGroup*len(r.Groups), maxAutoQueues):
		return u.Topic(auth.Send, r.Name)
	}
	return u.Topic(auth.Admin, r.Name)
}

func changeLayout(u *auth.User, r *wire.ChangeLayoutRequest) error {
	if r.Successor != nil || r.Kind == wire.ChangeKind_Migrate {
		return u.Cluster(auth.Admin)
	}
	return u.Topic(auth.Admin, r.Name)
}

// markMigration lets a consumer write its own group's done flag on the new cluster. That gives up no message, and can
// break only that group's order, as its seek can.
func (p *Policy) markMigration(u *auth.User, r *wire.MarkMigrationRequest) error {
	refusal := u.Cluster(auth.Admin)
	if refusal == nil || len(r.Released) != 1 || r.Finished || len(r.Abandoned) > 0 || r.GetDiscard() || r.Discarded != nil {
		return refusal
	}
	if err := cmp.Or(u.Topic(auth.Consume, r.Name), u.Group(auth.Consume, r.Released[0])); err != nil {
		return err
	}
	if topic := p.Reader.Topics.Named(r.Name); topic == nil || topic.Origin == nil || topic.Successor != nil {
		return refusal
	}
	return nil
}

func (p *Policy) abortChange(u *auth.User, r *wire.TopicRef) error {
	if err := u.Topic(auth.Admin, r.Name); err != nil {
		return err
	}
	if topic := p.Reader.Topics.Named(r.Name); topic != nil && topic.Change != nil && topic.Change.Kind == wire.ChangeKind_Migrate {
		return u.Cluster(auth.Admin)
	}
	return nil
}

func group(u *auth.User, right auth.Right, ref *wire.GroupRef) error {
	return u.Group(right, orZero(ref).Group)
}

func (p *Policy) groupOnTopic(u *auth.User, right auth.Right, ref *wire.GroupRef, topicID int64) error {
	if err := group(u, right, ref); err != nil {
		return err
	}
	return p.topic(u, auth.Monitor, orZero(ref).ClusterID, topicID)
}

func member[Item any](p *Policy, u *auth.User, ref *wire.MemberRef, items []Item, topicID func(Item) int64) error {
	ref = orZero(ref)
	err := u.Group(auth.Consume, ref.Group)
	for i := 0; err == nil && i < len(items); i++ {
		err = p.topic(u, auth.Consume, ref.ClusterID, topicID(items[i]))
	}
	return err
}

func (p *Policy) handBack(u *auth.User, r *wire.HandBackRequest) error {
	for _, m := range r.Messages {
		if m.Lane != "" {
			if err := u.Group(auth.Consume, m.Lane); err != nil {
				return err
			}
		}
	}
	return member(p, u, &wire.MemberRef{ClusterID: r.ClusterID, Group: r.Group}, r.Messages, func(m *wire.FailedMessage) int64 { return m.TopicID })
}

// describeDrain names every group that reads the topic. A part of the list would be worse than none: whoever
// asks goes on to drop the queues that seem drained.
func (p *Policy) describeDrain(u *auth.User, r *wire.DescribeDrainRequest) error {
	if u.May(auth.Monitor) {
		return nil
	}
	return p.topic(u, auth.Admin, r.ClusterID, r.TopicID)
}

func (p *Policy) listDeadLetters(u *auth.User, r *wire.ListDeadLettersRequest) error {
	right := rightToRead(r.Box)
	if r.First == math.MaxInt64 { // asks only for the total
		right = auth.Monitor
	}
	if err := u.Group(right, orZero(r.Box).Group); err != nil || r.TopicID == 0 {
		return err
	}
	return p.topic(u, right, r.ClusterID, r.TopicID)
}

// rightToRead is the right, on the group and the topic, of those whose messages a box holds.
func rightToRead(box *wire.DeadLetterBox) auth.Right {
	if orZero(box).Transactions {
		return auth.Send
	}
	return auth.Consume
}
