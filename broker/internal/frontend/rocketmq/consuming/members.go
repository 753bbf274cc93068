package consuming

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perigeemq/perigee/broker/internal/core/groups"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/internal/auth"
	"github.com/perigeemq/perigee/internal/remoting"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	tendInterval = time.Second
	// linger is how long a session outlasts its connection. Clients close without waiting for their last commits.
	linger = 5 * time.Second
	// maxLingering bounds those. Any more end with their connection.
	maxLingering = 10_000
	// noticePause is how long notices rest after a round, for each member that it looked at, up to tendInterval. So
	// many changes at once cost a few rounds, and not one each.
	noticePause = 100 * time.Microsecond
	// leaveTimeout keeps a broker without a majority from waiting for its members when it stops.
	leaveTimeout = 3 * time.Second
	// maxSubscriptions is for one member, beside its retry topic.
	maxSubscriptions = 256
)

// Heartbeat makes the client a member of the groups that it names, and of no others. A follower only takes note,
// and adds them if it comes to lead. The caller has checked the user's rights to the groups.
func (s *Service) Heartbeat(ctx context.Context, r *remoting.Request, h *remoting.Heartbeat) error {
	se := s.sessionOf(r.Conn)
	se.beginChange()
	defer se.endChange()
	bytes := 0
	for i := range h.Consumers {
		bytes += bytesOfMember(h.ClientID, &h.Consumers[i])
	}
	if bytes > maxSessionBytes {
		return s.refused(se, errSessionFull)
	}
	if err := r.Grow(bytes); err != nil { // until the session has room for them
		return err
	}
	var faults []error
	named := make(map[string]*member, len(h.Consumers))
	for _, data := range h.Consumers {
		if data.Group == remoting.ToolsGroup {
			continue // it would leave a group behind, whose lag keeps messages from retention
		}
		m, err := newMember(r.User, h.ClientID, &data, se.member(data.Group))
		if faults = append(faults, err); m != nil {
			m.language, m.version, named[data.Group] = r.Language, r.Version(), m
		}
	}
	s.drop(ctx, se, func(m *member) bool { return named[m.client.Group] == nil || named[m.client.Group].client != m.client })

	var full error
	newcomers := make(map[*member]bool)
	se.mu.Lock()
	if !se.closed.IsZero() {
		clear(named)
	}
	for group, m := range named {
		earlier, more := se.members[group], m.bytes
		if m.nudgeUntil = se.nudgeUntil; earlier != nil {
			m.told, m.nudgeUntil, m.refusal, more = earlier.told, earlier.nudgeUntil, earlier.refusal, m.bytes-earlier.bytes
		}
		if err := se.charge(more); err != nil {
			full = err
			delete(named, group)
			continue
		}
		if earlier == nil {
			s.connections.add(m.client, 1)
			newcomers[m] = true
		}
		se.members[group] = m
	}
	se.mu.Unlock()

	for _, m := range named {
		if err := s.join(ctx, se, m); !errors.Is(err, errcode.NotLeader) {
			if faults = append(faults, err); newcomers[m] && !s.isShared(m.client.Group) {
				s.auditJoin(r, m, err)
			}
		}
	}
	return cmp.Or(s.refused(se, full), cmp.Or(faults...))
}

// newMember may return both a member and the fault of one of its filters.
func newMember(user *auth.User, clientID string, data *remoting.ConsumerData, earlier *member) (m *member, fault error) {
	m = &member{
		client: groups.ClientNamed(protocol, data.Group, clientID, user.Name()), start: groups.Start{Open: true},
		push: data.ConsumeType == remoting.Pushed, from: data.From, wants: make(map[string]want), heard: time.Now(), bytes: bytesOfMember(clientID, data),
	}
	if m.pops = new(atomic.Bool); earlier != nil {
		m.pops = earlier.pops
	}
	m.client.Broadcast = data.MessageModel == remoting.Broadcasting
	if err := groups.CheckNames(m.client); err != nil {
		return nil, err
	}
	if len(data.Subscriptions) > maxSubscriptions+1 {
		return nil, errcode.New(errcode.LimitReached, "a consumer subscribes to %d topics at most, not %d", maxSubscriptions, len(data.Subscriptions))
	}
	// Pull consumers need not start where their heartbeat says, and a broadcast one keeps offsets of its own.
	if m.push && !m.client.Broadcast {
		switch data.From {
		case remoting.FromLast:
			m.start = groups.Start{Place: wire.Place{Latest: true}, WholeIfYoung: true} // as in RocketMQ
		case remoting.FromFirst:
			m.start = groups.Start{}
		}
	}
	for _, sub := range data.Subscriptions {
		if remoting.IsRetryTopicOf(sub.Topic, data.Group) {
			continue
		}
		// Such a member is still one: the others must not wait for it, or it for them, over one topic.
		if err := remoting.MayReadTopic(user, sub.Topic); err != nil {
			fault = err
			continue
		}
		w := want{newSelector(sub.Type, sub.Expression), m.heard}
		if earlier != nil && !earlier.wants[sub.Topic].since.IsZero() {
			w.since = earlier.wants[sub.Topic].since
		}
		m.wants[sub.Topic], fault = w, cmp.Or(fault, w.fault)
	}
	return m, fault
}

// asJoined returns a member's client, as one of a shared group if its group is that. A group that has members keeps its kind.
func (s *Service) asJoined(m *member) consumers.Client {
	client := m.client
	client.Shared = !client.Broadcast && s.isShared(client.Group)
	return client
}

// join adds or renews a member. The caller holds se.changing.
func (s *Service) join(ctx context.Context, se *session, m *member) error {
	client := s.asJoined(m)
	if client.Shared && !m.pops.Load() {
		return nil
	}
	var interests []groups.Interest
	for _, name := range slices.Sorted(maps.Keys(m.wants)) {
		w, topic := m.wants[name], s.reader.Topics.Named(name)
		if topic == nil || w.fault != nil || (target{topic: name}).isLetters() || client.Shared && s.contested(client, topic, w.stored) {
			continue
		}
		in := groups.Interest{TopicID: topic.ID, Filter: w.stored, Start: m.start}
		if client.Shared {
			in.Start = s.popStart(m.from == remoting.FromFirst, w.since)
		} else if in.Start.Latest && topic.Created > s.Groups.Log.Now().Add(-time.Since(w.since)).UnixMilli() {
			in.Start = groups.Start{} // all of it was sent after the client subscribed
		}
		interests = append(interests, in)
	}
	before := s.Groups.Table.Revision(m.client.Group)
	err := s.Groups.Attend(ctx, &groups.Joining{Client: client, Silence: silence, Interests: interests})
	if s.Groups.Table.Revision(m.client.Group) != before {
		s.regroup()
	}
	// Clients start whatever comes of their heartbeat, so the operator has to be told.
	if errors.Is(err, errcode.GroupConflict) || errors.Is(err, errcode.Forbidden) || errors.Is(err, errcode.LimitReached) {
		s.warnOf(se, m, err)
	}
	return err
}

// warnOf logs why a member is refused, unless that is what it logged last.
func (s *Service) warnOf(se *session, m *member, err error) {
	se.mu.Lock()
	repeated := m.refusal == err.Error()
	m.refusal = err.Error()
	se.mu.Unlock()
	if !repeated {
		s.Logger.Warn("refused a RocketMQ consumer", "consumer_group", m.client.Group, "member", m.client.Name, "error", err)
	}
}

// Unregister takes the client out of a group.
func (s *Service) Unregister(conn *remoting.Conn, u remoting.Unregister) {
	se := s.sessionOf(conn)
	se.beginChange()
	defer se.endChange()
	s.drop(s.ctx, se, func(m *member) bool { return m.client.Group == u.ConsumerGroup })
}

func (s *Service) hungUp(se *session) {
	se.beginChange()
	defer se.endChange()
	s.drop(s.ctx, se, func(*member) bool { return true })
	s.mu.Lock()
	s.lingering++
	crowded := s.lingering > maxLingering
	s.mu.Unlock()
	se.mu.Lock()
	se.closed = time.Now()
	se.mu.Unlock()
	if crowded {
		s.forget(se)
	}
}

// drop removes some of a session's members. The caller holds se.changing. One whose leave is not stored goes
// when the leader finds it silent.
func (s *Service) drop(ctx context.Context, se *session, gone func(*member) bool) {
	ctx, cancel := context.WithTimeout(ctx, leaveTimeout)
	defer cancel()
	leaving := slices.DeleteFunc(se.allMembers(), func(m *member) bool { return !gone(m) })
	if len(leaving) == 0 {
		return
	}
	se.mu.Lock()
	for _, m := range leaving {
		delete(se.members, m.client.Group)
		se.release(m.bytes)
	}
	se.members = compact(se.members)
	se.mu.Unlock()
	for _, m := range leaving {
		reconnected := s.connections.add(m.client, -1) > 0
		if !reconnected && ctx.Err() == nil && s.Groups.Leave(ctx, s.asJoined(m)) == nil {
			s.regroup()
		}
	}
}

// tend keeps the groups in step with the sessions, until the service closes. It is what adds the members after
// an election, once native ones have left, and when a topic that they wait for is created.
func (s *Service) tend() {
	ticker := time.NewTicker(tendInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-s.ctx.Done():
			return
		}
		var work errgroup.Group
		work.SetLimit(16)
		for _, se := range s.allSessions() {
			se.mu.Lock()
			over, idle := !se.closed.IsZero() && time.Since(se.closed) > linger, len(se.members) == 0
			se.mu.Unlock()
			if se.forgetIdle(time.Now()); over {
				s.forget(se)
			} else if !idle {
				work.Go(func() error {
					s.renew(se)
					return nil
				})
			}
		}
		_ = work.Wait()
	}
}

func (s *Service) renew(se *session) {
	se.beginChange()
	defer se.endChange()
	s.drop(s.ctx, se, func(m *member) bool { return time.Since(m.heard) > silence })
	for _, m := range se.allMembers() {
		_ = s.join(s.ctx, se, m) // the next round tries again
	}
}

func (s *Service) regroup() {
	select {
	case s.regrouped <- struct{}{}:
	default:
	}
}

// announce tells clients to rebalance when their group has changed, for one term.
func (s *Service) announce(ctx context.Context, _ replication.Term) {
	ticker := time.NewTicker(tendInterval)
	defer ticker.Stop()
	for ticked := false; ctx.Err() == nil; {
		looked := 0
		for _, se := range s.allSessions() {
			members := se.allMembers()
			looked += 1 + len(members)
			for _, m := range members {
				revision := s.Groups.Table.Revision(m.client.Group)
				se.mu.Lock()
				due := m.told != revision || ticked && time.Now().Before(m.nudgeUntil)
				if due {
					m.told = revision
				}
				se.mu.Unlock()
				if due {
					se.conn.Notify(remoting.NotifyConsumerIDsChanged, []remoting.Field{remoting.Text("consumerGroup", m.client.Group)}, nil)
				}
			}
		}
		_ = sleep.For(ctx, min(time.Duration(looked)*noticePause, tendInterval))
		select {
		case <-ticker.C:
			ticked = true
		case <-s.regrouped:
			ticked = false
		case <-ctx.Done():
		}
	}
}

// listMembers is answered by followers too. They have the same list, and a client without one stands still.
func (s *Service) listMembers(_ context.Context, r *remoting.Request) (remoting.Response, error) {
	group := r.Text("consumerGroup")
	members, shared, err := s.Sharers(group)
	if shared {
		err = errcode.New(errcode.GroupConflict, "group %s is a shared group, and this consumer pulls; have it pop with setClientRebalance(false), "+
			"or stop the members and run `perigee group set %[1]s --shared=false`", names.Quote(group))
		se := s.sessionOf(r.Conn)
		if m := se.member(group); m != nil {
			s.warnOf(se, m, err)
		}
	} else if err == nil && len(members) == 0 {
		err = remoting.Errorf(remoting.SystemError, "group %s has no member on broker group %s", group, s.reader.Topics.Group())
	}
	if err != nil {
		return remoting.Response{}, err
	}
	return remoting.WithBody(struct {
		Members []string `json:"consumerIdList"`
	}{members})
}
