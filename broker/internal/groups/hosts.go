package groups

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/broker/internal/gatewire"
	"github.com/perigeemq/perigee/broker/internal/gatewire/gates"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/nameserver"
)

const (
	askTimeout = time.Second
	// failurePause spaces the calls to a broker group that does not answer, and silence is how long that may
	// last before the log says so.
	failurePause = 50 * time.Millisecond
	silence      = 5 * time.Second
)

// hosts is a keeper's way to the leaders of broker groups. Calls for different groups may run at once.
type hosts struct {
	*Keeper
	pool       *rpc.Pool
	gates      gates.Client
	nameServer nameserver.Client

	mu     sync.Mutex
	byName map[string]*host
}

type host struct {
	name string
	// addresses are its peer addresses, the likeliest leader first. They outlast the NameServers.
	addresses    []string
	failingSince time.Time
	warned       bool
}

func newHosts(k *Keeper) *hosts {
	pool := rpc.NewPool()
	return &hosts{
		Keeper: k, pool: pool, byName: make(map[string]*host),
		gates: gates.MustNewClient("gates", pool.Options()...), nameServer: nameserver.MustNewClient("nameserver", pool.Options()...),
	}
}

func (hs *hosts) close() { _ = hs.pool.Close() }

func (hs *hosts) named(name string) *host {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if hs.byName[name] == nil {
		hs.byName[name] = &host{name: name}
	}
	return hs.byName[name]
}

// ask returns how far the waiters have come on a broker group, or after a failure only the first of them.
func (hs *hosts) ask(ctx context.Context, name string, about []*waiter) (said []*gatewire.Drained) {
	if name == hs.Topics.Group() {
		for _, w := range about {
			said = append(said, hs.Table.drained(&w.Reader))
		}
		return said
	}
	h := hs.named(name)
	for some := range slices.Chunk(about, readersPerCall) {
		more, err := hs.call(ctx, h, some)
		if err != nil {
			hs.failed(ctx, h, err)
			return said
		}
		said = append(said, more...)
	}
	h.failingSince, h.warned = time.Time{}, false
	return said
}

func (hs *hosts) call(ctx context.Context, h *host, about []*waiter) ([]*gatewire.Drained, error) {
	if len(h.addresses) == 0 {
		if hs.locate(ctx, h); len(h.addresses) == 0 {
			return nil, errcode.New(errcode.NoBroker, "no NameServer lists it")
		}
	}
	head, _ := hs.Topics.Head()
	request := &gatewire.DrainedRequest{ClusterID: head.ClusterID, Host: h.name}
	for _, w := range about {
		request.Readers = append(request.Readers, &w.Reader)
	}
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	reply, err := rpc.Call(ctx, h.addresses[0], hs.gates.GetDrained, request)
	if err != nil {
		return nil, err
	}
	if len(reply.Readers) != len(about) {
		return nil, errcode.New(errcode.Internal, "asked about %d readers, it told of %d", len(about), len(reply.Readers))
	}
	return reply.Readers, nil
}

// failed picks the address to try next.
func (hs *hosts) failed(ctx context.Context, h *host, err error) {
	if h.failingSince.IsZero() {
		h.failingSince = time.Now()
	} else if !h.warned && ctx.Err() == nil && time.Since(h.failingSince) > silence {
		h.warned = true
		hs.Logger.Warn("cannot ask a broker group what ordered consumer groups have drained; their new queues wait", "broker_group", h.name, "error", err)
	}
	if len(h.addresses) > 0 {
		// The failed address goes last whatever the NameServers say, since they may be behind.
		failed := h.addresses[0]
		hs.locate(ctx, h)
		if i := slices.Index(h.addresses, failed); i >= 0 {
			h.addresses = append(slices.Delete(h.addresses, i, i+1), failed)
		}
	}
	select {
	case <-time.After(failurePause):
	case <-ctx.Done():
	}
}

// locate replaces the addresses of h with those of the first NameServer that has any.
func (hs *hosts) locate(ctx context.Context, h *host) {
	for _, address := range hs.NameServers() {
		call, cancel := context.WithTimeout(ctx, askTimeout)
		route, err := rpc.Call(call, address, hs.nameServer.Route, &wire.RouteRequest{})
		cancel()
		if err != nil || route.Cluster == nil {
			continue
		}
		for _, group := range route.Cluster.Groups {
			if group.Name != h.name || len(group.Replicas) == 0 {
				continue
			}
			h.addresses = nil
			for _, replica := range group.Replicas {
				at := len(h.addresses)
				if replica.Node == group.Leader {
					at = 0
				}
				h.addresses = slices.Insert(h.addresses, at, replica.PeerAddress)
			}
			return
		}
	}
}
