package admin

import (
	"context"
	"math"
	"time"

	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// Forever is the Age of a topic whose messages never expire.
const Forever time.Duration = math.MaxInt64

// Retention says how long a topic keeps its messages. Zero is the default in every field.
type Retention struct {
	// Age is from a second to 36,500 days, or Forever. The default is the brokers' setting `retention`.
	Age time.Duration
	// Bytes caps what the topic keeps on each broker group, from 1 KiB to 1 PiB. Beyond it the oldest messages are
	// deleted, whether or not they have been read. The default is no cap.
	Bytes int64
	// DropUnread lets Age delete messages that a consumer group has not finished. By default they stay.
	DropUnread bool
}

// RetentionChange names the parts of a Retention to change. Those that are nil stay, and a zero puts the default back.
type RetentionChange struct {
	Age        *time.Duration
	Bytes      *int64
	DropUnread *bool
	// From, if set, makes the change fail with perigee.ErrChangeConflict if the topic has come to have another retention.
	From *Retention
}

// With returns what a change makes of r.
func (r Retention) With(change RetentionChange) Retention {
	if change.Age != nil {
		r.Age = *change.Age
	}
	if change.Bytes != nil {
		r.Bytes = *change.Bytes
	}
	if change.DropUnread != nil {
		r.DropUnread = *change.DropUnread
	}
	return r
}

// shortens reports whether a change may delete something that r keeps.
func (r Retention) shortens(change RetentionChange) bool {
	next := r.With(change)
	// The brokers' default may be any age.
	younger := next.Age != r.Age && next.Age != Forever && (next.Age < r.Age || r.Age == 0)
	smaller := next.Bytes != 0 && (next.Bytes < r.Bytes || r.Bytes == 0)
	return younger || smaller || next.DropUnread && !r.DropUnread
}

func (r Retention) wire() *wire.Retention {
	out := &wire.Retention{Forever: r.Age == Forever, MaxBytes: r.Bytes, DropUnread: r.DropUnread}
	if out.Forever {
		return out
	}
	// Rounding away from zero keeps an age below a millisecond from passing for the default.
	out.AgeMs = r.Age.Milliseconds()
	if rest := r.Age % time.Millisecond; rest > 0 {
		out.AgeMs++
	} else if rest < 0 {
		out.AgeMs--
	}
	return out
}

func retentionFrom(r *wire.Retention) Retention {
	if r == nil {
		return Retention{}
	}
	out := Retention{Age: time.Duration(r.AgeMs) * time.Millisecond, Bytes: r.MaxBytes, DropUnread: r.DropUnread}
	if r.Forever {
		out.Age = Forever
	}
	return out
}

// SetRetention changes the retention of that generation of a topic, and returns the topic. What the new retention
// does not cover is deleted within seconds.
//
// It needs feature version 2, and raises an upgraded cluster to that. While a server cannot follow, nothing is
// changed, and the error is ErrUpgradeNeeded with its name.
func (c *Client) SetRetention(ctx context.Context, topic Topic, change RetentionChange) (Topic, error) {
	request := &wire.SetRetentionRequest{Name: topic.Name, ID: topic.Generation, MaxBytes: change.Bytes, DropUnread: change.DropUnread}
	if change.Age != nil {
		age := Retention{Age: *change.Age}.wire()
		request.AgeMs, request.Forever = &age.AgeMs, &age.Forever
	}
	if change.From != nil {
		request.Expected = change.From.wire()
	}
	reply, err := cluster.CallHome(ctx, c.cluster, c.cluster.Broker.SetRetention, request)
	if err != nil {
		return Topic{}, c.nameOutdated(ctx, err, feature.TopicRetention)
	}
	topic, err = c.learn(reply.Topic)
	topic.Pending = reply.Pending
	return topic, err
}
