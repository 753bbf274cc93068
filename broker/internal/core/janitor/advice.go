package janitor

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

// named is how many topics a refusal names of each kind, and how many groups for each.
const named = 3

// discreetAdvice stands in for advice where a producer is not told who holds the space.
const discreetAdvice = ": `perigee cluster status` says what holds the space, and how to free it"

// advice ends a refusal with who holds the space, and the commands that free it. usage has the largest topic first.
func advice(usage []*wire.TopicUsage) string {
	var overdue, others []*wire.TopicUsage
	for _, u := range usage {
		if len(overdueHolders(u)) > 0 {
			overdue = append(overdue, u)
		} else if len(others) < named && u.Stored != nil && u.Stored.Bytes > 0 {
			others = append(others, u)
		}
	}
	slices.SortStableFunc(overdue, func(a, b *wire.TopicUsage) int { return cmp.Compare(b.Overdue.Bytes, a.Overdue.Bytes) })
	var facts, commands []string
	for _, u := range overdue[:min(len(overdue), named)] {
		facts = append(facts, fmt.Sprintf("topic %s holds %s past its retention for %s", u.Topic, size(u.Overdue.Bytes), groupsOf(u)))
	}
	for _, u := range others {
		fact := fmt.Sprintf("topic %s stores %s", u.Topic, size(u.Stored.Bytes))
		if u.Unknown && u.Trouble != "" {
			fact += fmt.Sprintf(" (its retention is held up: %s)", u.Trouble)
		}
		facts = append(facts, fact)
	}
	switch {
	case len(overdue) > 0:
		topic, h := names.Quote(overdue[0].Topic), overdueHolders(overdue[0])[0]
		member := ""
		if h.Reader != "" {
			member = " --member " + h.Reader
		}
		commands = append(commands, fmt.Sprintf("let the group catch up, or run `perigee group forget %s --topic %s%s`", names.Quote(h.Group), topic, member),
			fmt.Sprintf("`perigee topic set %s --unread drop`", topic), fmt.Sprintf("`perigee topic purge %s`", topic))
	case len(others) > 0:
		topic := names.Quote(others[0].Topic)
		commands = append(commands, fmt.Sprintf("run `perigee topic set %s --retention DURATION`", topic), fmt.Sprintf("`perigee topic purge %s`", topic))
	default:
		return ": free space, or shorten retention"
	}
	return fmt.Sprintf(": %s. To free space, %s", strings.Join(facts, "; "), strings.Join(commands, " or "))
}

// overdueHolders returns those that hold messages past retention, the one with the most first.
func overdueHolders(u *wire.TopicUsage) (holders []*wire.Holder) {
	for _, h := range u.Holders {
		if u.Overdue != nil && h.Overdue != nil && h.Overdue.Messages > 0 {
			holders = append(holders, h)
		}
	}
	return holders
}

func groupsOf(u *wire.TopicUsage) string {
	var groups []string
	for _, h := range overdueHolders(u) {
		if slices.Contains(groups, h.Group) {
			continue
		}
		if len(groups) == named {
			return "groups " + strings.Join(groups, ", ") + " and others"
		}
		groups = append(groups, h.Group)
	}
	if len(groups) == 1 {
		return "group " + groups[0]
	}
	return "groups " + strings.Join(groups, ", ")
}
