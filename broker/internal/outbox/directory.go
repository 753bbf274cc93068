// Package outbox is how a broker group's leader reaches other broker groups, of its own cluster or of one
// that a topic has migrated to. Package schedule decides what goes where, and package parked logs it.
package outbox

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/nameserver"
	"github.com/perigeemq/perigee/proto/wire/schedule"
)

const (
	lookUpTimeout = time.Second
	// lookUpPause is the least time between two look-ups of one topic.
	lookUpPause = 50 * time.Millisecond
	// layoutLife is how long a successor's layout is used before it is asked for again. The receiver checks
	// every shipment, so an old one costs only a refusal. But one of twice that age is not used at all: it
	// may name a broker group that has been switched off, whose answer would never come.
	layoutLife = 5 * time.Second
)

// Directory holds the connections, and the layouts of successors. It is safe for concurrent use.
type Directory struct {
	life       context.Context
	own        func() []string
	pool       *rpc.Pool
	nameServer nameserver.Client
	schedule   schedule.Client
	lookUps    sync.WaitGroup

	mu      sync.Mutex
	layouts map[topicKey]*layout
}

type topicKey struct {
	clusterID int32
	topicID   int64
}

type layout struct {
	topic   *wire.Topic
	seen    time.Time
	err     error // of the last look-up
	expires time.Time
	asking  bool
}

// NewDirectory returns a directory that works until life ends. Own returns this cluster's NameServers.
func NewDirectory(life context.Context, own func() []string) *Directory {
	pool := rpc.NewPool()
	return &Directory{
		life: life, own: own, pool: pool, layouts: make(map[topicKey]*layout),
		nameServer: nameserver.MustNewClient("nameserver", pool.Options()...), schedule: schedule.MustNewClient("broker", pool.Options()...),
	}
}

// Close waits for the look-ups under way. Call it after life has ended.
func (d *Directory) Close() {
	d.mu.Lock()
	d.layouts = nil
	d.mu.Unlock()
	d.lookUps.Wait()
	d.pool.Close()
}

// Successor returns the topic that a link names, as last seen. It never waits: while there is no such topic
// to return, it asks in the background and returns why.
func (d *Directory) Successor(name string, link *wire.TopicLink) (*wire.Topic, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.layouts == nil {
		return nil, errcode.New(errcode.NotLeader, "the broker no longer leads")
	}
	key := topicKey{link.ClusterID, link.TopicID}
	l := d.layouts[key]
	if l == nil {
		l = new(layout)
		d.layouts[key] = l
	}
	if !l.asking && time.Now().After(l.expires) {
		l.asking = true
		d.lookUps.Go(func() { d.lookUp(l, name, link) })
	}
	if time.Since(l.seen) > 2*layoutLife {
		return nil, cmp.Or(l.err, error(errcode.New(errcode.TopicNotReady, "topic %s has migrated, and its new layout is not known yet", name)))
	}
	return l.topic, nil
}

// Doubt has the layouts of a cluster asked for again when they are next used.
func (d *Directory) Doubt(clusterID int32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	soon := time.Now().Add(lookUpPause)
	for key, l := range d.layouts {
		if key.clusterID == clusterID && l.expires.After(soon) {
			l.expires = soon
		}
	}
}

func (d *Directory) lookUp(l *layout, name string, link *wire.TopicLink) {
	var found *wire.Topic
	err := d.ask(d.life, link.ClusterID, link.NameServers, []string{name}, func(route *wire.RouteResponse) error {
		if t := route.Topics; len(t) == 1 && t[0].ID == link.TopicID && t[0].Layout != nil && len(t[0].Layout.Slots) > 0 {
			found = t[0]
			return nil
		}
		return errcode.New(errcode.NoBroker, "the cluster that topic %s has migrated to does not have it", name)
	})
	d.mu.Lock()
	defer d.mu.Unlock()
	l.asking, l.err, l.expires = false, err, time.Now().Add(lookUpPause)
	if err == nil {
		if l.topic, l.seen = found, time.Now(); found.Change == nil {
			l.expires = time.Now().Add(layoutLife)
		}
	}
}

// ask tries a cluster's NameServers in turn, until take is content with a reply. None stands for this cluster's.
func (d *Directory) ask(ctx context.Context, clusterID int32, nameServers, topics []string, take func(*wire.RouteResponse) error) error {
	if len(nameServers) == 0 {
		nameServers = d.own()
	}
	var failure error
	for _, address := range nameServers {
		call, cancel := context.WithTimeout(ctx, lookUpTimeout)
		route, err := rpc.Call(call, address, d.nameServer.Route, &wire.RouteRequest{Topics: topics})
		cancel()
		switch {
		case err != nil:
			err = errcode.New(errcode.NoNameServer, "the NameServer at %s does not answer: %v", address, err)
		case route.Cluster == nil || route.Cluster.ID != clusterID:
			err = errcode.New(errcode.NoNameServer, "the NameServer at %s does not serve cluster %08x", address, uint32(clusterID))
		default:
			if err = take(route); err == nil {
				return nil
			}
		}
		failure = err
	}
	return cmp.Or(failure, error(errcode.New(errcode.NoNameServer, "no NameServer is configured")))
}

// shipTimeout bounds one attempt, and so how long a leader that hangs goes unnoticed.
const shipTimeout = 3 * time.Second

// Courier calls the leader of one broker group. One goroutine uses it at a time.
type Courier struct {
	Directory *Directory
	Group     string
	// addresses has the likeliest leader first. They outlast the NameServers.
	addresses []string
}

// Ship makes one attempt, and learns from a failure where to make the next. An error decides nothing.
func (c *Courier) Ship(ctx context.Context, nameServers []string, request *wire.AcceptShipmentRequest) (*wire.AcceptShipmentResponse, error) {
	if len(c.addresses) == 0 {
		if err := c.locate(ctx, request.ClusterID, nameServers); err != nil {
			return nil, err
		}
	}
	tried := c.addresses[0]
	call, cancel := context.WithTimeout(ctx, shipTimeout)
	defer cancel()
	response, err := rpc.Call(call, tried, c.Directory.schedule.AcceptShipment, request)
	if err != nil {
		_ = c.locate(ctx, request.ClusterID, nameServers) // without NameServers, the known addresses are tried in turn
		if c.addresses[0] == tried {
			c.addresses = append(c.addresses[1:], tried)
		}
	}
	return response, err
}

func (c *Courier) locate(ctx context.Context, clusterID int32, nameServers []string) error {
	return c.Directory.ask(ctx, clusterID, nameServers, nil, func(route *wire.RouteResponse) error {
		for _, group := range route.Cluster.Groups {
			if group.Name != c.Group || len(group.Replicas) == 0 {
				continue
			}
			c.addresses = nil
			for _, replica := range group.Replicas {
				at := len(c.addresses)
				if replica.Node == group.Leader {
					at = 0
				}
				c.addresses = slices.Insert(c.addresses, at, replica.Address)
			}
			return nil
		}
		return errcode.New(errcode.NoBroker, "broker group %s is not registered", c.Group)
	})
}
