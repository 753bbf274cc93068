package trial

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/faults"
	"github.com/perigeemq/perigee/tools/lab/internal/links"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
	"github.com/perigeemq/perigee/tools/lab/internal/workload"
)

const (
	// stepDelay slows the links between broker groups. Each step of a change takes a round trip over them.
	stepDelay     = 80 * time.Millisecond
	watchInterval = 3 * time.Millisecond
	// rerunPause is the least time between two starts of a workflow.
	rerunPause = 300 * time.Millisecond
)

// step is how far a workflow has come. Only a migration has proposed, flagged and finished.
type step int

const (
	unbegun step = iota
	proposed
	preparing
	fencing
	published
	flagged
	finished
)

func (s step) String() string {
	return [...]string{"unbegun", "proposed", "preparing", "fencing", "published", "flagged", "finished"}[s]
}

// Reshape returns the script that expands, moves and migrates the workload's topics, with kills at every step.
// Then it switches the old cluster off, and runs after on the new one.
func Reshape(after Script) Script {
	return func(ctx context.Context, t *Trial) error {
		random := rand.New(rand.NewPCG(t.config.Seed, 2))
		for _, at := range []step{preparing, fencing, published} {
			for _, kind := range []admin.ChangeKind{admin.ChangeExpand, admin.ChangeMove} {
				if err := t.reshape(ctx, random, kind, at); err != nil {
					return err
				}
			}
		}
		if err := t.startOther(ctx); err != nil {
			return err
		}
		if err := t.Await(ctx, func() error { return t.addLaggard(ctx) }); err != nil {
			return err
		}
		// The next leader goes from preparing to published by itself, so one migration has time for only one of the two.
		sealing := []step{preparing, fencing}[t.config.Seed%2]
		if err := t.reshape(ctx, random, admin.ChangeMigrate, proposed, sealing, published, flagged); err != nil {
			return err
		}
		if err := t.switchOver(ctx); err != nil {
			return err
		}
		return after(ctx, t)
	}
}

// laggard is a consumer group that reads nothing. Until it is deleted, a migration writes the other groups'
// done flags but cannot finish.
const laggard = "laggard"

func (t *Trial) addLaggard(ctx context.Context) error {
	c, err := t.Load.Client().NewConsumer(ctx, perigee.ConsumerConfig{Group: laggard, Subscriptions: []perigee.Subscription{{Topic: workload.Topic}}})
	if err != nil {
		return err
	}
	return c.Close(ctx)
}

func (t *Trial) deleteLaggard(ctx context.Context) error {
	return t.Await(ctx, func() error {
		if err := t.Load.Admin.DeleteGroup(ctx, laggard); !errors.Is(err, perigee.ErrGroupNotFound) {
			return err
		}
		return nil
	})
}

func (t *Trial) startOther(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	t.other, err = t.config.startCluster(ctx, "new-")
	return err
}

// switchOver ends the old cluster, once the reader, whom no migration waits for, has left it.
func (t *Trial) switchOver(ctx context.Context) error {
	if err := t.Await(ctx, t.Load.ReadFromNewCluster); err != nil {
		return err
	}
	if err := t.Await(ctx, func() error { return t.Load.SwitchCluster(ctx, t.other.Addresses()) }); err != nil {
		return err
	}
	t.Note("switching the old cluster off")
	for _, b := range t.Cluster.AllBrokers() {
		b.Kill()
	}
	for _, ns := range t.Cluster.NameServers {
		ns.Kill()
	}
	t.Cluster, t.other = t.other, t.Cluster
	// The migration has taken it along, and it would hold a retirement up.
	return errors.Join(t.deleteLaggard(ctx), t.Settle(ctx))
}

// change is one workflow on one topic, and the process that drives it.
type change struct {
	changeRequest
	topic string
	// from is the layout's epoch before.
	from    int
	driver  testbed.Process
	started time.Time

	// console is the driver's address, if it is one. asking is set while a request to it is under way.
	console  string
	asking   atomic.Bool
	requests sync.WaitGroup
}

func (c *change) stepOf(topic admin.Topic) step {
	switch to := topic.Successor; {
	case to != nil && to.Finished:
		return finished
	case to != nil && len(to.Released) > 0:
		return flagged
	case slices.ContainsFunc(topic.History, func(over admin.Change) bool { return over.Epoch > c.from && over.Step == admin.StepPublished }):
		return published
	case topic.Change == nil:
		return unbegun
	}
	return map[admin.ChangeStep]step{admin.StepProposed: proposed, admin.StepPreparing: preparing, admin.StepFencing: fencing}[topic.Change.Step]
}

func (c *change) last() step {
	if c.Kind == admin.ChangeMigrate {
		return finished
	}
	return published
}

// reshape takes every topic through one workflow, and strikes at each of steps.
func (t *Trial) reshape(ctx context.Context, random *rand.Rand, kind admin.ChangeKind, steps ...step) error {
	var changes []*change
	for _, name := range t.Load.Topics() {
		c, err := t.plan(ctx, random, kind, name)
		if err != nil {
			return err
		}
		defer c.kill()
		changes = append(changes, c)
	}
	for _, at := range steps {
		if at == flagged && len(t.Load.Members) == 0 {
			continue
		}
		if err := t.strike(ctx, random, changes, at); err != nil {
			return err
		}
	}
	if kind == admin.ChangeMigrate {
		if err := t.deleteLaggard(ctx); err != nil {
			return err
		}
	}
	for _, c := range changes {
		if _, err := t.drive(ctx, changes, c, c.last()); err != nil {
			return err
		}
	}
	t.Note("the %s is done", kind)
	done := time.Now()
	return errors.Join(t.Settle(ctx), t.Await(ctx, func() error { return t.Load.KeysFlowing(done) }))
}

func (t *Trial) plan(ctx context.Context, random *rand.Rand, kind admin.ChangeKind, name string) (*change, error) {
	var topic admin.Topic
	if err := t.Await(ctx, func() (err error) {
		if topic, err = t.Load.Admin.Topic(ctx, name); err == nil && topic.Change != nil {
			err = fmt.Errorf("topic %s is still being changed", name)
		}
		return err
	}); err != nil {
		return nil, err
	}
	c := &change{changeRequest: changeRequest{Kind: kind, Queues: 2 + random.IntN(4)}, topic: name, from: topic.LayoutEpoch}
	switch kind {
	case admin.ChangeExpand:
		c.Queues += len(topic.Queues)
	case admin.ChangeMigrate:
		c.NameServers = t.other.Addresses()
	}
	return c, nil
}

// drive runs the drivers, again if they end too soon, until watched has come to a step. It returns the one
// that it saw, which may be a later one.
func (t *Trial) drive(ctx context.Context, changes []*change, watched *change, until step) (seen step, err error) {
	err = t.patiently(ctx, until >= flagged, func(ctx context.Context) (err error) {
		seen, err = t.keepDriving(ctx, changes, watched, until)
		return err
	})
	return seen, err
}

func (t *Trial) keepDriving(ctx context.Context, changes []*change, watched *change, until step) (step, error) {
	for seen := unbegun; ; time.Sleep(watchInterval) {
		if err := errors.Join(ctx.Err(), t.Cluster.Crashes(), t.Load.Err()); err != nil {
			return seen, fmt.Errorf("the %s of topic %s is %v, and does not get to be %v: %w", watched.Kind, watched.topic, seen, until, err)
		}
		for _, c := range changes {
			topic, err := t.Load.Admin.Topic(ctx, c.topic)
			if err != nil {
				continue
			}
			now := c.stepOf(topic)
			if c == watched {
				if seen = now; seen >= until {
					return seen, nil
				}
			}
			// The brokers finish an expansion or a move by themselves, or abort it.
			if now == unbegun || c.Kind == admin.ChangeMigrate && now != finished {
				if err := t.push(ctx, c, now); err != nil {
					return seen, err
				}
			}
		}
	}
}

// strike kills the drivers and some leaders when the keyed topic has come to a step.
func (t *Trial) strike(ctx context.Context, random *rand.Rand, changes []*change, at step) error {
	a, b := testbed.Hosts(t.Cluster.Brokers(t.Cluster.Groups[0])...), testbed.Hosts(t.Cluster.Brokers(t.Cluster.Groups[1])...)
	slow := links.Between(a, b)
	for i := range slow {
		slow[i].Delay = stepDelay
	}
	defer t.Cluster.Network.Impose(slow...)()
	if members := t.Load.Members; len(members) > 0 && at != flagged {
		m := members[random.IntN(len(members))]
		t.Note("%s is paused", m)
		defer m.Pause()()
	}
	keyed := changes[slices.IndexFunc(changes, func(c *change) bool { return c.topic == workload.Topic })]
	seen, err := t.drive(ctx, changes, keyed, at)
	if err != nil {
		return err
	}
	for _, c := range changes {
		c.kill()
	}
	t.Note("the %s is %v, and the drivers are killed", keyed.Kind, seen)
	t.NoteStruck(fmt.Sprintf("%s %v", keyed.Kind, seen))

	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	here, there := killLeaders(random), killLeaders(random)
	if keyed.Kind != admin.ChangeMigrate || random.IntN(2) == 0 {
		return t.Inflict(ctx, here)
	}
	failed := make(chan error)
	go func() {
		failed <- (&faults.Injector{Cluster: t.other, Load: t.Load, Menu: t.Menu, Journal: t.Journal}).Inflict(ctx, there)
	}()
	t.Note("leaders of the new cluster are killed too")
	return errors.Join(t.Inflict(ctx, here), <-failed)
}

// killLeaders aims at the home group, the other, or both.
func killLeaders(random *rand.Rand) (round faults.Round) {
	for _, group := range [][]int{{0}, {1}, {0, 1}}[random.IntN(3)] {
		down := time.Duration(random.Int64N(int64(electionTimeout)))
		round.Faults = append(round.Faults, faults.Fault{Kind: faults.Kill, Group: group, Leader: true, For: down, Seed: random.Uint64()})
	}
	return round
}
