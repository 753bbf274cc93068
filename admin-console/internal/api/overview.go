package api

import (
	"context"
	"time"
)

type Overview struct {
	Cluster      string    `json:"cluster"`
	Time         time.Time `json:"time" doc:"When the cluster was asked."`
	Problems     []Problem `json:"problems" doc:"The worst first, 50 at most."`
	ProblemCount int       `json:"problem_count"`
	Brokers      int       `json:"brokers"`
	BrokersUp    int       `json:"brokers_up"`
	Topics       int       `json:"topics"`
	Groups       int       `json:"groups"`
	Rate         float64   `json:"rate" doc:"Messages written per second."`
	Lag          int64     `json:"lag"`
	DeadLetters  int64     `json:"dead_letters" doc:"Those of deleted groups too."`

	Transactions  int64 `json:"unsettled_transactions"`
	NameServers   int   `json:"nameservers"`
	NameServersUp int   `json:"nameservers_up"`

	Incomplete     string `json:"incomplete,omitempty" doc:"Why some broker group's share is missing."`
	BrokersPartial bool   `json:"brokers_partial,omitempty" doc:"A broker group is down whose size is unknown. It counts as one broker."`
	GroupsPartial  bool   `json:"groups_partial,omitempty" doc:"groups lacks a share, so it is a lower bound."`
	LagPartial     bool   `json:"lag_partial,omitempty" doc:"The same for lag."`
	RatePartial    bool   `json:"rate_partial,omitempty" doc:"The same for rate."`
	LettersPartial bool   `json:"dead_letters_partial,omitempty" doc:"The same for dead_letters and unsettled_transactions."`
}

func (s *Service) Overview(ctx context.Context, _ None) (Overview, error) {
	now, err := s.monitor.Snapshot(ctx)
	if err != nil {
		return Overview{}, err
	}
	problems := problemsOf(now)
	out := Overview{
		Cluster: now.Status.Name, Time: now.Time.UTC(), Problems: listOf(problems[:min(len(problems), defaultLimit)]), ProblemCount: len(problems),
		Topics: len(now.Topics), Groups: len(now.Groups), Rate: now.Latest().Rate, NameServers: len(now.Status.NameServerStatuses),
		Incomplete: textOf(now.Incomplete), GroupsPartial: now.GroupsPartial, LagPartial: now.GroupsPartial, LettersPartial: now.LettersPartial,
		RatePartial: len(now.History) == 0 || len(now.Latest().Uncounted)+len(now.Uncounted) > 0,
	}
	for _, ns := range now.Status.NameServerStatuses {
		if ns.Err == nil {
			out.NameServersUp++
		}
	}
	for _, g := range now.Status.Groups {
		if len(g.Replicas) == 0 && !g.Dispensable {
			out.Brokers, out.BrokersPartial = out.Brokers+1, true
		}
		for _, r := range g.Replicas {
			if r.Removed || r.Err != nil && (g.Dispensable || r.NoMember) {
				continue
			}
			if out.Brokers++; r.Err == nil {
				out.BrokersUp++
			}
		}
	}
	for _, g := range now.Groups {
		out.Lag += g.Lag
	}
	for box, letters := range now.DeadLetters {
		if box.Transactions {
			out.Transactions += letters
		} else {
			out.DeadLetters += letters
		}
	}
	return out, nil
}
