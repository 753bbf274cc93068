package offload

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/perigeemq/perigee/broker/internal/cluster/bucket"
	"github.com/perigeemq/perigee/broker/internal/cluster/bucket/buckettest"
	"github.com/perigeemq/perigee/broker/internal/gen/records"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/storelib/engine"
	"github.com/perigeemq/perigee/storelib/vfs"
)

// settled is long enough for whatever does not wait for the hourly listing.
const settled = 2 * answerTime

func failing(verbs ...string) buckettest.Fault {
	return func(_ context.Context, verb, key string) error {
		if slices.Contains(verbs, verb) && !strings.Contains(key, "/leaders/") {
			return errors.New("out of order")
		}
		return nil
	}
}

func TestAnObjectIsUploadedAndDeletedAfterItsDrop(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1").lead()
		first, second := g.uploaded(), g.uploaded()
		if place := g.placeOf(first); !strings.HasPrefix(place, "s3://logs/p/c/a/1/2-") {
			w.t.Errorf("its place is %s", place)
		}
		g.drop(first)
		w.store("logs").SetFault(func(_ context.Context, verb, _ string) error {
			if last := g.log.Proposals[len(g.log.Proposals)-1]; verb == "delete" && (last.Command != command.Tick || !last.Sync || last.Term != 2) {
				w.t.Errorf("it deletes after %+v", last)
			}
			return nil
		})
		time.Sleep(time.Second)
		w.holds("logs", second)
		g.intact()
		g.says("")
	})
}

func TestSmallObjectsWaitToBeMerged(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1").lead()
		var ids []engine.ObjectID
		for local := int64(0); local <= smallCount*g.SegmentSize/16; {
			w.holds("logs")
			ids = append(ids, g.add(3000))
			local += g.log.Store.Objects()[0].Size
			time.Sleep(2 * time.Second)
		}
		w.holds("logs", ids[0])
		g.stop()
		time.Sleep(smallAge)
		g.lead()
		time.Sleep(5 * time.Second)
		w.holds("logs", ids...)
	})
}

// listed is an archive that has only a list.
type listed struct {
	Archive
	objects []engine.Object
}

func (l listed) Objects() []engine.Object { return l.objects }

func TestParkedMessagesStayLocal(t *testing.T) {
	objects := []engine.Object{{Size: 1, Topics: []engine.ObjectTopic{{Topic: parked.StoredAs}}}, {Size: 2, Topics: []engine.ObjectTopic{{Topic: "t@2"}}}}
	l := leadership{Offloader: &Offloader{Now: time.Now, Archive: func() Archive { return listed{objects: objects} }}}
	if waiting := l.findWaiting(); len(waiting) != 1 || waiting[0].Size != 2 {
		t.Errorf("it would upload %+v", waiting)
	}
}

func TestADamagedLocalCopyIsNotTheOneThatStays(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1")
		damaged, fsys := g.add(large), g.log.Disk.FS()
		files, err := fsys.List("/data/archive")
		g.must(err)
		file, err := fsys.Open("/data/archive/"+files[0].Name, vfs.Create)
		g.must(err)
		g.must(errors.Join(file.Write(large/2, []byte("y")), file.Close()))
		g.lead().uploaded()
		if missing := g.log.Store.MissingObjects(); g.placeOf(damaged) != "" || len(missing) != 1 || missing[0].ID != damaged {
			w.t.Errorf("its place is %q, and %v are missing", g.placeOf(damaged), missing)
		}
		g.says("")
	})
}

func TestABadBucketGetsNoPlace(t *testing.T) {
	for name, c := range map[string]struct {
		fault func(*buckettest.Store) buckettest.Fault
		words string
	}{
		"it refuses":   {func(*buckettest.Store) buckettest.Fault { return failing("put") }, "out of order"},
		"it is unread": {func(*buckettest.Store) buckettest.Fault { return failing("get") }, "out of order"},
		"it stalls":    {func(*buckettest.Store) buckettest.Fault { return buckettest.Stall }, "stopped answering"},
		"it forgets":   {spoiling(func([]byte) []byte { return nil }), "does not exist"},
		"it shortens":  {spoiling(func(b []byte) []byte { return b[:len(b)-1] }), "cannot read"},
		"it garbles":   {spoiling(func(b []byte) []byte { return bytes.Replace(b, []byte("xxx"), []byte("xyx"), 1) }), "does not hold the object's bytes"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				g := w.newGroup("c/a/1").lead()
				time.Sleep(time.Second)
				w.store("logs").SetFault(c.fault(w.store("logs")))
				id := g.add(large)
				time.Sleep(2 * time.Minute)
				if s := g.Status(); g.placeOf(id) != "" || !s.Failing || s.Waiting < large || !strings.Contains(s.Problems[0], c.words) {
					w.t.Errorf("the place is %q, and the status %+v", g.placeOf(id), s)
				}
				g.intact()
				w.store("logs").SetFault(nil)
				time.Sleep(settled)
				if s := g.Status(); g.placeOf(id) == "" || s.Failing || s.Waiting != 0 {
					w.t.Errorf("afterwards the place is %q, and the status %+v", g.placeOf(id), s)
				}
				g.intact()
			})
		})
	}
}

// spoiling changes an object before it is read from its beginning.
func spoiling(change func([]byte) []byte) func(*buckettest.Store) buckettest.Fault {
	return func(s *buckettest.Store) buckettest.Fault {
		return func(_ context.Context, verb, key string) error {
			if old := s.Swap(key, nil); verb == "get" && len(old) > 0 {
				s.Swap(key, change(old))
			} else {
				s.Swap(key, old)
			}
			return nil
		}
	}
}

func TestANewLeaderCleansUpOnlyItsOwnLineage(t *testing.T) {
	inWorld(t, func(w *world) {
		store := w.store("logs")
		other, g := w.newGroup("c/a/10").lead(), w.newGroup("c/a/1").lead()
		theirs, kept, dropped := other.uploaded(), g.uploaded(), g.uploaded()
		store.SetFault(failing("get", "delete"))
		g.drop(dropped)
		unnamed := g.add(large)
		time.Sleep(3 * time.Second)
		g.stop()
		w.holds("logs", theirs, kept, dropped, unnamed)

		store.SetFault(nil)
		store.Swap("p/c/a/1/notes/readme", []byte("an operator's"))
		g.lead()
		time.Sleep(settled)
		if store.Swap("p/c/a/1/notes/readme", nil) == nil {
			w.t.Error("it has deleted what is no object")
		}
		w.holds("logs", theirs, kept, unnamed)
		if markers := store.Keys("p/c/a/1/leaders/"); len(markers) != 1 || !strings.Contains(g.placeOf(unnamed), "/3-") {
			w.t.Errorf("the markers are %q, and the last object is in %s", markers, g.placeOf(unnamed))
		}
		g.intact()
		other.intact()
		g.says("")
	})
}

func TestADeposedLeaderDeletesNothing(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1").lead()
		id := g.uploaded()
		synctest.Wait()
		g.drop(id)
		g.log.Depose()
		time.Sleep(settled)
		w.holds("logs", id)
	})
}

func TestARestoreLeavesItsOriginAlone(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1").lead()
		id := g.uploaded()
		restored := g.copy("c/a/2", 2).lead()
		restored.drop(id)
		own := restored.uploaded()
		time.Sleep(settled)
		w.holds("logs", id, own)
		g.says("")
		restored.says("")
	})
}

func TestCopiesDoNotHarmEachOther(t *testing.T) {
	for name, c := range map[string]struct {
		directory int64
		runs      bool // the original, while the copy starts
	}{
		"a known copy of a running group": {2, true},
		"a known copy of a stopped group": {2, false},
		"a clone of a running group":      {1, true},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				g := w.newGroup("c/a/1").lead()
				first, second := g.uploaded(), g.uploaded()
				twin := g.copy("c/a/1", c.directory)
				later := g.uploaded()
				if !c.runs {
					g.stop()
				}
				twin.lead().drop(first)
				twin.uploaded()
				if time.Sleep(settled); !c.runs {
					g.lead()
				}
				g.drop(second)
				time.Sleep(2 * settled)
				for _, each := range []*group{g, twin} {
					each.intact()
					each.says("Another copy")
				}

				// The operator gives the copy up.
				twin.stop()
				_, marker, _ := strings.Cut(strings.TrimSuffix(g.Status().Problems[0], "."), "the marker s3://logs/")
				w.store("logs").Swap(marker, nil)
				time.Sleep(settled)
				w.holds("logs", first, later)
				g.says("")
			})
		})
	}
}

func TestARunningCopyOutlivesTheDeletionOfItsMarker(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1").lead()
		shared := g.uploaded()
		twin := g.copy("c/a/1", 2).lead()
		twin.uploaded()
		g.drop(shared)
		for range 5 {
			time.Sleep(settled + 3*time.Second)
			for _, marker := range w.store("logs").Keys("p/c/a/1/leaders/") {
				w.store("logs").Swap(marker, nil)
			}
		}
		twin.intact()
	})
}

func TestReplicasThatAreReplacedInTurnAreNoCopy(t *testing.T) {
	logged := []*records.ReplicaDirectory{{Node: "n1", ID: 1}, {Node: "n2", ID: 2}}
	for _, c := range []struct {
		node string
		now  map[string]int64
		want bool
	}{
		{"n1", map[string]int64{"n1": 1}, false},
		{"n1", map[string]int64{"n1": 7, "n2": 2}, false},
		{"n3", map[string]int64{"n3": 3}, false},
		{"n1", map[string]int64{"n1": 7, "n2": 8}, true},
		{"n1", map[string]int64{"n1": 7}, true},
	} {
		if got := isCopy(c.node, logged, c.now); got != c.want {
			t.Errorf("%s with %v: %v", c.node, c.now, got)
		}
	}
}

func TestEarlierObjectsStayWhereTheyAre(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1").lead()
		old := g.uploaded()
		g.moveTo(bucket.Location{Endpoint: "http://other/", Bucket: "logs", Prefix: "p"})
		time.Sleep(time.Second)
		later := g.uploaded()
		g.moveTo(bucket.Location{})
		g.lead()
		local := g.add(large)
		time.Sleep(settled)
		w.holds("logs", old)
		w.holds("http://other/logs", later)
		g.intact()

		g.drop(old, later)
		time.Sleep(settled)
		if left := append(w.store("logs").Keys(""), w.store("http://other/logs").Keys("")...); len(left)+len(g.Claims.Get().Roots) > 0 || g.placeOf(local) != "" {
			w.t.Errorf("%q is left of %q", left, g.Claims.Get().Roots)
		}
	})
}

func TestAStoreMayGetAnotherAddress(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1").lead()
		kept, dropped := g.uploaded(), g.uploaded()
		g.stop()
		for _, key := range w.store("logs").Keys("") {
			w.store("http://new/logs").Swap(key, w.store("logs").Swap(key, nil))
		}
		w.store("logs").SetFault(buckettest.Stall)
		g.moveTo(bucket.Location{Endpoint: "http://new/", Bucket: "logs", Prefix: "p"})
		g.lead().drop(dropped)
		time.Sleep(settled)
		w.holds("http://new/logs", kept)
		g.intact()
		g.says("")
	})
}

func TestAMissingObjectIsAProblemUntilItIsBackOrDropped(t *testing.T) {
	inWorld(t, func(w *world) {
		g := w.newGroup("c/a/1").lead()
		lose := func(id engine.ObjectID) (key string, content []byte) {
			key = strings.TrimPrefix(g.placeOf(id), "s3://logs/") + "/" + id.String()
			return key, w.store("logs").Swap(key, nil)
		}
		failToRead := func() {
			if err := g.Buckets.ReadAt(g.log.Store.Objects()[0], make([]byte, 1), 0); !errors.Is(err, engine.ErrNotFound) || !g.Status().Failing {
				w.t.Errorf("a read gives %v, and the status is %+v", err, g.Status())
			}
		}
		dropped, returned := g.uploaded(), g.uploaded()
		lose(dropped)
		key, content := lose(returned)
		time.Sleep(settled)
		g.says("lacks 2 of its objects")

		failToRead()
		g.drop(dropped)
		time.Sleep(time.Second)
		g.says("lacks 1 of its objects, such as s3://logs/" + key)

		failToRead()
		w.store("logs").Swap(key, content)
		time.Sleep(probeInterval + time.Second)
		g.says("")
	})
}
