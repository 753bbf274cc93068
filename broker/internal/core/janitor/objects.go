package janitor

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/archive"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/storelib/engine"
)

const (
	dropInterval = 500 * time.Millisecond
	// dropCount bounds one command.
	dropCount = 4096
)

// objectSweeper drops and rewrites objects, for one term.
type objectSweeper struct {
	*Janitor
	term replication.Term

	dropPace, rewritePace pacer
	// watched has the local objects that had unwanted bytes at the last look.
	watched map[engine.ObjectID]watch
	// began is when the term's work did.
	began time.Time
}

// backupGrace is how long a backup that the last leader served has to find this one. At its lowest rate it calls every 2 s.
const backupGrace = 4 * time.Second

func (s *objectSweeper) backupMayRun() bool {
	return s.Log.BackingUp() || time.Since(s.began) < backupGrace
}

// watch is the last look at an object. It has had unwanted bytes since began, and as many since changed.
type watch struct {
	stretch
	began, changed time.Time
}

// sweep does whatever is due to the archive.
func (s *objectSweeper) sweep(ctx context.Context) error {
	disks, err := s.Disk.disks.all()
	store := s.Topics.Store()
	// A backup copies the objects that were listed when it began.
	if err != nil || store.ArchiveUsage().Objects == 0 || s.backupMayRun() && !disks.short() {
		return err
	}
	losses := s.losses()
	dropDue, rewriteDue := s.dropPace.due(losses), s.rewritePace.due(losses)
	if !dropDue && !rewriteDue {
		return nil
	}
	began := time.Now()
	w, err := s.wantsNow(ctx)
	if err != nil {
		return err
	}
	if dropDue {
		err = s.drop(ctx, store, w)
		s.dropPace.done(began, dropInterval, disks.short())
	}
	if rewriteDue {
		err = cmp.Or(s.rewrite(ctx, store, w, disks), err)
	}
	return err
}

func (s *objectSweeper) drop(ctx context.Context, store *engine.Engine, w *wants) error {
	unwanted, unread := store.UnwantedObjects(ctx, w.of)
	for ids := range slices.Chunk(unwanted, dropCount) {
		if err := command.Commit(ctx, s.Log, archive.Drop(s.term, ids...)); err != nil {
			return err
		}
		s.Logger.Info("deleted objects from the archive", "objects", len(ids))
	}
	return unread
}

// rewrite merges small objects, and cuts the unwanted bytes out of others. It leaves alone what is in a bucket.
func (s *objectSweeper) rewrite(ctx context.Context, store *engine.Engine, w *wants, disks rooms) error {
	began := time.Now()
	missing := make(map[engine.ObjectID]bool)
	for _, o := range store.MissingObjects() {
		missing[o.ID] = true
	}
	usable := func(o engine.Object) bool { return o.Place == "" && !missing[o.ID] && len(o.Topics) > 0 }
	objects := store.Objects()
	runs := smallRuns(objects, usable, disks.workspace())
	wasteful, err := s.wasteful(ctx, store, w, slices.DeleteFunc(slices.Clone(objects), func(o engine.Object) bool { return !usable(o) }), disks)
	s.rewritePace.done(began, settleTime, disks.short())
	// It stops after a while, so that drops have their turn.
	began = time.Now()
	for _, ids := range append(wasteful, runs...) {
		for store.ArchiveUsage().Pending > 0 && time.Since(began) < quietInterval && ctx.Err() == nil {
			_ = sleep.For(ctx, sweepInterval/5)
		}
		if time.Since(began) >= quietInterval || ctx.Err() != nil || s.backupMayRun() && !disks.short() {
			break
		}
		err = cmp.Or(s.merge(ctx, store, w, ids, disks), err)
	}
	return err
}

func (s *objectSweeper) merge(ctx context.Context, store *engine.Engine, w *wants, ids []engine.ObjectID, disks rooms) error {
	var bytes int64
	for _, id := range ids {
		o, listed := store.Object(id)
		if !listed || o.Place != "" {
			return nil
		}
		bytes += o.Size
	}
	planned, err := store.PlanMerge(ctx, ids, w.of, max(bytes, disks.workspace()))
	if err != nil || len(ids) > 1 && planned.Objects >= len(ids) {
		return err
	}
	if err := command.Commit(ctx, s.Log, archive.Step(s.term, planned.Plan)); err != nil {
		return err
	}
	s.Logger.Info("rewrote objects of the archive", "objects", len(ids), "into", planned.Objects, "freed_bytes", planned.Freed)
	return nil
}

// wasteful looks at local objects, and returns those that are worth rewriting, each by itself.
func (s *objectSweeper) wasteful(ctx context.Context, store *engine.Engine, w *wants, objects []engine.Object, disks rooms) (found [][]engine.ObjectID, failure error) {
	now, watched := time.Now(), make(map[engine.ObjectID]watch)
	for _, o := range objects {
		x, err := w.measure(ctx, store, o)
		if err != nil && !errors.Is(err, engine.ErrPending) && !errors.Is(err, engine.ErrNotFound) {
			failure = err
		}
		if err != nil || x.freed == 0 {
			continue
		}
		last, known := s.watched[o.ID]
		next := watch{x, cmp.Or(last.began, now), now}
		if known && last.kept == x.kept {
			next.changed = last.changed
		}
		watched[o.ID] = next
		its := waste{before: last.stretch, now: x, since: now.Sub(next.began), resting: now.Sub(next.changed), parked: o.Topics[0].Topic == parked.StoredAs}
		if known && x.kept <= max(disks.workspace(), disks.leastFree()/2) && its.worthRewriting(disks.short()) {
			found = append(found, []engine.ObjectID{o.ID})
		}
	}
	s.watched = watched
	return found, failure
}

// measure estimates what is wanted of an object.
func (w *wants) measure(ctx context.Context, store *engine.Engine, o engine.Object) (stretch, error) {
	found, err := store.SurveyObject(ctx, o.ID, w.of)
	x := stretch{kept: found.Kept, freed: found.Freed}
	for _, t := range o.Topics {
		if w.expiresWithin(t.Topic, t.LastTime, longestPatience) {
			x.fleeting += found.Topics[t.Topic]
		}
	}
	return x, err
}
