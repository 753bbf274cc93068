package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

func (a *app) topicCommand() *cobra.Command {
	return noun("topic", "Create, inspect, change, purge and delete topics",
		a.topicCreateCommand(), a.topicListCommand(), a.topicDescribeCommand(), a.topicDeleteCommand(), a.topicSetCommand(), a.topicPurgeCommand(),
		a.topicExpandCommand(), a.topicMoveCommand(), a.topicStatusCommand(), a.topicAbortCommand(), a.topicReleaseCommand(),
		a.topicPauseCommand(), a.topicResumeCommand())
}

type topicJSON struct {
	Name       string   `json:"name"`
	Queues     int      `json:"queues"`
	Groups     []string `json:"broker_groups"`
	Generation int64    `json:"generation"`
	Epoch      int      `json:"layout_epoch"`
	Created    string   `json:"created"`
	Paused     bool     `json:"paused"`
	// MigratedTo and MigratedFrom are the other cluster's NameServers.
	MigratedTo   []string `json:"migrated_to,omitempty"`
	MigratedFrom []string `json:"migrated_from,omitempty"`
	retentionJSON
}

func topicToJSON(t admin.Topic) topicJSON {
	var groups []string
	for _, q := range t.Queues {
		groups = append(groups, q.Group)
	}
	slices.Sort(groups)
	out := topicJSON{
		Name: t.Name, Queues: len(t.Queues), Groups: slices.Compact(groups), Generation: t.Generation, Epoch: t.LayoutEpoch,
		Created: formatTime(t.Created), Paused: t.Paused, retentionJSON: retentionToJSON(t.Retention, 0),
	}
	if t.Successor != nil {
		out.MigratedTo = t.Successor.NameServers
	}
	if t.Origin != nil {
		out.MigratedFrom = t.Origin.NameServers
	}
	return out
}

func (a *app) topicCreateCommand() *cobra.Command {
	var (
		spec      admin.TopicSpec
		retention admin.RetentionChange
	)
	cmd := &cobra.Command{
		Use:     "create TOPIC",
		Short:   "Create a topic",
		Example: "  perigee topic create orders --queues 16\n  perigee topic create clicks --retention 1h --unread drop",
		Args:    arguments(names.Topic),
		PreRunE: func(*cobra.Command, []string) error { return inRange("queues", spec.Queues, 1, catalog.MaxQueues) },
		RunE: a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
			spec.Name, spec.Retention = args[0], admin.Retention{}.With(retention)
			topic, err := client.CreateTopic(ctx, spec)
			if err != nil {
				return err
			}
			created := topicToJSON(topic)
			if a.json {
				return a.printJSON(created)
			}
			a.note("Created %s with %s on %s. Next: perigee send %s hello",
				topic.Name, count(created.Queues, "queue"), count(len(created.Groups), "broker group"), shellWord(topic.Name))
			return nil
		}),
	}
	cmd.Flags().IntVar(&spec.Queues, "queues", 8, "number of queues, which bounds how many members of a group can share the topic")
	cmd.Flags().StringSliceVar(&spec.Groups, "broker-groups", nil, "broker groups to spread the queues over, as `A,B` (default: all)")
	retentionFlags(cmd.Flags(), &retention)
	return cmd
}

func (a *app) topicListCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "List the topics",
		Long:  "BYTES is the size on one replica. It is unknown while one of the topic's broker groups does not answer.",
		Args:  arguments(),
		RunE: a.withAdmin(func(ctx context.Context, client *admin.Client, _ []string) error {
			topics, err := client.Topics(ctx)
			if err != nil {
				return err
			}
			storage, unknown := client.Storage(ctx)
			if unknown = cmp.Or(unknown, incompleteOf(storage)); unknown != nil {
				defer a.note("Some sizes are unknown: %v", unknown)
			}
			list := make([]storedTopicJSON, len(topics))
			for i, topic := range topics {
				list[i] = storedTopicToJSON(topic, storage.Topic(topic.Name))
			}
			if a.json {
				return a.printJSON(list)
			}
			if len(list) == 0 {
				a.note("There are no topics. Next: perigee topic create orders")
				return nil
			}
			t := a.table("TOPIC", "QUEUES", "BROKER-GROUPS", "CREATED", "RETENTION", "BYTES")
			for _, topic := range list {
				t.row(topic.Name, topic.Queues, strings.Join(topic.Groups, ","), topic.Created, topic.Retention, sizeText(topic.Bytes))
			}
			return t.end()
		}),
	}
}

type queueJSON struct {
	Queue    int    `json:"queue"`
	Group    string `json:"broker_group"`
	Start    *int64 `json:"start"`
	End      *int64 `json:"end"`
	Messages *int64 `json:"messages"`
	Error    string `json:"error,omitempty"`
	Retired  bool   `json:"retired,omitempty"`
}

type fenceJSON struct {
	Epoch  int   `json:"layout_epoch"`
	Queue  int   `json:"queue"`
	Offset int64 `json:"offset"`
}

type descriptionJSON struct {
	storedTopicJSON
	Messages int64        `json:"messages"`
	Ranges   []queueJSON  `json:"ranges"`
	Fences   []fenceJSON  `json:"fences,omitempty"`
	History  []changeJSON `json:"history,omitempty"`
	holdingsJSON
	Troubles []string `json:"expiry_troubles,omitempty"`
}

func (a *app) topicDescribeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "describe TOPIC",
		Short: "Show a topic's retention, size, queues and offsets",
		Long:  "A queue retains the offsets from START up to, but not including, END. Exits 1 if a queue's broker group does not answer.",
		Args:  arguments(names.Topic),
		RunE: a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
			topic, err := client.DescribeTopic(ctx, args[0])
			if err != nil {
				return err
			}
			storage := client.TopicStorage(ctx, topic.Topic)
			d := descriptionJSON{
				storedTopicJSON: storedTopicToJSON(topic.Topic, storage),
				holdingsJSON:    holdingsToJSON(storage.Holders, storage.Dropped, storage.Incomplete), Troubles: storage.Troubles,
			}
			for _, f := range topic.Fences {
				d.Fences = append(d.Fences, fenceJSON{f.Epoch, f.Queue, f.Offset})
			}
			for _, change := range topic.History {
				d.History = append(d.History, changeToJSON(change))
			}
			if topic.Change != nil {
				d.History = append(d.History, changeToJSON(*topic.Change))
			}
			for i, r := range slices.Concat(topic.Ranges, topic.RetiredRanges) {
				q := queueJSON{Queue: r.ID, Group: r.Group, Retired: i >= len(topic.Ranges)}
				if r.Err != nil {
					q.Error = r.Err.Error()
				} else {
					q.Start, q.End, q.Messages = &r.Start, &r.End, new(r.End-r.Start)
					d.Messages += *q.Messages
				}
				d.Ranges = append(d.Ranges, q)
			}
			if a.json {
				err = a.printJSON(d)
			} else {
				err = a.printDescription(d, notation.FormatRetention(topic.Retention, storage.DefaultAge))
				a.adviseOnHoldings(storage.Holders, storage.Dropped, storage.Incomplete)
			}
			if err != nil {
				return err
			}
			_, err = unreadableQueues(topic)
			return err
		}),
	}
}

func (a *app) printDescription(d descriptionJSON, retention string) error {
	t := a.table()
	t.row("Topic:", d.Name)
	t.row("Created:", d.Created)
	t.row("Queues:", d.Queues)
	if slices.ContainsFunc(d.Ranges, func(q queueJSON) bool { return q.Error != "" }) {
		t.row("Messages:", fmt.Sprint(d.Messages, " or more"))
	} else {
		t.row("Messages:", d.Messages)
	}
	t.row("Bytes:", sizeText(d.Bytes))
	t.row("Retention:", retention)
	for _, trouble := range d.Troubles {
		t.row("Expiry waits:", trouble)
	}
	t.row("Layout epoch:", d.Epoch)
	if d.Paused {
		t.row("Writes:", "paused")
	}
	if d.MigratedFrom != nil {
		t.row("Migrated from:", strings.Join(d.MigratedFrom, ","))
	}
	if d.MigratedTo != nil {
		t.row("Migrated to:", strings.Join(d.MigratedTo, ","))
	}
	for _, change := range d.History {
		t.row("Change:", change)
	}
	if err := t.end(); err != nil {
		return err
	}
	fmt.Fprintln(a.out)
	headings := []string{"QUEUE", "BROKER-GROUP", "START", "END", "MESSAGES", "STATE", "FENCES"}
	if len(d.History) == 0 {
		headings = headings[:5]
	}
	fences := make(map[int][]string)
	for _, f := range d.Fences {
		fences[f.Queue] = append(fences[f.Queue], fmt.Sprintf("%d (epoch %d)", f.Offset, f.Epoch))
	}
	t = a.table(headings...)
	for _, q := range d.Ranges {
		cells := []any{q.Queue, q.Group, "?", "?", "?", "open", strings.Join(fences[q.Queue], ", ")}
		if q.Error == "" {
			cells[2], cells[3], cells[4] = *q.Start, *q.End, *q.Messages
		}
		if q.Retired || d.MigratedTo != nil {
			cells[5] = "retired"
		}
		t.row(cells[:len(headings)]...)
	}
	return t.end()
}

// unreadableQueues counts the queues whose broker group did not answer, and says why if there are any.
func unreadableQueues(topic admin.TopicDescription) (n int, err error) {
	ranges := slices.Concat(topic.Ranges, topic.RetiredRanges)
	for _, r := range ranges {
		if r.Err != nil {
			n, err = n+1, r.Err
		}
	}
	if err != nil {
		err = fmt.Errorf("cannot read %d of the %s of %s: %w", n, count(len(ranges), "queue"), topic.Name, err)
	}
	return n, err
}
