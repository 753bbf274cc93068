package nameserver

import (
	"context"
	"errors"
	"log/slog"
	"strings"

	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
)

// maxBuilding bounds the replies to RocketMQ's clients that are being made, and apart from them the lists of topics, which
// wait for brokers.
const maxBuilding = 4

// rocketMQEdge is the listener for RocketMQ's clients. Its zero value is one that is off.
type rocketMQEdge struct{ server *remoting.Server }

func (e *rocketMQEdge) close() error {
	if e.server == nil {
		return nil
	}
	return e.server.Close()
}

func (s *Server) serveRocketMQ(config *Config, service *service) error {
	if config.RocketMQListen == "" {
		return nil
	}
	listener, err := config.Network.Listener(config.RocketMQListen)
	if err != nil {
		return err
	}
	r := rocketMQRoutes{service, s.security.Client(), config.Logger}
	building, listing := make(remoting.Turns, maxBuilding), make(remoting.Turns, maxBuilding)
	s.rocketMQ.server, err = remoting.Serve(listener, remoting.Config{
		TLS: s.security.ServerTLS(), Users: s.security.Users(), Limits: config.limits(), Observe: s.metrics.observeCall, Logger: config.Logger,
		Routes: []remoting.Route{
			{Code: remoting.GetRouteInfoByTopic, Needs: mayRoute, Handle: building.Take(r.route)},
			{Code: remoting.GetBrokerClusterInfo, Needs: remoting.AnyUser, Handle: building.Take(r.clusterInfo)},
			{Code: remoting.GetAllTopicList, Needs: remoting.AnyUser, Handle: listing.Take(r.topicList)},
			{Code: remoting.DeleteTopicInNameServer, Needs: remoting.OnTopic(auth.Admin, "topic"), Handle: building.Take(r.confirmDeleted), GoIgnoresStatus: true},
			{Code: remoting.PutKVConfig, Needs: remoting.OnTopic(auth.Admin, "key"), Handle: ignoreOrderConfig},
			{Code: remoting.GetKVConfig, Needs: remoting.OnTopic(auth.Admin, "key"), Handle: ignoreOrderConfig},
			{Code: remoting.DeleteKVConfig, Needs: remoting.OnTopic(auth.Admin, "key"), Handle: ignoreOrderConfig},
		},
	})
	return err
}

// mayRoute lets any user have the default topic, which every Java client asks for. It names only brokers. So
// does the route of the cluster's name, for those who may create topics, and that of its replies. The handler tells
// those from a topic's.
func mayRoute(r *remoting.Request) error {
	if name := r.Text("topic"); name == remoting.DefaultTopic || strings.HasSuffix(name, remoting.ReplySuffix) || r.User.MaySomeTopic(auth.Admin) {
		return nil
	}
	return mayMonitorTopic(r)
}

var mayMonitorTopic = remoting.OnTopic(auth.Monitor, "topic")

type rocketMQRoutes struct {
	service *service
	client  rpc.ClientConfig
	logger  *slog.Logger
}

func (r rocketMQRoutes) route(ctx context.Context, req *remoting.Request) (remoting.Response, error) {
	name := req.Text("topic")
	ask := &wire.RouteRequest{}
	if names.Topic.Check(name) == nil {
		ask.Topics = []string{name}
	}
	known, err := r.service.Route(ctx, ask)
	if err != nil {
		return remoting.Response{}, err
	}
	forReplies := name == known.Cluster.Name+remoting.ReplySuffix
	if name != remoting.DefaultTopic && (name != known.Cluster.Name && !forReplies || len(known.Topics) > 0) {
		if err := mayMonitorTopic(req); err != nil {
			return remoting.Response{}, err
		}
	}
	var queues []queueData
	switch _, ofGroup := remoting.GroupOfTopic(name); {
	case ofGroup:
		// Retries and dead letters wait on whichever broker group has their message's queue.
		queues = onEachGroup(known.Cluster, 1)
	case len(known.Topics) > 0:
		queues = topicQueues(known.Cluster, known.Topics[0])
	case name == remoting.DefaultTopic && known.Cluster.AutoCreate:
		queues = onEachGroup(known.Cluster, remoting.DefaultTopicQueues)
	case forReplies:
		queues = onEachGroup(known.Cluster, 1)
	case name == known.Cluster.Name:
		queues = clusterQueues(known.Cluster)
	}
	route := routeOf(known.Cluster, queues)
	switch {
	case len(route.Queues) > 0:
		return remoting.WithBody(route)
	case len(known.Topics) > 0 || len(queues) > 0:
		return remoting.Response{}, errcode.New(errcode.NoBroker, "no registered broker of topic %q has rocketmq_listen set", name)
	}
	return remoting.Response{}, errcode.New(errcode.TopicNotFound, "no such topic: %.130q", name)
}

func (r rocketMQRoutes) clusterInfo(ctx context.Context, _ *remoting.Request) (remoting.Response, error) {
	known, err := r.service.Route(ctx, &wire.RouteRequest{})
	if err != nil {
		return remoting.Response{}, err
	}
	return remoting.WithBody(clusterInfoOf(known.Cluster))
}

// topicList has the topics on which the caller has any right, and the retry topics of such groups.
func (r rocketMQRoutes) topicList(ctx context.Context, req *remoting.Request) (remoting.Response, error) {
	known, err := r.service.Route(ctx, &wire.RouteRequest{All: true})
	if err != nil {
		return remoting.Response{}, err
	}
	list := topicList{Topics: []string{}}
	for _, topic := range known.Topics {
		if req.User.MayTopic(auth.Monitor, topic.Name) {
			list.Topics = append(list.Topics, topic.Name)
		}
	}
	list.Topics = append(list.Topics, r.retryTopics(ctx, req, known.Cluster)...)
	return remoting.WithBody(list)
}

// confirmDeleted is the second half of a client's deletion. The first, at a broker, did all the work.
func (r rocketMQRoutes) confirmDeleted(ctx context.Context, req *remoting.Request) (remoting.Response, error) {
	if _, ofGroup := remoting.GroupOfTopic(req.Text("topic")); ofGroup {
		return remoting.Response{}, nil
	}
	known, err := r.service.Route(ctx, &wire.RouteRequest{Topics: []string{req.Text("topic")}})
	if err == nil && len(known.Topics) > 0 {
		err = errors.New("the topic still exists; delete it at a broker, which tells the NameServers")
	}
	return remoting.Response{}, err
}

// ignoreOrderConfig answers the steps with which a tool makes an ordered topic, and deletes any. A RocketMQ NameServer
// leaves that setting out of its routes by default, and a topic's queues keep their order without it.
func ignoreOrderConfig(_ context.Context, r *remoting.Request) (remoting.Response, error) {
	if r.Text("namespace") != "ORDER_TOPIC_CONFIG" {
		return remoting.Response{}, remoting.Errorf(remoting.NotSupported, "a NameServer stores no settings")
	}
	return remoting.Response{}, nil
}
