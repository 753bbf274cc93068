package api

import (
	"net/url"
	"time"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

const (
	// fillingSoon is the time left below which a disk that is filling is a problem.
	fillingSoon = 24 * time.Hour
	// dropsShownFor is how long messages that were dropped unread are a problem.
	dropsShownFor = 24 * time.Hour
)

// Holder is what one consumer group, or one member of a broadcast group, keeps of one topic.
type Holder struct {
	Topic           string `json:"topic"`
	Group           string `json:"group"`
	Reader          string `json:"reader,omitempty" doc:"The member concerned, in a broadcast group."`
	Unfinished      int64  `json:"unfinished_messages"`
	UnfinishedBytes int64  `json:"unfinished_bytes"`
	Overdue         int64  `json:"overdue_messages" doc:"Those of them that retention would otherwise have deleted."`
	OverdueBytes    int64  `json:"overdue_bytes"`
}

func holderFrom(h admin.Holder) Holder {
	return Holder{
		Topic: h.Topic, Group: h.Group, Reader: h.Reader,
		Unfinished: h.Unfinished.Messages, UnfinishedBytes: h.Unfinished.Bytes, Overdue: h.Overdue.Messages, OverdueBytes: h.Overdue.Bytes,
	}
}

type Drop struct {
	Topic    string    `json:"topic"`
	Group    string    `json:"group"`
	Reader   string    `json:"reader,omitempty" doc:"The member concerned, in a broadcast group."`
	Cause    string    `json:"cause" doc:"retention (with unread set to drop), cap (the topic's retention_bytes, or the brokers') or purge."`
	Messages int64     `json:"messages" doc:"Deleted before the group had finished them, since it subscribed."`
	Last     time.Time `json:"last"`
}

// By names the cause for a page.
func (d Drop) By() string { return notation.FormatCause(admin.DropCause(d.Cause)) }

func dropFrom(d admin.Drop) Drop {
	return Drop{Topic: d.Topic, Group: d.Group, Reader: d.Reader, Cause: string(d.Cause), Messages: d.Messages, Last: d.Last.UTC()}
}

type Subscription struct {
	Holder
	Dropped    []Drop `json:"dropped"`
	Incomplete string `json:"incomplete,omitempty" doc:"Why some broker group's share is missing from the figures."`
}

func subscriptionFrom(s admin.Subscription) Subscription {
	return Subscription{Holder: holderFrom(s.Holder), Dropped: convert(s.Dropped, dropFrom), Incomplete: textOf(s.Incomplete)}
}

type TopicStorage struct {
	Overdue      int64    `json:"overdue_messages" doc:"Past retention, and kept only for consumer groups."`
	OverdueBytes int64    `json:"overdue_bytes"`
	Holders      []Holder `json:"holders" doc:"The consumer groups that have messages to finish, the one with the most past retention first."`
	Dropped      []Drop   `json:"dropped"`
	Troubles     []string `json:"troubles" doc:"Why expiry is held up, other than by holders."`
	Incomplete   string   `json:"incomplete,omitempty" doc:"Why some broker group's share is missing from the figures."`
}

func topicStorageFrom(t admin.TopicStorage) TopicStorage {
	return TopicStorage{
		Overdue: t.Overdue.Messages, OverdueBytes: t.Overdue.Bytes, Holders: convert(t.Holders, holderFrom), Dropped: convert(t.Dropped, dropFrom),
		Troubles: listOf(t.Troubles), Incomplete: textOf(t.Incomplete),
	}
}

// bytesOf returns nil if the topic's size is not known.
func bytesOf(t admin.TopicStorage) *int64 {
	if bytes, known := t.Bytes(); known {
		return &bytes
	}
	return nil
}

type BrokerGroupStorage struct {
	Retention string   `json:"retention" doc:"The default that its replicas agree on."`
	Cap       int64    `json:"retention_bytes,omitempty"`
	Capped    bool     `json:"capped" doc:"Topics that are kept for ever have reached retention_bytes, and sends to them are refused."`
	Short     bool     `json:"short_of_space" doc:"Sends to topics with messages past retention are refused."`
	Archive   *Archive `json:"archive,omitempty"`
}

type Archive struct {
	Objects     int64  `json:"objects"`
	LocalBytes  int64  `json:"local_bytes" doc:"On the leader's disk."`
	BucketBytes int64  `json:"bucket_bytes"`
	Missing     int64  `json:"missing_objects" doc:"Those that the leader lacks."`
	Lost        int64  `json:"lost_objects" doc:"Those that every replica lacks."`
	Bucket      string `json:"bucket,omitempty" doc:"Where objects are uploaded to."`
	Trouble     string `json:"bucket_trouble,omitempty"`
}

// storageOf returns nil if the broker group has not said.
func storageOf(s admin.Storage, group string) *BrokerGroupStorage {
	for _, g := range s.Groups {
		if g.Name == group && g.Err == nil {
			return &BrokerGroupStorage{Retention: units.Retention(g.DefaultAge), Cap: g.Cap, Capped: g.Capped, Short: g.Short, Archive: (*Archive)(g.Archive)}
		}
	}
	return nil
}

// ofStorage adds what the brokers do not call a problem yet. They report refused sends, lost objects and a failing bucket themselves.
func (p *problems) ofStorage(s admin.Storage, now time.Time) {
	for _, h := range s.Overdue() {
		advice := "Let it catch up, or let the topic drop unread messages."
		if h.Members == 0 {
			advice = "It is not running. Start it, or forget its subscription."
		}
		held := "messages"
		if h.Overdue.Bytes > 0 { // they are not counted before feature version 2
			held = units.Size(h.Overdue.Bytes)
		}
		p.add(warning, "/groups/"+url.PathEscape(h.Group), advice, "Group %s holds %s of topic %s past retention", h.Group, held, h.Topic)
	}
	for _, d := range s.DroppedSince(now.Add(-dropsShownFor)) {
		p.add(notice, "/groups/"+url.PathEscape(d.Group), "They were deleted by "+notation.FormatCause(d.Cause)+".",
			"Group %s has lost unread messages of topic %s", d.Group, d.Topic)
	}
}
