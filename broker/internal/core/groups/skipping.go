package groups

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/consumers"
	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
)

// This file keeps a message from being delivered while a skip makes it a dead letter. The queue is leased to
// nobody new, and its owner is asked whether the application has the message. An owner that cannot be asked is
// recalled. All of that is in the leader's memory, so it ends with the skip or the term.

const (
	// ownerWait bounds the wait for an owner: longer than a default lease, and shorter than a client waits.
	ownerWait = 9 * time.Second
	ownerTick = 10 * time.Millisecond
)

// skips are those under way, one at most in each group.
type skips struct {
	// A share of granting is held from the choice of queues to lease until the grant has been proposed. A skip begins
	// with all of it.
	granting *semaphore.Weighted

	mu      sync.Mutex
	byGroup map[string]*pendingSkip
	// changed, if not nil, is closed when a question is put or withdrawn.
	changed chan struct{}
}

type pendingSkip struct {
	queue wire.QueueRef
	// owner is the member that is asked question, or zero.
	owner    int64
	question wire.SkipQuestion
	// answer gets whether the message was delivered.
	answer chan bool
}

const allGranting = math.MaxInt32

func newSkips() *skips {
	return &skips{granting: semaphore.NewWeighted(allGranting), byGroup: make(map[string]*pendingSkip)}
}

func (k *skips) enterGranting(ctx context.Context, share int64) (leave func()) {
	_ = k.granting.Acquire(context.WithoutCancel(ctx), share) // only the end of its context fails it
	return func() { k.granting.Release(share) }
}

func (k *skips) begin(ctx context.Context, group string, queue wire.QueueRef) (*pendingSkip, error) {
	defer k.enterGranting(ctx, allGranting)()
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.byGroup[group] != nil {
		return nil, errcode.New(errcode.Busy, "another message of group %s is being skipped", group)
	}
	p := &pendingSkip{queue: queue, answer: make(chan bool, 1)}
	k.byGroup[group] = p
	return p, nil
}

func (k *skips) ask(p *pendingSkip, owner int64, v *consumers.Victim) {
	k.mu.Lock()
	defer k.mu.Unlock()
	p.owner, p.question = owner, wire.SkipQuestion{ID: 1 + chance.N[int64](1<<60), Offset: v.Offset, Retry: v.Lane != ""}
	k.announce()
}

func (k *skips) end(group string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.byGroup, group)
	k.announce()
}

func (k *skips) announce() {
	if k.changed != nil {
		close(k.changed)
		k.changed = nil
	}
}

// hear takes the answers of a heartbeat. It returns the skip that the member is asked about, if any, and a
// channel that is closed when that may have changed.
func (k *skips) hear(member consumers.MemberKey, answers []*wire.SkipAnswer) (asked pendingSkip, changed <-chan struct{}) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.changed == nil {
		k.changed = make(chan struct{})
	}
	p := k.byGroup[member.Group]
	if p == nil || p.owner != member.Instance {
		return asked, k.changed
	}
	for _, answer := range answers {
		if answer.ID == p.question.ID && len(p.answer) == 0 {
			p.answer <- answer.Delivered
		}
	}
	return *p, k.changed
}

// grantable returns queues without the one in which a message of the group is being skipped.
func (k *skips) grantable(group string, queues []*wire.QueueRef) []*wire.QueueRef {
	k.mu.Lock()
	defer k.mu.Unlock()
	if p := k.byGroup[group]; p != nil {
		return slices.DeleteFunc(queues, func(q *wire.QueueRef) bool { return *q == p.queue })
	}
	return queues
}

// outlook is the table's, with what a skip adds. The question's id is added to the view's topic version, so that
// the member gets a new view when the question comes and when it goes.
func (s *Service) outlook(member consumers.MemberKey, h Heartbeat) (o consumers.Outlook, skipsChanged <-chan struct{}, err error) {
	// Before the table is read, so that a view which withdraws a question has its outcome.
	asked, skipsChanged := s.skips.hear(member, h.SkipAnswers)
	h.TopicVersion -= asked.question.ID
	o, err = s.Table.Outlook(member, h.Heartbeat)
	o.Free = s.skips.grantable(member.Group, o.Free)
	if o.View == nil || asked.owner == 0 {
		return o, skipsChanged, err
	}
	o.View.TopicVersion += asked.question.ID
	for _, lease := range o.View.Leases {
		switch {
		case *lease.Queue != asked.queue:
		case h.SkipAnswers != nil:
			lease.SkipQuestion = &asked.question
		default:
			lease.Recalled = true
		}
	}
	return o, skipsChanged, err
}

// holdBack returns once v cannot be delivered until p ends, or else why it is not to be skipped.
func (s *Service) holdBack(ctx context.Context, term replication.Term, p *pendingSkip, target consumers.SkipTarget, v *consumers.Victim) error {
	// Any grant that was proposed before p began is applied after this.
	if err := command.Commit(ctx, s.Log, replication.Proposal{Command: command.Tick, Term: term}); err != nil {
		return err
	}
	ticker := time.NewTicker(ownerTick)
	defer ticker.Stop()
	deadline := time.After(min(s.Lease+time.Second, ownerWait))
	for held := false; ; {
		owner, name, err := s.Table.OwnerOf(target, v)
		if err != nil || owner == 0 || held {
			return err
		}
		if now, err := s.Log.Leading(); err != nil || now != term {
			return errcode.New(errcode.NotLeader, "the broker no longer leads in term %d", term)
		}
		if p.owner == 0 {
			s.skips.ask(p, owner, v)
		}
		select {
		case delivered := <-p.answer:
			if held = !delivered; delivered {
				return errcode.New(errcode.GroupConflict, "offset %d of queue %d was not skipped, and is no dead letter: it has already been delivered to member %s of group %s",
					v.Offset, target.Queue.Queue, name, target.Group)
			}
		case <-deadline:
			return errcode.New(errcode.GroupConflict, "offset %d of queue %d was not skipped, and is no dead letter: member %s of group %s may be working on it, and has not let go; "+
				"try again, or stop that member first", v.Offset, target.Queue.Queue, name, target.Group)
		case <-ticker.C:
		case <-ctx.Done():
			return errStopping
		}
	}
}

// rouse has the heartbeats that are held look again.
func (k *skips) rouse() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.announce()
}
