// Package clock gives a server a time that one wrong clock cannot move.
//
// A Clock follows the machine's wall clock for as long as that agrees with elapsed time and with the other
// servers. When it does not, the Clock goes by the majority, or else by elapsed time. docs/time.md has the rules.
//
// Times are Unix milliseconds. Every clock is kept as an offset: what it read when the elapsed time was zero.
// So a reading that was taken a while ago can be compared with one taken now.
package clock

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/perigeemq/perigee/proto/safeguard"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// Tolerance is how far two clocks may differ and still agree.
	Tolerance = time.Second
	// Hold is how long a clock that jumped has no vote.
	Hold = time.Hour
	// slowestAnswer is the longest round trip from which a reading is taken.
	slowestAnswer = Tolerance / 2
	// earliest is the start of 2025. A clock that reads less was never set.
	earliest = 1_735_689_600_000
)

// Source is a machine's clocks.
type Source interface {
	// Read returns the wall clock, and the time that has elapsed since some fixed moment.
	Read() (wall time.Time, elapsed time.Duration)
	// Refresh makes Read count the time for which the machine was suspended. It may be slow.
	Refresh()
}

// Clock is one server's time. Its methods are safe from any goroutine.
type Clock struct {
	source Source
	logger *slog.Logger
	held   atomic.Int64 // the offset of the time that the server goes by; written under mu

	mu       sync.Mutex
	elapsed  int64 // at the last look
	wall     int64 // the wall clock's offset then
	jumped   bool  // the wall clock has no vote
	jumpedAt int64 // elapsed
	since    int64 // from when the held time has run without a step, here or on a replica that agrees

	confirmed    bool // another server has agreed with the held time
	contradicted bool // another has disagreed with the wall clock, since that last jumped
	witnessed    bool // another has answered, if only to say nothing
	witnesses    map[Witness]testimony
	dispute      *Dispute // as of the last Review
	reported     bool     // a disagreement is the last thing that was logged
}

// New returns a Clock that starts at the source's wall clock.
func New(source Source, logger *slog.Logger) *Clock {
	c := &Clock{source: source, logger: logger, witnesses: make(map[Witness]testimony)}
	wall, elapsed := source.Read()
	c.elapsed = elapsed.Milliseconds()
	c.since, c.wall = wall.UnixMilli(), wall.UnixMilli()-c.elapsed
	c.held.Store(c.wall)
	return c
}

func agree(a, b int64) bool { return max(a-b, b-a) <= Tolerance.Milliseconds() }

// Now returns the time that the server goes by. It has no monotonic reading, and may go back.
func (c *Clock) Now() time.Time {
	wall, elapsed := c.source.Read()
	held := c.held.Load() + elapsed.Milliseconds()
	if agree(wall.UnixMilli(), held) || safeguard.ClockAgreement.Off() {
		return wall.Round(0)
	}
	return time.UnixMilli(held)
}

// look reads the source, and notes whether the wall clock has jumped. The caller holds mu.
func (c *Clock) look() {
	c.source.Refresh()
	now, elapsed := c.source.Read()
	c.elapsed = elapsed.Milliseconds()
	wall := now.UnixMilli() - c.elapsed
	if !agree(wall, c.wall) {
		c.jumped, c.jumpedAt, c.contradicted = true, c.elapsed, false
	}
	if safeguard.ClockAgreement.Off() {
		c.held.Store(wall)
	}
	if c.wall = wall; agree(wall, c.held.Load()) || c.elapsed-c.jumpedAt >= Hold.Milliseconds() {
		c.jumped = false
	}
}

func (c *Clock) steady() bool { return !c.jumped && c.wall+c.elapsed >= earliest }

// Reading returns what the server tells others.
func (c *Clock) Reading() *wire.ClockReading {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.look()
	return &wire.ClockReading{
		Wall: c.wall + c.elapsed, Time: c.held.Load() + c.elapsed, Since: c.since, Steady: c.steady(), Confirmed: c.confirmed,
	}
}

// State is how a Clock stands.
type State struct {
	// Skew is how far the wall clock is ahead of the time that the server goes by. It is zero while they agree.
	Skew time.Duration
	// Dispute is set while another server's clock disagrees, and no majority settles it.
	Dispute *Dispute
	// Since is the time from which this server, or a replica that agrees with it, has seen all time pass.
	Since int64
	// Witnessed says that another server has answered.
	Witnessed bool
}

// Dispute names a server whose clock disagrees.
type Dispute struct {
	Witness
	// Ahead is how far its clock is ahead of the time that this server goes by.
	Ahead time.Duration
}

// State returns how the Clock stands now.
func (c *Clock) State() State {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.look()
	return State{Skew: c.skew(), Dispute: c.dispute, Since: c.since, Witnessed: c.witnessed}
}

func (c *Clock) skew() time.Duration {
	if held := c.held.Load(); !agree(c.wall, held) {
		return Between(held, c.wall)
	}
	return 0
}

// Between returns the time from one moment to another, or the nearest that a Duration holds.
func Between(from, to int64) time.Duration { return time.UnixMilli(to).Sub(time.UnixMilli(from)) }
