package workflow

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

// noticeTime is how long an idle client may take to hear of a successor. It refreshes its routes every 30 s.
const noticeTime = 35 * time.Second

// Handover says whether a cluster that topics migrate away from can be switched off.
type Handover struct {
	// Staying are the topics that have not begun to migrate, and Migrating those that have not finished.
	Staying, Migrating []string
	// Holding are those that have finished, but of which the cluster has messages that are wanted and not given up,
	// as after a seek. The brokers are asked only once every topic has finished.
	Holding []string
	// Incomplete is set if a broker group did not answer then.
	Incomplete error
	// NotBefore is when even an idle client has heard where the last topic went.
	NotBefore time.Time
	// Ready means that every topic has migrated, nothing wanted is left, and NotBefore has passed.
	Ready bool
	// Clusters has the NameServers of each cluster that topics went to. Running clients have followed. One
	// that starts after the switch-off must be configured with them.
	Clusters [][]string
	// Next says all that in a sentence or two.
	Next string
}

// Handover changes nothing. A broker group that is down is no error.
func (r *Runner) Handover(ctx context.Context) (Handover, error) {
	topics, err := r.client.Topics(ctx)
	if err != nil {
		return Handover{}, err
	}
	var h Handover
	if len(topics) > 0 && !slices.ContainsFunc(topics, func(t admin.Topic) bool { return t.Successor == nil || !t.Successor.Finished }) {
		cluster, err := r.client.Identity(ctx)
		if err != nil {
			return Handover{}, err
		}
		leftovers, err := r.client.Leftovers(ctx)
		if !errors.Is(err, admin.ErrUpgradeNeeded) { // on brokers that cannot count, the finish is the last word
			h.Incomplete = err
		}
		for _, topic := range topics {
			if _, holds := holding(migrationOf(topic, !cluster.Finalized).describe(leftovers[topic.Generation])); holds {
				h.Holding = append(h.Holding, topic.Name)
			}
		}
	}
	return h.judged(topics, time.Now()), nil
}

// judged returns h with the fields filled in that the catalog alone decides.
func (h Handover) judged(topics []admin.Topic, now time.Time) Handover {
	seen := make(map[int32]bool)
	var lists []string
	for _, topic := range topics {
		if Migrating(topic) {
			h.Migrating = append(h.Migrating, topic.Name)
		} else if topic.Successor == nil {
			h.Staying = append(h.Staying, topic.Name)
		}
		if to := topic.Successor; to != nil {
			if heard := latest(topic).Ended.Add(noticeTime); heard.After(h.NotBefore) {
				h.NotBefore = heard
			}
			if !seen[to.ClusterID] {
				seen[to.ClusterID] = true
				h.Clusters, lists = append(h.Clusters, to.NameServers), append(lists, strings.Join(to.NameServers, ","))
			}
		}
	}
	switch {
	case len(h.Migrating) > 0:
		h.Next = fmt.Sprintf("Keep the old cluster running. Still migrating: %s.", brief(h.Migrating))
	case len(h.Clusters) == 0:
		h.Next = "No topic has migrated away from this cluster."
	case len(h.Staying) > 0:
		h.Next = fmt.Sprintf("Keep the old cluster running. Not migrated: %s.", brief(h.Staying))
	case len(h.Holding) > 0:
		h.Next = fmt.Sprintf("Keep the old cluster running. It still has wanted messages of %s; `perigee migrate status` counts them, and `perigee migrate resume --discard` gives them up.", brief(h.Holding))
	case h.Incomplete != nil:
		h.Next = "Keep the old cluster running. A broker group does not answer, so what it still holds is unknown."
	case now.Before(h.NotBefore):
		h.Next = fmt.Sprintf("The old cluster can be switched off in %v, when idle clients have heard of the new one.", h.NotBefore.Sub(now).Truncate(time.Second)+time.Second)
	default:
		h.Ready, h.Next = true, "The old cluster can be switched off."
	}
	if len(lists) > 0 {
		h.Next += fmt.Sprintf(" Running clients follow by themselves; one that starts after the switch-off needs PERIGEE_NAMESERVER=%s.", strings.Join(lists, " or "))
	}
	return h
}
