package consumer

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/cloudwego/kitex/client/callopt"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/rpc"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

// This file is what package shared uses of a Consumer: the topics, links and memberships, and how they follow failovers,
// changes of layout, migrations and deletions. Only the streams are left out.

// Sharer is a member of a shared group, which gets its messages in its own way. It is called with the lock, but for Join.
type Sharer interface {
	// Join takes the place of the call JoinGroup.
	Join(context.Context, *wire.JoinGroupRequest, ...callopt.Option) (*wire.JoinGroupResponse, error)
	// Serve begins the work on a link, and returns what makes one heartbeat there. That is called without the lock, again
	// and again while the consumer is a member. After LeaseLost, the consumer joins again.
	Serve(Link) (heartbeat func(context.Context) error)
	// Handles reports whether there is a handler, and so no Poll to tell of errors.
	Handles() bool
	// Stop says that the consumer has stopped.
	Stop()
}

func (c *Consumer) handles() bool {
	return c.dispatcher != nil || c.sharer != nil && c.sharer.Handles()
}

func (c *Consumer) joinMethod() rpc.Method[*wire.JoinGroupRequest, *wire.JoinGroupResponse] {
	if c.sharer != nil {
		return c.sharer.Join
	}
	return c.cluster.Groups.JoinGroup
}

// Follower is a Consumer that reads nothing itself.
type Follower struct{ c *Consumer }

// NewFollower returns a follower that has yet to Start.
func NewFollower(cl *cluster.Cluster, config Config, sharer Sharer) Follower {
	config.Withholds = false
	c := newConsumer(cl, config)
	c.sharer = sharer
	return Follower{c}
}

// Start joins the group, and returns once the start positions are fixed.
func (f Follower) Start(ctx context.Context) error { return f.c.start(ctx) }

// Subscribe is Start for the one topic of route, and starts nothing that runs on. It ends the follower.
func (f Follower) Subscribe(ctx context.Context, route *cluster.Route) error {
	c := f.c
	defer c.end()
	t := &topic{name: route.Topic.Name, Subscription: c.config.Subscriptions[0]}
	t.setRoute(route)
	c.topics = []*topic{t}
	c.addLinks(route)
	return c.joinAll(ctx)
}

// Mutex returns the lock.
func (f Follower) Mutex() *sync.Mutex { return &f.c.mu }

// Alerts is the log for what costs or holds up messages.
func (f Follower) Alerts() *slog.Logger { return f.c.alerts }

// Go runs fn, which must return soon after Done is closed.
func (f Follower) Go(fn func()) { f.c.workers.Go(fn) }

// Done is closed when the consumer has stopped.
func (f Follower) Done() <-chan struct{} { return f.c.Done() }

// Err returns why the consumer has stopped, or nil. Call it without the lock.
func (f Follower) Err() error { return f.c.Err() }

// Stalled returns why a broker group does not serve the consumer, or nil. Call it without the lock.
func (f Follower) Stalled() error { return f.c.Stalled() }

// Fail stops the consumer. Call it with the lock.
func (f Follower) Fail(err error) { f.c.fail(err) }

// Halted returns why no message can come, or nil. Call it with the lock.
func (f Follower) Halted() error { return cmp.Or(f.c.err, f.c.noTopic) }

// Notice returns what a Poll is to return in place of messages, or nil. Call it with the lock.
func (f Follower) Notice() error { return f.c.notice() }

// PollWake is the channel on which Poll waits. It gets a token when there is a Notice.
func (f Follower) PollWake() chan struct{} { return f.c.poller.wake }

// PollBytes is how much memory the batches may take that one Poll decodes.
func (f Follower) PollBytes() int { return f.c.pollBytes() }

// Following reports whether a cluster that a topic has migrated to has yet to answer. Call it with the lock.
func (f Follower) Following() bool {
	for _, t := range f.c.topics {
		if !t.deleted && t.next != nil && t.next.route == nil && !t.next.deleted {
			return true
		}
	}
	return false
}

// AnnounceGap tells the application of a gap. Call it without the lock.
func (f Follower) AnnounceGap(g Gap) { f.c.announceGap(g) }

// Seek moves the group. Call it without the lock.
func (f Follower) Seek(ctx context.Context, topic string, to position.Position) error {
	return f.c.Seek(ctx, topic, to)
}

// Stop ends the background work, and waits for it. Call it without the lock.
func (f Follower) Stop() {
	f.c.mu.Lock()
	f.c.fail(cluster.ErrClosed)
	f.c.mu.Unlock()
	f.c.workers.Wait()
}

// Leave gives up the memberships, after Stop.
func (f Follower) Leave(ctx context.Context) { f.c.leave(ctx) }

// Link is a Follower's membership on one broker group. Its methods need the lock unless they say otherwise.
type Link struct {
	l      *link
	Group  *cluster.Group
	Member *wire.MemberRef
	// Life ends with the consumer's, or when no topic has a queue on the broker group.
	Life context.Context
}

func (l *link) lent() Link { return Link{l, l.group, &l.member.ref, l.life} }

func (l *link) share() {
	l.member.heartbeat = l.consumer.sharer.Serve(l.lent())
	l.consumer.workers.Go(l.member.keepInSync)
}

// beat makes one heartbeat of a Sharer's, and returns an error to outwait.
func (m *member) beat(ctx context.Context) error {
	err := m.heartbeat(ctx)
	if errors.Is(err, errcode.LeaseLost) {
		m.joined = false
	} else if ctx.Err() == nil {
		return err
	}
	return nil
}

// Dropped reports whether the link has ended while the consumer ran. It needs no lock.
func (k Link) Dropped() bool { return k.Life.Err() != nil && k.l.consumer.life.Err() == nil }

// UnlessDropped returns a context for calls that are pointless once the link is dropped, since its brokers may never
// answer. done ends that, and returns their error unless the link was dropped. It needs no lock.
func (k Link) UnlessDropped(ctx context.Context) (_ context.Context, done func(error) error) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(k.Life, func() {
		if k.Dropped() {
			cancel()
		}
	})
	return ctx, func(err error) error {
		stop()
		if cancel(); k.Dropped() {
			return nil
		}
		return err
	}
}

// Source describes a queue of a topic, or its lane. It returns false if the consumer does not read the topic.
func (k Link) Source(topicID int64, queue int32, lane bool) (message.Source, bool) {
	t := k.l.topicByID(topicID)
	if t == nil {
		return message.Source{}, false
	}
	return SourceOf(t.name, k.l.clusterID, k.Group, queue, lane), true
}

// Hear takes in what a heartbeat says of a topic, and reports whether the member gets messages of it.
func (k Link) Hear(news *wire.SharedTopic) bool {
	c, m, t := k.l.consumer, k.l.member, k.l.topicByID(news.TopicID)
	switch {
	case t == nil:
		return false
	case news.Deleted:
		c.dropTopic(t)
	case news.Outdated && !m.outdated[t.id]:
		c.alerts.Warn("the group has moved to a filter of a higher version; this consumer gets no messages of the topic", "topic", t.name)
	}
	c.hear(t, news.Version)
	m.outdated[t.id] = news.Outdated
	return !news.Deleted && !news.Outdated
}

// JoinAgain has the member name its topics anew.
func (k Link) JoinAgain() { k.l.member.joinAgain() }

// BreakHeartbeat ends the heartbeat in flight, so that another is sent.
func (k Link) BreakHeartbeat() {
	if interrupt := k.l.member.interruptSync; interrupt != nil {
		interrupt()
	}
}

// NoteRead records the outcome of a read that was made under ctx.
func (k Link) NoteRead(ctx context.Context, err error) { k.l.noteOutcome(ctx, err) }

// Pacer spaces the calls of one goroutine while they fail. Use it without the lock.
type Pacer struct{ p pacer }

// Pacer returns a new one. If reads is set, an outage of its calls stalls the consumer. It needs no lock.
func (k Link) Pacer(what string, reads bool) *Pacer {
	return &Pacer{pacer{link: k.l, what: what, reads: reads}}
}

// After takes the outcome of a call. It pauses after a failure, and ends the consumer if that will not pass.
func (p *Pacer) After(err error) { p.p.after(err) }

// Rest says that no call follows soon, which could show that an outage is over.
func (p *Pacer) Rest() { p.p.endOutage() }
