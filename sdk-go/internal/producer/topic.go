package producer

import (
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/prefetch"
	"github.com/perigeemq/perigee/proto/routing"
	"github.com/perigeemq/perigee/proto/safeguard"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

const (
	// routePatience is how long the NameServers get to bear out a broker that refused a route.
	routePatience = 2 * time.Second
	// lookAhead is how many busy queues the rotation passes over in search of an idle one.
	lookAhead = 8
)

// topic is a topic that has been sent to, under one layout.
type topic struct {
	name   string
	route  *cluster.Route
	queues []*queue // by slot
	links  []*link  // of the queues, each once
	slow   *slowdown
	// batches counts those on its queues.
	batches int
	// turn is the slot that takes messages without a key.
	turn int
	// lastSize is the size of the last batch sent, and a guess at the next.
	lastSize int
	// inspected is when a tick last looked at its queues. A failure clears it.
	inspected time.Time

	// moving is when the route was found to be outdated; zero while it holds. Meanwhile messages still join
	// the old queues, which keeps their order, but only batches of unknown outcome are sent.
	moving    time.Time
	trouble   error // why it is moving
	lookingUp bool
	// previous is the layout before, while some of its queues wait for a group that is away. It is moving itself.
	previous *topic
}

// openTopic finds a topic's route, with the lock let go.
func (p *Producer) openTopic(ctx context.Context, name string) error {
	p.launchAll()
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, p.config.DeliveryTimeout)
	route, err := p.cluster.Destination(ctx, name)
	cancel()
	p.mu.Lock()
	if err != nil {
		return certain(err) // whatever became of the topic's creation, the message was not sent
	}
	if p.topics[name] == nil {
		t := &topic{name: name, slow: new(slowdown)}
		if quota := route.Topic.Quota; quota != nil && quota.SendRate > 0 { // before the buffer has filled
			t.slow.hear(quota.SendRate, &p.config, time.Now())
		}
		p.topics[name] = t
		p.adopt(t, route)
		p.noticeRoute(t)
	}
	return nil
}

func (p *Producer) adopt(t *topic, route *cluster.Route) {
	t.route, t.moving, t.trouble = route, time.Time{}, nil
	t.queues, t.turn = make([]*queue, len(route.Slots)), chance.N(len(route.Slots))
	queues := make([]queue, len(route.Slots))
	for i, slot := range route.Slots {
		t.queues[i] = &queues[i]
		queues[i] = queue{topic: t, link: p.linkTo(slot.Group, route.ClusterID), id: slot.Queue}
	}
	t.links = make([]*link, len(route.Groups))
	for i, group := range route.Groups {
		t.links[i] = p.linkTo(group, route.ClusterID)
	}
	p.wakeSenders()
}

func (p *Producer) forget(t *topic) {
	delete(p.topics, t.name)
	p.recent = nil
	p.wakeSenders()
}

// pick returns the queue for a message. from is the batch that it is moved out of, if any.
func (p *Producer) pick(t *topic, key string, size int, from *pending) *queue {
	if key != "" {
		if t.previous != nil {
			if q := t.previous.holder(key); q != nil {
				return q
			}
		}
		q := t.queues[routing.Slot(key, len(t.queues))]
		if len(t.queues) >= wideTopic {
			prefetch.Value(q)
		}
		if !p.config.PreferAvailability || q.link.condition != failing || !q.avoided() {
			return q
		}
	}
	if q := t.queues[t.turn]; q.back.takes(size, from, &p.config) && !q.avoided() {
		return q
	}
	t.rotate()
	return t.queues[t.turn]
}

// rotate moves the turn to the next queue that is not avoided, and by preference to one with nothing waiting, so that
// a slow broker group gets less.
func (t *topic) rotate() {
	next, busy, best := (t.turn+1)%len(t.queues), 0, t.bestCondition()
	for i := 1; i <= len(t.queues) && busy < lookAhead; i++ {
		slot := (t.turn + i) % len(t.queues)
		switch q := t.queues[slot]; {
		case q.link.condition != best:
		case q.front == nil:
			t.turn = slot
			return
		default:
			if busy++; busy == 1 {
				next = slot
			}
		}
	}
	t.turn = next
}

func (t *topic) bestCondition() condition {
	best := failing
	for _, l := range t.links {
		best = min(best, l.condition)
	}
	return best
}

// avoided reports whether the topic has queues on a group that is doing better than that of q.
func (q *queue) avoided() bool {
	return q.link.condition != healthy && q.link.condition > q.topic.bestCondition()
}

// isFree reports whether a message that pick has put on q may as well go to another queue.
func (p *Producer) isFree(q *queue, key string) bool {
	if key == "" || p.config.Selector != nil {
		return p.config.Selector == nil
	}
	t := q.topic
	return p.config.PreferAvailability && t.moving.IsZero() && t.queues[routing.Slot(key, len(t.queues))].link.condition == failing
}

func sameLayout(a, b *cluster.Route) bool {
	return a.ClusterID == b.ClusterID && a.Topic.ID == b.Topic.ID && a.Topic.Layout.Epoch == b.Topic.Layout.Epoch
}

// noticeRoute compares t's route with the cache's.
func (p *Producer) noticeRoute(t *topic) {
	if route := p.cluster.CachedDestination(t.name); route != nil && sameLayout(route, t.route) {
		t.route = route
		return
	}
	t.startMoving(errcode.New(errcode.StaleLayout, "the route of topic %q has changed, and earlier batches are not yet settled", t.name))
	p.tryMove(t)
}

func (t *topic) startMoving(why error) {
	if t.moving.IsZero() {
		t.moving, t.trouble = time.Now(), why
	}
}

// tryMove takes a moving topic to its new route, once that is known and nothing on the old queues is in
// flight or uncertain, but for those that it leaves behind. So a key is never in flight on two queues.
func (p *Producer) tryMove(t *topic) {
	if t.previous != nil {
		p.catchUp(t)
	}
	if t.moving.IsZero() || t.previous != nil {
		return
	}
	unsettled := slices.ContainsFunc(t.queues, (*queue).awaitsAnswer)
	if unsettled && !p.mayLeaveBehind(t) {
		return
	}
	switch route := p.cluster.CachedDestination(t.name); {
	case t.batches == 0:
		p.forget(t) // the next send looks it up
	case route != nil && !sameLayout(route, t.route):
		old := t.queues
		t.leaveBehind()
		p.adopt(t, route)
		for slot, q := range old {
			p.redistribute(t, q.cutAfter(q.lastFixed()), p.heir(t, q, slot))
		}
	case route == nil:
		p.findSuccessor(t)
	case time.Since(t.moving) < routePatience:
		t.route.Cluster.Invalidate()
	case errcode.Of(t.trouble) == errcode.TopicNotFound && !unsettled:
		p.failTopic(t, cluster.ErrNoSuchTopic(t.name))
	default:
		t.moving = time.Time{} // ask the broker again
		for _, q := range t.queues {
			q.offer()
		}
		p.announceRoom()
	}
}

// heir returns the queue that takes what a Selector chose old for, or nil if there is no Selector.
func (p *Producer) heir(t *topic, old *queue, slot int) *queue {
	if p.config.Selector == nil {
		return nil
	}
	if i := slices.IndexFunc(t.queues, func(q *queue) bool { return q.id == old.id }); i >= 0 {
		return t.queues[i]
	}
	return t.queues[slot%len(t.queues)]
}

// findSuccessor looks for a topic on the cluster that it has migrated to, or for one with the name of one
// that was deleted, which it may create.
func (p *Producer) findSuccessor(t *topic) {
	if t.lookingUp || p.life.Err() != nil {
		return
	}
	t.lookingUp = true
	p.workers.Go(func() {
		_, err := p.cluster.Destination(p.life, t.name)
		p.mu.Lock()
		defer p.mu.Unlock()
		t.lookingUp = false
		if err == nil || p.topics[t.name] != t || t.moving.IsZero() || p.life.Err() != nil {
			return // the next tick goes on from here
		}
		if code := errcode.Of(err); code.Retriable() || code.Uncertain() || t.previous != nil || slices.ContainsFunc(t.queues, (*queue).frontIsFixed) {
			t.trouble = err
		} else {
			p.failTopic(t, err)
		}
	})
}

// failTopic fails what waits on a moving topic, none of which is in flight.
func (p *Producer) failTopic(t *topic, err error) {
	for _, q := range t.queues {
		p.giveUp(q, err)
	}
	p.forget(t)
}

// evacuate moves to healthy queues whatever may leave q, if that is avoided.
func (p *Producer) evacuate(q *queue, now time.Time) {
	if q.front == nil || !q.avoided() || p.config.Selector != nil || !q.topic.moving.IsZero() {
		return
	}
	// Only this group can tell whether it has stored a fixed batch, so moving one may store it twice. That takes the
	// application's consent, and even then the group first gets the time that an election takes.
	available := p.config.PreferAvailability && q.link.condition == failing
	stays := !available || q.inFlight() || now.Sub(q.uncertainSince) < electionPatience
	if safeguard.KeylessDeduplication.Off() {
		stays = q.inFlight()
	}
	var keep *pending
	for b := range q.fixed {
		keep, stays = b, stays || b.keyless < b.count()
	}
	first := q.unfixed
	if !stays {
		keep, first = nil, q.front
	}
	movable := false
	for b := first; b != nil && !movable; b = b.next {
		movable = b.keyless > 0 || available
	}
	if movable {
		p.redistribute(q.topic, q.cutAfter(keep), nil)
	}
}

// redistribute adds the messages of a chain of batches to their topic t again, in order: to the queue given,
// or else to the one that each is routed to now.
func (p *Producer) redistribute(t *topic, chain *pending, to *queue) {
	for b := chain; b != nil; b = chain {
		chain = b.next
		for m, e := range b.messages() {
			if e.ticket == forsaken && !b.doubtful {
				continue
			}
			size, _ := m.Check(batch.HighestMaxBody)
			q := to
			if q == nil {
				q = p.pick(t, m.Key, size, b)
			}
			p.add(q, m, size, e, b)
		}
		p.release(b)
	}
}
