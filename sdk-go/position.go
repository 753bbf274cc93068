package perigee

import (
	"time"

	"github.com/perigeemq/perigee/sdk-go/internal/position"
)

// Position is a place in a topic. The zero value is Earliest, so that a new consumer misses nothing.
//
// AtOffset, AtID and AtKey concern one queue. A seek then leaves the other queues alone. As a
// subscription's start, a group reads the others from Earliest, and a consumer without a group does not
// read them.
type Position = position.Position

// Earliest is the oldest retained message of each queue.
func Earliest() Position { return Position{} }

// Latest is the end of each queue.
func Latest() Position { return position.Latest() }

// AtTime is the first message of each queue that a broker stored at or after t, or else the queue's end.
func AtTime(t time.Time) Position { return position.AtTime(t) }

// AtOffset is an offset in one queue. It may be the queue's end, but not beyond.
func AtOffset(queue int, offset int64) Position { return position.AtOffset(queue, offset) }

// AtID is the message with that id. Using it fails with ErrMessageNotFound if that is not retained.
func AtID(id MessageID) Position { return position.AtID(id) }

// AtKey is the oldest retained message with that key or look-up key. Using it fails with
// ErrMessageNotFound if there is none.
func AtKey(key string) Position { return position.AtKey(key) }

// ParsePosition reads "earliest", "latest", an RFC 3339 time, a duration ago such as "15m",
// "QUEUE:OFFSET", "id:ID" or "key:KEY".
func ParsePosition(text string) (Position, error) { return position.Parse(text, time.Now()) }
