package api

import (
	"context"
	"errors"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// Readers is who sent a message, and where it stands with the groups that read its topic.
type Readers struct {
	Sender     notation.Sender `json:"sender"`
	Deliveries []Delivery      `json:"deliveries" doc:"For the first 1,000 consumer groups of the topic."`
	Groups     int             `json:"groups" doc:"How many read the topic."`
	Omitted    int             `json:"omitted" doc:"How many deliveries there are beyond those."`
	Incomplete string          `json:"incomplete,omitempty" doc:"Why the message could not be traced."`
}

type Delivery struct {
	Group    string              `json:"group"`
	Reader   string              `json:"reader,omitempty" doc:"The member concerned, in a broadcast group."`
	State    string              `json:"state" doc:"consumed, pending (waiting or in flight), failing, dead, passed_over, before_start, left_behind or unknown."`
	Filtered bool                `json:"filtered" doc:"The group has a filter."`
	Offset   int64               `json:"offset" doc:"The group's committed offset in the message's queue."`
	Error    string              `json:"error,omitempty" doc:"Why it has failed, or is unknown."`
	Trace    notation.GroupTrace `json:"trace" doc:"The same in full."`

	// Redeliverable says that the group can be given the message again.
	Redeliverable bool `json:"-"`
}

var deliveryStates = map[admin.Stage]string{
	admin.StageFinished: "consumed", admin.StageWaiting: "pending", admin.StageInFlight: "pending", admin.StageRetrying: "failing",
	admin.StageDead: "dead", admin.StageDiscarded: "dead", admin.StageFiltered: "passed_over", admin.StageSkipped: "passed_over",
	admin.StageBeforeStart: "before_start", admin.StageLeftBehind: "left_behind", admin.StageUnknown: "unknown",
}

// Tone is the class of its badge.
func (d Delivery) Tone() string {
	return map[string]string{"consumed": "good", "pending": "notice", "failing": "warning", "dead": "critical", "left_behind": "critical"}[d.State]
}

type TraceQuery struct {
	MessageRef
	Group string `query:"group" doc:"Only this consumer group."`
}

func (s *Service) trace(ctx context.Context, in TraceQuery) (admin.Trace, error) {
	id, err := in.messageID()
	if err != nil {
		return admin.Trace{}, err
	}
	client, err := s.admin(ctx)
	if err != nil {
		return admin.Trace{}, err
	}
	return client.Trace(ctx, in.Topic, id, in.Group)
}

func (s *Service) Trace(ctx context.Context, in TraceQuery) (notation.Trace, error) {
	trace, err := s.trace(ctx, in)
	if err == nil && in.Group != "" && len(trace.Groups) == 0 {
		err = errcode.New(errcode.GroupNotFound, "group %.120q does not read topic %q", in.Group, in.Topic)
	}
	return notation.TraceOf(trace), err
}

// Message shows a message that cannot be traced all the same.
func (s *Service) Message(ctx context.Context, in MessageRef) (MessageDetail, error) {
	m, err := s.message(ctx, in)
	if err != nil {
		return MessageDetail{}, err
	}
	trace, err := s.trace(ctx, TraceQuery{MessageRef: in})
	if errors.Is(err, errcode.MessageNotFound) {
		return MessageDetail{}, err
	} else if err != nil {
		readers, failure := s.untraced(ctx, in.TopicRef, err)
		return MessageDetail{messageFrom(m), readers}, failure
	}
	shown := notation.TraceOf(trace)
	readers := Readers{Sender: shown.Sender, Deliveries: []Delivery{}, Groups: trace.Omitted, Omitted: trace.Omitted}
	for i, g := range trace.Groups {
		if !g.Gone && (i == 0 || trace.Groups[i-1].Group != g.Group) {
			readers.Groups++
		}
		readers.Deliveries = append(readers.Deliveries, Delivery{
			Group: g.Group, Reader: g.Reader, State: deliveryStates[g.Stage], Filtered: g.Filtered, Offset: g.Committed, Error: g.Error,
			Trace: shown.Groups[i], Redeliverable: g.Reader == "" && !g.Gone && g.Stage != admin.StageLeftBehind,
		})
	}
	return MessageDetail{messageFrom(m), readers}, nil
}

// untraced lists a topic's groups as unknown, as for a broker of the first release.
func (s *Service) untraced(ctx context.Context, topic TopicRef, why error) (Readers, error) {
	groups, err := s.Groups(ctx, GroupsQuery{Topic: topic.Topic, Listing: Listing{Limit: maxLimit}})
	readers := Readers{Deliveries: []Delivery{}, Groups: groups.Total, Omitted: groups.Total - len(groups.Groups), Incomplete: why.Error()}
	for _, g := range groups.Groups {
		readers.Deliveries = append(readers.Deliveries, Delivery{
			Group: g.Name, State: "unknown", Error: why.Error(), Trace: notation.GroupTrace{Group: g.Name, State: "unknown"}, Redeliverable: !g.Broadcast,
		})
	}
	return readers, err
}
