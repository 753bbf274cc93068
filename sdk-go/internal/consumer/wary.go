package consumer

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
	"github.com/perigeemq/perigee/sdk-go/internal/message"
)

// This file has Poll's part in the search for a message that kills its consumer; see suspects.go. The application has a
// message from Poll until Commit, so a suspect is alone only while nothing else is uncommitted.

const (
	// suspectsPerPoll is how many messages one Poll returns of those that one member has died with. A Poll may have had
	// thousands, and a Commit may take long, so only those that two have died with come singly.
	suspectsPerPoll = 32
	// waryWait bounds each call to a broker, since the other streams wait meanwhile.
	waryWait = 2 * time.Second
	// pollRetries is a polling group's MaxRetries, unless it is ordered or an operator has stored another.
	pollRetries = 16
)

// errWary is how collect says that pollWarily must follow.
var errWary = errors.New("a broker must be told first")

// wariness is the part of a poller that only a search uses.
type wariness struct {
	// wary is set if collect has announced messages, or has stopped at something that needs a broker. guilty is the
	// stream whose next message is to become a dead letter, if that is the reason.
	wary   bool
	guilty *stream
	// suspects counts those in out.
	suspects int
	// alone is the suspect that the broker may count as the only message in the application's hands.
	alone *solitude
	// letter is the request for a dead letter that has had no answer.
	letter *wire.HandBackRequest
}

func (p *poller) isWaryOf(s *stream) bool {
	return p.alone != nil || s.search != nil && (!s.search.over || len(s.search.suspects) > 0)
}

// collectWarily is a turn of s in collect. It reports whether the Poll may have more.
func (c *Consumer) collectWarily(s *stream, out []message.Received, limit int) (_ []message.Received, more bool) {
	p := &c.poller
	if p.alone != nil {
		p.wary = true
		c.ready.pushFirst(s)
		return out, false
	}
	if s.head == nil {
		if err := s.open(); err != nil {
			c.fail(err)
			return out, false
		}
	}
	head := s.head
	if head == nil {
		c.offer(s)
		return out, true
	}
	room := enough - len(out)
	if limit > 0 {
		room = min(room, limit-len(out))
	}
	switch found := s.suspectAt(head.chunk, head.offsets[head.taken]); {
	case room <= 0 || found != nil && found.Deaths > 1 && len(out) > 0:
		c.ready.pushFirst(s)
		return out, false
	case found == nil || found.Deaths == 1:
		out, _ = s.poll(out, s.announceSome(room)) // only decoding fails, which is done
		more = p.suspects < suspectsPerPoll
	case !found.rested && found.isGuilty(s.link.member.policy(c.pollPolicy())):
		p.wary, p.guilty = true, s
	default:
		how := wire.Delivering_WithOthers
		if !c.hasPolled() {
			how, p.alone = wire.Delivering_Alone, &solitude{stream: s, suspect: found}
		}
		s.announceAt(head.taken, found, how)
		out, _ = s.poll(out, 1)
	}
	s.reviewSearch()
	c.offer(s)
	return out, more
}

func (c *Consumer) pollPolicy() handling.Policy {
	if c.config.Ordered {
		return handling.Policy{MaxRetries: math.MaxInt}
	}
	return handling.Policy{MaxRetries: pollRetries}
}

// announceSome returns how many of the head's next messages may come with others, from 1 to room.
func (s *stream) announceSome(room int) (n int) {
	p, head := &s.link.consumer.poller, s.head
	for ; n < room && head.taken+n < len(head.offsets) && p.suspects < suspectsPerPoll; n++ {
		found := s.suspectAt(head.chunk, head.offsets[head.taken+n])
		if found != nil {
			if found.Deaths > 1 {
				break
			}
			p.suspects++
		}
		if found != nil || s.searching() {
			s.announceAt(head.taken+n, found, wire.Delivering_WithOthers)
		}
	}
	return n
}

// announceAt announces a message of the head. found may be nil.
func (s *stream) announceAt(index int, found *suspect, how wire.Delivering) {
	m := &s.head.messages[index]
	if found != nil {
		m.Attempt = int(found.failed) + 1
	}
	s.announce(s.head.chunk, s.head.offsets[index], m.Attempt, how)
	s.link.consumer.poller.wary = true
}

// pollWarily does what collect has left for it, and returns the Poll's messages, if any. It does so even if a broker
// does not answer, which then does not count a death.
func (c *Consumer) pollWarily(ctx context.Context) []message.Received {
	c.mu.Lock()
	defer c.mu.Unlock()
	p, wait := &c.poller, waryWait
	for _, piece := range p.pieces {
		wait = min(wait, piece.stream.link.member.trustedUntil-now())
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	switch {
	case p.guilty != nil:
		c.makeDeadLetter(ctx, p.guilty)
	case len(p.out) == 0:
		p.endSolitude(ctx)
	default:
		var announced []*holding
		for _, piece := range p.pieces {
			if piece.stream.search != nil {
				announced = append(announced, piece.stream.holding)
			}
		}
		c.storeNow(ctx, announced...)
		p.dropVoid()
	}
	return slices.Clip(p.out)
}

// dropVoid takes out of a Poll the messages of queues that were sought or lost while it waited.
func (p *poller) dropVoid() {
	out, pieces := p.out[:0], p.pieces[:0]
	for i, piece := range p.pieces {
		end := len(p.out)
		if i+1 < len(p.pieces) {
			end = p.pieces[i+1].index
		}
		if h := piece.stream.holding; !h.overruled && h.endedAt == 0 {
			messages := p.out[piece.index:end]
			piece.index = len(out)
			out, pieces = append(out, messages...), append(pieces, piece)
		}
	}
	clear(p.out[len(out):])
	p.out, p.pieces = out, pieces
}

func (c *Consumer) hasPolled() bool {
	for _, l := range c.links {
		for _, h := range l.member.held {
			if h.hasPolled() {
				return true
			}
		}
	}
	return false
}

// endSolitude tells the broker that the application is about to get more than the suspect.
func (p *poller) endSolitude(ctx context.Context) {
	alone, h := p.alone, p.alone.stream.holding
	if alone.suspect.Delivering == wire.Delivering_Alone && !alone.stream.ledger.has(alone.suspect.Offset) {
		alone.suspect.Delivering = wire.Delivering_WithOthers
		alone.stream.ledger.version++
	}
	if h.endedAt != 0 || now() >= h.member.trustedUntil || h.member.consumer.storeNow(ctx, h) {
		p.alone = nil
	}
}

// makeDeadLetter makes a dead letter of the stream's next message. If the broker refuses, it is delivered once more.
func (c *Consumer) makeDeadLetter(ctx context.Context, s *stream) {
	p, head := &c.poller, s.head
	if head == nil {
		return
	}
	found := s.suspectAt(head.chunk, head.offsets[head.taken])
	if found == nil || found.Deaths <= 1 || !found.isGuilty(s.link.member.policy(c.pollPolicy())) {
		return // a skip has taken it
	}
	failed := wire.FailedMessage{
		TopicID: s.topic.id, Queue: s.cursor.Queue, Lane: s.cursor.Lane, Offset: found.Offset, Epoch: found.Epoch,
		Attempt: found.failed, Error: found.cause().Error(), Dead: true,
	}
	if p.letter == nil || *p.letter.Messages[0] != failed {
		p.letter = &wire.HandBackRequest{ClusterID: s.link.clusterID, Group: c.config.Group, Token: chance.ID(), Messages: []*wire.FailedMessage{&failed}}
	}
	request := p.letter
	c.mu.Unlock()
	err := s.link.handBack(ctx, request)
	if errors.Is(err, errcode.MessageNotFound) {
		c.reportGap(s, &wire.Gap{Cause: wire.GapCause_Expired, First: found.Offset, End: found.Offset + 1})
		err = nil
	}
	code := errcode.Of(err)
	unanswered := err != nil && (code.Uncertain() || code.Retriable() || ctx.Err() != nil)
	if unanswered {
		_ = sleep.For(ctx, storePause)
	}
	c.mu.Lock()
	switch {
	case unanswered:
	case err != nil:
		c.alerts.Warn("cannot make a dead letter of a message that consumers die with", "topic", s.topic.name, "queue", s.source.Queue, "error", err)
		found.rested = true
	case s.head == head && head.offsets[head.taken] == found.Offset:
		if s.finish(head.take(1)); head.taken == len(head.messages) {
			s.head = nil
			s.closeChunk(head)
			p.spend(head.chunk)
		}
		c.storeNow(ctx, s.holding)
	default:
		s.finish(span{found.Offset, found.Offset + 1, found.Epoch})
	}
}
