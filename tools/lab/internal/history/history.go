// Package history is what clients saw during a run, and the check of that against Perigee's promises.
// Check is a pure function: it has no clock, disk or socket. Its cost is that of sorting the history.
package history

import (
	"fmt"
	"time"
)

// History is the record of one run.
type History struct {
	Sends []Send
	// Readers followed every queue from its start while the faults went on.
	Readers []Reader
	// Final is what a new reader found after everything else here had been recorded.
	Final  []Read
	Groups []Group

	// Retention is the brokers' setting, and Expired is where they were seen to start their queues. That was looked
	// at once more after Final had been read.
	Retention time.Duration
	Expired   []Expiry
	// Policies are those that topics were given, in order. A topic without any goes by Retention.
	Policies []Policy `json:",omitempty"`
	Purges   []Purge  `json:",omitempty"`
	// Lookups were made after Final, in topics that lose nothing and took no more sends.
	Lookups []Lookup `json:",omitempty"`
	// Dropped are the queues that a retirement or a migration has put out of Final's reach.
	Dropped []Drop `json:",omitempty"`
	// Losses are the times whose answers were undone, at the end of each, by a restore or by a blackout of a group
	// that flushes late.
	Losses []Span `json:",omitempty"`
	// Recoveries are the moments, in order, at which no fault was on and messages had flowed through every queue.
	Recoveries []time.Time
	// Reshaped says that the topics were expanded, moved or migrated, so that a key may go on in a later queue.
	Reshaped bool `json:",omitempty"`
	// ClocksJumped says that a server's clock was wrong, so that a group's time may be a little off.
	ClocksJumped bool `json:",omitempty"`
}

// Span is a time with both its ends.
type Span struct{ From, Until time.Time }

// Expiry says that what lies before an offset had been deleted at some time.
type Expiry struct {
	Start Offset
	At    time.Time
}

// Policy is an attempt to give a topic a retention of its own. It may hold from From on. Until is when a later one
// was acknowledged, and zero before that.
type Policy struct {
	Topic string
	// Age is the greatest duration for a topic that is kept for ever.
	Age time.Duration
	// Bytes is the cap, if there is one.
	Bytes      int64 `json:",omitempty"`
	DropUnread bool  `json:",omitempty"`
	Span
}

// Purge is an operator deleting what a topic had stored before a time, which lies before From.
type Purge struct {
	Topic  string
	Before time.Time
	Span
	// Fate is Kept or Unknown.
	Fate Fate
}

// Lookup is a search for the messages of a key, or, if it has a Place, for one message by its id.
type Lookup struct {
	Topic string
	Key   string `json:",omitempty"`
	Place *Place `json:",omitempty"`
	Found []Read
}

// Drop says that a queue was given up, at some time after Begun. Every group must have drained it.
type Drop struct {
	Queue Queue
	Begun time.Time
}

// Name identifies a message by its content. A key has one sender, which counts Seq up.
type Name struct {
	Key string
	Seq int64
}

func (n Name) String() string { return fmt.Sprintf("%s#%d", n.Key, n.Seq) }

type Queue struct {
	Topic  string
	Number int
	// Migrated is set for a queue on the cluster that the topic has migrated to.
	Migrated bool `json:",omitempty"`
}

func (q Queue) String() string {
	if q.Migrated {
		return fmt.Sprintf("%s/new-%d", q.Topic, q.Number)
	}
	return fmt.Sprintf("%s/%d", q.Topic, q.Number)
}

// Offset is a position in a queue.
type Offset struct {
	Queue Queue
	Index int64
}

func (o Offset) String() string { return fmt.Sprintf("%s:%d", o.Queue, o.Index) }

// Place is where a message was stored. After a real loss an offset is used again, but in a later term.
type Place struct {
	Offset Offset
	Term   uint32
}

func (p Place) String() string { return fmt.Sprintf("%s (term %d)", p.Offset, p.Term) }

// Fate is what a sender was told.
type Fate string

const (
	// Unknown allows a message to be stored once or not at all.
	Unknown Fate = "unknown"
	// Kept is an acknowledged message, a timer that was not cancelled, or a committed transaction.
	Kept       Fate = "kept"
	Refused    Fate = "refused"
	Cancelled  Fate = "cancelled"
	RolledBack Fate = "rolled back"
)

// Send is one message, timer or transaction.
type Send struct {
	Name   Name
	Sender string
	Topic  string
	Digest uint64 // of the body, the tag and the headers
	// Tag and Amount are what filters go by.
	Tag    string `json:",omitempty"`
	Amount int    `json:",omitempty"`
	Size   int
	Fate   Fate
	// Ordered is set if the message must be stored after the ordered ones of its key that have a lower Seq.
	Ordered bool
	// Keyless is set if the message was sent without a key, so that Name.Key only tells it from others.
	Keyless bool `json:",omitempty"`
	// Receipt is nil unless the sender was told where the message went.
	Receipt *Place `json:",omitempty"`
	// Due is set for a timer.
	Due         time.Time `json:",omitzero"`
	Transaction bool      `json:",omitempty"`
	// Withdrawn is when all the timers of its key had been cancelled. It has fired by then, or never does.
	Withdrawn time.Time `json:",omitzero"`
	// Settled is when the sender learned the Fate.
	Begun, Settled time.Time
}

// earliest returns the time before which the message cannot have been in its queue.
func (s *Send) earliest() time.Time { return later(s.Begun, s.Due) }

// Read is the arrival of a message.
type Read struct {
	Name         Name
	Digest       uint64
	Place        Place
	StoredAt, At time.Time
}

// Gap is a consumer being told of the offsets [First, End): that they expired unread, or that they were lost
// and will be read again. It does not say on which cluster, so its Queue is never Migrated.
type Gap struct {
	Queue      Queue
	First, End int64
	Lost       bool
	// Retries is set if the offsets are those of a group's retries.
	Retries bool `json:",omitempty"`
	At      time.Time
}

// Event has exactly one field set.
type Event struct {
	Read *Read `json:",omitempty"`
	Gap  *Gap  `json:",omitempty"`
}

// Reader is a consumer without a group.
type Reader struct {
	Name    string
	Ordered bool `json:",omitempty"`
	Events  []Event
}
