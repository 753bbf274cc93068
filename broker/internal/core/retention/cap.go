package retention

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

// leastShare is the part of the cap, as a divisor, that the topics which are not kept for ever may always use.
// Without it, what is sent to them would be deleted at once when the others have filled the cap.
const leastShare = 10

// capping is the leader's work on the broker's retention_bytes.
type capping struct {
	chore
	heads heads
	// overSince is when the log of a group below feature.TopicRetention was first seen far over the cap.
	overSince time.Time
}

// foreverRoom is what the cap leaves to the topics that are kept for ever, as of the last sweep.
type foreverRoom struct {
	limit  int64
	topics map[int64]string // their names by id
	left   atomic.Int64
}

// Admit returns DiskFull for a topic that is kept for ever, if such topics fill the broker's retention_bytes. Otherwise it
// counts size as stored. It takes no lock.
func (k *Keeper) Admit(topicID int64, size int) error {
	room := k.room.Load()
	if room == nil {
		return nil
	}
	name, forever := room.topics[topicID]
	if !forever || room.left.Add(-int64(size))+int64(size) > 0 {
		return nil
	}
	remedy := "`perigee cluster status` says what holds the space, and how to free it"
	if !k.Discreet {
		remedy = "raise that, or " + freeing(name)
	}
	return errcode.New(errcode.DiskFull, "topic %s is kept for ever, and such topics fill retention_bytes = %s on broker group %s; %s",
		name, units.Size(room.limit), k.Topics.Group(), remedy)
}

func freeing(topic string) string {
	return fmt.Sprintf("free space with `perigee topic purge %s --before TIME` or `perigee topic set %[1]s --retention AGE`", names.Quote(topic))
}

// capProblem names the largest of the topics that fill the cap.
func (k *Keeper) capProblem() string {
	usage, largest := k.Usage(), "TOPIC"
	if i := slices.IndexFunc(usage, func(u *wire.TopicUsage) bool { return u.Forever }); i >= 0 {
		largest = usage[i].Topic
	}
	return fmt.Sprintf("Topics that are kept for ever fill retention_bytes, so sends to them are refused. Raise it, or %s.", freeing(largest))
}

// capped reports whether Admit refuses anything.
func (k *Keeper) capped() bool {
	room := k.room.Load()
	return room != nil && room.left.Load() <= 0
}

func (l *leader) sweepCap(ctx context.Context, live []*topics.Topic) {
	limit := l.Settings.Values().RetentionBytes
	if limit == 0 {
		l.room.Store(nil)
		l.noteCapTrouble("")
		return
	}
	if l.Log.Feature() < feature.TopicRetention {
		l.sweepReleasedCap(ctx, limit)
		return
	}
	room := &foreverRoom{limit: limit, topics: make(map[int64]string)}
	var others []*topics.Topic
	var foreverBytes, otherBytes int64
	for _, topic := range live {
		if l.Policy(topic).Forever() {
			room.topics[topic.ID], foreverBytes = topic.Name, foreverBytes+topic.Bytes()
		} else {
			others, otherBytes = append(others, topic), otherBytes+topic.Bytes()
		}
	}
	room.left.Store(limit - foreverBytes)
	l.room.Store(room)
	if share := max(limit-foreverBytes, limit/leastShare); otherBytes <= share {
		l.noteCapTrouble("")
	} else if l.capping.free() {
		l.capping.start(&l.workers, func() time.Duration {
			began := time.Now()
			if err := l.cap(ctx, others, share); ctx.Err() == nil {
				l.noteCapTrouble(l.troubleOf(err))
			}
			return min(restFactor*time.Since(began), longestRest)
		})
	}
}

// cap deletes the oldest messages of some topics, finished or not, until the rest fit in limit bytes.
func (l *leader) cap(ctx context.Context, all []*topics.Topic, limit int64) error {
	byTopic := make([][]*view, len(all))
	for i, topic := range all {
		byTopic[i] = slices.DeleteFunc(l.viewsOf(topic, l.Policy(topic)), func(v *view) bool { return v.Lane || v.Forever || !v.exact })
	}
	views := slices.Concat(byTopic...)
	l.capping.heads = giveUpOldest(ctx, views, limit, l.capping.heads, func(v *view, first uint64) { v.FitsBroker = first })
	var commits errgroup.Group // side by side, they share their round trips
	for i, topic := range all {
		if moves := movesTo(ctx, byTopic[i], firstWanted); len(moves) > 0 {
			commits.Go(func() error { return l.expire(ctx, topic, moves, new(wire.DropCause_Cap)) })
		}
	}
	return cmp.Or(commits.Wait(), firstFailure(views))
}

func (l *leader) noteCapTrouble(trouble string) {
	l.mu.Lock()
	fresh := trouble != "" && l.capTrouble == ""
	l.capTrouble = trouble
	l.mu.Unlock()
	if fresh {
		l.Logger.Warn("retention_bytes is held up", "error", trouble)
	}
}
