package position

import (
	"context"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/groups"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// Address returns the broker groups that are to get a consumer group's seek.
//
// If the topic has fences that is all of them, since each has done flags to void, and the request names
// them. It then needs a Generation above any that they have.
func Address(route *cluster.Route, request *wire.SeekGroupRequest) []*cluster.Group {
	hosts := route.Hosts()
	if len(route.Topic.Layout.Fences) > 0 {
		for _, g := range hosts {
			request.Hosts = append(request.Hosts, g.Name)
		}
	} else if one := request.To.One; one != nil {
		return []*cluster.Group{route.HostOf(one.Queue)}
	}
	return hosts
}

// Number gives a request that Address has seen its Generation, if it needs one.
func Number(ctx context.Context, stub groups.Client, hosts []*cluster.Group, request *wire.SeekGroupRequest) error {
	if len(request.Hosts) == 0 {
		return nil
	}
	trial := *request
	trial.DryRun = true
	for _, g := range hosts {
		reply, err := cluster.Call(ctx, g, stub.SeekGroup, &trial)
		if err != nil {
			return err
		}
		request.Generation = max(request.Generation, reply.Generation+1)
	}
	return nil
}
