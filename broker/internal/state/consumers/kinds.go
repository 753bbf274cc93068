package consumers

import (
	"cmp"

	"github.com/perigeemq/perigee/broker/internal/gen/groupstate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file says when a group may become shared or ordered, or stop being so, and makes the change.

// checkReshape refuses to change how a group is read under those who are reading it.
func (g *group) checkReshape(shared, ordered bool) error {
	if shared == g.GetShared() && ordered == g.Ordered {
		return nil
	}
	if len(g.Members) > 0 {
		return errcode.New(errcode.GroupConflict, "group %s is %s, and cannot become %s while members run, such as %s; stop them first, and the group keeps its offsets",
			g.Name, kindText(g.GetShared(), g.Ordered), kindText(shared, ordered), g.Members[0].Name)
	}
	for _, l := range g.ledgers {
		if l.in[leased].messages+l.in[overruled].messages+l.in[leaving].messages > 0 {
			return errcode.New(errcode.GroupConflict, "group %s is %s, and cannot become %s while it has messages in flight; wait until they are settled or their leases end",
				g.Name, kindText(g.GetShared(), g.Ordered), kindText(shared, ordered))
		}
	}
	return nil
}

func kindText(shared, ordered bool) string {
	if shared {
		return "shared and " + modeText(ordered)
	}
	return "not shared and " + modeText(ordered)
}

// reshape changes how a group is read, which checkReshape has allowed. What is finished stays so, as far as a commit
// has room for its spans. Attempts are counted anew.
func (g *group) reshape(e replication.Entry, shared, ordered bool) {
	was := g.GetShared()
	if shared == was && ordered == g.Ordered {
		return
	}
	if g.Ordered = ordered; !shared && !was {
		return
	}
	for _, s := range g.Subscriptions {
		for _, q := range s.Queues {
			for _, track := range []*groupstate.Track{q.Main, q.Retries} {
				p := g.progress(track)
				track.Progress = &wire.Progress{Offset: p.Offset, Epoch: p.Epoch}
				for _, span := range p.Done[:min(len(p.Done), maxSpans)] {
					track.Progress.Done = append(track.Progress.Done, &wire.Span{First: span.First, End: span.End, Epoch: cmp.Or(span.Epoch, int64(e.Term))})
				}
			}
			g.dropLedgers(q)
			q.MarkedBy, q.Main.Leftover, q.Retries.Leftover = 0, nil, nil
		}
	}
	g.Shared, g.Reshaped, g.Broadcast, g.Protocol, g.Locks = &shared, new(stampOf(e)), false, "", nil
}

func (g *group) errNotShared() error {
	return errcode.New(errcode.GroupConflict, "group %s is not a shared group; use another name, or stop its members and run `perigee group set %[1]s --shared`", names.Quote(g.Name))
}

// checkSharing returns why a client is of the wrong kind for a group. converts says that it may make the group shared.
func (g *group) checkSharing(c Client, converts bool) error {
	stored := g.stored().Shared
	switch {
	case c.Shared && c.Broadcast:
		return errcode.New(errcode.InvalidArgument, "a group cannot be both shared and a broadcast group")
	case c.Shared == g.GetShared(), stored == nil && g.blank():
		return nil
	case !c.Shared:
		return errcode.New(errcode.GroupConflict, "group %s is a shared group; read it as one, use another name, or stop its members and run `perigee group set %[1]s --shared=false`", names.Quote(g.Name))
	case stored == nil && converts && !g.Broadcast && len(g.Members) == 0:
		return nil
	}
	return g.errNotShared()
}

// orderedAfter returns whether a group is ordered once it has admitted a client of a shared group. Only a native member
// changes that in a group which is shared already.
func (g *group) orderedAfter(a *Admission) bool {
	if a.Leased() && a.addsMember() || g.blank() {
		return orElse(g.stored().Ordered, a.Ordered)
	}
	return orElse(g.stored().Ordered, g.Ordered)
}
