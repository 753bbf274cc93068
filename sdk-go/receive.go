package perigee

import (
	"cmp"
	"context"
	"time"

	"github.com/perigeemq/perigee/sdk-go/internal/shared"
)

const (
	// maxDeliveries bounds the messages of one Receive, and the tokens of one call that settles.
	maxDeliveries   = 1000
	maxReceiveBytes = 8 << 20
	maxReceiveWait  = time.Minute
)

// ReceiveRequest says what one call of Client.Receive takes from a shared group.
type ReceiveRequest struct {
	// Group is made as a shared group if it is new.
	Group string
	// Subscription without Tags and Where takes the group's filter.
	Subscription Subscription
	// Ordered makes a new group an ordered one. From a group that is not, it gets ErrGroupConflict instead of messages.
	Ordered bool
	// Max is how many messages are leased at most: 1 by default, 1,000 at most.
	Max int
	// MaxBytes ends the reply once its bodies have reached it: 4 MiB by default, 8 MiB at most.
	MaxBytes int
	// Wait is how long to wait for a message, a minute at most. The default is not at all.
	Wait time.Duration
	// Invisible is how long the messages are the caller's, from MinInvisible to MaxInvisible. The default is the group's
	// stored time, or else 30 s.
	Invisible time.Duration
	// OnGap is as in ConsumerConfig, but is called before Receive returns.
	OnGap func(Gap)
}

// Delivery is a message that is leased to the caller of Receive.
//
//	Received
//	Token string    // settles the message, from any client; URL-safe text of less than 1 KiB, which gives no right
//	Until time.Time // by this machine's clock; the lease ends no sooner
type Delivery = shared.Delivery

// Receive leases messages of a shared group without joining it, for a program that keeps no state between calls. Nothing
// renews the leases: unless each message is acknowledged, failed, given back or extended in time, it is delivered again,
// and the attempt counts.
//
// It returns no messages and no error when Wait is over. If it returns an error, it has leased nothing.
func (c *Client) Receive(ctx context.Context, r ReceiveRequest) ([]Delivery, error) {
	config := ConsumerConfig{
		Group: r.Group, Subscriptions: []Subscription{r.Subscription}, Ordered: r.Ordered, Shared: true, Invisible: r.Invisible,
		OnGap: r.OnGap, Name: "stateless",
	}
	resolved, err := config.resolve()
	request := shared.Request{Config: config.sharing(resolved), Max: cmp.Or(r.Max, 1), MaxBytes: cmp.Or(r.MaxBytes, 4<<20), Wait: r.Wait}
	switch {
	case err != nil:
		return nil, err
	case request.Max < 1 || request.Max > maxDeliveries:
		return nil, invalidConfig("Max is %d; it must be from 1 to %d", r.Max, maxDeliveries)
	case request.MaxBytes < 1 || request.MaxBytes > maxReceiveBytes:
		return nil, invalidConfig("MaxBytes is %d; it must be from 1 to %d", r.MaxBytes, maxReceiveBytes)
	case r.Wait < 0 || r.Wait > maxReceiveWait:
		return nil, invalidConfig("Wait is %v; it must be from 0 to %v", r.Wait, maxReceiveWait)
	}
	return shared.Receive(ctx, c.cluster, request)
}

// Acknowledge finishes the messages of up to 1,000 tokens. It is safe to repeat.
//
// Like Extend, GiveBack and Fail, it returns a result for each token, and as its error the first that is not nil.
// ErrLeaseLost says that the lease had ended, and ErrInvalidArgument that the text is no token.
func (c *Client) Acknowledge(ctx context.Context, tokens ...string) ([]error, error) {
	return c.settle(ctx, tokens, shared.Finished)
}

// Extend has leases end after invisible from now, or with zero after the group's invisible time. The tokens stay valid.
func (c *Client) Extend(ctx context.Context, invisible time.Duration, tokens ...string) ([]error, error) {
	if err := checkInvisible(invisible); err != nil {
		return refuseAll(tokens, err)
	}
	return c.settle(ctx, tokens, shared.Extended(invisible))
}

// GiveBack returns messages that were not begun. They can be received again at once, and the attempt does not count.
func (c *Client) GiveBack(ctx context.Context, tokens ...string) ([]error, error) {
	return c.settle(ctx, tokens, shared.GivenBack)
}

// Fail counts an attempt at each message as failed. The group's retry policy decides what follows, unless cause comes
// from GiveUp or RetryAfter.
func (c *Client) Fail(ctx context.Context, cause error, tokens ...string) ([]error, error) {
	return c.settle(ctx, tokens, shared.Failed(cause))
}

// TokenGroup returns the consumer group that a token is of, or ErrInvalidArgument.
func TokenGroup(token string) (group string, err error) {
	parsed, err := shared.ParseToken(token)
	return parsed.Group, err
}

func (c *Client) settle(ctx context.Context, tokens []string, outcome shared.Outcome) ([]error, error) {
	if len(tokens) > maxDeliveries {
		return refuseAll(tokens, invalidConfig("there are %d tokens; give %d at most", len(tokens), maxDeliveries))
	}
	results := shared.Settle(ctx, c.cluster, &c.acks, tokens, outcome)
	for _, err := range results {
		if err != nil {
			return results, err
		}
	}
	return results, nil
}

func refuseAll(tokens []string, err error) ([]error, error) {
	results := make([]error, len(tokens))
	for i := range results {
		results[i] = err
	}
	return results, err
}
