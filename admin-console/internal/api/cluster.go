package api

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/admin-console/internal/monitor"
	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/sdk-go/admin"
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

type Brokers struct {
	Cluster     string        `json:"cluster"`
	NameServers []string      `json:"nameservers"`
	Groups      []BrokerGroup `json:"groups" doc:"Those that take no writes first, then by name."`

	NameServerStatuses    []NameServer `json:"nameserver_statuses"`
	CatalogFeatureVersion int          `json:"catalog_feature_version"`
	HighestFeatureVersion int          `json:"highest_feature_version" doc:"The latest that any server understands."`
	Outdated              []string     `json:"outdated" doc:"The servers that are known to understand less."`
	Unfinalized           bool         `json:"unfinalized" doc:"The catalog or a broker group is below the latest feature version."`

	Problems    []Problem `json:"problems" doc:"The servers that are started or configured wrongly."`
	SwitchedOff []string  `json:"switched_off" doc:"The retired broker groups that hold nothing, and do not run."`
}

type NameServer struct {
	Address               string `json:"address"`
	Error                 string `json:"error,omitempty" doc:"Why it did not answer."`
	Version               string `json:"version" doc:"Of its program; empty if unknown."`
	HighestFeatureVersion int    `json:"highest_feature_version" doc:"The latest that it understands; 0 if unknown."`
}

type BrokerGroup struct {
	Name     string    `json:"name"`
	Home     bool      `json:"home" doc:"It decides changes to topics."`
	Term     int64     `json:"term"`
	Queues   int       `json:"queues"`
	Refusal  string    `json:"refusal,omitempty" doc:"Why it takes no writes."`
	Replicas []Replica `json:"replicas"`

	FeatureVersion int  `json:"feature_version" doc:"0 if unknown."`
	Retired        bool `json:"retired" doc:"It gets no new queues."`
	Dispensable    bool `json:"dispensable" doc:"It is retired and holds nothing, so it is no fault if it is down."`

	Storage *BrokerGroupStorage `json:"storage,omitempty" doc:"Absent if its leader has not said."`
}

// Answers reports whether any of the group's brokers does.
func (g BrokerGroup) Answers() bool {
	return slices.ContainsFunc(g.Replicas, func(r Replica) bool { return r.Error == "" })
}

type Replica struct {
	Node      string `json:"node"`
	Address   string `json:"address"`
	Role      string `json:"role" doc:"leader, follower, candidate, recovering, joining, removed or unreachable."`
	Error     string `json:"error,omitempty" doc:"Why it is unreachable."`
	Voter     bool   `json:"voter"`
	NoMember  bool   `json:"no_member,omitempty" doc:"It was removed from its group, or has yet to be added."`
	Lag       int64  `json:"lag" doc:"Log entries behind the leader; negative if unknown."`
	LogBytes  int64  `json:"log_bytes"`
	DiskTotal int64  `json:"disk_total"`
	DiskFree  int64  `json:"disk_free"`
	HeapBytes int64  `json:"heap_bytes"`

	Version               string `json:"version" doc:"Of its program; empty if unknown."`
	HighestFeatureVersion int    `json:"highest_feature_version" doc:"The latest that it understands; 0 if unknown."`

	DiskLasts      float64 `json:"disk_lasts_seconds" doc:"How long its disk will last at the present growth; 0 if it is not filling, and negative if unknown."`
	ArchiveBytes   int64   `json:"archive_bytes" doc:"What the archive takes of its disk; negative if unknown."`
	MissingObjects int64   `json:"missing_objects" doc:"Objects of the archive that it should have and lacks."`
}

// Lasts is DiskLasts for a page. It is empty unless the disk is filling.
func (r Replica) Lasts() string {
	if r.DiskLasts <= 0 {
		return ""
	}
	return notation.FormatLasts(time.Duration(min(r.DiskLasts, 1e9) * float64(time.Second)))
}

// FillsSoon reports whether the disk lasts less than a day.
func (r Replica) FillsSoon() bool { return r.fillsWithin(fillingSoon) }

// fillsWithin is false for a broker that holds so little that its growth may be only a burst.
func (r Replica) fillsWithin(d time.Duration) bool {
	return r.DiskLasts > 0 && r.DiskLasts < d.Seconds() && r.LogBytes+r.ArchiveBytes > r.DiskFree/10
}

func (r Replica) DiskUsed() int64 { return r.DiskTotal - r.DiskFree }
func (r Replica) DiskLow() bool   { return r.DiskFree*100 < r.DiskTotal*lowDiskPercent }

func replicaFrom(r admin.ReplicaStatus) Replica {
	return Replica{
		Node: r.Node, Address: r.Address, Role: r.Role, Error: textOf(r.Err), Voter: r.Voter, NoMember: r.NoMember, Lag: r.Lag,
		LogBytes: r.LogBytes, DiskTotal: r.DiskTotal, DiskFree: r.DiskFree, HeapBytes: r.HeapBytes,
		Version: r.Version, HighestFeatureVersion: r.HighestFeatureVersion,
		DiskLasts: r.DiskLasts.Seconds(), ArchiveBytes: r.ArchiveBytes, MissingObjects: r.MissingObjects,
	}
}

func (s *Service) Brokers(ctx context.Context, _ None) (Brokers, error) {
	now, err := s.monitor.Snapshot(ctx)
	if err != nil {
		return Brokers{}, err
	}
	groups := convert(now.Status.Groups, func(g admin.BrokerGroupStatus) BrokerGroup {
		return BrokerGroup{
			Name: g.Name, Home: g.Name == now.Status.Home, Term: g.Term, Queues: g.Queues,
			Refusal: textOf(g.Refusal), Replicas: convert(g.Replicas, replicaFrom), FeatureVersion: g.FeatureVersion,
			Retired: g.Retired, Dispensable: g.Dispensable, Storage: storageOf(now.Storage, g.Name),
		}
	})
	slices.SortStableFunc(groups, func(a, b BrokerGroup) int { return cmp.Compare(min(len(b.Refusal), 1), min(len(a.Refusal), 1)) })
	return Brokers{
		Cluster: now.Status.Name, NameServers: listOf(now.Status.NameServers), Groups: groups,
		NameServerStatuses: convert(now.Status.NameServerStatuses, func(ns admin.NameServerStatus) NameServer {
			return NameServer{Address: ns.Address, Error: textOf(ns.Err), Version: ns.Version, HighestFeatureVersion: ns.HighestFeatureVersion}
		}),
		CatalogFeatureVersion: now.Status.CatalogFeatureVersion, HighestFeatureVersion: now.Status.HighestFeatureVersion(),
		Outdated: listOf(now.Status.Outdated()), Unfinalized: now.Status.Unfinalized(),
		Problems: convert(now.Status.Problems, problemFrom),
		SwitchedOff: slices.DeleteFunc(listOf(now.Status.Retired), func(name string) bool {
			return slices.ContainsFunc(groups, func(g BrokerGroup) bool { return g.Name == name })
		}),
	}, nil
}

type Finalization struct {
	FeatureVersion int `json:"feature_version" doc:"That of the catalog and of every broker group."`
}

// Finalize fails unless everything was raised. The error names what was not.
func (s *Service) Finalize(ctx context.Context, _ None) (Finalization, error) {
	client, err := s.admin(ctx)
	if err != nil {
		return Finalization{}, err
	}
	f, err := client.Finalize(ctx)
	return Finalization{FeatureVersion: f.FeatureVersion}, err
}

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
