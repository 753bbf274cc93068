package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

const (
	maxBrowseLimit = 1000
	// browseBytes is how much Browse fetches before it settles for a shorter page.
	browseBytes = 16 << 20
	// readBytes is how much of one reply is decompressed.
	readBytes = 1 << 20
)

var errPageTooLarge = errors.New("the page is too large")

// BrowseQuery selects a page of a topic's messages, which are ordered by time stored, then queue, then offset.
type BrowseQuery struct {
	Topic string
	// Queue, if set, is the only one to read.
	Queue *int
	// Since and Until are as in a Query.
	Since, Until time.Time
	// Forward begins with the oldest message, instead of the newest.
	Forward bool
	// After, if set, is the last message of the page before. Its ID is not used.
	After *perigee.Receipt
	// Limit is 100 by default, and 1,000 at most. A page of large messages holds fewer.
	Limit int
}

// BrowsePage is some of a topic's messages.
type BrowsePage struct {
	Messages []perigee.Received
	// Remaining counts the messages on the pages that follow.
	Remaining int64
}

// Browse returns a page of messages from either end of a time range. It reads little more than the page,
// however much the topic holds, and fails if any of the topic's broker groups does.
func (c *Client) Browse(ctx context.Context, query BrowseQuery) (BrowsePage, error) {
	if query.Limit < 0 || query.Limit > maxBrowseLimit {
		return BrowsePage{}, errcode.New(errcode.InvalidArgument, "the limit is %d; it must be from 1 to %d", query.Limit, maxBrowseLimit)
	}
	if _, err := (Query{Since: query.Since, Until: query.Until}).request(); err != nil {
		return BrowsePage{}, err
	}
	route, err := c.cluster.FreshTopic(ctx, query.Topic)
	if err != nil {
		return BrowsePage{}, err
	}
	b := browser{BrowseQuery: query, cluster: c.cluster, route: route}
	// A page may expire between being selected and being read. An empty one would leave nothing to go on after.
	for last := windows(nil); ; {
		all, err := b.selection(ctx)
		if err != nil {
			return BrowsePage{}, err
		}
		page, err := b.firstPage(ctx, all)
		if err != nil || len(page.Messages) > 0 || page.Remaining == 0 || slices.Equal(all, last) {
			return page, err
		}
		last = all
	}
}

// firstPage returns as many of the first messages of all as the limits allow.
func (b *browser) firstPage(ctx context.Context, all windows) (BrowsePage, error) {
	for limit := int64(cmp.Or(b.Limit, defaultFindLimit)); ; limit = max(limit/8, 1) {
		messages, err := b.page(ctx, all, limit)
		if !errors.Is(err, errPageTooLarge) {
			return BrowsePage{Messages: messages, Remaining: all.count() - int64(len(messages))}, err
		}
	}
}

type browser struct {
	BrowseQuery
	cluster *cluster.Cluster
	route   *cluster.Route
}

// window is the offsets [start, end) of a queue.
type window struct {
	host       *cluster.Group
	queue      int32
	start, end int64
}

type windows []window

func (ws windows) count() (n int64) {
	for _, w := range ws {
		n += max(w.end-w.start, 0)
	}
	return n
}

// ranges returns what each queue retains, and by queue the first offset stored at or after a time.
func (b *browser) ranges(ctx context.Context, ms int64) (retained windows, at map[int32]int64, err error) {
	request := &wire.QueueRangesRequest{ClusterID: b.route.ClusterID, TopicID: b.route.Topic.ID, Time: new(max(ms, 0))}
	hosts := b.route.Hosts()
	replies, errs := inParallel(hosts, func(g *cluster.Group) (*wire.QueueRangesResponse, error) {
		return cluster.CallWith(ctx, g, describePolicy, b.cluster.Broker.QueueRanges, request)
	})
	if err := cmp.Or(errs...); err != nil {
		return nil, nil, err
	}
	at = make(map[int32]int64)
	for i, reply := range replies {
		for _, r := range reply.Queues {
			retained, at[r.Queue] = append(retained, window{hosts[i], r.Queue, r.Start, r.End}), r.AtTime
		}
	}
	return retained, at, nil
}

// cut returns the part of ws that lies before some offsets, or else the rest.
func (ws windows) cut(at map[int32]int64, keepBefore bool) windows {
	ws = slices.Clone(ws)
	for i, w := range ws {
		if keepBefore {
			ws[i].end = min(w.end, at[w.queue])
		} else {
			ws[i].start = max(w.start, at[w.queue])
		}
	}
	return ws
}

// selection returns the messages of this page and of all that follow.
func (b *browser) selection(ctx context.Context) (windows, error) {
	ws, at, err := b.ranges(ctx, b.Since.UnixMilli())
	if err != nil {
		return nil, err
	}
	if b.Queue != nil {
		if ws = slices.DeleteFunc(ws, func(w window) bool { return int(w.queue) != *b.Queue }); len(ws) == 0 {
			return nil, errcode.New(errcode.InvalidArgument, "topic %q has no queue %d", b.Topic, *b.Queue)
		}
	}
	ws = ws.cut(at, false)
	if !b.Until.IsZero() {
		if _, at, err = b.ranges(ctx, b.Until.UnixMilli()+1); err != nil {
			return nil, err
		}
		ws = ws.cut(at, true)
	}
	if b.After == nil {
		return ws, nil
	}
	// Within After's millisecond, lower queues come before it and higher ones after.
	_, at, err = b.ranges(ctx, b.After.StoredAt.UnixMilli())
	if err != nil {
		return nil, err
	}
	_, next, err := b.ranges(ctx, b.After.StoredAt.UnixMilli()+1)
	for queue := range next {
		if int(queue) < b.After.Queue {
			at[queue] = next[queue]
		}
	}
	if at[int32(b.After.Queue)] = b.After.Offset; b.Forward {
		at[int32(b.After.Queue)]++
	}
	return ws.cut(at, !b.Forward), err
}

// narrow bisects time for a part of ws that holds the first limit messages, and few more.
func (b *browser) narrow(ctx context.Context, ws windows, limit int64) (windows, error) {
	// A wrong guess at either bound makes the result larger, not wrong.
	early, late := b.route.Topic.Created-1, time.Now().Add(time.Minute).UnixMilli()
	for ws.count() > 2*limit && late-early > 1 {
		middle := early + (late-early)/2
		_, at, err := b.ranges(ctx, middle)
		if err != nil {
			return nil, err
		}
		part := ws.cut(at, b.Forward)
		enough := part.count() >= limit
		if enough {
			ws = part
		}
		if enough == b.Forward {
			late = middle
		} else {
			early = middle
		}
	}
	return ws, nil
}

func (b *browser) page(ctx context.Context, all windows, limit int64) (messages []perigee.Received, err error) {
	ws, err := b.narrow(ctx, all, limit)
	if err != nil {
		return nil, err
	}
	room := browseBytes
	for _, w := range ws {
		if b.Forward {
			w.end = min(w.end, w.start+limit)
		} else {
			w.start = max(w.start, w.end-limit)
		}
		for w.start < w.end {
			if room < 0 && limit > 1 {
				return nil, errPageTooLarge
			}
			read, err := b.read(ctx, &w)
			if err != nil {
				return nil, err
			}
			for i := range read {
				room -= message.Detach(&read[i].Message)
				read[i].ReplyTo = strings.Clone(read[i].ReplyTo)
			}
			messages = append(messages, read...)
		}
		slices.SortFunc(messages, b.compare)
		messages = slices.Delete(messages, min(len(messages), int(limit)), len(messages))
	}
	return messages, nil
}

func (b *browser) compare(x, y perigee.Received) int {
	if !b.Forward {
		x, y = y, x
	}
	return PlaceOf(x.Receipt).compare(PlaceOf(y.Receipt))
}

// read returns the next messages of w, and moves its start past them.
func (b *browser) read(ctx context.Context, w *window) (messages []perigee.Received, err error) {
	reply, err := cluster.Call(ctx, w.host, b.cluster.Broker.Pull, &wire.PullRequest{
		ClusterID: b.route.ClusterID, MaxBytes: 64 << 10,
		Cursors: []*wire.Cursor{{TopicID: b.route.Topic.ID, Queue: w.queue, Offset: w.start}},
	})
	if err != nil {
		return nil, err
	}
	next := w.end // unless the broker gets further: it has lost its tail
	source := message.Source{Topic: b.Topic, Queue: int(w.queue), ClusterID: b.route.ClusterID, GroupHash: w.host.Hash}
	for _, pulled := range reply.Queues {
		if pulled.Failure != nil {
			return nil, errcode.From(pulled.Failure)
		}
		if pulled.NextOffset > w.start {
			next = pulled.NextOffset
		}
		size := 0
		for _, stored := range pulled.Batches {
			// A small reply can be a large one decompressed.
			if stored.Offset >= w.end || size >= readBytes {
				next = stored.Offset
				break
			}
			size += batch.PlainSize(stored.Data)
			if messages, err = source.Append(messages, stored, w.start); err != nil {
				return nil, err
			}
		}
	}
	w.start = next
	return slices.DeleteFunc(messages, func(m perigee.Received) bool { return m.Offset >= w.end }), nil
}
