package cluster

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
)

// CallHome is Call for the home group, wherever that role is now.
func CallHome[Request, Response any](ctx context.Context, c *Cluster, method rpc.Method[Request, Response], request Request) (Response, error) {
	const moves = 20
	for i := 0; ; i++ {
		info, err := c.Info(ctx)
		if err != nil {
			var none Response
			return none, err
		}
		response, err := CallWith(ctx, c.Group(info.Home), Policy{Timeout: 20 * time.Second}, method, request)
		if !errors.Is(err, errcode.NotHome) || i == moves || c.Refresh(ctx) != nil {
			return response, err
		}
	}
}

// CreateTopic has the home group create a topic, and caches its route. Without groups, the queues are
// spread over all that are registered.
func (c *Cluster) CreateTopic(ctx context.Context, request wire.CreateTopicRequest) (*wire.TopicChange, error) {
	if len(request.Groups) == 0 {
		survey, err := c.Survey(ctx, false)
		if err != nil {
			return nil, err
		}
		for _, g := range survey.Cluster.Groups {
			request.Groups = append(request.Groups, g.Name)
		}
		if len(request.Groups) == 0 {
			return nil, errcode.New(errcode.NoBroker, "no broker is registered; start one (perigee-broker), or run `perigee dev`")
		}
	}
	request.Token = rand.Int64() | 1
	change, err := CallHome(ctx, c, c.Broker.CreateTopic, &request)
	if err != nil {
		return nil, err
	}
	c.Learn(change.Topic)
	return change, nil
}

// TopicForSend is Topic, but creates a missing topic if the cluster lets producers do so.
func (c *Cluster) TopicForSend(ctx context.Context, topic string) (*Route, error) {
	route, err := c.Topic(ctx, topic)
	if !errors.Is(err, errcode.TopicNotFound) {
		return route, err
	}
	if info, _ := c.Info(ctx); info == nil || !info.AutoCreate {
		return nil, err
	}
	if _, err := c.CreateTopic(ctx, wire.CreateTopicRequest{Name: topic, Auto: true}); err != nil {
		return nil, err
	}
	return c.Topic(ctx, topic)
}
