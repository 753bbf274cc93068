package home

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/broker/internal/command"
	"github.com/perigeemq/perigee/broker/internal/homewire"
	homestub "github.com/perigeemq/perigee/broker/internal/homewire/home"
	"github.com/perigeemq/perigee/broker/internal/topics"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/nameserver"
)

const (
	// pollWait is short because it is also how long a silent home leader goes unnoticed.
	pollWait    = time.Second
	callTimeout = time.Second
	minPause    = 10 * time.Millisecond
	maxPause    = 250 * time.Millisecond
	// patience is how long the home may be out of reach before the log says so.
	patience = 5 * time.Second
)

// follower is the work of a group's leader.
type follower struct {
	*Home
	log        *command.Log
	home       homestub.Client
	nameServer nameserver.Client
	// addresses are the peer addresses of the home group, the likeliest leader first. They outlast the
	// NameServers.
	addresses []string
}

// Lead founds the cluster and drives layout changes if this is the home group, and otherwise follows the
// catalog, until ctx ends.
// It is work for command.WhileLeading.
func (h *Home) Lead(ctx context.Context, _ uint64) {
	pool := rpc.NewPool()
	defer pool.Close()
	f := follower{Home: h, home: homestub.MustNewClient("home", pool.Options()...), nameServer: nameserver.MustNewClient("nameserver", pool.Options()...)}
	f.log, _ = h.Log() // it has started, since it leads

	pause, lastGood, warned := minPause, time.Now(), false
	for ctx.Err() == nil {
		err := f.step(ctx)
		if err == nil {
			pause, lastGood, warned = minPause, time.Now(), false
			continue
		}
		if !warned && ctx.Err() == nil && time.Since(lastGood) > patience {
			warned = true
			h.Logger.Warn("cannot reach the home group; topics that exist keep working, and changes wait", "home", h.Name(), "error", err)
		}
		select {
		case <-ctx.Done():
		case <-time.After(pause):
			pause = min(2*pause, maxPause)
		}
	}
}

func (f *follower) step(ctx context.Context) error {
	head, _ := f.Topics.Head()
	if f.Name() == f.Topics.Group() {
		if head.Version == 0 {
			return f.found(ctx, f.log)
		}
		if len(f.addresses) > 0 {
			_, _ = f.poll(ctx, head, 0) // tells the former home that the role has arrived
			f.addresses = nil
		}
		f.drive(ctx, f.log)
		return nil
	}
	if len(f.addresses) == 0 {
		if err := f.locate(ctx); err != nil {
			return err
		}
	}
	response, err := f.poll(ctx, head, pollWait)
	if err != nil {
		failed := f.addresses[0]
		_ = f.locate(ctx) // without NameServers, the known addresses are tried in turn
		if f.addresses[0] == failed {
			f.addresses = append(f.addresses[1:], failed)
		}
		return err
	}
	if response.Delta == nil {
		return nil
	}
	return command.Commit(ctx, f.log, topics.Change(topics.FollowCatalog, response.Delta))
}

func (f *follower) poll(ctx context.Context, head topics.Head, wait time.Duration) (*homewire.WatchCatalogResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, wait+callTimeout)
	defer cancel()
	return rpc.Call(ctx, f.addresses[0], f.home.WatchCatalog, &homewire.WatchCatalogRequest{
		Cluster: f.Cluster, ClusterID: head.ClusterID, Group: f.Topics.Group(),
		Version: head.Version, Fences: f.Topics.Fences(), WaitMs: int32(wait.Milliseconds()),
	})
}

// locate asks the NameServers for the home group's addresses.
func (f *follower) locate(ctx context.Context) error {
	var err error = errcode.New(errcode.NoHome, "the home group, %s, is not registered", f.Name())
	for _, address := range f.NameServers() {
		call, cancel := context.WithTimeout(ctx, callTimeout)
		route, callErr := rpc.Call(call, address, f.nameServer.Route, &wire.RouteRequest{})
		cancel()
		if callErr != nil || route.Cluster == nil {
			err = cmp.Or(callErr, err)
			continue
		}
		// The home may have moved while this group was away, and the former one be gone.
		home, cluster := f.Name(), route.GetCluster()
		if head, _ := f.Topics.Head(); cluster.GetCatalogVersion() > head.Version && cluster.Home != f.Topics.Group() {
			home = cluster.Home
		}
		for _, group := range cluster.GetGroups() {
			if group.Name != home || len(group.Replicas) == 0 {
				continue
			}
			f.addresses = nil
			for _, replica := range group.Replicas {
				at := len(f.addresses)
				if replica.Node == group.Leader {
					at = 0
				}
				f.addresses = slices.Insert(f.addresses, at, replica.PeerAddress)
			}
			return nil
		}
	}
	return err
}
