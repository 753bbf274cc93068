package perigee

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/chance"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/consumer"
	"github.com/perigeemq/perigee/sdk-go/internal/shared"
)

// Errors of consumers and their groups, as targets for errors.Is.
var (
	// ErrBadFilter means that a subscription's Tags or Where cannot be used. The error gives the position.
	ErrBadFilter error = errcode.BadFilter
	// ErrGroupNotFound means that no consumer has joined a group of that name, or read that topic in it.
	ErrGroupNotFound error = errcode.GroupNotFound
	// ErrGroupConflict means that the request contradicts the group's stored filter, mode or members.
	ErrGroupConflict error = errcode.GroupConflict
	// ErrLeaseLost means that a queue, or in a shared group a message, went to another member before it was
	// committed, so messages are delivered again. The consumer goes on working.
	ErrLeaseLost error = errcode.LeaseLost
)

// Subscription is a topic to read, and which of its messages.
type Subscription struct {
	Topic string
	// Tags lets through only messages with one of these tags. The default is all.
	Tags []string
	// Where lets through only messages whose headers satisfy this SQL92 condition.
	Where string
	// FilterVersion makes a rolling change of Tags or Where possible. A group has one filter for each topic,
	// and while it has members it refuses another with ErrGroupConflict, unless that has a higher version.
	// The group then switches, and the members with the old filter hand their queues over.
	FilterVersion int
	// From is where to start. For a group it counts only when the group first reads the topic. A topic that is
	// deleted and created again while the consumer runs is read from its first message.
	From Position
}

// Allocation is how the members of a group share a topic's queues. Among more than 16 members, Average and
// RoundRobin give equal shares as well, but each member keeps what it can of the queues that it has.
type Allocation int

// The allocations.
const (
	// Average gives each member an equal run of neighbouring queues.
	Average = Allocation(wire.Allocation_Average)
	// RoundRobin deals the queues out in turn.
	RoundRobin = Allocation(wire.Allocation_RoundRobin)
	// ConsistentHash moves the fewest queues when a member comes or goes, but shares them less evenly.
	ConsistentHash = Allocation(wire.Allocation_ConsistentHash)
)

func (a Allocation) String() string {
	switch a {
	case Average:
		return "average"
	case RoundRobin:
		return "round-robin"
	case ConsistentHash:
		return "consistent-hash"
	}
	return fmt.Sprintf("allocation %d", int(a))
}

// Gap is messages that a consumer will never get, or got and that no longer exist.
type Gap struct {
	Topic string
	Queue int
	// The offsets are [First, End). They count messages whether or not those pass the filter. Both are zero if the queue
	// was lost for good with its broker group, and nobody knows what it held. Queue is -1 if a whole cluster was.
	First, End int64
	// Lost is false if retention, or the end of a broker group or cluster, deleted the messages unread. It is true if
	// the brokers lost them after they were read; their offsets now hold other messages, which are delivered.
	Lost bool
	// Retries is set if the messages were the group's retries, which have offsets of their own. Those that a purge
	// deleted while they waited had none yet, and are numbered apart.
	Retries bool
}

// ConsumerConfig says what a consumer reads, and with whom.
type ConsumerConfig struct {
	// Group is the consumer group, whose members share the queues and whose offsets the brokers keep.
	// Without one, the consumer reads every queue by itself and commits nothing.
	Group string
	// Subscriptions are from 1 to 256 different topics.
	Subscriptions []Subscription
	// Ordered marks the group as one that needs each key's messages in order. It can change only while the
	// group has no members. An ordered group gets the queues that an expansion, a move or a migration has added
	// only after it has committed what the older ones held at the time. A consumer without a group keeps that
	// order whether or not this is set.
	Ordered bool
	// Shared makes the group a job queue. Nobody owns a queue: the brokers lease single messages to whichever member has
	// room for them, and the member renews its leases for as long as it runs. With Ordered, a key's next message is
	// leased only when the one before it is finished. A group is shared for all its members or for none.
	Shared bool
	// Invisible is how long the messages of a shared group's member stay away if it dies or is cut off, from MinInvisible
	// to MaxInvisible; less than 1 s counts as that. It does not limit how long work may take. The default is the
	// broker's consumer_lease, 8 s, and a time that is stored for the group wins.
	Invisible time.Duration
	// AnyOrder has Poll return the messages of added queues at once, although older queues may still hold
	// earlier ones of their keys. A consumer without a group then does not wait for a broker group that is down.
	AnyOrder bool
	// Broadcast gives every member every message. It is fixed when the group is created.
	Broadcast bool
	// Name identifies the member: at most 64 letters, digits and "-_.". The default is made up for each
	// consumer. With a stable one, a broadcast member resumes from its own offsets after a restart, and
	// ConsistentHash gives a member the same queues again.
	Name string
	// Allocation is Average by default. If members differ, the latest to join chooses for all.
	Allocation Allocation
	// Prefetch is roughly how many bytes are fetched ahead of the application, counted as decompressed: 64 KiB
	// or more, 32 MiB by default. Two replies from each broker group, each of about 1 MiB or one batch, may go
	// beyond it, but wait as they came. The memory that replies lie in can be twice their size. One Poll decodes a
	// quarter of Prefetch, or 1 MiB if that is more, and one batch beyond that at most.
	//
	// While replies come fast, and unless ReuseMemory is set, the process also holds memory that it never touches, to
	// space out garbage collections: as much as Prefetch, and 32 MiB at most.
	Prefetch int
	// ReuseMemory makes the messages of a Poll, with their strings and bodies, valid only until the next
	// Poll, which spares the garbage collector. Whatever is kept longer must be copied, or it will change.
	// Handle does not take it.
	ReuseMemory bool
	// CommitInterval is how often progress is committed that needs no call of Commit: what handlers have
	// finished, and what filters and retention have passed over. The default is 1 s.
	CommitInterval time.Duration
	// HandoverTimeout is how long a polling consumer's queue waits for Commit before it goes to another
	// member, who then gets the uncommitted messages again. The default is 30 s.
	HandoverTimeout time.Duration
	// OnGap is told of each gap before the consumer moves past it. Calls come one at a time from a goroutine
	// of the consumer's, which they hold up, so it must not call Close. The default logs a warning: to the
	// client's Logger, or to slog.Default if that would drop it.
	OnGap func(Gap)
	// Hooks are called around each call of a handler, and after each Poll.
	Hooks ConsumerHooks
}

const maxSubscriptions = 256

// The bounds of an invisible time.
const (
	MinInvisible = 100 * time.Millisecond
	MaxInvisible = 12 * time.Hour
)

func checkInvisible(d time.Duration) error {
	if d != 0 && (d < MinInvisible || d > MaxInvisible) {
		return invalidConfig("the invisible time is %v; it must be from %v to %v", d, MinInvisible, MaxInvisible)
	}
	return nil
}

func (c *ConsumerConfig) sharing(resolved consumer.Config) shared.Config {
	return shared.Config{Config: resolved, Invisible: c.Invisible}
}

func invalidConfig(format string, args ...any) error {
	return errcode.New(errcode.InvalidArgument, format, args...)
}

// resolve checks the config and fills in its defaults.
func (c *ConsumerConfig) resolve() (consumer.Config, error) {
	config := consumer.Config{
		Group: c.Group, Name: c.Name, Ordered: c.Ordered, Broadcast: c.Broadcast, Allocation: wire.Allocation(c.Allocation),
		Prefetch:        cmp.Or(c.Prefetch, 32<<20),
		ReuseMemory:     c.ReuseMemory,
		Withholds:       !c.AnyOrder && (c.Group == "" || !c.Ordered),
		CommitInterval:  cmp.Or(c.CommitInterval, time.Second),
		HandoverTimeout: cmp.Or(c.HandoverTimeout, 30*time.Second),
	}
	if c.Name == "" {
		config.Name, config.Unnamed = madeUpName(), true
	}
	if onGap := c.OnGap; onGap != nil {
		config.OnGap = func(gap consumer.Gap) { onGap(Gap(gap)) }
	}
	switch {
	case len(c.Subscriptions) == 0 || len(c.Subscriptions) > maxSubscriptions:
		return config, invalidConfig("the consumer has %d Subscriptions; give it 1 to %d", len(c.Subscriptions), maxSubscriptions)
	case c.Broadcast && c.Group == "":
		return config, invalidConfig("Broadcast needs a Group")
	case c.Shared && c.Group == "":
		return config, invalidConfig("Shared needs a Group")
	case c.Shared && c.Broadcast:
		return config, invalidConfig("Shared and Broadcast contradict each other; set one")
	case c.Invisible != 0 && !c.Shared:
		return config, invalidConfig("Invisible is for a group that is Shared")
	case c.Ordered && c.AnyOrder:
		return config, invalidConfig("Ordered and AnyOrder contradict each other; set one")
	case c.Allocation < Average || c.Allocation > ConsistentHash:
		return config, invalidConfig("%v is unknown; use Average, RoundRobin or ConsistentHash", c.Allocation)
	case config.Prefetch < 64<<10:
		return config, invalidConfig("Prefetch is %d; it counts bytes, and must be 64 KiB or more", c.Prefetch)
	case config.CommitInterval < time.Millisecond || config.HandoverTimeout < time.Millisecond:
		return config, invalidConfig("CommitInterval is %v and HandoverTimeout %v; each must be 1ms or more", config.CommitInterval, config.HandoverTimeout)
	}
	if err := checkInvisible(c.Invisible); err != nil {
		return config, err
	}
	if c.Group != "" {
		if err := names.ConsumerGroup.Check(c.Group); err != nil {
			return config, err
		}
	}
	for i, s := range c.Subscriptions {
		if err := names.Topic.Check(s.Topic); err != nil {
			return config, err
		}
		if slices.ContainsFunc(c.Subscriptions[:i], func(other Subscription) bool { return other.Topic == s.Topic }) {
			return config, invalidConfig("topic %q is in Subscriptions twice; join the filters in one", s.Topic)
		}
		if s.FilterVersion < 0 || s.FilterVersion > math.MaxInt32 {
			return config, invalidConfig("FilterVersion is %d; it must be from 0 to %d", s.FilterVersion, math.MaxInt32)
		}
		sub := consumer.Subscription{Topic: s.Topic, FilterVersion: int32(s.FilterVersion), From: s.From}
		if len(s.Tags) > 0 || s.Where != "" {
			sub.Filter = &wire.Filter{Tags: slices.Clone(s.Tags), SQL: s.Where}
		}
		config.Subscriptions = append(config.Subscriptions, sub)
	}
	return config, names.Member.Check(config.Name)
}

// madeUpName tells an operator where a member runs.
func madeUpName() string {
	host, _ := os.Hostname()
	if host = host[:min(len(host), 40)]; names.Member.Check(host) != nil {
		host = "consumer"
	}
	return fmt.Sprintf("%s-%d-%08x", host, os.Getpid(), chance.N[int64](1<<32))
}
