package api

import (
	"cmp"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/admin-console/internal/monitor"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// diskHorizon is how far ahead a disk that will fill is told of.
const diskHorizon = 7 * 24 * time.Hour

// shortage says what is wrong with the disks of a broker group, or nothing.
func shortage(g admin.BrokerGroupStatus) (text string) {
	soonest := diskHorizon
	for _, status := range g.Replicas {
		switch r := replicaFrom(status); {
		case status.Err != nil || status.Removed:
		case r.fillsWithin(soonest):
			soonest, text = status.DiskLasts, fmt.Sprintf("The disk of broker %s/%s will fill: it lasts %s", g.Name, r.Node, r.Lasts())
		case text == "" && r.DiskLow():
			text = fmt.Sprintf("The disk of broker %s/%s is nearly full: %d%% is free", g.Name, r.Node, r.DiskFree*100/r.DiskTotal)
		}
	}
	return text
}

// adviseOnDisks proposes to move a topic off each broker group that is short of space: the largest, or else only.
func adviseOnDisks(now *monitor.Snapshot, only string) (all []Advice) {
	var roomy []string
	for _, g := range now.Status.Groups {
		if !g.Retired && g.Writable() && shortage(g) == "" {
			roomy = append(roomy, g.Name)
		}
	}
	for _, g := range now.Status.Groups {
		a := Advice{Kind: "disk", BrokerGroup: g.Name, Summary: shortage(g), Page: "/brokers"}
		if a.Summary == "" || g.Dispensable {
			continue
		}
		topic, found := largestOn(now, g.Name, only)
		switch a.Topic = topic.Name; {
		case !found && only != "":
			continue
		case !found:
			a.Advice = "No topic that could be moved takes writes there. Shorten the retention of those that it holds, or enlarge the disk."
		case len(roomy) == 0:
			a.Advice = fmt.Sprintf("No other broker group has room. Add one and move %s to it, shorten that topic's retention, or enlarge the disk.", topic.Name)
			a.Page = "/topics/" + url.PathEscape(topic.Name) + "/retention"
		default:
			a.Advice = fmt.Sprintf("Move %s to %s, or shorten its retention. A move copies nothing: new messages go there, and space comes back as the old ones expire.",
				topic.Name, strings.Join(roomy, ", "))
			a = a.planned(ChangeRequest{Kind: string(admin.ChangeMove), Queues: len(topic.Queues), BrokerGroups: roomy})
		}
		all = append(all, a)
	}
	return all
}

// largestOn returns the largest of the topics that take writes on a broker group. Each queue counts as an equal share.
func largestOn(now *monitor.Snapshot, brokerGroup, only string) (largest admin.Topic, found bool) {
	bytes := make(map[int64]int64)
	for _, t := range now.Storage.Topics {
		bytes[t.Generation] = t.Stored.Bytes
	}
	most := -1.0
	for _, t := range now.Topics {
		here := len(slices.DeleteFunc(slices.Clone(t.Queues), func(q admin.Queue) bool { return q.Group != brokerGroup }))
		if here == 0 || t.Successor != nil || t.Name != cmp.Or(only, t.Name) {
			continue
		}
		if share := float64(bytes[t.Generation]) * float64(here) / float64(len(t.Queues)); share > most {
			largest, found, most = t, true, share
		}
	}
	return largest, found
}
