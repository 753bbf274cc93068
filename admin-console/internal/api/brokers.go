package api

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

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
