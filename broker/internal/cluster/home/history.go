package home

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/broker/internal/cluster/locate"
	"github.com/perigeemq/perigee/broker/internal/gen/homewire"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/topics"
	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/wire"
)

// A home may have gone back in time without knowing it: its directory may be an old copy, a snapshot or a restore.
// So no leader trusts that it has the latest catalog. It uses no id that a lost version may have used, gives a group
// nothing before it has seen that group's copy, and takes from the groups and the NameServers what it lacks.

// history is what a leader has found out about that. It is not replicated.
type history struct {
	// freshIn is the term in which the versions are known to be beyond any that were lost.
	freshIn atomic.Uint64

	mu      sync.Mutex
	term    replication.Term
	token   int64            // stands for term in this process
	clashes map[string]clash // by who holds the other copy
}

type clash struct {
	text string
	at   time.Time
}

func (s *history) tokenOf(term replication.Term) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.term != term {
		s.term, s.token = term, chance.ID()
	}
	return s.token
}

// note records the clash with a holder's copy, or with nil that there is none.
func (s *history) note(holder string, found *catalog.ClashError) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.clashes == nil || len(s.clashes) >= maxFollowers {
		s.clashes = make(map[string]clash)
	}
	if delete(s.clashes, holder); found != nil {
		s.clashes[holder] = clash{found.Error(), time.Now()}
	}
}

// Problems returns a sentence for each copy of the catalog that the home cannot merge with its own.
func (h *Home) Problems() (problems []string) {
	s := &h.history
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, holder := range slices.Sorted(maps.Keys(s.clashes)) {
		if c := s.clashes[holder]; time.Since(c.at) < patience {
			problems = append(problems, fmt.Sprintf("The home has run on an old directory, and %s keeps another list of topics: %s.", holder, c.text))
		}
	}
	return problems
}

// skipUsedVersions comes before a new topic, whose id is a version. Once in each term it raises the version to the
// time in milliseconds, which is beyond what the same rule gave any earlier leader.
func (h *Home) skipUsedVersions(ctx context.Context, log *command.Log) error {
	for term := log.Term(); replication.Term(h.history.freshIn.Load()) != term; {
		head, _ := h.Topics.Head()
		if _, err := h.deciding(); err != nil {
			return err
		}
		if head.Version < h.NewestPublished() {
			return errBehind()
		}
		skip := catalog.Skip(head.ClusterID, head.Home, head.Feature, head.Version, max(head.Version+1, h.Now().UnixMilli()))
		if err := command.Commit(ctx, log, topics.Change(topics.FollowCatalog, skip)); err == nil {
			h.history.freshIn.Store(uint64(term))
		} else if !errors.Is(err, errcode.InvalidArgument) { // that one says that another change came first
			return err
		}
	}
	return nil
}

func errBehind() error {
	return errcode.New(errcode.NoHome, "a NameServer has a later list of topics, which the home has yet to take; see `perigee cluster status`")
}

// compare returns a token once this catalog follows from that of a polling group, and zero if the group must send it.
func (h *Home) compare(ctx context.Context, log *command.Log, req *homewire.WatchCatalogRequest) (token int64, err error) {
	token = h.history.tokenOf(log.Term())
	head, _ := h.Topics.Head()
	switch {
	case req.Version == 0, req.Compared == token && (req.Version <= head.Version || req.Group == head.Home):
		return token, nil
	case feature.Reported(req.HighestFeatureVersion) < feature.GroupIDs: // it cannot be asked
		return token, nil
	case catalog.CheckHolder(h.Topics.Record(req.Group), req.Identity) != nil: // admit refuses it
		return token, nil
	case req.Catalog == nil:
		return 0, nil
	}
	return token, h.merge(ctx, log, "broker group "+req.Group, req.Catalog)
}

// merge takes what a holder's whole catalog has and this one lacks.
func (h *Home) merge(ctx context.Context, log *command.Log, holder string, theirs *wire.CatalogDelta) error {
	if err := h.Topics.CheckCluster(theirs.ClusterID); err != nil {
		return err
	}
	delta, err := catalog.Merge(h.Topics.Since(0), theirs)
	if delta == nil && err == nil {
		h.history.note(holder, nil)
		return nil
	}
	if _, err := h.deciding(); err != nil {
		return err
	}
	found, clashes := errors.AsType[*catalog.ClashError](err)
	if h.history.note(holder, found); clashes {
		return errcode.New(errcode.ChangeConflict, "the home has run on an old directory, and %s keeps another list of topics: %v", holder, found)
	}
	if err == nil {
		err = h.take(ctx, log, delta)
	}
	if err != nil {
		return err
	}
	h.Logger.Warn("this home group had lost versions of the catalog, and takes them from "+holder, "had", delta.Base, "has", delta.Version)
	// Before feature version 2, a delta that another change overtook is ignored without an error.
	if rest, err := catalog.Merge(h.Topics.Since(0), theirs); rest != nil || err != nil {
		return errcode.New(errcode.Busy, "the catalog was changed meanwhile")
	}
	return nil
}

// checkRetirement refuses a delta by which this group has been retired, and has given up a queue that it still
// takes writes on. A group closes a queue before it loses it, so this directory is from before that.
func (h *Home) checkRetirement(delta *wire.CatalogDelta) error {
	group := h.Topics.Group()
	if !slices.ContainsFunc(delta.Groups, func(r *wire.GroupRecord) bool { return r.Name == group && routing.Retired(r) }) {
		return nil
	}
	here := func(slot *wire.Slot) bool { return slot.Group == group }
	for _, next := range delta.Topics {
		old := h.Topics.Named(next.Name)
		if next.Deleted || old == nil || old.ID != next.ID || old.Change != nil || old.Successor != nil {
			continue
		}
		if slices.ContainsFunc(old.Layout.Slots, here) && !slices.ContainsFunc(slices.Concat(next.Layout.Slots, next.Layout.Retired), here) {
			return errcode.New(errcode.Disowned, "this directory is from before broker group %s was retired and topic %s left it. "+
				"It is left as it is, with whatever was sent to it since", group, next.Name)
		}
	}
	return nil
}

// catchUp merges the NameServers' catalog if it is ahead of the home's.
func (h *Home) catchUp(ctx context.Context, log *command.Log, routes locate.Routes) error {
	newest := h.NewestPublished()
	if head, _ := h.Topics.Head(); head.Version >= newest {
		return nil
	}
	// A follower may have applied and published a version before the leader has.
	if err := command.Commit(ctx, log, replication.Proposal{Command: command.Tick}); err != nil {
		return err
	}
	head, _ := h.Topics.Head()
	if head.Version >= newest {
		return nil
	}
	var whole *wire.CatalogDelta
	err := routes.AskCatalog(ctx, locate.Cluster{ID: head.ClusterID, NameServers: h.NameServers()}, func(route *wire.RouteResponse) error {
		if whole = catalog.FromRoute(route); route.Partial || whole.Version < newest {
			return errors.New("a NameServer lacks the newest catalog")
		}
		return nil
	})
	if err != nil {
		return err
	}
	return h.merge(ctx, log, "a NameServer", whole)
}

func (h *Home) version() int64 {
	head, _ := h.Topics.Head()
	return head.Version
}
