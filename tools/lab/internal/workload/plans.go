package workload

import (
	"time"

	"github.com/perigeemq/perigee/tools/lab/internal/history"
)

// retries is MaxRetries of a group that has dead letters.
const retries = 3

// groupPlan is a consumer group that every member is in.
type groupPlan struct {
	history.Terms
	// MoreTopics are read on the same Terms.
	MoreTopics []string
	Polls      bool
	// Slow makes some calls take long.
	Slow bool
	// JoinAt is when the members first try to join.
	JoinAt time.Time
	// Chore is what an operator does to it: Seeks, Skips, DeadLetters or nothing.
	Chore Uses
}

func (p *groupPlan) topics() []string { return append([]string{p.Topic}, p.MoreTopics...) }

func (c *Config) groups() []groupPlan {
	ordered := groupPlan{Terms: history.Terms{Name: "ordered", Ordered: true}, Chore: c.Uses & Skips, Slow: c.Uses.has(SlowCalls)}
	concurrent := groupPlan{Terms: history.Terms{Name: "concurrent"}, Chore: c.Uses & DeadLetters, Slow: c.Uses.has(SlowCalls)}
	if c.Uses.has(DeadLetters) {
		concurrent.MaxRetries = retries
	}
	lateness := 3 * time.Second
	if c.Reshaping { // so that there are fences behind it
		lateness = 8 * time.Second
	}
	late := time.Now().Add(lateness)
	plans := []groupPlan{ordered, concurrent}
	for _, option := range []struct {
		use  Uses
		plan groupPlan
	}{
		{Polling, groupPlan{Terms: history.Terms{Name: "polling", Ordered: true, MinAmount: amounts / 2}, Polls: true}},
		{Broadcast, groupPlan{Terms: history.Terms{Name: "broadcast", Broadcast: true, Tags: tags[:1]}}},
		{Late, groupPlan{Terms: history.Terms{Name: "late", Ordered: true, Tags: tags[1:3], MinAmount: amounts / 4}, JoinAt: late}},
		{Latest, groupPlan{Terms: history.Terms{Name: "latest", Latest: true}, Polls: true, JoinAt: late}},
		{Seeks, groupPlan{Terms: history.Terms{Name: "sought", Ordered: true, Shared: c.Uses.has(SharedOrdered), Tags: tags[2:]}, Chore: Seeks}},
		{Shared, groupPlan{Terms: history.Terms{Name: "shared", Shared: true, MaxRetries: retries}, Slow: true, Chore: c.Uses & DeadLetters}},
		{SharedOrdered, groupPlan{Terms: history.Terms{Name: "shared-ordered", Shared: true, Ordered: true, MinAmount: amounts / 4}, Slow: true, Chore: c.Uses & Skips}},
	} {
		if c.Uses.has(option.use) {
			plans = append(plans, option.plan)
		}
	}
	for i := range plans {
		plans[i].Topic = Topic
	}
	if c.Reshaping { // a queue is dropped only when some group has read it
		plans = append(plans, groupPlan{Terms: history.Terms{Name: "parked", Topic: parkedTopic}, Polls: true})
	}
	return plans
}
