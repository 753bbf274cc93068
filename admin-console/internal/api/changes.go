package api

import (
	"context"
	"slices"
	"time"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/admin-console/workflow"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// ChangeRequest is the body of a plan and of a start, and the form of the page that plans.
type ChangeRequest struct {
	TopicRef
	Kind         string   `query:"kind" json:"kind" doc:"expand, move or migrate."`
	Queues       int      `query:"queues" json:"queues,omitempty" doc:"How many take writes afterwards. For move and migrate, as many as now by default."`
	BrokerGroups []string `query:"broker_groups" json:"broker_groups,omitempty" doc:"For the new queues of expand and move. All by default."`
	NameServers  []string `query:"nameservers" json:"nameservers,omitempty" doc:"Those of the cluster to migrate to, as applications reach them."`
	FromEpoch    int      `json:"from_epoch,omitempty" doc:"From a plan. The change is refused if the layout has changed since."`
	Generation   int64    `json:"generation,omitempty" doc:"From a plan. The change is refused if the topic was made anew since."`
	Discard      bool     `query:"discard" json:"discard,omitempty" doc:"For migrate: give up the messages that are unread, unfinished or kept for ever."`
	Credentials
}

func (in ChangeRequest) request() workflow.Request {
	return workflow.Request{
		Kind: admin.ChangeKind(in.Kind), Topic: in.Topic, Queues: in.Queues, Groups: in.BrokerGroups, FromEpoch: in.FromEpoch,
		NameServers: names.Split(in.NameServers...), Discard: in.Discard, Generation: in.Generation,
	}
}

type Plan struct {
	Request    ChangeRequest `json:"request" doc:"The body that starts just this plan."`
	Before     []Placement   `json:"before"`
	After      []Placement   `json:"after" doc:"For a migration, only an example."`
	KeysMoved  float64       `json:"keys_moved" doc:"The expected share of keys that get another queue, from 0 to 1."`
	Groups     []PlanGroup   `json:"groups"`
	Left       []Left        `json:"left_behind" doc:"What a migration would leave on this cluster."`
	Incomplete string        `json:"incomplete,omitempty" doc:"Why groups and left_behind may lack something."`
	Warning    string        `json:"warning,omitempty" doc:"Names a broker group that would keep the new messages for less time."`
}

type Placement struct {
	Queue       int    `json:"queue"`
	BrokerGroup string `json:"broker_group"`
	Changes     bool   `json:"changes" doc:"Before: it will be retired. After: it is new."`
}

type PlanGroup struct {
	Group   string `json:"group"`
	Ordered bool   `json:"ordered" doc:"It must drain the old queues before it gets the new."`
	Members int    `json:"members"`
	Lag     int64  `json:"lag"`
	Paused  bool   `json:"paused" doc:"It drains nothing until it is resumed."`
}

func (s *Service) PlanChange(ctx context.Context, in ChangeRequest) (Plan, error) {
	if err := s.takeCredentials(ctx, &in); err != nil {
		return Plan{}, err
	}
	clients, err := s.monitor.Clients(ctx)
	if err != nil {
		return Plan{}, err
	}
	plan, err := clients.Workflows.Plan(ctx, in.request())
	if err != nil {
		return Plan{}, err
	}
	in.FromEpoch, in.Generation, in.NameServers = plan.Request.FromEpoch, plan.Request.Generation, plan.Request.NameServers
	place := func(these, others []admin.Queue) []Placement {
		return convert(these, func(q admin.Queue) Placement {
			kept := plan.Kind == admin.ChangeExpand && slices.ContainsFunc(others, func(o admin.Queue) bool { return o.ID == q.ID })
			return Placement{Queue: q.ID, BrokerGroup: q.Group, Changes: !kept}
		})
	}
	var shorter *admin.Shortening
	if plan.Kind != admin.ChangeMigrate {
		if shorter, err = clients.Admin.PlanShortening(ctx, plan.Topic, in.BrokerGroups); err != nil {
			return Plan{}, err
		}
	}
	return Plan{
		Warning: notation.FormatShortening(plan.Topic, shorter),
		Request: in, Before: place(plan.Before, plan.After), After: place(plan.After, plan.Before), KeysMoved: plan.KeysMoved,
		Groups: convert(plan.Readers, func(r admin.Reader) PlanGroup { return PlanGroup(r) }), Left: leftOf(plan.Left), Incomplete: textOf(plan.Incomplete),
	}, nil
}

type Change struct {
	Topic        string    `json:"topic"`
	Kind         string    `json:"kind" doc:"expand, move or migrate."`
	Step         string    `json:"step" doc:"proposed, preparing, fencing, published or aborted."`
	Phase        string    `json:"phase" doc:"proposed, switching, draining, done or aborted; superseded for an earlier change that may still be draining; unknown if a broker group does not answer."`
	Next         string    `json:"next,omitempty" doc:"What a change that is draining waits for."`
	Epoch        int       `json:"epoch" doc:"The layout epoch that it publishes."`
	QueuesBefore int       `json:"queues_before"`
	QueuesAfter  int       `json:"queues_after"`
	Started      time.Time `json:"started"`
	Reason       string    `json:"reason,omitempty" doc:"Why it was aborted."`
	NameServers  []string  `json:"nameservers,omitempty" doc:"Where a migration goes."`
}

// phases has what the catalog alone tells of a change. It does not say when one has drained.
var phases = map[admin.ChangeStep]string{
	admin.StepProposed: string(workflow.PhaseProposed), admin.StepPreparing: string(workflow.PhaseSwitching), admin.StepFencing: string(workflow.PhaseSwitching),
	admin.StepAborted: string(workflow.PhaseAborted), admin.StepPublished: "unknown",
}

// setPhases fills in the phases of a topic's published changes, of which the latest comes first.
func setPhases(changes []Change, status workflow.Status) {
	draining := status.Phase == workflow.PhaseDraining || slices.ContainsFunc(status.Groups, func(g workflow.GroupStatus) bool { return !g.Done })
	latest := true
	for i := range changes {
		c := &changes[i]
		if c.Step != string(admin.StepPublished) {
			continue
		}
		switch {
		case status.Incomplete != nil && status.Phase != workflow.PhaseDone:
		case !draining:
			c.Phase = string(workflow.PhaseDone)
		case latest:
			c.Phase, c.Next = string(workflow.PhaseDraining), status.Next
		default:
			c.Phase = "superseded"
		}
		latest = false
	}
}

// changesOf returns a topic's changes, the latest first.
func changesOf(t admin.Topic) []Change {
	all := t.History
	if t.Change != nil {
		all = append(listOf(all), *t.Change)
	}
	changes := convert(all, func(c admin.Change) Change {
		change := Change{
			Topic: t.Name, Kind: string(c.Kind), Step: string(c.Step), Phase: phases[c.Step], Epoch: c.Epoch,
			QueuesBefore: c.QueuesBefore, QueuesAfter: c.QueuesAfter, Started: c.Started.UTC(), Reason: c.Reason,
		}
		if c.To != nil {
			change.NameServers = c.To.NameServers
		} else if c.Kind == admin.ChangeMigrate && t.Successor != nil {
			change.NameServers = t.Successor.NameServers
		}
		return change
	})
	slices.Reverse(changes)
	return changes
}

type Changes struct {
	Changes []Change `json:"changes" doc:"Each topic's latest, the newest first."`
	Paging
	Handover *Handover `json:"handover,omitempty" doc:"Set once a topic has begun to migrate away."`
}

type Handover struct {
	Ready     bool   `json:"ready" doc:"This cluster can be switched off."`
	Staying   int    `json:"staying" doc:"Topics that have not begun to migrate."`
	Migrating int    `json:"migrating"`
	Holding   int    `json:"holding" doc:"Topics that have migrated, of which this cluster still has wanted messages."`
	Next      string `json:"next"`
}

func (s *Service) Changes(ctx context.Context, in Listing) (out Changes, err error) {
	now, err := s.monitor.Snapshot(ctx)
	if err != nil {
		return out, err
	}
	all, leaving := []Change{}, false
	for _, t := range now.Topics {
		if changes := changesOf(t); len(changes) > 0 {
			all, leaving = append(all, changes[0]), leaving || t.Successor != nil || workflow.Migrating(t)
		}
	}
	if in.Sort == "" {
		in.Sort = "started"
	}
	out.Changes, out.Paging, err = list(all, in, func(c Change) string { return c.Topic }, orders[Change]{
		"started": func(c Change) float64 { return float64(c.Started.UnixMilli()) },
	})
	if err != nil {
		return out, err
	}
	clients, err := s.monitor.Clients(ctx)
	if err != nil {
		return out, err
	}
	if s.askPhases(ctx, clients.Workflows, out.Changes); !leaving {
		return out, nil
	}
	h, err := clients.Workflows.Handover(ctx)
	out.Handover = &Handover{Ready: h.Ready, Staying: len(h.Staying), Migrating: len(h.Migrating), Holding: len(h.Holding), Next: h.Next}
	return out, err
}

// askPhases finds out which of some topics' latest changes have drained. Where there is no answer in time, that stays unknown.
func (s *Service) askPhases(ctx context.Context, runner *workflow.Runner, changes []Change) {
	ctx, cancel := context.WithTimeout(ctx, growthPatience)
	defer cancel()
	forEach(len(changes), func(i int) {
		if c := changes[i]; c.Step == string(admin.StepPublished) {
			status, err := s.statuses.get(c.Topic, func() (workflow.Status, error) { return runner.Status(ctx, c.Topic) })
			if err == nil && status.Change.Epoch != c.Epoch { // it has been changed again since
				status, err = runner.Status(ctx, c.Topic)
			}
			if err == nil {
				setPhases(changes[i:i+1], status)
			}
		}
	})
}

func (s *Service) StartChange(ctx context.Context, in ChangeRequest) (Progress, error) {
	if err := s.takeCredentials(ctx, &in); err != nil {
		return Progress{}, err
	}
	return s.progress(ctx, func(r *workflow.Runner) (workflow.Status, error) { return r.Start(ctx, in.request()) })
}

func (s *Service) Progress(ctx context.Context, in TopicRef) (Progress, error) {
	return s.progress(ctx, func(r *workflow.Runner) (workflow.Status, error) { return r.Status(ctx, in.Topic) })
}

type ResumeRequest struct {
	TopicRef
	Discard bool `json:"discard,omitempty" doc:"Give up the messages that a migration waits for: unread, unfinished or kept for ever."`
}

func (s *Service) ResumeChange(ctx context.Context, in ResumeRequest) (Progress, error) {
	if in.Discard {
		return s.progress(ctx, func(r *workflow.Runner) (workflow.Status, error) { return r.Discard(ctx, in.Topic) })
	}
	return s.progress(ctx, func(r *workflow.Runner) (workflow.Status, error) { return r.Resume(ctx, in.Topic) })
}

func (s *Service) AbortChange(ctx context.Context, in TopicRef) (Progress, error) {
	return s.progress(ctx, func(r *workflow.Runner) (workflow.Status, error) { return r.Abort(ctx, in.Topic) })
}

type ReleaseRequest struct {
	TopicRef
	Group string `json:"group"`
}

func (s *Service) Release(ctx context.Context, in ReleaseRequest) (Progress, error) {
	return s.progress(ctx, func(r *workflow.Runner) (workflow.Status, error) { return r.Release(ctx, in.Topic, in.Group) })
}
