package consumer

import (
	"math"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/handling"
)

// This file has a handler's part in the search for a message that kills its consumer; see suspects.go.

const (
	// firstSolitude is how long a suspect waits for other calls to end, and how long they then wait for it. Most suspects
	// are innocent, so it is short. It is four times as long for each further death.
	firstSolitude = 2 * time.Second
	solitudeTick  = 5 * time.Millisecond
	// longestRest bounds the wait before a message that has killed a member is tried again. Other messages flow meanwhile.
	longestRest = time.Second
)

// solitude keeps all other calls from beginning, for the sake of one suspect.
type solitude struct {
	stream  *stream
	suspect *suspect
	// until is when they begin all the same, or zero before the suspect's call has.
	until time.Duration
	// endsWith, once it is set, is the version of the holding in which the suspect is no longer alone.
	endsWith uint64
}

// patience is how long a suspect waits to be alone, and then may stay so. There is no limit once a member has died with
// only this message, since any call beside it would die too.
func (s *suspect) patience() time.Duration {
	if s.DeathsAlone > 0 {
		return math.MaxInt64 / 2
	}
	return firstSolitude << (2 * min(s.Deaths-1, 8))
}

// takeSuspect gives an empty call a message that members have died with, unless that is to wait.
func (d *dispatcher) takeSuspect(call *call, t task, found *suspect) {
	policy := t.stream.link.member.policy(d.Policy)
	switch {
	case found.isGuilty(policy):
		t.attempt, t.excused, call.Failure = int(found.failed), 0, handling.GiveUp(found.cause())
	case found.DeathsAlone > 0 && !found.rested:
		t.attempt, found.rested = int(found.failed), true
		verdict := policy.Judge(t.attempt, found.cause())
		d.retryInPlace(t, wire.Failing{Offset: t.offset, Attempts: found.failed, Error: verdict.Error}, min(verdict.Delay, longestRest))
		return
	default:
		t.message, t.attempt, t.excused = new(*t.message), int(found.failed)+1, int(found.Deaths)
		t.message.Attempt = t.attempt
		d.solitude = &solitude{stream: t.stream, suspect: found}
		t.solitude = d.solitude
	}
	d.add(call, t)
}

// announceCall has the brokers record which of a call's messages are about to be delivered, as far as a search needs
// that. If they do not, or the messages may no longer be delivered, it withdraws the call.
func (d *dispatcher) announceCall(call *call) {
	how, own := wire.Delivering_WithOthers, call.Work[0].solitude
	if own != nil && d.awaitQuiet(call, own) {
		how = wire.Delivering_Alone
	}
	var holdings []*holding
	for i := range call.Work {
		if t := &call.Work[i]; own != nil || t.stream.searching() {
			t.stream.announce(t.batch.chunk, t.offset, t.attempt, how)
			holdings = append(holdings, t.stream.holding)
		}
	}
	if len(holdings) == 0 {
		return
	}
	stored := d.mayBegin(call) && d.consumer.storeNow(d.consumer.life, holdings...)
	call.Waited, call.Withdrawn = true, !stored || !d.mayBegin(call)
	switch {
	case own == nil:
	case how == wire.Delivering_Alone:
		own.until = now() + own.suspect.patience()
	default:
		d.endSolitude(own)
	}
}

func (d *dispatcher) mayBegin(call *call) bool {
	now := now()
	return !d.pool.Draining() && !slices.ContainsFunc(call.Work, func(t task) bool { return !t.stream.mayDeliver(now) })
}

// awaitQuiet reports whether the other calls have ended. It waits for none that is older than the suspect's patience.
func (d *dispatcher) awaitQuiet(own *call, s *solitude) bool {
	c, since := d.consumer, now()
	for d.pool.Busy() > 1 {
		for other := range d.pool.Calls() {
			if began := other.Began(); began != 0 {
				since = min(since, began)
			}
		}
		if now()-since >= s.suspect.patience() || !d.mayBegin(own) {
			return false
		}
		c.mu.Unlock()
		c.await(nil, solitudeTick)
		c.mu.Lock()
	}
	return true
}

// endSolitude tells the broker that the suspect is no longer alone. Other calls begin only once the broker has stored
// that, or it would blame the suspect for a death that they cause.
func (d *dispatcher) endSolitude(s *solitude) {
	if d.solitude != s || s.endsWith != 0 {
		return
	}
	if s.suspect.Delivering == wire.Delivering_Alone {
		s.suspect.Delivering = wire.Delivering_WithOthers
		s.stream.ledger.version++
	}
	s.endsWith = s.stream.holding.version()
	signal(s.stream.link.member.commitSoon)
	d.reviewSolitude(now())
}

func (d *dispatcher) reviewSolitude(now time.Duration) {
	s := d.solitude
	if s == nil {
		return
	}
	switch h := s.stream.holding; {
	case s.endsWith == 0 && s.until != 0 && now >= s.until:
		d.endSolitude(s)
	case s.endsWith != 0 && (h.stored >= s.endsWith || h.endedAt != 0 || now >= h.member.trustedUntil):
		d.solitude = nil
		d.pool.Wake()
	}
}
