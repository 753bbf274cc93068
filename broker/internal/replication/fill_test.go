package replication

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/storelib/engine"
	"github.com/perigeemq/perigee/storelib/storetest"
)

func TestReplicaIsLackingUntilItHasHeardOfTheObjectsBeforeItsBase(t *testing.T) {
	c := startArchiving(t, "abc")
	leader, behind, other := c.roles()
	c.isolate(behind, true)
	o := c.archive(leader, 2)

	reached, release, errStop := make(chan struct{}), make(chan struct{}), errors.New("stopped before the step")
	behind.journal.setHook(func(string) error { // the first entry after the base
		close(reached)
		select {
		case <-release:
		case <-t.Context().Done():
		}
		return errStop
	})
	c.isolate(behind, false)
	<-reached
	c.eventually("the whole log", func() bool { return behind.Status().LastIndex == leader.Status().LastIndex })
	if s, known := behind.Status(), behind.storage.store.Objects(); s.Role != Recovering || len(known) > 0 {
		t.Errorf("the replica is %s, and lists %d objects", s.Role, len(known))
	}
	wantCode(t, leader.TransferLeadership(t.Context(), behind.id), errcode.Busy)
	wantCode(t, leader.RemoveReplica(t.Context(), other.id), errcode.NoMajority)
	wantCode(t, leader.RemoveReplica(t.Context(), leader.id), errcode.NoMajority)

	close(release)
	<-behind.Failed()
	c.stop(behind)
	c.isolate(behind, true)
	if c.start(behind); !behind.inventory.review() {
		t.Error("a restart made the replica forget that it lacks objects")
	}
	c.isolate(behind, false)
	if c.awaitGoodStatus(); !c.holds(behind, o) {
		t.Error("the replica counts as caught up without the object")
	}
	must(t, c.leader().RemoveReplica(t.Context(), other.id))
}

func TestReplicaWithTheLastCopyIsWaitedFor(t *testing.T) {
	c := startArchiving(t, "abc")
	leader, follower, holder := c.roles()
	o := c.archive(leader, 2)
	c.objectFile(holder, o)
	c.stop(holder)
	c.lose(o, leader, follower)
	c.eventually("the reason", func() bool { return leader.Lack().Trouble != nil && follower.Lack().Trouble != nil })
	if lack := leader.Lack(); len(lack.Sought) != 1 || len(lack.Lost) > 0 || !strings.Contains(lack.Trouble.Error(), "; "+holder.id+": ") {
		t.Errorf("the leader lacks %+v", lack)
	}
	if leader.Readiness().Ready() || follower.Status().Role != Recovering {
		t.Error("a replica without the object counts as caught up")
	}
	wantCode(t, leader.RemoveReplica(t.Context(), holder.id), errcode.NoMajority)

	// The two still elect a leader.
	c.stop(leader)
	c.start(leader)
	c.write(1)

	c.start(holder)
	if c.awaitGoodStatus(); !c.holds(leader, o) || !c.holds(follower, o) {
		t.Error("the object was not fetched")
	}
}

func TestLostObjectHoldsNothingUp(t *testing.T) {
	c := startArchiving(t, "abc")
	leader, wiped, other := c.roles()
	lost, kept := c.archive(leader, 1), c.archive(leader, 1)
	c.objectFile(wiped, kept)
	c.wipe(wiped)
	c.lose(lost, leader, other)
	c.start(wiped)
	c.eventually("all to know of the loss", func() bool {
		return !slices.ContainsFunc(c.members, func(m *member) bool { l := m.Lack(); return len(l.Lost) != 1 || l.Lost[0].ID != lost.ID })
	})
	if c.awaitGoodStatus(); !c.holds(wiped, kept) {
		t.Error("the other object was not fetched")
	}
	must(t, c.leader().TransferLeadership(t.Context(), wiped.id))
	// A new leader refuses that until it has heard from the voter that stays.
	c.eventually("the removal", func() bool { return wiped.RemoveReplica(t.Context(), other.id) == nil })
	c.commit(wiped, Proposal{Command: commandDrop, Data: []byte(lost.ID.String())})
	if lack := wiped.Lack(); len(lack.Lost)+len(lack.Sought) > 0 {
		t.Errorf("after the drop the leader lacks %+v", lack)
	}
}

func TestLostObjectThatIsPutBackReachesTheOthers(t *testing.T) {
	c := startArchiving(t, "ab")
	a, b := c.members[0], c.members[1]
	o := c.archive(c.leader(), 1)
	path := c.objectFile(a, o)
	saved, err := os.ReadFile(path)
	must(t, err)
	c.lose(o, a, b)
	c.eventually("the loss", func() bool { return len(b.Lack().Lost) == 1 })
	c.stop(a)
	must(t, os.WriteFile(path, saved, 0o600))
	c.start(a)
	c.eventually("a second copy", func() bool { return c.holds(b, o) && len(b.Lack().Lost) == 0 })
}

func TestBadCopyIsNotTakenAndIsMendedToo(t *testing.T) {
	c := startArchiving(t, "abc")
	leader, wiped, spoilt := c.roles()
	o := c.archive(leader, 2)
	c.spoil(spoilt, o) // it is asked first, since it does not lead
	c.wipe(wiped)
	c.start(wiped)
	c.eventually("three good copies", func() bool { return c.holds(wiped, o) && c.holds(spoilt, o) })
}

func TestScrubFindsABadCopy(t *testing.T) {
	c := startArchiving(t, "ab")
	b := c.members[1]
	o := c.archive(c.leader(), 1)
	c.spoil(b, o)
	b.repairer.scrubOnce(1 << 30)
	c.eventually("a good copy", func() bool { return c.holds(b, o) })
}

func TestDownloadGoesOnFromAnotherReplica(t *testing.T) {
	c := startArchiving(t, "abc")
	leader, reader, source := c.roles()
	o := c.archive(leader, maxObjectPiece/(30<<10)+1)
	c.objectFile(source, o)
	d := &download{filler: reader.filler, object: o, sources: []string{source.id, leader.id}, away: make(map[string]error)}
	if must(t, d.next()); d.current != source.id || d.offset != maxObjectPiece {
		t.Fatalf("%s gave %d of %d bytes", d.current, d.offset, o.Size)
	}
	c.stop(source)
	data, err := io.ReadAll(d)
	must(t, errors.Join(err, engine.VerifyObject(t.Context(), o, bytes.NewReader(data))))
}

func TestLeaderWithNoRoomToFetchPassesTheLeadershipOn(t *testing.T) {
	t.Parallel()
	c, disks := newCluster(t, "abc"), make(map[*member]*storetest.Disk)
	for _, m := range c.members {
		disks[m] = storetest.NewDisk()
		m.config.Store.FS = disks[m].FS()
	}
	c.start(c.members...)
	c.write(1)
	c.converge()
	leader := c.leader()
	must(t, leader.Raise(t.Context(), feature.Highest))
	o := c.archive(leader, 10)
	dir := filepath.Join(leader.config.Dir, "archive")
	files, err := disks[leader].FS().List(dir)
	must(t, err)
	must(t, disks[leader].FS().Remove(filepath.Join(dir, files[0].Name)))
	disks[leader].SetFreeSpace(o.Size + 1) // which would leave the log nothing
	_ = leader.storage.store.CheckObject(t.Context(), o.ID)

	c.leader(c.others(leader)...)
	if lack := leader.Lack(); lack.Trouble == nil || !strings.Contains(lack.Trouble.Error(), "no room") {
		t.Errorf("the former leader lacks %+v", lack)
	}
	disks[leader].SetFreeSpace(-1)
	c.awaitGoodStatus()
}

// An operator goes on as soon as the status allows, and does not look at the disks.
func TestNoSequenceOfSingleStepsLosesAnObject(t *testing.T) {
	c := startArchiving(t, "abc")
	const seed = 15
	random := rand.New(rand.NewPCG(seed, 0))
	var objects []engine.Object
	var inLogThrough []uint64
	archive := func() {
		leader := c.leader()
		objects = append(objects, c.archive(leader, 1))
		inLogThrough = append(inLogThrough, leader.storage.store.ArchivedThrough())
	}
	archive()
	names := strings.Split("defghijklmnop", "")
	add := func() {
		m := c.joiner(names[0])
		names = names[1:]
		c.eventually("a new voter", func() bool { return c.leader().AddReplica(t.Context(), m.id, m.address()) == nil })
	}
	remove := func(m *member) {
		c.eventually("a removal", func() bool { return c.leader().RemoveReplica(t.Context(), m.id) == nil })
		c.wipe(m)
	}
	steps := []func(*member){
		func(m *member) { c.wipe(m); c.start(m) },
		func(m *member) { add(); remove(m) },
		func(m *member) { c.wipe(m); add(); remove(m) },
		func(m *member) { remove(m); add() },
		func(m *member) { c.lose(objects[random.IntN(len(objects))], m) },
		func(m *member) { c.stop(m); archive(); c.start(m) },
	}
	for _, step := range slices.Concat(random.Perm(len(steps)), random.Perm(len(steps))) {
		running := c.running()
		steps[step](running[random.IntN(len(running))])
		c.awaitGoodStatus()
		for _, m := range c.running() {
			for i, o := range objects {
				// The log is looked at first, since it goes only once the object is made.
				if m.storage.store.FirstIndex() > inLogThrough[i] && !c.holds(m, o) {
					t.Fatalf("after step %d the status is good, and %s has neither object %s nor the log for it", step, m.id, o.ID)
				}
			}
		}
	}
}
