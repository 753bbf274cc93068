package consumer

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// commitBytes bounds one request, well within what a frame may hold in bytes and in elements.
const commitBytes = 1 << 20

// keepCommitting commits what is finished every CommitInterval, and releases a recalled queue at once.
func (m *member) keepCommitting() {
	c := m.consumer
	pace := pacer{link: m.link, what: "commit"}
	for m.life.Err() == nil {
		err := m.flush(m.life)
		if pace.after(err); err == nil {
			c.await(m.commitSoon, min(c.config.CommitInterval, c.config.HandoverTimeout))
		}
	}
}

func (c *Consumer) flushAll(ctx context.Context) error {
	return c.eachMember(func(m *member) error { return m.flush(ctx) })
}

// eachMember calls fn for every membership at once.
func (c *Consumer) eachMember(fn func(*member) error) error {
	c.mu.Lock()
	links := slices.Clone(c.links)
	c.mu.Unlock()
	if c.config.Group == "" || len(links) == 0 {
		return nil
	}
	var calls sync.WaitGroup
	errs := make([]error, len(links))
	for i, l := range links[1:] {
		calls.Go(func() { errs[i+1] = fn(l.member) })
	}
	errs[0] = fn(links[0].member)
	calls.Wait()
	return errors.Join(errs...)
}

// flush returns once the broker has everything that was finished before the call, or has refused it.
func (m *member) flush(ctx context.Context) error {
	c := m.consumer
	if c.dispatcher != nil {
		m.settleHandBacks(ctx)
	}
	c.mu.Lock()
	var due []*holding
	for h := range m.holdings() {
		if h.endedAt == 0 && (h.recalledAt != 0 || h.version() != h.stored) {
			due = append(due, h)
		}
	}
	c.mu.Unlock()
	if len(due) == 0 {
		return nil
	}
	return m.store(ctx, due)
}

// store commits what some holdings have to say.
func (m *member) store(ctx context.Context, due []*holding) (err error) {
	ctx, done := m.lent().UnlessDropped(ctx)
	defer func() { err = done(err) }()
	select {
	case m.committing <- struct{}{}:
		defer func() { <-m.committing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for len(due) > 0 {
		if due, err = m.commitSome(ctx, due); err != nil {
			return err
		}
	}
	return nil
}

// commitSome commits as many of due as fit one request, and returns the rest.
func (m *member) commitSome(ctx context.Context, due []*holding) ([]*holding, error) {
	c := m.consumer
	m.sequence++
	var (
		request  = &wire.CommitOffsetsRequest{Member: &m.ref, Sequence: m.sequence}
		sent     []*holding
		versions []uint64
	)
	c.mu.Lock()
	for size, now := 0, now(); len(due) > 0 && size < commitBytes; due = due[1:] {
		if commit := due[0].commit(now); commit != nil {
			request.Queues, sent, versions = append(request.Queues, commit), append(sent, due[0]), append(versions, due[0].version())
			size += commit.BLength()
		}
	}
	c.mu.Unlock()
	if len(sent) == 0 {
		return due, nil
	}
	reply, err := cluster.Call(ctx, m.group, c.cluster.Groups.CommitOffsets, request)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for i, h := range sent {
		_, refused := slices.BinarySearch(reply.Refused, int32(i))
		h.committed(request.Queues[i], versions[i], refused)
	}
	if c.dispatcher != nil {
		c.dispatcher.reviewSolitude(now())
	}
	return due, nil
}
