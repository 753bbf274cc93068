package groups

import (
	"context"
	"math"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/cluster/locate"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
)

// A subscription may be made on another broker group while this one cannot be reached, and its members may never come
// here. So retention has the others asked again before it expires messages that are newer than their last answers.

// Learn returns a time at which this broker group had all the subscriptions of a topic's other broker groups, or zero.
// It first asks those that have said nothing since a time, and names those that it could not learn from. Only a leader calls it.
func (s *Service) Learn(ctx context.Context, topic *topics.Topic, since int64) (learned int64, silent []string) {
	others := s.peers.othersOf(topic)
	told := make([]int64, len(others))
	var calls sync.WaitGroup
	for i, name := range others {
		if told[i] = s.listings.when(topic, name, s.Log.Now().UnixMilli()); told[i] < since {
			calls.Go(func() {
				s.peerLines.of(name).ask(ctx, func(leader *locate.Leader) bool {
					answered, _ := s.inheritTopic(ctx, topic, name, leader)
					return answered
				})
				told[i] = s.listings.when(topic, name, s.Log.Now().UnixMilli())
			})
		}
	}
	calls.Wait()
	learned = math.MaxInt64
	for i, name := range others {
		if learned = min(learned, told[i]); told[i] < since {
			silent = append(silent, name)
		}
	}
	return learned, silent
}

// peerLines has one for each broker group that Learn has asked. It is safe for concurrent use.
type peerLines struct {
	mu     sync.Mutex
	byName map[string]*peerLine
}

// peerLine lets one question at a time go to a broker group. Whoever has taken the token owns the other fields.
type peerLine struct {
	token  chan struct{}
	leader locate.Leader
	failed time.Time
}

func (ts *peerLines) of(brokerGroup string) *peerLine {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.byName == nil {
		ts.byName = make(map[string]*peerLine)
	}
	if ts.byName[brokerGroup] == nil {
		ts.byName[brokerGroup] = &peerLine{token: make(chan struct{}, 1)}
	}
	return ts.byName[brokerGroup]
}

// ask calls question, unless the broker group has just failed to answer one.
func (t *peerLine) ask(ctx context.Context, question func(*locate.Leader) (answered bool)) {
	select {
	case t.token <- struct{}{}:
	case <-ctx.Done():
		return
	}
	defer func() { <-t.token }()
	if time.Since(t.failed) >= inheritPause && !question(&t.leader) {
		t.failed = time.Now()
	}
}
