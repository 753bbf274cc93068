package retention

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gen/retentionstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/retention"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/storelib/engine"
)

// movesPerCommand keeps a command within a megabyte.
const movesPerCommand = 4096

// pass expires what it can of a topic, and returns how long to rest.
func (l *leader) pass(ctx context.Context, topic *topics.Topic, r rules, w *watch) time.Duration {
	began := time.Now()
	w.version, w.groups, w.moves = topic.Version, l.Consumers.Fingerprint(topic.ID), topic.Moves()
	views, unmeasured := l.measuredViews(ctx, l.term, topic, r.Policy)
	due, silent := l.judgeAges(ctx, topic, views, r, &w.memory)
	var cause *wire.DropCause
	if r.DropUnread {
		cause = new(wire.DropCause_Retention)
	}
	moves := movesTo(ctx, due, firstWanted)
	failure := l.expire(ctx, topic, moves, cause)
	over := w.judgeSize(ctx, views, r)
	if over {
		capped := slices.DeleteFunc(slices.Clone(views), func(v *view) bool { return v.FitsTopic <= v.Start })
		failure = cmp.Or(failure, l.expire(ctx, topic, movesTo(ctx, capped, func(v *view) uint64 { return v.FitsTopic }), new(wire.DropCause_Cap)))
	}
	if failure = cmp.Or(failure, firstFailure(views), unmeasured); ctx.Err() != nil {
		return 0
	}
	f := l.overdueOf(topic, due)
	f.trouble = cmp.Or(l.troubleOf(failure), f.whyUnknown(topic, silent))
	l.note(topic, f)
	// A move may have been void, and a broker group that was silent may answer.
	w.again, w.held = len(moves) > 0 || over || f.unknown || failure != nil, len(due) > 0
	return min(max(restFactor*time.Since(began), shortestRest), longestRest)
}

// whyUnknown says what keeps a topic's groups from being known, if that holds expiry up. silent is from judgeAges.
func (f finding) whyUnknown(topic *topics.Topic, silent []string) string {
	switch {
	case f.unknown && migratingIn(topic):
		return fmt.Sprintf("it is still migrating in, so it keeps every message for the consumer groups of the old cluster; "+
			"against that cluster, `perigee migrate status` says what the migration waits for and `perigee migrate resume --topic %s --wait` finishes it, "+
			"and if that cluster is lost for good, run `perigee migrate forget` against this one", names.Quote(topic.Name))
	case f.unknown && len(silent) > 0:
		return fmt.Sprintf("it is not known which consumer groups read it on broker group %s; if that is down, start it, and if it is lost for good, run `perigee cluster forget`",
			strings.Join(silent, ", "))
	}
	return ""
}

// troubleOf words an error, unless it only says that something else came first.
func (k *Keeper) troubleOf(err error) string {
	for _, passing := range []error{nil, engine.ErrTrimmed, engine.ErrStaleQueue, errcode.ChangeConflict, errcode.TopicNotFound, errcode.NotLeader} {
		if errors.Is(err, passing) {
			return ""
		}
	}
	return k.Explain(err).Error()
}

// measuredViews is viewsOf, once the bytes of messages from before feature.TopicRetention are counted. It returns the
// views with an error too.
func (k *Keeper) measuredViews(ctx context.Context, term replication.Term, topic *topics.Topic, policy Policy) ([]*view, error) {
	views := k.viewsOf(topic, policy)
	var moves []*retentionstate.Move
	for _, v := range views {
		if !v.exact {
			if m, err := v.moveTo(ctx, v.Start); !v.fail(err) {
				moves = append(moves, m)
			}
		}
	}
	failure := firstFailure(views)
	if failure == nil && len(moves) == 0 {
		return views, nil
	}
	for some := range slices.Chunk(moves, movesPerCommand) {
		p := command.New(retention.Measure, &retentionstate.Measure{Term: int64(term), TopicID: topic.ID, Moves: some})
		p.Term = term
		failure = cmp.Or(command.Commit(ctx, k.Log, p), failure)
	}
	return k.viewsOf(topic, policy), failure
}

// expire commits moves. It needs no sync: if they are lost, so is whatever freed their space.
func (l *leader) expire(ctx context.Context, topic *topics.Topic, moves []*retentionstate.Move, cause *wire.DropCause) error {
	for some := range slices.Chunk(moves, movesPerCommand) {
		p := command.New(retention.Expire, &retentionstate.Expire{Term: int64(l.term), TopicID: topic.ID, TopicVersion: topic.Version, Moves: some, Cause: cause})
		p.Term = l.term
		deleted, err := command.Propose[*retentionstate.Deleted](ctx, l.Log, p)
		if err != nil {
			return err
		}
		if cause != nil {
			l.losses.add(topic.Name, *cause, deleted.Losses)
		}
	}
	return nil
}

// overdueOf finds what some views keep although it is too old.
func (k *Keeper) overdueOf(topic *topics.Topic, due []*view) (f finding) {
	var held []*view
	for _, v := range due {
		if first := v.FirstWanted(); first < v.Covered && v.err == nil {
			v.count(&f.overdue, int64(v.Covered-first))
			f.unknown, held = f.unknown || v.Unknown < v.Covered, append(held, v)
		}
	}
	if len(held) == 0 {
		return f
	}
	f.overdueBy = make(map[subscriber]wire.Amount)
	k.eachStanding(topic, held, committed, func(h hold) {
		if messages := h.before(h.view.Covered); messages > 0 {
			who := subscriber{h.who.Group, h.who.Reader}
			amount := f.overdueBy[who]
			h.view.count(&amount, messages)
			f.overdueBy[who] = amount
		}
	})
	return f
}
