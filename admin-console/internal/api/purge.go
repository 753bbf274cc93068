package api

import (
	"context"
	"strings"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

type PurgeQuery struct {
	TopicRef
	Before string `query:"before" empty:"refused" doc:"Only the messages that were stored before this time, or this long ago. By default every message and retry."`
}

type Purged struct {
	Elsewhere
	Deletion
	Timers       int64 `json:"kept_timers" doc:"Delayed messages that are not yet due. These stay, as do the next two."`
	Transactions int64 `json:"kept_transactions"`
	DeadLetters  int64 `json:"kept_dead_letters"`
}

func purgedFrom(d admin.Deletion, e Elsewhere) Purged {
	return Purged{Elsewhere: e, Deletion: deletionFrom(d), Timers: d.Timers, Transactions: d.Transactions, DeadLetters: d.DeadLetters}
}

type PurgePlan struct {
	Generation int64 `json:"generation"`
	Purged
	Scope string `json:"scope" doc:"Send this to delete these messages, and none that arrives later."`
}

func (s *Service) PlanPurge(ctx context.Context, in PurgeQuery) (PurgePlan, error) {
	before, err := parseTime("before", in.Before)
	if err != nil {
		return PurgePlan{}, err
	}
	if strings.TrimSpace(in.Before) != "" && before.Unix() <= 0 {
		return PurgePlan{}, invalid("before must be after 1970; leave it out to delete every message")
	}
	client, err := s.admin(ctx)
	if err != nil {
		return PurgePlan{}, err
	}
	plan, err := client.PlanPurge(ctx, in.Topic, before)
	if err != nil {
		return PurgePlan{}, err
	}
	return PurgePlan{Generation: plan.Generation, Purged: purgedFrom(plan.Deletion, elsewhere(ctx, client, in.Topic)), Scope: plan.Scope}, nil
}

type PurgeRequest struct {
	TopicRef
	Scope string `json:"scope" doc:"From the plan."`
}

func (s *Service) Purge(ctx context.Context, in PurgeRequest) (Purged, error) {
	client, err := s.admin(ctx)
	if err != nil {
		return Purged{}, err
	}
	done, err := client.Purge(ctx, in.Topic, in.Scope)
	if err != nil {
		return Purged{}, err
	}
	return purgedFrom(done, elsewhere(ctx, client, in.Topic)), nil
}
