package consuming

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/perigeemq/perigee/broker/internal/core/groups"
	"github.com/perigeemq/perigee/broker/internal/core/reading"
	"github.com/perigeemq/perigee/broker/internal/core/schedule"
	"github.com/perigeemq/perigee/broker/internal/core/sharing"
	"github.com/perigeemq/perigee/broker/internal/frontend/rocketmq/record"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

// A pop is a receive from a shared group. Its leases last for its invisible time, and not as long as its client, which is
// a member only so that it shows in the group and keeps the group's filter.

const (
	// maxPopMessages is RocketMQ's limit too.
	maxPopMessages = 32
	maxPopBytes    = 256 << 10
	// shownRetries is the most that a popped message admits to. From 16 on, the Java client drops a message that fails,
	// and the broker could not make it a dead letter.
	shownRetries = defaultRetries - 1
	// initFromFirst is the initMode of a consumer that starts at the first offset.
	initFromFirst = 0
)

// popStart returns where a shared group starts whose consumer has subscribed at a time. As in RocketMQ, a young queue is
// read whole.
func (s *Service) popStart(fromFirst bool, subscribed time.Time) groups.Start {
	if fromFirst {
		return groups.Start{}
	}
	return groups.Start{Place: wire.Place{Time: s.Groups.Log.Now().Add(-time.Since(subscribed)).UnixMilli()}, WholeIfYoung: true}
}

// pop is one request for leases.
type pop struct {
	*Service
	request *remoting.Request
	topic   *topics.Topic
	// fromFirst counts only if the group has never read the topic.
	fromFirst bool
	call      sharing.Receive
}

func (s *Service) newPop(r *remoting.Request) (*pop, error) {
	topic, fault := s.topicNamed(r.Text("topic"))
	number := func(n int64, err error) int64 {
		fault = cmp.Or(fault, err)
		return n
	}
	milliseconds := func(ms int64, longest time.Duration) time.Duration {
		return time.Duration(min(max(ms, 0), longest.Milliseconds())) * time.Millisecond
	}
	p := &pop{Service: s, request: r, topic: topic, call: sharing.Receive{
		Client: outsider(r.Text("consumerGroup")), Receiver: strconv.FormatInt(r.Conn.ID(), 10), Gone: r.Conn.Context().Done(),
		Messages: int(min(max(number(r.Int("maxMsgNums")), 1), maxPopMessages)),
		Wait:     milliseconds(number(r.IntOr("pollTime", 0)), maxHold),
		// The receive refuses one that is too long.
		Invisible: milliseconds(number(r.Int("invisibleTime")), 2*consumers.MaxInvisible),
	}}
	p.call.Client.Shared = true
	if attempt := r.Bytes("attemptId"); len(attempt) > 0 {
		p.call.Request = int64(xxhash.Sum64(attempt)>>1 | 1)
	}
	p.fromFirst = number(r.IntOr("initMode", 1)) == initFromFirst
	queue, kind, expression := number(r.Int("queueId")), r.Text("expType"), r.Text("exp")
	if err := cmp.Or(fault, groups.CheckNames(p.call.Client), r.Grow(selectorBytes(kind, expression))); err != nil {
		return nil, err
	}
	selector := newSelector(kind, expression)
	source := sharing.Source{TopicID: topic.ID, Queue: sharing.AnyQueue, Filter: selector.stored}
	if queue >= 0 {
		h, err := s.resolve(target{topic.Name, queue})
		if err != nil {
			return nil, err
		}
		source.Queue = h.queue.ID
	}
	p.call.Sources = []sharing.Source{source}
	return p, selector.fault
}

func (s *Service) pop(ctx context.Context, r *remoting.Request) (remoting.Response, error) {
	p, err := s.newPop(r)
	if err == nil {
		err = p.subscribe(ctx)
	}
	if err == nil {
		err = r.Conn.Congested()
	}
	if err != nil {
		return remoting.Response{}, err
	}
	if err := s.held.Hold(); err != nil {
		return remoting.Response{}, errcode.New(errcode.Busy, "the broker holds %d pulls and pops, which is the limit", s.MaxHeld)
	}
	defer s.held.Release()

	var got sharing.Received
	defer got.Reset()
	room, overQuota := s.Limiter.AwaitRead(r.Conn.Context(), clientOf(r), p.topic, quotaPatience)
	if overQuota != nil {
		return p.respond(&got)
	}
	reserved := 0
	p.call.Bytes, p.call.Reserve = min(room, maxPopBytes), func(_ context.Context, size int) (err error) {
		if err = r.Grow(max(size-reserved, 0)); err == nil {
			reserved = max(size, reserved)
		}
		return err
	}
	err = s.Sharing.Receive(ctx, &p.call, &got)
	stored := 0
	for _, d := range got.Deliveries {
		for i := range d.Batches {
			stored += len(d.Batches[i].Data)
		}
	}
	s.Limiter.Consumed(clientOf(r), p.topic, stored)
	for _, gap := range got.Gaps {
		s.Logger.Warn("a RocketMQ consumer has missed messages", "consumer_group", p.call.Client.Group, "topic", p.topic.Name,
			"queue", gap.Queue, "cause", gap.Cause.String(), "first", gap.First, "end", gap.End)
	}
	_ = s.Sharing.Confirm(ctx, p.call.Client.Group, got.Gaps) // otherwise they are logged again
	if err == nil && len(got.Deliveries) == 0 && len(got.Failures) > 0 {
		err = errcode.From(got.Failures[0].Failure)
	}
	if err != nil {
		return remoting.Response{}, err
	}
	return p.respond(&got)
}

// subscribe has the group read the topic, and makes the client a member if it has sent a heartbeat.
func (p *pop) subscribe(ctx context.Context) (err error) {
	group, source := p.call.Client.Group, p.call.Sources[0]
	se := p.sessionOf(p.request.Conn)
	if m := se.member(group); m != nil && !m.pops.Swap(true) {
		se.beginChange()
		if m = se.member(group); m != nil {
			err = p.join(ctx, se, m)
			p.auditJoin(p.request, m, err)
		}
		se.endChange()
	}
	if _, missing := p.Groups.Table.Sharing(group).Subscription(source.TopicID); err == nil && missing != nil {
		in := groups.Interest{TopicID: source.TopicID, Filter: source.Filter, Start: p.popStart(p.fromFirst, time.Now())}
		err = p.Groups.Attend(ctx, &groups.Joining{Client: p.call.Client, Silence: silence, Interests: []groups.Interest{in}})
	}
	if err == nil && p.request.Bool("order") && !p.Groups.Table.Ordered(group) {
		err = errcode.New(errcode.GroupConflict, "group %s is not ordered; make it so with `mqadmin updateSubGroup -o true` or `perigee group set %[1]s --ordered`", names.Quote(group))
	}
	return err
}

func (s *Service) isShared(group string) bool {
	kind, _ := s.Groups.Table.Kind(group)
	return kind.Shared
}

// contested reports whether another consumer of a shared group reads a topic with another filter. To replace that would
// pass over what the other wants.
func (s *Service) contested(c consumers.Client, topic *topics.Topic, filter *wire.Filter) bool {
	group := s.Groups.Table.Sharing(c.Group)
	if has, err := group.Subscription(topic.ID); err != nil || group.CheckFilter(topic.ID, has, filter) == nil {
		return false
	}
	d, err := s.Groups.Table.Describe(c.Group, topic.ID)
	if err != nil || len(d.Subscriptions) == 0 {
		return false
	}
	wanted := &wire.MemberTopic{TopicID: topic.ID, Filter: consumers.Canonical(filter), FilterVersion: d.Subscriptions[0].FilterVersion}
	return group.CheckStrangers(wanted, s.Groups.Log.Now().UnixMilli()) != nil || slices.ContainsFunc(d.Members, func(m *wire.GroupMember) bool {
		return m.Instance != c.Instance && len(m.Topics) > len(m.Outdated)
	})
}

// respond counts nothing as left to pop, which no client reads. A lease whose message it cannot encode runs out.
func (p *pop) respond(got *sharing.Received) (response remoting.Response, err error) {
	now := time.Now().UnixMilli()
	response.Fields = []remoting.Field{
		remoting.Int("popTime", now), remoting.Int("invisibleTime", got.Invisible.Milliseconds()), remoting.Int("reviveQid", 0), remoting.Int("restNum", 0),
		// Without this field a client would put handles of its own in the place of the messages'.
		remoting.Text("startOffsetInfo", "0 0 0"),
	}
	if len(got.Deliveries) == 0 {
		response.Status = remoting.PollingTimeout
		return response, nil
	}
	p.building <- struct{}{}
	defer func() { <-p.building }()
	for i := 0; i < len(got.Deliveries) && err == nil; i++ {
		response.Body, err = p.appendRecords(response.Body, &got.Deliveries[i], now+got.Invisible.Milliseconds())
	}
	return response, err
}

func (p *pop) appendRecords(body []byte, d *sharing.Delivery, endMs int64) ([]byte, error) {
	broker, ranges := p.reader.Topics.Group(), d.Ranges
	number, _ := remoting.QueuesOf(p.topic.Topic, broker).Number(d.Track.Queue)
	for i := range d.Batches {
		err := d.Batches[i].Each(func(m reading.Message) bool {
			for int64(m.Offset) >= ranges[0].End {
				ranges = ranges[1:]
			}
			l := lease{d.Track.Queue, d.Track.Retry, int64(m.Offset), ranges[0].Token}
			_, origin := schedule.History(m.View)
			body = record.Append(body, &record.Place{
				Topic: p.topic.Name, Queue: int32(number), Offset: l.offset, Handle: int64(m.Ordinal), StoredAt: m.StoredAt, StoreAddress: p.StoreAddress,
				ReconsumeTimes: min(ranges[0].Attempt-1, shownRetries),
				Extra:          []batch.Header{{Name: handleProperty, Value: l.handle(broker, endMs)}}, Optional: p.originProperties(origin),
			}, m.View)
			return true
		})
		if err != nil {
			return nil, err
		}
	}
	return body, nil
}
