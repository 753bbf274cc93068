package api

import (
	"cmp"
	"context"
	"slices"

	"github.com/perigeemq/perigee/admin-console/workflow"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// Progress is where a topic's latest change stands.
type Progress struct {
	Phase      string          `json:"phase" doc:"none, proposed, switching, draining, done or aborted."`
	Next       string          `json:"next" doc:"What is being waited for, or what to do."`
	Abortable  bool            `json:"abortable"`
	Changes    []Change        `json:"changes" doc:"The latest first."`
	Groups     []DrainingGroup `json:"groups" doc:"Unless the change is published, only those that have yet to drain an earlier one."`
	Old        []OldQueue      `json:"old_queues" doc:"Empty unless the change is published."`
	New        []Queue         `json:"new_queues" doc:"Empty in a migration, whose new queues are on the other cluster."`
	Parked     int64           `json:"parked" doc:"Timers, transactions, retries and dead letters that a migration has yet to carry."`
	Left       []Left          `json:"left_behind" doc:"What a migration leaves on this cluster."`
	Linked     bool            `json:"linked" doc:"The topic has migrated to another cluster, or is migrating in from one."`
	Incomplete string          `json:"incomplete,omitempty" doc:"Why more may be left than is shown."`
}

// Held reports whether the migration waits for messages that an operator could give up.
func (p Progress) Held() bool {
	return slices.ContainsFunc(p.Left, func(l Left) bool { return l.Holds })
}

type Left struct {
	Reason   string `json:"reason" doc:"unfinished, unread, forever, finished, or unknown, which has no count."`
	Messages int64  `json:"messages"`
	Holds    bool   `json:"holds" doc:"The retirement or migration waits for them."`
	Next     string `json:"next" doc:"What resolves that, or else what becomes of them."`
}

func leftOf(all []workflow.Left) []Left {
	return convert(all, func(l workflow.Left) Left { return Left{string(l.Reason), l.Messages, l.Holds, l.Next} })
}

type DrainingGroup struct {
	Name      string  `json:"name"`
	Ordered   bool    `json:"ordered" doc:"It gets the new queues only once it is done."`
	Paused    bool    `json:"paused" doc:"It drains nothing until it is resumed."`
	Members   int     `json:"members"`
	Remaining int64   `json:"remaining"`
	Done      bool    `json:"done"`
	Rate      float64 `json:"rate" doc:"Messages drained per second."`
	Estimate  float64 `json:"estimate_seconds" doc:"Zero if nothing moves."`
}

type OldQueue struct {
	Queue
	Fence     int64 `json:"fence" doc:"The offset at which the old layout ended."`
	Remaining int64 `json:"remaining" doc:"What the slowest group has left before the fence, at most."`
}

// Backlog counts the retained messages before the fence.
func (q OldQueue) Backlog() int64 { return max(q.Fence-q.Start, 0) }

func (s *Service) progress(ctx context.Context, step func(*workflow.Runner) (workflow.Status, error)) (Progress, error) {
	clients, err := s.monitor.Clients(ctx)
	if err != nil {
		return Progress{}, err
	}
	status, err := step(clients.Workflows)
	if err != nil {
		return Progress{}, err
	}
	out := Progress{
		Phase: string(status.Phase), Next: status.Next, Abortable: status.Abortable, Changes: changesOf(status.Topic),
		Old: []OldQueue{}, New: []Queue{}, Parked: status.Parked, Left: leftOf(status.Left),
		Linked: status.Topic.OtherEnd() != nil,
		Groups: convert(status.Groups, func(g workflow.GroupStatus) DrainingGroup {
			return DrainingGroup{Name: g.Name, Ordered: g.Ordered, Paused: g.Paused, Members: g.Members, Remaining: g.Remaining, Done: g.Done, Rate: g.Rate, Estimate: g.Estimate.Seconds()}
		}),
	}
	setPhases(out.Changes, status)
	if status.Change.Step == admin.StepPublished {
		// The step has been taken, so failing to draw it is no failure of the request.
		err = drawQueues(ctx, clients.Admin, status, &out)
	}
	out.Incomplete = textOf(cmp.Or(status.Incomplete, err))
	return out, nil
}

func drawQueues(ctx context.Context, client *admin.Client, status workflow.Status, out *Progress) error {
	d, err := client.DescribeTopic(ctx, status.Topic.Name)
	if err != nil {
		return err
	}
	fences := make(map[int]int64)
	for _, f := range d.Fences {
		fences[f.Queue] = max(fences[f.Queue], f.Offset)
	}
	slowest := make(map[int]int64)
	draining := slices.DeleteFunc(slices.Clone(status.Groups), func(g workflow.GroupStatus) bool { return g.Done })
	slices.SortStableFunc(draining, func(a, b workflow.GroupStatus) int { return cmp.Compare(b.Remaining, a.Remaining) })
	for _, g := range draining[:min(len(draining), maxDrawnGroups)] {
		group, err := client.DescribeGroup(ctx, g.Name)
		if err != nil {
			return err
		}
		for _, q := range group.Queues {
			if q.Topic == d.Name {
				// Messages beyond the committed offset may be finished, which the lag and the group's total allow for.
				left := min(fences[q.Queue]-max(q.Offset, q.Start), q.Lag, g.Remaining)
				slowest[q.Queue] = max(slowest[q.Queue], left)
			}
		}
	}
	for _, q := range queuesOf(d) {
		if q.FirstEpoch >= status.Change.Epoch && !q.Retired {
			out.New = append(out.New, q)
		} else {
			out.Old = append(out.Old, OldQueue{Queue: q, Fence: fences[q.ID], Remaining: slowest[q.ID]})
		}
	}
	return nil
}

// maxDrawnGroups is how many of the groups with the most left are asked where they are in each queue.
const maxDrawnGroups = 5
