package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// storagePolicy does not wait for a failover, since these figures are shown beside others that matter most while a
// broker group is down.
var storagePolicy = cluster.Policy{Patience: 500 * time.Millisecond, Timeout: 5 * time.Second}

// Amount is some messages, and their bytes on one replica. The bytes of part of a queue are estimated from its average.
type Amount struct{ Messages, Bytes int64 }

func (a *Amount) add(b Amount) { a.Messages, a.Bytes = a.Messages+b.Messages, a.Bytes+b.Bytes }

func amountFrom(a *wire.Amount) Amount {
	if a == nil {
		return Amount{}
	}
	return Amount{a.Messages, a.Bytes}
}

// Storage is what a cluster stores, and why.
type Storage struct {
	// Groups are the broker groups that hold queues or are registered, by name.
	Groups []BrokerGroupStorage
	// Topics are by name.
	Topics []TopicStorage
}

// BrokerGroupStorage is what one broker group stores, by its leader's word.
type BrokerGroupStorage struct {
	Name string
	// Err is set if the group did not answer. The rest is then unknown.
	Err error
	// DefaultAge and Cap are the settings `retention` and `retention_bytes` that its replicas agree on.
	DefaultAge time.Duration
	Cap        int64
	// Capped means that topics which are kept for ever have reached Cap, and sends to them are refused.
	Capped bool
	// Short means that the disk is running short, and sends to topics with an Overdue backlog are refused.
	Short bool
	// Archive is nil for a user who may not monitor the cluster.
	Archive *Archive
}

// Archive is what a broker group keeps outside its commit log.
type Archive struct {
	Objects, LocalBytes, BucketBytes int64
	// Missing counts the objects that the leader lacks, and Lost those of them that every replica lacks.
	Missing, Lost int64
	// Bucket is where objects are uploaded to, if anywhere, and Trouble is what is wrong with that, if anything.
	Bucket, Trouble string
}

// TopicStorage is what one topic stores, added up over its broker groups.
type TopicStorage struct {
	Name       string
	Generation int64
	// Incomplete is set if one of its broker groups did not answer. The figures then lack that group's share.
	Incomplete error
	// Measuring means that some messages are from before feature version 2, and their bytes are not counted yet.
	Measuring bool
	// DefaultAge is the `retention` of its broker groups. It is zero if they differ, or one did not answer.
	DefaultAge time.Duration
	// Stored is all that it retains. Overdue is the part that is past retention, and kept only for consumer groups.
	Stored, Overdue Amount
	// Holders have messages of it to finish. The one with the most bytes past retention comes first.
	Holders []Holder
	// Dropped are by group, reader and cause.
	Dropped []Drop
	// Troubles say why expiry is held up, other than by Holders.
	Troubles []string
}

// Bytes returns the size of the topic on one replica, and whether that is known.
func (t TopicStorage) Bytes() (bytes int64, known bool) {
	return t.Stored.Bytes, t.Incomplete == nil && !t.Measuring
}

// Holder is a consumer group that has messages of a topic to finish.
type Holder struct {
	// Group is empty for the sum of those that the user has no right on.
	Topic, Group string
	// Reader is, in a broadcast group, the name of the member that this concerns.
	Reader string
	// Members counts those that run.
	Members int
	// Overdue is the part of Unfinished that retention would otherwise have deleted.
	Unfinished, Overdue Amount
}

// Drop counts the messages that were deleted before a consumer group had finished them, since it subscribed.
type Drop struct {
	Topic, Group string
	// Reader is, in a broadcast group, the name of the member that this concerns.
	Reader   string
	Cause    DropCause
	Messages int64
	// Last is when it last happened.
	Last time.Time
}

// DropCause is the choice of an operator that deleted unfinished messages.
type DropCause string

// The causes.
const (
	// DroppedByRetention is the age of a topic whose Retention has DropUnread.
	DroppedByRetention DropCause = "retention"
	// DroppedByCap is a size cap: the topic's, or the brokers' `retention_bytes`.
	DroppedByCap DropCause = "cap"
	// DroppedByPurge is a Purge.
	DroppedByPurge DropCause = "purge"
)

var dropCauses = map[wire.DropCause]DropCause{
	wire.DropCause_Retention: DroppedByRetention, wire.DropCause_Cap: DroppedByCap, wire.DropCause_Purge: DroppedByPurge,
}

// Storage asks the leader of every broker group at once. One that is down, or runs the first release, is no error:
// it and its topics carry one.
func (c *Client) Storage(ctx context.Context) (Storage, error) {
	survey, err := c.cluster.Survey(ctx, true)
	if err != nil {
		return Storage{}, err
	}
	var hosts []string
	for _, g := range survey.Cluster.Groups {
		hosts = append(hosts, g.Name)
	}
	topics := make([]Topic, len(survey.Topics))
	for i, t := range survey.Topics {
		topics[i] = topicFrom(t)
		hosts = append(hosts, topics[i].Hosts()...)
	}
	slices.Sort(hosts)
	slices.SortFunc(topics, func(a, b Topic) int { return cmp.Compare(a.Name, b.Name) })
	return c.storageOf(ctx, slices.Compact(hosts), topics, wire.DescribeStorageRequest{ClusterID: survey.Cluster.ID}), nil
}

// TopicStorage is Storage for one topic, and asks only its broker groups. Any failure is in Incomplete.
func (c *Client) TopicStorage(ctx context.Context, topic Topic) TopicStorage {
	info, err := c.cluster.Info(ctx)
	if err != nil {
		return TopicStorage{Name: topic.Name, Generation: topic.Generation, Incomplete: err}
	}
	request := wire.DescribeStorageRequest{ClusterID: info.ID, TopicIds: []int64{topic.Generation}}
	return c.storageOf(ctx, topic.Hosts(), []Topic{topic}, request).Topics[0]
}

// storageShare is one broker group's answer.
type storageShare struct {
	BrokerGroupStorage
	topics map[int64]*wire.TopicUsage
}

func (c *Client) storageOf(ctx context.Context, hosts []string, topics []Topic, request wire.DescribeStorageRequest) (all Storage) {
	answers, errs := inParallel(hosts, func(host string) (storageShare, error) { return c.askStorage(ctx, host, request) })
	shares := make(map[string]storageShare, len(hosts))
	for i, host := range hosts {
		answers[i].Name, answers[i].Err = host, errs[i]
		shares[host] = answers[i]
		all.Groups = append(all.Groups, answers[i].BrokerGroupStorage)
	}
	for _, topic := range topics {
		all.Topics = append(all.Topics, sumShares(topic, shares))
	}
	return all
}

func (c *Client) askStorage(ctx context.Context, host string, request wire.DescribeStorageRequest) (storageShare, error) {
	topics, last, err := c.describeStorage(ctx, host, storagePolicy, request)
	if errors.Is(err, errcode.Unsupported) {
		err = errcode.New(errcode.Unsupported, "its leader runs the first release, which does not say what it stores")
	}
	if err != nil {
		return storageShare{}, fmt.Errorf("broker group %s: %w", host, err)
	}
	share := storageShare{brokerGroupStorageFrom(last), make(map[int64]*wire.TopicUsage, len(topics))}
	for _, t := range topics {
		share.topics[t.TopicID] = t
	}
	return share, nil
}

// describeStorage returns the topics of all pages of a broker group's answer, and the last page. After an error it
// returns the topics that it has got so far.
func (c *Client) describeStorage(ctx context.Context, host string, policy cluster.Policy, request wire.DescribeStorageRequest) (topics []*wire.TopicUsage, last *wire.StorageUsage, err error) {
	for {
		if last, err = cluster.CallWith(ctx, c.cluster.Group(host), policy, c.cluster.Storage.DescribeStorage, &request); err != nil {
			return topics, nil, err
		}
		topics = append(topics, last.Topics...)
		if !last.More || len(last.Topics) == 0 || topics[len(topics)-1].TopicID <= request.AfterTopicID {
			return topics, last, nil
		}
		request.AfterTopicID = topics[len(topics)-1].TopicID
	}
}

func brokerGroupStorageFrom(u *wire.StorageUsage) BrokerGroupStorage {
	defaults := retentionFrom(u.Defaults)
	g := BrokerGroupStorage{DefaultAge: defaults.Age, Cap: defaults.Bytes, Capped: u.Capped, Short: u.Disk != nil && u.Disk.Short}
	if a := u.Archive; a != nil {
		g.Archive = &Archive{
			Objects: a.Objects, LocalBytes: a.LocalBytes, BucketBytes: a.BucketBytes,
			Missing: a.MissingObjects, Lost: a.LostObjects, Bucket: a.Bucket, Trouble: a.BucketTrouble,
		}
	}
	return g
}

func sumShares(topic Topic, shares map[string]storageShare) TopicStorage {
	t := TopicStorage{Name: topic.Name, Generation: topic.Generation}
	for i, host := range topic.Hosts() {
		share := shares[host]
		if i == 0 {
			t.DefaultAge = share.DefaultAge
		} else if t.DefaultAge != share.DefaultAge {
			t.DefaultAge = 0
		}
		u := share.topics[topic.Generation]
		if u == nil {
			t.Incomplete = cmp.Or[error](t.Incomplete, share.Err, errcode.New(errcode.TopicNotReady, "broker group %s does not have topic %s yet", host, topic.Name))
			continue
		}
		t.Measuring = t.Measuring || u.Measuring
		t.Stored.add(amountFrom(u.Stored))
		t.Overdue.add(amountFrom(u.Overdue))
		t.Holders = append(t.Holders, holdersFrom(topic.Name, u.Holders)...)
		for _, d := range u.Dropped {
			t.Dropped = append(t.Dropped, Drop{topic.Name, d.Group, d.Reader, dropCauses[d.Cause], d.Messages, time.UnixMilli(d.Time)})
		}
		if u.Trouble != "" {
			t.Troubles = append(t.Troubles, fmt.Sprintf("broker group %s: %s", host, u.Trouble))
		}
	}
	t.Holders, t.Dropped = sumHolders(t.Holders), sumDrops(t.Dropped)
	return t
}

func holdersFrom(topic string, list []*wire.Holder) (holders []Holder) {
	for _, h := range list {
		holders = append(holders, Holder{topic, h.Group, h.Reader, int(h.Members), amountFrom(h.Unfinished), amountFrom(h.Overdue)})
	}
	return holders
}

// sumHolders adds up the broker groups' shares of each holder of one topic.
func sumHolders(shares []Holder) []Holder {
	sums := sumAlike(shares, func(a, b Holder) int { return cmp.Or(cmp.Compare(a.Group, b.Group), cmp.Compare(a.Reader, b.Reader)) },
		func(sum *Holder, h Holder) {
			sum.Members = max(sum.Members, h.Members)
			sum.Unfinished.add(h.Unfinished)
			sum.Overdue.add(h.Overdue)
		})
	slices.SortStableFunc(sums, mostHeldFirst)
	return sums
}

func mostHeldFirst(a, b Holder) int {
	return cmp.Or(cmp.Compare(b.Overdue.Bytes, a.Overdue.Bytes), cmp.Compare(b.Unfinished.Messages, a.Unfinished.Messages))
}

func sumDrops(shares []Drop) []Drop {
	order := func(a, b Drop) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Group, b.Group), cmp.Compare(a.Reader, b.Reader), cmp.Compare(a.Cause, b.Cause))
	}
	return sumAlike(shares, order, func(sum *Drop, d Drop) {
		if sum.Messages += d.Messages; d.Last.After(sum.Last) {
			sum.Last = d.Last
		}
	})
}

// sumAlike sorts items, and adds up those that the order takes for equal.
func sumAlike[Item any](items []Item, order func(a, b Item) int, add func(sum *Item, item Item)) (sums []Item) {
	slices.SortFunc(items, order)
	for _, item := range items {
		if last := len(sums) - 1; last >= 0 && order(sums[last], item) == 0 {
			add(&sums[last], item)
		} else {
			sums = append(sums, item)
		}
	}
	return sums
}

// Overdue returns the holders that keep messages past their retention, the one with the most bytes first.
func (s Storage) Overdue() (holders []Holder) {
	for _, t := range s.Topics {
		for _, h := range t.Holders {
			if h.Overdue.Messages > 0 {
				holders = append(holders, h)
			}
		}
	}
	slices.SortStableFunc(holders, mostHeldFirst)
	return holders
}

// DroppedSince returns the drops that last happened after a time, the latest first.
func (s Storage) DroppedSince(since time.Time) (drops []Drop) {
	for _, t := range s.Topics {
		for _, d := range t.Dropped {
			if d.Last.After(since) {
				drops = append(drops, d)
			}
		}
	}
	slices.SortStableFunc(drops, func(a, b Drop) int { return b.Last.Compare(a.Last) })
	return drops
}

// Topic returns the storage of a topic. If there is none of that name, it is Incomplete.
func (s Storage) Topic(name string) TopicStorage {
	if i, found := slices.BinarySearchFunc(s.Topics, name, func(t TopicStorage, name string) int { return cmp.Compare(t.Name, name) }); found {
		return s.Topics[i]
	}
	return TopicStorage{Name: name, Incomplete: errcode.New(errcode.TopicNotReady, "what topic %s stores is not known", name)}
}

// Subscription is what one consumer group keeps of one topic, and has lost of it.
type Subscription struct {
	// Holder is zero but for its names if the group has nothing to finish.
	Holder
	Dropped []Drop
	// Incomplete is as in TopicStorage.
	Incomplete error
}

// Subscriptions returns one for each topic of a consumer group, and in a broadcast group for each member.
func (s Storage) Subscriptions(d GroupDescription) (all []Subscription) {
	for i, f := range d.Filters {
		if i > 0 && f.Topic == d.Filters[i-1].Topic && f.Reader == d.Filters[i-1].Reader {
			continue
		}
		t := s.Topic(f.Topic)
		sub := Subscription{Holder: Holder{Topic: f.Topic, Group: d.Name, Reader: f.Reader}, Incomplete: t.Incomplete}
		if i := slices.IndexFunc(t.Holders, func(h Holder) bool { return h.Group == d.Name && h.Reader == f.Reader }); i >= 0 {
			sub.Holder = t.Holders[i]
		}
		for _, drop := range t.Dropped {
			if drop.Group == d.Name && drop.Reader == f.Reader {
				sub.Dropped = append(sub.Dropped, drop)
			}
		}
		all = append(all, sub)
	}
	return all
}
