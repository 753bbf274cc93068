package replication

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/perigeemq/perigee/broker/internal/replication/raftlog"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/storelib/engine"
)

func startAlone(t *testing.T, adjust func(*Config)) (*cluster, *member) {
	t.Parallel()
	c := newCluster(t, "a")
	m := c.members[0]
	// No timer of this length fires in a test, so a lone node must elect itself without one.
	m.config.Peers, m.config.ElectionTimeout = nil, time.Hour
	if adjust != nil {
		adjust(&m.config)
	}
	c.start(m)
	return c, c.leader()
}

func TestEntryReachesTheMachineAsStored(t *testing.T) {
	c, m := startAlone(t, nil)
	term, err := m.Leading()
	must(t, err)
	for i, p := range []Proposal{
		{Command: 1, Data: []byte("one")},
		{Command: MaxCommand, Sync: true, Term: term},
		{Command: 7, Data: payload("larger-than-a-segment", 2*testSegment)},
		{Command: 7, Data: []byte("rolled"), Roll: true},
	} {
		count, err := m.Propose(t.Context(), p)
		if err != nil || count != i+1 {
			t.Fatalf("proposal %d gave %d, %v", i, count, err)
		}
		entries, _ := m.journal.applied()
		e := entries[i]
		want := storedRecord{
			engine.Header{Index: uint64(e.Index), Term: uint64(term), Time: e.Time, Command: p.Command, Sync: p.Sync, Roll: p.Roll},
			e.Position, string(p.Data),
		}
		if got := c.record(m, uint64(e.Index)); got != want || e.Command != p.Command || e.Time == 0 {
			t.Errorf("stored %+v at %d and applied %+v, want %+v", got.Header, got.position, e, want.Header)
		}
	}
}

func TestBadProposalsAreNotAppended(t *testing.T) {
	_, m := startAlone(t, nil)
	term, _ := m.Leading()
	for _, tc := range []struct {
		proposal Proposal
		want     errcode.Code
	}{
		{Proposal{}, errcode.InvalidArgument},
		{Proposal{Command: MaxCommand + 1}, errcode.InvalidArgument},
		{Proposal{Command: 1, Data: make([]byte, MaxData+1)}, errcode.TooLarge},
		{Proposal{Command: 1, Term: term + 1}, errcode.NotLeader},
	} {
		_, err := m.Propose(t.Context(), tc.proposal)
		wantCode(t, err, tc.want)
	}
	if count, err := m.Propose(t.Context(), Proposal{Command: 1}); count != 1 || err != nil {
		t.Fatalf("the first good proposal gave %d, %v", count, err)
	}
}

func TestRestartResumesFromTheLastCheckpoint(t *testing.T) {
	c, m := startAlone(t, nil)
	c.writeSized(20, testSegment/4)
	before, _ := m.Leading()
	c.stop(m)
	m.config.PeerAddress = "" // a lone broker may move
	c.start(m)
	c.converge()
	if replayed, _ := m.journal.applied(); len(replayed) > 0 {
		t.Errorf("replayed %d entries after a clean stop", len(replayed))
	}
	if after, _ := m.Leading(); after <= before {
		t.Errorf("leads in term %d after %d", after, before)
	}
}

func TestIdleLogIsCheckpointedByTheClock(t *testing.T) {
	c, m := startAlone(t, func(c *Config) { c.ElectionTimeout, c.CheckpointInterval = testElection, 100*time.Millisecond })
	c.write(3)
	c.eventually("a checkpoint", func() bool {
		m.applier.mu.Lock()
		defer m.applier.mu.Unlock()
		return m.applier.savedIndex == m.storage.lastIndex() && m.applier.saving == nil
	})
	m.fail(errors.New("so that Close takes none"))
	c.stop(m)
	c.start(m)
	c.converge()
	if replayed, _ := m.journal.applied(); len(replayed) > 0 {
		t.Errorf("replayed %d entries", len(replayed))
	}
}

func TestFailedApplyStopsTheNodeAndIsReplayed(t *testing.T) {
	c, m := startAlone(t, nil)
	c.write(2)
	broken := errors.New("broken index")
	m.journal.setHook(func(string) error { return broken })
	_, err := m.Propose(t.Context(), Proposal{Command: commandAdd, Data: []byte("committed")})
	wantCode(t, err, errcode.OutcomeUnknown)
	<-m.Failed()
	if !errors.Is(m.Err(), broken) {
		t.Fatalf("failed with %v", m.Err())
	}
	_, err = m.Leading()
	wantCode(t, err, errcode.Stopping)

	c.stop(m)
	c.start(m)
	c.accepted = append(c.accepted, "committed")
	c.converge()
}

func TestEachProposerGetsItsOwnResult(t *testing.T) {
	c := startCluster(t, "abc")
	leader := c.leader()
	counts := make([]int, 3*raftlog.MaxFrameEntries) // more than may be in flight
	var proposers sync.WaitGroup
	for i := range counts {
		proposers.Go(func() {
			var err error
			if counts[i], err = leader.Propose(t.Context(), Proposal{Command: commandAdd, Data: payload(fmt.Sprint(i), i)}); err != nil {
				t.Error(err)
			}
		})
	}
	proposers.Wait()
	c.converge()
	names := leader.journal.list()
	for i, count := range counts {
		if count == 0 || names[count-1] != fmt.Sprint(i) {
			t.Fatalf("proposer %d got the result %d", i, count)
		}
	}
}

func TestLargestEntryReplicates(t *testing.T) {
	c := startCluster(t, "abc")
	_, err := c.leader().Propose(t.Context(), Proposal{Command: commandAdd, Data: payload("big", MaxData-len("big "))})
	if !errors.Is(err, errcode.OutcomeUnknown) { // a loaded machine may be that slow
		must(t, err)
	}
	c.accepted = append(c.accepted, "big")
	c.converge()
}

func TestFollowerNamesTheLeader(t *testing.T) {
	c := startCluster(t, "abc")
	leader, follower, _ := c.roles()
	_, err := follower.Propose(t.Context(), Proposal{Command: commandAdd})
	if e, _ := errors.AsType[*errcode.Error](err); e == nil || e.Code != errcode.NotLeader || e.Leader != leader.config.ClientAddress {
		t.Fatalf("got %#v", err)
	}
	if s := follower.Status(); s.Role != Follower || s.Leader != leader.config.Node {
		t.Errorf("the follower's status is %+v", s)
	}
	for i, m := range leader.Status().Members {
		if want := c.members[i]; m.Node != want.id || m.ClientAddress != want.config.ClientAddress || !m.Voter || m.LagEntries != 0 || m.LastContact.IsZero() {
			t.Errorf("member %d is %+v", i, m)
		}
	}
}

func TestBadConfigurations(t *testing.T) {
	for want, c := range map[string]Config{
		"node id":         {},
		"not among":       {Node: "a", Peers: []Peer{{"b", "127.0.0.1:1"}}},
		"repeats":         {Node: "a", Peers: []Peer{{"a", "127.0.0.1:1"}, {"b", "127.0.0.1:1"}}},
		"not a host:port": {Node: "a", PeerAddress: "nowhere"},
		"at least":        {Node: "a", ElectionTimeout: time.Millisecond},
		"at most 15":      {Node: "a", Peers: slices.Repeat([]Peer{{"a", "127.0.0.1:1"}}, 16)},
	} {
		var err error
		c.Dir = t.TempDir()
		c.Listener, err = rpc.Listen("127.0.0.1:0")
		must(t, err)
		if _, err := Start(c, new(journal)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
