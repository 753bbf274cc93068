package api

import (
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/admin-console/internal/monitor"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

type HistoryQuery struct {
	Topic string `query:"topic" doc:"Give this topic's rate, not the cluster's."`
	Group string `query:"group" doc:"Give this consumer group's lag, not that of all."`
}

type History struct {
	Samples []Sample `json:"samples" doc:"The last 180 since this console started, oldest first."`
}

type Sample struct {
	Time time.Time `json:"time"`
	Rate float64   `json:"rate" doc:"Messages written per second since the sample before."`
	Lag  int64     `json:"lag"`

	RatePartial bool `json:"rate_partial,omitempty" doc:"rate lacks a broker group's share, or the topic is not known."`
	LagPartial  bool `json:"lag_partial,omitempty" doc:"lag lacks a broker group's share."`
}

func (s *Service) History(ctx context.Context, in HistoryQuery) (History, error) {
	now, err := s.monitor.Snapshot(ctx)
	if err != nil {
		return History{}, err
	}
	var topic admin.Topic
	if i := slices.IndexFunc(now.Topics, func(t admin.Topic) bool { return t.Name == in.Topic }); i >= 0 {
		topic = now.Topics[i]
	}
	return History{convert(now.History, func(p monitor.Point) Sample {
		sample := Sample{Time: p.Time.UTC(), Rate: p.Rate, Lag: p.Lag, RatePartial: len(p.Uncounted) > 0, LagPartial: p.LagPartial}
		if in.Topic != "" {
			sample.Rate, sample.RatePartial = p.Rates[topic.Generation], topic.Name == "" || isOnAny(topic, p.Uncounted)
		}
		if in.Group != "" {
			sample.Lag = p.Lags[in.Group]
		}
		return sample
	})}, nil
}

// isOnAny reports whether one of some broker groups has a queue of a topic.
func isOnAny(topic admin.Topic, brokerGroups []string) bool {
	return len(brokerGroups) > 0 && slices.ContainsFunc(topic.Hosts(), func(host string) bool { return slices.Contains(brokerGroups, host) })
}
