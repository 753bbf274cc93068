package replication

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/perigeemq/perigee/broker/internal/replication/raftadapter"
	"github.com/perigeemq/perigee/broker/internal/replication/raftlog"
	"github.com/perigeemq/perigee/storelib/storetest"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// wantFlushed commits an entry, and checks whether the leader had flushed it when it answered.
func (c *cluster) wantFlushed(want bool) {
	c.Helper()
	c.write(1)
	leader := c.leader()
	usage, err := leader.storage.store.Usage()
	must(c, err)
	if got := usage.Unflushed == 0; got != want || leader.SyncsAppends() != want {
		c.Fatalf("%s has %d bytes unflushed and says that it syncs: %v, want %v", leader.id, usage.Unflushed, leader.SyncsAppends(), want)
	}
}

func nonvoter(m *member) raftlog.Member {
	return raftlog.Member{Node: m.id, Address: raftlog.Address{HostPort: m.address()}}
}

func flushLate(c *Config) { c.Store.FlushInterval, c.CheckpointInterval = time.Hour, time.Hour }

func TestTheOnlyVoterFlushesBeforeItAnswers(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "a")
	a, b := c.members[0], c.newMember("b", "b")
	flushLate(&a.config)
	flushLate(&b.config)
	b.config.Join = true
	c.start(a, b)
	c.wantFlushed(true)

	l, err := a.views.serving()
	must(t, err)
	must(t, a.members.set(t.Context(), l, nonvoter(b)))
	c.wantFlushed(true)

	must(t, a.AddReplica(t.Context(), b.id, b.address()))
	c.converge()
	c.wantFlushed(false)

	// What was acknowledged before the change is flushed by it.
	must(t, a.RemoveReplica(t.Context(), a.id))
	c.stop(a)
	if usage, err := b.storage.store.Usage(); err != nil || usage.Unflushed != 0 {
		t.Fatalf("the remaining voter has %+v, error %v", usage, err)
	}
	c.wantFlushed(true)

	c.stop(b)
	b.config.AsyncAlone = true
	c.start(b)
	c.wantFlushed(false)
}

func TestTheOnlyMemberWritesDuringAFlushButAppliesNothing(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "a")
	a := c.members[0]
	flushLate(&a.config)
	var holding, held atomic.Bool
	resumed := make(chan struct{})
	resume := sync.OnceFunc(func() { close(resumed) })
	defer resume()
	a.config.Store.SegmentSize, a.config.ElectionTimeout = 8<<20, 5*time.Second
	a.config.Store.FS = storetest.Watch(vfs.OS{}, func(op storetest.Operation) {
		if op == (storetest.Operation{Verb: storetest.Sync, Dir: "commitlog"}) && holding.Load() {
			held.Store(true)
			<-resumed
		}
	})
	c.start(a)
	c.write(1)
	applied, sizes := a.Status().Applied, []int{2 * raftadapter.SmallAppend, 100, 2 * raftadapter.SmallAppend}

	holding.Store(true)
	answers := make(chan error, len(sizes))
	for i, size := range sizes {
		go func() {
			_, err := a.Propose(t.Context(), Proposal{Command: commandAdd, Data: payload("held", size)})
			answers <- err
		}()
		c.eventually("the entry is written", func() bool { return held.Load() && a.Status().LastIndex > applied+Index(i) })
	}
	if now := a.Status().Applied; now != applied || len(answers) > 0 {
		t.Fatalf("before any flush, %d entries were applied and %d answered", now-applied, len(answers))
	}
	resume()
	for range sizes {
		must(t, <-answers)
	}
	if usage, err := a.storage.store.Usage(); err != nil || usage.Unflushed != 0 {
		t.Fatalf("after the answers the store has %+v, error %v", usage, err)
	}
}

func TestTheOnlyMemberAppliesNothingThatItFailedToFlush(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "a")
	a, disk := c.members[0], storetest.NewDisk()
	flushLate(&a.config)
	a.config.Store.FS, a.config.Store.SegmentSize = disk.FS(), 8<<20
	c.start(a)
	c.write(1)
	applied := a.Status().Applied

	disk.FailSyncs(true)
	_, err := a.Propose(t.Context(), Proposal{Command: commandAdd, Data: payload("unsynced", 2*raftadapter.SmallAppend)})
	if now := a.Status().Applied; err == nil || now != applied {
		t.Fatalf("after a failed flush, %d entries were applied and the proposer got %v", now-applied, err)
	}
	<-a.Failed()
	_ = a.Close() // it repeats the failure
	a.Node = nil
}
