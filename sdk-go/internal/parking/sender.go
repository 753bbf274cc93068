// Package parking sends messages that wait on a broker before they enter their queue: delayed messages
// and the half messages of transactions.
//
// A Sender has one request in flight to each broker group, and gathers the next meanwhile. So the broker
// need only remember the last one to make a retry harmless.
package parking

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
	"github.com/perigeemq/perigee/sdk-go/internal/producer"
)

const (
	// A call encodes this much of its messages at a time.
	windowCount = 1 << 14
	windowBytes = 8 << 20
	// windowsBehind is how many windows a call leaves waiting for broker groups in trouble while it goes on.
	windowsBehind = 3
	// longestRetry is well within the 10 minutes for which a broker remembers a request.
	longestRetry = 5 * time.Minute
)

// Item is a message to park: until Due, or until its transaction ends if ProducerGroup is set.
type Item struct {
	Message       *message.Message
	Due           time.Time
	ProducerGroup string
	// parts is set for a compound transaction, whose first message is Message.
	parts []Timed
}

// Result is what became of an Item.
type Result struct {
	ID  ID
	Err error
}

// Sender is safe for concurrent use. It runs goroutines only while it has something to send.
type Sender struct {
	cluster *cluster.Cluster
	config  producer.Config
	life    context.Context
	end     context.CancelFunc
	workers sync.WaitGroup

	mu     sync.Mutex
	closed bool
	lines  map[lineKey]*line
	// explored is the catalog version at which each cluster was last searched for migrations.
	explored map[*cluster.Cluster]int64
	turn     int // picks the slot of a message without a key
}

// NewSender returns a sender that routes and retries as a producer with that config does.
func NewSender(c *cluster.Cluster, config producer.Config) *Sender {
	config.DeliveryTimeout = min(config.DeliveryTimeout, longestRetry)
	s := &Sender{cluster: c, config: config, lines: make(map[lineKey]*line), explored: make(map[*cluster.Cluster]int64), turn: chance.N(1 << 16)}
	s.life, s.end = context.WithCancel(context.Background())
	return s
}

func (s *Sender) policy() cluster.Policy {
	return cluster.Policy{Timeout: s.config.RequestTimeout, Patience: s.config.DeliveryTimeout}
}

// Close refuses further calls, and waits for the requests under way. If ctx ends first, they fail.
func (s *Sender) Close(ctx context.Context) {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	defer context.AfterFunc(ctx, s.end)()
	s.workers.Wait()
	s.end()
}

// ParkOne is Park for one item.
func (s *Sender) ParkOne(ctx context.Context, item Item) (ID, error) {
	result := s.Park(ctx, 1, func(int) Item { return item })[0]
	return result.ID, result.Err
}

// Park sends count items, and returns a result for each.
func (s *Sender) Park(ctx context.Context, count int, item func(int) Item) []Result {
	c := call{sender: s, item: item, results: make([]Result, count)}
	// What waits for a broker group in trouble does not hold up the windows after it.
	var unfinished []*wait
	var later []int
	for next := 0; next < count; {
		var window []*parcel
		for size := 0; next < count && len(window) < windowCount && size < windowBytes; next++ {
			switch p := c.pack(ctx, next); {
			case p == nil:
			case len(unfinished) > 0 && s.isTroubled(p.key):
				later = append(later, next)
			default:
				window, size = append(window, p), size+p.size()
			}
		}
		if w := s.start(window); !c.finish(ctx, w, next < count && len(unfinished) < windowsBehind) {
			unfinished = append(unfinished, w)
		}
	}
	for _, w := range unfinished {
		c.finish(ctx, w, false)
	}
	for len(later) > 0 {
		var window []*parcel
		for size := 0; len(later) > 0 && len(window) < windowCount && size < windowBytes; later = later[1:] {
			if p := c.pack(ctx, later[0]); p != nil {
				window, size = append(window, p), size+p.size()
			}
		}
		c.finish(ctx, s.start(window), false)
	}
	return c.results
}

func (s *Sender) isTroubled(key lineKey) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lines[key].troubled()
}

// finish collects the results of a window, unless await gives up on it.
func (c *call) finish(ctx context.Context, w *wait, impatient bool) bool {
	if !c.sender.await(ctx, w, impatient) {
		return false
	}
	c.collect(w.parcels)
	c.reroute(ctx, w.parcels)
	return true
}

// call is one Park.
type call struct {
	sender  *Sender
	item    func(int) Item
	results []Result
	builder batch.Builder
	routes  map[string]routed // so that a missing topic is looked up once, not once for each message
}

type routed struct {
	route *cluster.Route
	err   error
}

func (c *call) route(ctx context.Context, topic string, fresh bool) (*cluster.Route, error) {
	r, ok := c.routes[topic]
	if !ok {
		if fresh {
			holder := c.sender.cluster
			if known := holder.CachedDestination(topic); known != nil {
				holder = known.Cluster
			}
			_, _ = holder.FreshTopic(ctx, topic) // only to update the cache
		}
		if r.route, r.err = c.sender.cluster.Destination(ctx, topic); r.err != nil {
			r.err = notSent(r.err)
		}
		if c.routes == nil {
			c.routes = make(map[string]routed, 1)
		}
		c.routes[topic] = r
	}
	return r.route, r.err
}

// pack encodes and routes an item, or gives it its result and returns nil.
func (c *call) pack(ctx context.Context, index int) *parcel {
	p, err := c.encode(ctx, c.item(index))
	if c.results[index].Err = err; err != nil {
		return nil
	}
	p.index = index
	return p
}

func (c *call) encode(ctx context.Context, item Item) (*parcel, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if item.Message == nil {
		return nil, message.ErrNil
	}
	if item.ProducerGroup == "" && item.Due.IsZero() {
		return nil, errcode.New(errcode.InvalidArgument, "the time to deliver the message at is not set")
	}
	route, err := c.route(ctx, item.Message.Topic, false)
	if err != nil {
		return nil, err
	}
	var m batch.Message
	size, err := message.Prepare(&m, item.Message, route.MaxBody)
	if err != nil {
		return nil, err
	}
	slot, byKey, err := c.sender.pick(route, item.Message)
	if err != nil {
		return nil, err
	}
	const batchOverhead = 32
	c.builder.Reset(make([]byte, 0, size+batchOverhead), time.Now().UnixMilli())
	c.builder.Add(&m)
	p := &parcel{key: lineKey{slot.Group, route.ClusterID}, Parcel: wire.Parcel{TopicID: route.Topic.ID, Queue: slot.Queue, ProducerGroup: item.ProducerGroup}}
	if item.parts == nil {
		p.Message = c.builder.Finish(c.sender.config.Compression)
	} else if p.Compound, err = c.compound(route, item.parts, slot); err != nil {
		return nil, err
	}
	if byKey {
		p.Queue = -1
	} else if c.sender.config.Selector == nil && len(route.Groups) > 1 {
		p.free = route
	}
	if item.ProducerGroup == "" {
		p.Due, p.Relative = dueOf(item.Due)
	}
	return p, nil
}

// dueOf also tells a delay from a time. Only one that was reckoned from time.Now has a monotonic reading, which Round
// strips and Equal would ignore.
func dueOf(t time.Time) (due int64, relative bool) { return dueMillis(t), t != t.Round(0) }

// dueMillis rounds up, so that no message is early. Times too far off to count in milliseconds are clamped.
func dueMillis(t time.Time) int64 {
	const far = 1 << 40 // seconds
	if seconds := t.Unix(); seconds > far || seconds < 0 {
		return max(min(seconds, far), 0) * 1000
	}
	return t.Add(time.Millisecond - 1).UnixMilli()
}

func (c *call) collect(parcels []*parcel) {
	for _, p := range parcels {
		c.results[p.index] = p.result
	}
}

// reroute gives parcels a second try on another route, and more while the NameServers lag behind a change of layout.
func (c *call) reroute(ctx context.Context, parcels []*parcel) {
	var retry cluster.Retry
	for giveUp := time.Now().Add(c.sender.config.DeliveryTimeout); ; {
		parcels = c.repack(ctx, parcels)
		c.sender.await(ctx, c.sender.start(parcels), false)
		c.collect(parcels)
		parcels = slices.DeleteFunc(parcels, func(p *parcel) bool { return errcode.Of(p.result.Err) != errcode.StaleLayout })
		if len(parcels) == 0 || time.Now().After(giveUp) || sleep.For(ctx, retry.Failed(parcels[0].result.Err)) != nil {
			return
		}
	}
}

// repack packs again those parcels that certainly were not stored, and may do better on another route.
func (c *call) repack(ctx context.Context, parcels []*parcel) (again []*parcel) {
	forgotten := false
	for _, p := range parcels {
		code := errcode.Of(p.result.Err)
		if code == 0 || ctx.Err() != nil {
			continue
		}
		outdated := code == errcode.TopicNotFound || code == errcode.StaleLayout || code == errcode.WrongCluster
		movable := code.Retriable() && p.free != nil && !errors.Is(p.result.Err, context.DeadlineExceeded)
		if !outdated && !movable {
			continue
		}
		if !forgotten {
			c.routes, forgotten = nil, true
		}
		if route, _ := c.route(ctx, c.item(p.index).Message.Topic, true); !outdated && (route == nil || len(route.Groups) == 1) {
			continue
		}
		if p := c.pack(ctx, p.index); p != nil {
			again = append(again, p)
		}
	}
	return again
}

// pick chooses the slot of a message. byKey says that the broker is to choose again when it enters.
func (s *Sender) pick(route *cluster.Route, m *message.Message) (slot cluster.Slot, byKey bool, err error) {
	slots := route.Slots
	switch {
	case s.config.Selector != nil:
		i := s.config.Selector(*m, len(slots))
		if i < 0 || i >= len(slots) {
			return slot, false, errcode.New(errcode.InvalidArgument, "the Selector chose queue %d, and topic %q has %d", i, m.Topic, len(slots))
		}
		return slots[i], false, nil
	case m.Key != "":
		return slots[routing.Slot(m.Key, len(slots))], true, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	slot, _ = s.nextSlot(route)
	return slot, false, nil
}

// nextSlot takes a route's slots in turn, and passes over the broker groups in trouble. found is false if all are.
func (s *Sender) nextSlot(route *cluster.Route) (slot cluster.Slot, found bool) {
	usable := func(g *cluster.Group) bool { return !s.lines[lineKey{g, route.ClusterID}].troubled() }
	found = slices.ContainsFunc(route.Groups, usable)
	for range route.Slots {
		s.turn = (s.turn + 1) % (1 << 30)
		if slot = route.Slots[s.turn%len(route.Slots)]; !found || usable(slot.Group) {
			break
		}
	}
	return slot, found
}

// notSent returns err for a message that never left, whatever became of the request that err is about.
func notSent(err error) error {
	if errors.Is(err, errcode.OutcomeUnknown) {
		return errcode.New(errcode.Unreachable, "the message was not sent, because an earlier request failed: %v", err)
	}
	return err
}

// End commits a transaction, or rolls it back.
func (s *Sender) End(ctx context.Context, id ID, commit bool) error {
	place, err := s.locate(ctx, id)
	if err == nil {
		request := &wire.EndTransactionRequest{ClusterID: place.ClusterID, ID: place.ID, Commit: commit}
		_, err = cluster.CallWith(ctx, place.Group, s.policy(), s.cluster.Schedule.EndTransaction, request)
	}
	return err
}
