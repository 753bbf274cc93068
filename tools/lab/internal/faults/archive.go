package faults

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/storelib/storetest"
	"github.com/perigeemq/perigee/tools/lab/internal/buckets"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
)

// stage is a moment in the life of an object, known by what a broker does to its disk or, with a Verb in bucket, by
// what the leader asks of the bucket.
type stage struct {
	name   string
	disk   storetest.Operation
	bucket buckets.Call
	// cramped leaves the disk too little room for a segment's objects while the fault waits.
	cramped bool
}

var stages = []stage{
	{name: "planned", disk: storetest.Operation{Verb: storetest.Create, Dir: testbed.ArchiveDir}},
	{name: "half written", disk: storetest.Operation{Verb: storetest.Write, Dir: testbed.ArchiveDir, Done: true}},
	{name: "written", disk: storetest.Operation{Verb: storetest.Sync, Dir: testbed.ArchiveDir}},
	{name: "renamed", disk: storetest.Operation{Verb: storetest.Rename, Dir: testbed.ArchiveDir, Done: true}},
	{name: "synced", disk: storetest.Operation{Verb: storetest.SyncDir, Dir: testbed.ArchiveDir, Done: true}},
	{name: "segment partly freed", disk: storetest.Operation{Verb: storetest.Discard, Dir: testbed.LogDir, Done: true}, cramped: true},
	{name: "segment dropped", disk: storetest.Operation{Verb: storetest.Remove, Dir: testbed.LogDir, Done: true}},
	// The command that drops the object, or names its place, is committed.
	{name: "file not deleted", disk: storetest.Operation{Verb: storetest.Remove, Dir: testbed.ArchiveDir}},
	{name: "uploaded", bucket: buckets.Call{Verb: buckets.Put, Done: true}},
	{name: "read back", bucket: buckets.Call{Verb: buckets.Get, Done: true}},
	{name: "upload not deleted", bucket: buckets.Call{Verb: buckets.Delete}},
}

// strikeInStep waits for a random stage of the archive's work, and strikes there. It does nothing if that stage does
// not come in time.
func (a *attack) strikeInStep(ctx context.Context) (err error) {
	at := shuffled(a, slices.DeleteFunc(slices.Clone(stages), func(s stage) bool { return s.bucket.Verb != "" && !a.Menu.Bucket }))[0]
	a.Leader = a.Leader || at.bucket.Verb != ""
	var victims []*testbed.Broker
	if a.Kind == BlackoutInStep {
		victims, err = a.claimGroup(ctx)
	} else if b, ok := claimOne(a, a.candidates(ctx)); ok {
		victims = append(victims, b)
	}
	if len(victims) == 0 {
		return err
	}
	b := victims[0]
	var struck error
	caught, err := a.catch(ctx, b, at, func() {
		a.begin("%s, at: %s", b, at.name)
		a.NoteStruck(fmt.Sprintf("%s: %s", a.Kind, at.name))
		switch a.Kind {
		case KillInStep:
			b.Kill()
		case PowerInStep:
			struck = b.LosePower(a.random.Int64())
		case BlackoutInStep:
			struck = a.cutPower(victims)
		default:
			struck = b.SetFreeSpace(0)
		}
	})
	switch err = errors.Join(err, struck); {
	case err != nil || !caught:
	case a.Kind == BlackoutInStep:
		err = a.endBlackout(ctx, victims)
	case a.Kind == FillInStep:
		a.last(ctx)
	default:
		a.last(ctx)
		err = b.Start(ctx)
	}
	return errors.Join(err, b.SetFreeSpace(-1))
}

func (a *attack) catch(ctx context.Context, b *testbed.Broker, at stage, strike func()) (caught bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*a.Menu.Longest)
	defer cancel()
	if at.bucket.Verb != "" {
		at.bucket.Group = a.group
		return a.Cluster.Bed.Bucket().Catch(ctx, at.bucket, strike), nil
	}
	if at.cramped {
		if err := b.SetFreeSpace(a.random.Int64N(32 << 10)); err != nil {
			return false, err
		}
	}
	return b.Disk.Catch(ctx, at.disk, strike)
}

// harmObject loses or damages one object, and half of the time kills the broker first. Each object is harmed on one
// replica at most, since harm that nothing has read yet may stay for the rest of the run.
func (a *attack) harmObject(b *testbed.Broker) error {
	files, err := b.ObjectFiles()
	a.mu.Lock()
	files = slices.DeleteFunc(shuffled(a, files), func(f testbed.ObjectFile) bool { return slices.Contains(a.harmed[a.group], f.ID) })
	if len(files) > 0 {
		a.harmed[a.group] = append(a.harmed[a.group], files[0].ID)
	}
	a.mu.Unlock()
	if len(files) == 0 {
		return err
	}
	if a.begin("%v of %s", files[0].ID, b); a.random.IntN(2) == 0 {
		b.Kill()
	}
	if a.Kind == LoseObject {
		return b.LoseObject(files[0])
	}
	if err := b.DamageObject(files[0], a.random); !errors.Is(err, fs.ErrNotExist) { // or else it was dropped meanwhile
		return err
	}
	return nil
}

// troubleBucket lasts for longer than other faults, so that it meets some uploads.
func (a *attack) troubleBucket(ctx context.Context) {
	trouble := buckets.Trouble{Down: a.Kind == BucketDown, Wrong: a.Kind == BucketWrong}
	if a.Kind == BucketSlow {
		trouble.Delay = time.Duration(a.random.Int64N(int64(a.Menu.Longest))).Truncate(time.Millisecond)
	}
	a.begin("%+v", trouble)
	defer a.Cluster.Bed.Bucket().Impose(trouble)()
	_ = sleep.For(ctx, 2*a.For)
}
