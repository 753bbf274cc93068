package login

import (
	"maps"
	"net/netip"
	"time"
)

const (
	// A source may fail freeFailures times at once, and then once every failureInterval.
	freeFailures    = 10
	failureInterval = 6 * time.Second
	// maxSources are told apart. Those beyond share one allowance.
	maxSources = 10_000
)

// throttle holds when each source's failures will all be forgiven. It goes by address and not by user, or
// anyone could lock a user out.
type throttle map[netip.Prefix]time.Time

// source returns the entry that an address counts against. One IPv6 host has a whole /64 to choose from.
func (t throttle) source(from netip.Addr, now time.Time) netip.Prefix {
	from = from.Unmap()
	source, _ := from.Prefix(min(from.BitLen(), 64)) // the length fits the address
	if _, known := t[source]; known || len(t) < maxSources {
		return source
	}
	maps.DeleteFunc(t, func(_ netip.Prefix, forgiven time.Time) bool { return !forgiven.After(now) })
	if len(t) < maxSources {
		return source
	}
	return netip.Prefix{}
}

// wait is positive while an address may not try.
func (t throttle) wait(from netip.Addr, now time.Time) time.Duration {
	return t[t.source(from, now)].Add(-(freeFailures - 1) * failureInterval).Sub(now)
}

func (t throttle) add(from netip.Addr, now time.Time) {
	source := t.source(from, now)
	if t[source].Before(now) {
		t[source] = now
	}
	t[source] = t[source].Add(failureInterval)
}
