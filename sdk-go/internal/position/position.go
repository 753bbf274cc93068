// Package position is a place in a topic as a user names it, and the way to one that brokers understand.
package position

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/msgid"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

type kind uint8

const (
	earliest kind = iota
	latest
	atTime
	atOffset
	atID
	atKey
)

// Position is a place in a topic. The zero value is the earliest.
type Position struct {
	kind   kind
	time   int64 // Unix milliseconds
	queue  int
	offset int64
	id     msgid.ID
	key    string
}

func Latest() Position            { return Position{kind: latest} }
func AtTime(t time.Time) Position { return Position{kind: atTime, time: max(t.UnixMilli(), 0)} }
func AtID(id msgid.ID) Position   { return Position{kind: atID, id: id} }
func AtKey(key string) Position   { return Position{kind: atKey, key: key} }

func AtOffset(queue int, offset int64) Position {
	return Position{kind: atOffset, queue: queue, offset: offset}
}

// InOneQueue reports whether p names one message, rather than a place in every queue.
func (p Position) InOneQueue() bool { return p.kind >= atOffset }

// Parse reads what String wrote, or a duration before now.
func Parse(text string, now time.Time) (Position, error) {
	before, after, _ := strings.Cut(text, ":")
	switch {
	case text == "earliest":
		return Position{}, nil
	case text == "latest":
		return Latest(), nil
	case before == "id":
		id, err := msgid.Parse(after)
		return AtID(id), err
	case before == "key" && after != "":
		return AtKey(after), nil
	}
	if t, err := time.Parse(time.RFC3339, text); err == nil {
		return AtTime(t), nil
	}
	// A bare 0 is a duration to Go, but whoever types it more likely means an offset.
	if ago, err := time.ParseDuration(text); err == nil && ago >= 0 && text != "0" {
		return AtTime(now.Add(-ago)), nil
	}
	queue, badQueue := strconv.ParseUint(before, 10, 31)
	offset, badOffset := strconv.ParseUint(after, 10, 63)
	if badQueue == nil && badOffset == nil {
		return AtOffset(int(queue), int64(offset)), nil
	}
	return Position{}, errcode.New(errcode.InvalidArgument,
		"%.60q is not a position; use earliest, latest, an RFC 3339 time, a duration ago such as 15m, QUEUE:OFFSET, id:ID or key:KEY", text)
}

// String returns the position in the form that ParsePosition reads.
func (p Position) String() string {
	switch p.kind {
	case latest:
		return "latest"
	case atTime:
		return time.UnixMilli(p.time).UTC().Format(time.RFC3339Nano)
	case atOffset:
		return fmt.Sprintf("%d:%d", p.queue, p.offset)
	case atID:
		return "id:" + p.id.String()
	case atKey:
		return "key:" + p.key
	}
	return "earliest"
}

// Resolve turns p into a place in the topic of route. An id or a key is looked up.
func Resolve(ctx context.Context, c *cluster.Cluster, route *cluster.Route, p Position) (*wire.Place, error) {
	switch p.kind {
	case atOffset:
		if p.queue < 0 || p.queue > math.MaxInt32 || route.HostOf(int32(p.queue)) == nil {
			return nil, errcode.New(errcode.InvalidArgument, "topic %q has no queue %d; see `perigee topic describe %s`", route.Topic.Name, p.queue, names.Quote(route.Topic.Name))
		}
		if p.offset < 0 {
			return nil, errcode.New(errcode.InvalidArgument, "the offset %d is negative", p.offset)
		}
		return &wire.Place{One: &wire.QueueOffset{Queue: int32(p.queue), Offset: p.offset}}, nil
	case atID, atKey:
		found, err := find(ctx, c, route, p)
		if err != nil {
			return nil, err
		}
		offset := found.Batch.Offset
		if len(found.Batch.Picks) > 0 {
			offset += int64(found.Batch.Picks[0])
		}
		return &wire.Place{One: &wire.QueueOffset{Queue: found.Queue, Offset: offset}}, nil
	}
	return &wire.Place{Time: p.time, Latest: p.kind == latest}, nil
}

// find returns the oldest message that has the id or the key of p.
func find(ctx context.Context, c *cluster.Cluster, route *cluster.Route, p Position) (*wire.Found, error) {
	var oldest *wire.Found
	for _, g := range route.Hosts() {
		var reply *wire.FindResponse
		var err error
		switch {
		case p.kind == atKey && p.key != "":
			reply, err = cluster.Call(ctx, g, c.Broker.Find, &wire.FindRequest{ClusterID: route.ClusterID, TopicID: route.Topic.ID, Key: p.key, Limit: 1})
		case p.kind == atID && p.id.Cluster == uint32(route.ClusterID) && p.id.Group == g.Hash:
			reply, err = cluster.Call(ctx, g, c.Broker.FindByID, &wire.FindByIDRequest{
				ClusterID: route.ClusterID, TopicID: route.Topic.ID, Epoch: int64(p.id.Epoch), Ordinal: int64(p.id.Ordinal),
			})
		default:
			continue
		}
		if err != nil && !errors.Is(err, errcode.MessageNotFound) {
			return nil, err
		}
		if err == nil && len(reply.Found) > 0 && (oldest == nil || reply.Found[0].Batch.Time < oldest.Batch.Time) {
			oldest = reply.Found[0]
		}
	}
	if oldest == nil {
		return nil, errcode.New(errcode.MessageNotFound, "no retained message of topic %q is at %.80q", route.Topic.Name, p)
	}
	return oldest, nil
}
