package consumer

import (
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

const (
	// pullBytes leaves room for a frame's header in a block of 1 MiB.
	pullBytes = 1<<20 - 256
	// backlogCursors bounds a pull that will be full long before it comes to the last of many queues.
	backlogCursors = 2048
	pullWait       = 15 * time.Second
	// Breaking off a long poll costs a connection, and the broker holds the call to its end. So while a
	// stream is left out for lack of room, the puller first lingers for that room, and then polls briefly.
	linger    = 10 * time.Millisecond
	briefWait = time.Second
	// queuePause is how long a queue that failed is left out.
	queuePause = 250 * time.Millisecond
)

// link is all that a consumer has on one broker group: its streams, its pulls and its membership.
type link struct {
	consumer  *Consumer
	cluster   *cluster.Cluster
	group     *cluster.Group
	clusterID int32
	member    *member // nil without a group
	running   bool
	// life ends with the consumer's, or when no topic has a queue on the broker group.
	life context.Context
	end  context.CancelFunc
	// failingSince is when its pulls began to fail, or zero.
	failingSince time.Duration
	// outages are the loops that reading depends on, and whose calls have failed for long.
	outages []*pacer

	// session is nil while each pull names its cursors. lastSession is the id of one that the broker may still
	// have, and no other is asked for before openAfter.
	session     *session
	lastSession int64
	openAfter   time.Duration

	// streams are in the order of the next pull that names its cursors.
	streams []*stream
	spare   []*stream // memory that servedGoLast reuses
	wake    chan struct{}
	// interrupt breaks off the pull in flight, if the broker may be holding it.
	interrupt context.CancelFunc
	// backlog is set if a reply to the last pull was large.
	backlog bool
	// starved is set while the puller waits for room in the whole consumer's budget.
	starved bool
}

// pull is one request, and the streams of the cursors that its reply may name.
type pull struct {
	request wire.PullRequest
	streams []*stream
	loan    *loan // nil unless the consumer reuses memory
	// keepsBlock is set if the reply is likely to fill the memory that it is read into.
	keepsBlock bool
	// topics are those that its filters and watched topics were taken from.
	topics []*topic
	// astray is set if some of its reply was refused, so that the broker's cursors are ahead of the streams'.
	astray bool
}

// wakePuller says that the next pull would differ from the last.
func (l *link) wakePuller() {
	if l.interrupt != nil {
		l.interrupt()
	}
	if l.session != nil {
		l.session.changed.Broadcast()
	}
	signal(l.wake)
}

// reconsider says that s may have to be pulled now, although it was not.
func (l *link) reconsider(s *stream) {
	if l.session != nil {
		l.session.review(s, now())
	} else {
		l.wakePuller()
	}
}

// keepPulling keeps pulls in flight for all the link's streams that have room. Each pull here names its
// cursors and asks for a session. While it has one, the session's pulls take over.
func (l *link) keepPulling() {
	c := l.consumer
	pace := pacer{link: l, what: "pull", reads: true}
	for l.life.Err() == nil {
		ctx, cancel := context.WithCancel(l.life)
		c.mu.Lock()
		p, pause := l.plan(now())
		if p != nil && p.request.WaitMs > 0 {
			l.interrupt = cancel
		}
		c.mu.Unlock()
		if p == nil {
			cancel()
			pace.endOutage() // no call would show that it is over
			c.await(l.wake, pause)
			continue
		}
		id, err := l.fetch(ctx, p)
		if err == nil || ctx.Err() == nil {
			pace.after(err)
		}
		cancel()
		if id != 0 {
			pace.after(l.runSession(id, p))
		}
	}
}

// fetch makes a pull that names its cursors, and takes in its reply. It returns the session that the pull has
// opened, if the streams are where that is.
func (l *link) fetch(ctx context.Context, p *pull) (session int64, err error) {
	c := l.consumer
	reply, err := l.call(ctx, p)
	c.mu.Lock()
	l.interrupt = nil
	l.noteOutcome(ctx, err)
	c.mu.Unlock()
	if err != nil {
		return 0, err
	}
	if p.request.Open {
		l.lastSession = reply.Session
	}
	if err := l.receive(p, reply); err != nil || p.astray {
		return 0, err
	}
	return reply.Session, nil
}

func (l *link) call(ctx context.Context, p *pull) (*wire.PullResponse, error) {
	c := l.consumer
	if c.config.ReuseMemory {
		p.loan = new(loan)
		ctx = rpc.Borrow(ctx, &p.loan.Loan)
	} else if p.keepsBlock {
		ctx = rpc.Borrow(ctx, new(rpc.Loan)) // never returned, so it is the garbage collector's
	}
	hold := time.Duration(p.request.WaitMs) * time.Millisecond
	return cluster.Try(ctx, l.group, cluster.Policy{Hold: hold}, c.cluster.Broker.Pull, &p.request)
}

func (l *link) noteOutcome(ctx context.Context, err error) {
	if err == nil {
		l.failingSince = 0
	} else if ctx.Err() == nil && l.failingSince == 0 {
		l.failingSince = now()
	}
}

// replyBytes is what a pull asks for.
func (c *Consumer) replyBytes() int { return min(pullBytes, c.config.Prefetch/(4*standingPulls)) }

// plan returns the next pull that names its cursors, or else how long to wait unless woken.
func (l *link) plan(now time.Duration) (*pull, time.Duration) {
	c := l.consumer
	l.streams = slices.DeleteFunc(l.streams, func(s *stream) bool { return s.stopped })
	if l.starved = c.buffered >= c.config.Prefetch; l.starved {
		return nil, pullWait
	}
	var (
		p         = &pull{streams: make([]*stream, 0, min(len(l.streams), backlogCursors))}
		wait      = pullWait
		lingerFor time.Duration
		share     = c.share()
	)
	if len(l.outages) > 0 {
		wait = briefWait // only a reply shows that an outage is over
	}
	for _, s := range l.streams {
		if l.backlog && wait == 0 && len(p.streams) == backlogCursors {
			break
		}
		switch {
		case s.withheld:
		case s.bytes >= share:
			if s.fullAt == 0 {
				s.fullAt = now
			}
			wait, lingerFor = min(wait, briefWait), max(lingerFor, s.fullAt+linger-now)
		case now < s.notBefore:
			wait = min(wait, queuePause)
		default:
			s.fullAt = 0
			p.streams = append(p.streams, s)
			if s.behind {
				wait = 0
			}
		}
	}
	switch {
	case len(p.streams) == 0:
		return nil, wait
	case wait > 0 && lingerFor > 0:
		return nil, lingerFor
	}
	p.request = wire.PullRequest{
		ClusterID: l.clusterID, MaxBytes: int32(c.replyBytes()), WaitMs: int32(wait.Milliseconds()),
		Cursors: make([]*wire.Cursor, len(p.streams)),
	}
	if now >= l.openAfter {
		p.request.Open, p.request.Session = true, l.lastSession
	}
	l.backlog = false
	for _, t := range c.topics {
		if !l.reads(t) {
			continue
		}
		p.topics = append(p.topics, t)
		if t.Filter != nil {
			p.request.Filters = append(p.request.Filters, &wire.TopicFilter{TopicID: t.id, Filter: t.Filter})
		}
		// A member hears of changes in its view.
		if l.member == nil {
			p.request.Watched = append(p.request.Watched, &wire.TopicVersion{TopicID: t.id, Version: t.heard})
		}
	}
	// Only the reply to this pull moves these cursors, so the request can point at them.
	for i, s := range p.streams {
		p.request.Cursors[i] = &s.cursor
	}
	return p, 0
}
