package schedule

import (
	"context"

	"github.com/perigeemq/perigee/broker/internal/gen/schedulestate"
	"github.com/perigeemq/perigee/broker/internal/replication"
	"github.com/perigeemq/perigee/broker/internal/state/command"
	"github.com/perigeemq/perigee/broker/internal/state/parked"
	"github.com/perigeemq/perigee/proto/batch"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/routing"
)

// What an id and a settlement count for in a plan. The first also keeps a batch within batch.MaxMessages.
const idCost, settlementCost = 8, 256

// plan gathers what is to become of parked messages into one command, with a batch for each queue.
type plan struct {
	service     *Service
	index       map[destination]int
	settlements []parked.Settlement
	builders    []*batch.Builder // by settlement; nil unless it delivers
	// unfoldings commit compound transactions, each as a command of its own.
	unfoldings []replication.Proposal
	// applied says, once the plan is committed, which settlements took effect.
	applied []bool
	// bytes is about the size of the command so far.
	bytes int
}

type destination struct {
	action      parked.Action
	set         parked.Set
	queue       int32
	layoutEpoch routing.LayoutEpoch
	// owner keeps the timers of two users in two batches, so that a trace can tell whose each is.
	owner string
}

func (s *Service) newPlan() *plan { return &plan{service: s, index: make(map[destination]int)} }

func (p *plan) full() bool { return p.bytes >= commandBytes }

// join adds id to the settlement for a destination, and returns its index.
func (p *plan) join(to destination, id uint64, notBefore int64) int {
	i, ok := p.index[to]
	if !ok {
		i, p.index[to] = len(p.settlements), len(p.settlements)
		p.settlements = append(p.settlements, parked.Settlement{Action: to.action, Set: to.set, Queue: to.queue, LayoutEpoch: to.layoutEpoch, Owner: to.owner})
		p.builders = append(p.builders, nil)
		p.bytes += settlementCost
	}
	s := &p.settlements[i]
	s.IDs, s.NotBefore = append(s.IDs, id), max(s.NotBefore, notBefore)
	p.bytes += idCost
	return i
}

// add plans an action. Only a delivery needs the record's message, and it has the errors of route.
func (p *plan) add(action parked.Action, id uint64, r *parked.Record, notBefore int64) error {
	if p.service.Store.Claimed(id) {
		return parked.ErrClaimed
	}
	if action != parked.Deliver {
		p.join(destination{action: action, set: r.Set()}, id, notBefore)
		return nil
	}
	if r.IsCompound() {
		unfolding, err := p.service.unfolding(id, r)
		if err == nil {
			p.unfoldings, p.bytes = append(p.unfoldings, unfolding), p.bytes+len(unfolding.Data)
		}
		return err
	}
	messages, err := messagesOf(r.Message)
	if err != nil {
		return err
	}
	queue, layoutEpoch, err := p.service.route(&r.Label, messages[0].Key)
	if err != nil {
		return err
	}
	to := destination{action: action, set: r.Set(), queue: queue, layoutEpoch: layoutEpoch}
	if r.Owner() != "" && p.service.Log.Feature() >= feature.Senders {
		to.owner = r.Owner()
	}
	p.deliver(to, id, notBefore, messages...)
	return nil
}

func (p *plan) deliver(to destination, id uint64, notBefore int64, messages ...batch.Message) {
	i := p.join(to, id, notBefore)
	if p.builders[i] == nil {
		p.builders[i] = new(batch.Builder)
		p.builders[i].Reset(nil, messages[0].Time)
	}
	b := p.builders[i]
	p.bytes -= b.Size()
	for i := range messages {
		b.Add(&messages[i])
	}
	p.bytes += b.Size() + idCost*(len(messages)-1)
}

// commit proposes the plan. Success says nothing of any one message: another decision may have come first.
func (p *plan) commit(ctx context.Context, term replication.Term) error {
	for _, unfolding := range p.unfoldings {
		if err := p.service.Disk.AdmitOwed(len(unfolding.Data)); err != nil {
			return err
		}
		if err := p.service.commit(ctx, term, unfolding); err != nil {
			return err
		}
	}
	if len(p.settlements) == 0 {
		return nil
	}
	size := 0
	for i, b := range p.builders {
		if b != nil {
			p.settlements[i].Batch = b.Finish(batch.None)
			size += len(p.settlements[i].Batch)
		}
	}
	if size > 0 {
		if err := p.service.Disk.AdmitOwed(size); err != nil {
			return err
		}
	}
	proposal := parked.Settle(p.settlements)
	proposal.Term = term
	settled, err := command.Propose[*schedulestate.Settled](ctx, p.service.Log, proposal)
	if err == nil {
		p.applied = settled.Applied
	}
	return err
}
