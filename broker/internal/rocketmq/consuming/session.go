package consuming

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/groups"
	"github.com/perigeemq/perigee/internal/remoting"
)

// session is what is known of one connection. Most requests do not name their client, so the connection does.
type session struct {
	conn *remoting.Conn
	// changing is held while the session's members join or leave, so that a late join cannot undo a leave.
	changing sync.Mutex

	mu      sync.Mutex
	members map[string]*member // by group
	cursors map[cursorKey]cursor
	// asked has the queues whose bounds the client has asked for, as it does before it picks an offset itself.
	asked map[target]queueIdentity
	// nudgeUntil passes to members that are yet to come: at a new leader, a client may pull before its heartbeat.
	nudgeUntil time.Time
	// closed is when the connection did.
	closed time.Time
}

// member is a client's part in one group. Only the fields under "guarded" change.
type member struct {
	seat groups.Seat
	push bool
	from groups.From
	// wants is by topic.
	wants map[string]want
	heard time.Time

	// Guarded by session.mu.
	told       int64 // the group's revision at the last notice
	nudgeUntil time.Time
	refusal    string // the last that was logged
}

// want is a member's subscription to one topic.
type want struct {
	selector
	since time.Time
}

// sessionOf returns a connection's, which it makes if need be.
func (s *Service) sessionOf(conn *remoting.Conn) *session {
	s.mu.RLock()
	se := s.sessions[conn]
	s.mu.RUnlock()
	if se != nil {
		return se
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if se = s.sessions[conn]; se == nil {
		se = &session{conn: conn, members: make(map[string]*member), cursors: make(map[cursorKey]cursor), asked: make(map[target]queueIdentity)}
		s.sessions[conn] = se
		conn.OnClose(func() { s.hungUp(se) })
	}
	return se
}

func (s *Service) allSessions() []*session {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.sessions))
}

func (se *session) member(group string) *member {
	se.mu.Lock()
	defer se.mu.Unlock()
	return se.members[group]
}

func (se *session) allMembers() []*member {
	se.mu.Lock()
	defer se.mu.Unlock()
	return slices.Collect(maps.Values(se.members))
}

// seat returns whose offsets the connection's requests for a group concern.
func (se *session) seat(group string) groups.Seat {
	if m := se.member(group); m != nil {
		return m.seat
	}
	return groups.Seat{Group: group}
}

// nudge has the client told to rebalance every second for a while. By itself the Go client does every 20 s.
func (se *session) nudge(group string, lasting time.Duration) {
	se.mu.Lock()
	defer se.mu.Unlock()
	deadline := &se.nudgeUntil
	if m := se.members[group]; m != nil {
		deadline = &m.nudgeUntil
	}
	if until := time.Now().Add(lasting); until.After(*deadline) {
		*deadline = until
	}
}
