package cli

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// This file is what `cluster status`, `topic describe` and `group describe` say of storage.

const (
	// listed is how many topics or groups a summary names. JSON has all.
	listed = 5
	// dropsShownFor is how long `cluster status` tells of messages that were dropped unread.
	dropsShownFor = 24 * time.Hour
)

func amountText(n admin.Amount) string {
	if n.Bytes == 0 { // they are not counted before feature version 2
		return count(n.Messages, "message")
	}
	return fmt.Sprintf("%s (%s)", count(n.Messages, "message"), units.Size(n.Bytes))
}

func readerText(group, reader string) string {
	if group == "" {
		return "groups that you have no right on"
	}
	if reader == "" {
		return "group " + group
	}
	return "member " + reader + " of group " + group
}

type holderJSON struct {
	Topic           string `json:"topic"`
	Group           string `json:"group"`
	Reader          string `json:"member,omitempty"`
	Members         int    `json:"members"`
	Unfinished      int64  `json:"unfinished_messages"`
	UnfinishedBytes int64  `json:"unfinished_bytes"`
	Overdue         int64  `json:"overdue_messages"`
	OverdueBytes    int64  `json:"overdue_bytes"`
}

func holdersToJSON(holders []admin.Holder) []holderJSON {
	list := []holderJSON{}
	for _, h := range holders {
		list = append(list, holderJSON{h.Topic, h.Group, h.Reader, h.Members, h.Unfinished.Messages, h.Unfinished.Bytes, h.Overdue.Messages, h.Overdue.Bytes})
	}
	return list
}

type dropJSON struct {
	Topic    string          `json:"topic"`
	Group    string          `json:"group"`
	Reader   string          `json:"member,omitempty"`
	Cause    admin.DropCause `json:"cause"`
	Messages int64           `json:"messages"`
	Last     string          `json:"last"`
}

func dropsToJSON(drops []admin.Drop) []dropJSON {
	list := []dropJSON{}
	for _, d := range drops {
		list = append(list, dropJSON{d.Topic, d.Group, d.Reader, d.Cause, d.Messages, formatTime(d.Last)})
	}
	return list
}

// holdingsJSON says which consumer groups keep messages, and which have lost some.
type holdingsJSON struct {
	Holders []holderJSON `json:"holders"`
	Dropped []dropJSON   `json:"dropped"`
	// Incomplete is why the two lack the share of some broker group.
	Incomplete string `json:"storage_error,omitempty"`
}

func holdingsToJSON(holders []admin.Holder, drops []admin.Drop, incomplete error) holdingsJSON {
	return holdingsJSON{holdersToJSON(holders), dropsToJSON(drops), errorText(incomplete)}
}

// adviseOnHoldings names the groups that hold messages past retention, and those that have lost some. It says what to type.
func (a *app) adviseOnHoldings(holders []admin.Holder, drops []admin.Drop, incomplete error) {
	overdue := slices.DeleteFunc(slices.Clone(holders), func(h admin.Holder) bool { return h.Overdue.Messages == 0 })
	var lines []string
	for _, h := range overdue[:min(len(overdue), listed)] {
		advice := "Let it catch up"
		if h.Members == 0 && h.Group != "" {
			member := ""
			if h.Reader != "" {
				member = " --member " + h.Reader
			}
			advice = fmt.Sprintf("It is not running. Start it, or give them up: perigee group forget --topic %s%s %s", names.Quote(h.Topic), member, shellWord(h.Group))
		} else {
			advice += ", or let retention drop them: perigee topic set --unread drop " + shellWord(h.Topic)
		}
		lines = append(lines, fmt.Sprintf("Topic %s keeps %s past its retention for %s. %s", h.Topic, amountText(h.Overdue), readerText(h.Group, h.Reader), advice))
	}
	if more := len(overdue) - listed; more > 0 {
		lines = append(lines, fmt.Sprintf("--json lists %d more that hold less.", more))
	}
	for _, d := range drops[:min(len(drops), listed)] {
		lines = append(lines, fmt.Sprintf("Dropped unread: %s of %s that %s had not finished, by %s, last at %s.",
			count(d.Messages, "message"), d.Topic, readerText(d.Group, d.Reader), notation.FormatCause(d.Cause), formatTime(d.Last)))
	}
	if more := len(drops) - listed; more > 0 {
		lines = append(lines, fmt.Sprintf("--json lists %d more drops.", more))
	}
	if len(lines) > 0 {
		fmt.Fprintln(a.out, "\nRetention:")
	}
	for _, line := range lines {
		fmt.Fprintln(a.out, "- "+escape(line))
	}
	if incomplete != nil {
		a.note("What is stored is not fully known: %v", incomplete)
	}
}

type clusterStorageJSON struct {
	Groups []groupStorageJSON `json:"broker_groups"`
	// Topics are the largest first.
	Topics []topicBytesJSON `json:"topics"`
	// Holders are only those with messages past retention.
	holdingsJSON
}

type groupStorageJSON struct {
	Name  string `json:"name"`
	Error string `json:"error,omitempty"`
	*knownStorageJSON
}

type knownStorageJSON struct {
	Retention string       `json:"retention"`
	Cap       *int64       `json:"retention_bytes"`
	Capped    bool         `json:"capped"`
	Short     bool         `json:"short_of_space"`
	Archive   *archiveJSON `json:"archive"`
}

type archiveJSON struct {
	Objects     int64  `json:"objects"`
	LocalBytes  int64  `json:"local_bytes"`
	BucketBytes int64  `json:"bucket_bytes"`
	Missing     int64  `json:"missing_objects"`
	Lost        int64  `json:"lost_objects"`
	Bucket      string `json:"bucket,omitempty"`
	Trouble     string `json:"bucket_trouble,omitempty"`
}

type topicBytesJSON struct {
	Name  string `json:"name"`
	Bytes *int64 `json:"bytes"`
}

// incompleteOf returns why the figures of some topic lack a broker group's share.
func incompleteOf(s admin.Storage) (err error) {
	for _, t := range s.Topics {
		err = cmp.Or(err, t.Incomplete)
	}
	return err
}

func largestTopics(s admin.Storage) []topicBytesJSON {
	topics := slices.Clone(s.Topics)
	slices.SortStableFunc(topics, func(a, b admin.TopicStorage) int { return cmp.Compare(b.Stored.Bytes, a.Stored.Bytes) })
	list := make([]topicBytesJSON, len(topics))
	for i, t := range topics {
		list[i].Name = t.Name
		if bytes, known := t.Bytes(); known {
			list[i].Bytes = &bytes
		}
	}
	return list
}

func storageToJSON(s admin.Storage, failure error) clusterStorageJSON {
	out := clusterStorageJSON{[]groupStorageJSON{}, largestTopics(s), holdingsToJSON(s.Overdue(), s.DroppedSince(time.Time{}), cmp.Or(failure, incompleteOf(s)))}
	for _, g := range s.Groups {
		group := groupStorageJSON{Name: g.Name, Error: errorText(g.Err)}
		if g.Err == nil {
			r := retentionToJSON(admin.Retention{Age: g.DefaultAge, Bytes: g.Cap}, 0)
			group.knownStorageJSON = &knownStorageJSON{r.Retention, r.Cap, g.Capped, g.Short, (*archiveJSON)(g.Archive)}
		}
		out.Groups = append(out.Groups, group)
	}
	return out
}

// printStorage ends the text of `cluster status`. No line of it starts with a name, as the replicas' rows do.
func (a *app) printStorage(s admin.Storage, failure error) error {
	fmt.Fprintln(a.out)
	t := a.table()
	for _, g := range s.Groups {
		t.row("Storage of "+g.Name+":", groupStorageText(g))
	}
	var largest []string
	for _, topic := range largestTopics(s)[:min(len(s.Topics), listed)] {
		largest = append(largest, fmt.Sprintf("%s (%s)", topic.Name, sizeText(topic.Bytes)))
	}
	if len(largest) > 0 {
		t.row("Largest topics:", strings.Join(largest, ", "))
	}
	err := t.end()
	a.adviseOnHoldings(s.Overdue(), s.DroppedSince(time.Now().Add(-dropsShownFor)), cmp.Or(failure, incompleteOf(s)))
	return err
}

func groupStorageText(g admin.BrokerGroupStorage) string {
	if g.Err != nil {
		return "unknown"
	}
	parts := []string{"default retention " + units.Retention(g.DefaultAge)}
	if g.Cap != 0 {
		parts = append(parts, "capped at "+units.Size(g.Cap))
	}
	if archive := g.Archive; archive != nil {
		text := fmt.Sprintf("%s in the archive, %s on disk", count(archive.Objects, "object"), units.Size(archive.LocalBytes))
		if archive.Bucket != "" || archive.BucketBytes > 0 {
			text += fmt.Sprintf(" and %s in %s", units.Size(archive.BucketBytes), cmp.Or(archive.Bucket, "a bucket"))
		}
		if parts = append(parts, text); archive.Missing > 0 {
			parts = append(parts, fmt.Sprintf("%s MISSING on the leader, %d on every replica", count(archive.Missing, "object"), archive.Lost))
		}
		if archive.Trouble != "" {
			parts = append(parts, "the bucket is in TROUBLE: "+archive.Trouble)
		}
	}
	if g.Short {
		parts = append(parts, "SHORT of space, so sends to topics with messages past retention are refused")
	}
	if g.Capped {
		parts = append(parts, "at its CAP, so sends to topics that are kept for ever are refused")
	}
	return strings.Join(parts, "; ")
}

// lastsText is the cell that says how long a replica's disk will last.
func lastsText(r admin.ReplicaStatus) string {
	switch {
	case r.DiskLasts < 0:
		return "unknown"
	case r.DiskLasts == 0:
		return "steady"
	}
	return notation.FormatLasts(r.DiskLasts)
}
