package api

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// GroupElsewhere points to the other end of a migration.
type GroupElsewhere struct {
	OtherCluster string `json:"other_cluster,omitempty" doc:"Names the clusters that the topics concerned migrate to or from, which have their own offsets and dead letters."`
}

// groupElsewhere takes no call to any cluster.
func (s *Service) groupElsewhere(ctx context.Context, group string) GroupElsewhere {
	now, err := s.monitor.Snapshot(ctx)
	if err != nil {
		return GroupElsewhere{}
	}
	var read []string
	if i := slices.IndexFunc(now.Groups, func(g admin.Group) bool { return g.Name == group }); i >= 0 {
		read = now.Groups[i].Topics
	}
	return GroupElsewhere{notation.GroupElsewhere(now.Topics, read)}
}

// pointOn adds to the error of a group that is not found where else it may be.
func (s *Service) pointOn(ctx context.Context, err error) error {
	if !errors.Is(err, errcode.GroupNotFound) {
		return err
	}
	if where := s.groupElsewhere(ctx, "").OtherCluster; where != "" {
		return fmt.Errorf("%w. %s", err, where)
	}
	return err
}

// Elsewhere is part of the reply to a change that a migration confines to one of a topic's two clusters.
type Elsewhere struct {
	OtherCluster string `json:"other_cluster,omitempty" doc:"A warning, if a migration has put part of the topic on another cluster, which this leaves as it is."`
}

// elsewhere leaves errors to the change, which meets them too.
func elsewhere(ctx context.Context, client *admin.Client, name string) Elsewhere {
	topic, _ := client.Topic(ctx, name)
	return Elsewhere{notation.OtherCluster(topic)}
}
