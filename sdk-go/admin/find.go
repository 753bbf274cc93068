package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

const (
	defaultFindLimit = 100
	maxFindLimit     = 10_000
)

// findPolicy allows for a search through cold files.
var findPolicy = cluster.Policy{Timeout: time.Minute}

// Query selects stored messages of one topic.
type Query struct {
	Topic string
	// Key matches a message's key or any of its look-up keys. Empty matches every message.
	Key string
	// Since and Until bound the time at which the broker stored it, both inclusive. Zero means no bound.
	Since, Until time.Time
	// Limit is 100 by default, and 10,000 at most.
	Limit int
}

// Matches is the result of a look-up.
type Matches struct {
	// Messages are oldest first.
	Messages []perigee.Received
	// Truncated says that later messages match too. They were cut off by the limit, or by the 8 MiB that
	// one broker group returns.
	Truncated bool
}

func (q Query) request() (*wire.FindRequest, error) {
	request := &wire.FindRequest{Key: q.Key, Limit: int32(cmp.Or(q.Limit, defaultFindLimit))}
	switch {
	case q.Limit < 0 || q.Limit > maxFindLimit:
		return nil, errcode.New(errcode.InvalidArgument, "the limit is %d; it must be from 1 to %d", q.Limit, maxFindLimit)
	case len(q.Key) > batch.MaxKey:
		return nil, errcode.New(errcode.TooLarge, "a key of %d bytes is over the limit of %d", len(q.Key), batch.MaxKey)
	case !q.Until.IsZero() && q.Until.Before(q.Since):
		return nil, errcode.New(errcode.InvalidArgument, "the time range ends (%s) before it begins (%s)", q.Until.Format(time.RFC3339), q.Since.Format(time.RFC3339))
	}
	request.Since = max(q.Since.UnixMilli(), 0)
	if !q.Until.IsZero() {
		request.Until = max(q.Until.UnixMilli(), request.Since, 1) // zero would mean no bound
	}
	return request, nil
}

// Find looks messages up by key, by time, or both. No match is an empty result. It fails if any of the
// topic's broker groups does, since the result would be incomplete.
func (c *Client) Find(ctx context.Context, query Query) (Matches, error) {
	request, err := query.request()
	if err != nil {
		return Matches{}, err
	}
	route, err := c.cluster.FreshTopic(ctx, query.Topic)
	if err != nil {
		return Matches{}, err
	}
	request.ClusterID, request.TopicID = route.ClusterID, route.Topic.ID
	parts, errs := inParallel(route.Hosts(), func(g *cluster.Group) (Matches, error) {
		reply, err := cluster.CallWith(ctx, g, findPolicy, c.cluster.Broker.Find, request)
		if err != nil {
			return Matches{}, err
		}
		return decodeFound(route, g, reply)
	})
	if err := cmp.Or(errs...); err != nil {
		return Matches{}, err
	}
	return merge(parts, route.Topic.Layout, int(request.Limit)), nil
}

// merge joins the matches of several broker groups. It stops where a truncated part does, so that the result
// has no hole and a caller can go on from its last time. Within a millisecond older queues come first, since a key
// only ever goes on in a newer one.
func merge(parts []Matches, layout *wire.Layout, limit int) Matches {
	var all Matches
	firstLayoutEpochs := make(map[int]routing.LayoutEpoch)
	for _, slot := range slices.Concat(layout.Retired, layout.Slots) {
		firstLayoutEpochs[int(slot.Queue)] = routing.LayoutEpoch(slot.FirstEpoch)
	}
	for _, part := range parts {
		all.Messages = append(all.Messages, part.Messages...)
	}
	slices.SortStableFunc(all.Messages, func(a, b perigee.Received) int {
		return cmp.Or(a.StoredAt.Compare(b.StoredAt), cmp.Compare(firstLayoutEpochs[a.Queue], firstLayoutEpochs[b.Queue]))
	})
	for _, part := range parts {
		if all.Truncated = all.Truncated || part.Truncated; part.Truncated && len(part.Messages) > 0 {
			end := part.Messages[len(part.Messages)-1].StoredAt
			all.Messages = slices.DeleteFunc(all.Messages, func(m perigee.Received) bool { return m.StoredAt.After(end) })
		}
	}
	if len(all.Messages) > limit {
		all.Messages, all.Truncated = all.Messages[:limit], true
	}
	return all
}

// FindByID returns the message of a topic that has an id, or an empty result.
func (c *Client) FindByID(ctx context.Context, topic string, id perigee.MessageID) (Matches, error) {
	route, err := c.cluster.FreshTopic(ctx, topic)
	if err != nil {
		return Matches{}, err
	}
	host := hostOfID(route, id)
	if host == nil {
		return Matches{}, nil
	}
	reply, err := cluster.CallWith(ctx, host, findPolicy, c.cluster.Broker.FindByID,
		&wire.FindByIDRequest{ClusterID: route.ClusterID, TopicID: route.Topic.ID, Epoch: int64(id.Epoch), Ordinal: int64(id.Ordinal)})
	if errors.Is(err, errcode.MessageNotFound) {
		return Matches{}, nil
	}
	if err != nil {
		return Matches{}, err
	}
	return decodeFound(route, host, reply)
}

// hostOfID returns the broker group that has given out a message's id, or nil if that has no queue of the topic.
func hostOfID(route *cluster.Route, id perigee.MessageID) *cluster.Group {
	if id.Cluster != uint32(route.ClusterID) || int64(id.Ordinal) < 0 {
		return nil
	}
	for _, g := range route.Hosts() {
		if g.Hash == id.Group {
			return g
		}
	}
	return nil
}

func errNotRetained(topic string, id perigee.MessageID) error {
	return errcode.New(errcode.MessageNotFound, "topic %q retains no message with the id %s", topic, id)
}

func decodeFound(route *cluster.Route, g *cluster.Group, reply *wire.FindResponse) (matches Matches, err error) {
	matches.Truncated = reply.Truncated
	for _, found := range reply.Found {
		if found.Batch == nil {
			continue
		}
		source := message.Source{Topic: route.Topic.Name, Queue: int(found.Queue), ClusterID: route.ClusterID, GroupHash: g.Hash}
		if matches.Messages, err = source.Append(matches.Messages, found.Batch, 0); err != nil {
			return Matches{}, err
		}
	}
	return matches, nil
}
