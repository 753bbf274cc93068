package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/groups"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// groupService is the way to the consumer groups of a cluster.
type groupService struct {
	groups.Client
	clusterID int32
	// hosts are all broker groups: those that are registered and not retired, and those that a topic names.
	hosts []*cluster.Group
}

func (c *Client) groupService(ctx context.Context) (*groupService, error) {
	info, hosts, err := c.cluster.SurveyHosts(ctx)
	if err != nil {
		return nil, err
	}
	for _, g := range info.Groups {
		if !routing.Retired(routing.RecordOf(info, g.Name)) {
			hosts = append(hosts, g.Name)
		}
	}
	slices.Sort(hosts)
	s := &groupService{Client: c.cluster.Groups, clusterID: info.ID}
	for _, name := range slices.Compact(hosts) {
		s.hosts = append(s.hosts, c.cluster.Group(name))
	}
	return s, nil
}

// gather makes a call about a consumer group on each of hosts. It returns the replies, and the failures
// other than that a broker group does not know the consumer group, which is an error only if all say so.
func gather[Reply any](hosts []*cluster.Group, call func(*cluster.Group) (Reply, error)) (replies []Reply, err error) {
	all, errs := inParallel(hosts, call)
	var unknown error
	for i, failure := range errs {
		switch {
		case failure == nil:
			replies = append(replies, all[i])
		case errors.Is(failure, errcode.GroupNotFound):
			unknown = failure
		case len(hosts) == 1:
			err = failure
		default:
			err = errors.Join(err, fmt.Errorf("broker group %s: %w", hosts[i].Name, failure))
		}
	}
	if len(replies) == 0 && err == nil {
		err = cmp.Or(unknown, cluster.ErrNoBrokers)
	}
	return replies, err
}

func (c *Client) groupTopic(ctx context.Context, group, topic string) (*cluster.Route, *wire.GroupRef, error) {
	if err := names.ConsumerGroup.Check(group); err != nil {
		return nil, nil, err
	}
	route, err := c.cluster.FreshTopic(ctx, topic)
	if err != nil {
		return nil, nil, err
	}
	return route, &wire.GroupRef{ClusterID: route.ClusterID, Group: group}, nil
}

func errNotRead(group, topic string) error {
	return errcode.New(errcode.GroupNotFound, "group %s has not read topic %s; start a consumer of it first", group, topic)
}
