package faults

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/perigeemq/perigee/proto/sleep"
	"github.com/perigeemq/perigee/storelib/engine"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
	"github.com/perigeemq/perigee/tools/lab/internal/workload"
)

// Injector inflicts rounds, one at a time.
type Injector struct {
	Cluster *testbed.Cluster
	Load    *workload.Workload
	Menu    Menu
	// Journal is told what really happens to whom, with times that match the servers' logs.
	Journal io.Writer

	mu sync.Mutex
	// claimed is the processes that a fault has to itself, by name.
	claimed map[string]bool
	counts  map[Kind]int
	struck  map[string]int
	// harmed has the objects that some replica has lost or had damaged, by group.
	harmed map[string][]engine.ObjectID
	// finalizing is set once an upgrade may have been finalized, and finalized once it is known to be.
	finalizing, finalized bool
}

// Counts returns how many faults of each kind were inflicted. One that found no target is left out.
func (in *Injector) Counts() map[Kind]int { return in.counts }

// Struck returns how many faults fell at each stage of the archive or of a workflow.
func (in *Injector) Struck() map[string]int { return in.struck }

// NoteStruck counts a fault that fell at a stage.
func (in *Injector) NoteStruck(stage string) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.struck == nil {
		in.struck = make(map[string]int)
	}
	in.struck[stage]++
}

// Note writes a line to the journal.
func (in *Injector) Note(format string, args ...any) {
	in.mu.Lock()
	defer in.mu.Unlock()
	fmt.Fprintf(in.Journal, "%s %s\n", time.Now().Format("15:04:05.000"), fmt.Sprintf(format, args...))
}

// Inflict returns once every fault of the round has been undone. It does not wait for the cluster to recover.
func (in *Injector) Inflict(ctx context.Context, round Round) error {
	in.claimed = make(map[string]bool)
	if in.counts == nil {
		in.counts, in.harmed = make(map[Kind]int), make(map[string][]engine.ObjectID)
	}
	errs := make([]error, len(round.Faults))
	var running sync.WaitGroup
	for i, f := range round.Faults {
		running.Go(func() {
			_ = sleep.For(ctx, f.At)
			a := attack{Injector: in, Fault: f, random: rand.New(rand.NewPCG(f.Seed, 0)), group: in.Cluster.Groups[f.Group]}
			a.disturbed = round.Hasty || len(round.Faults) > 1
			if err := a.run(ctx); err != nil {
				errs[i] = fmt.Errorf("%s: %w", f.Kind, err)
			}
		})
	}
	running.Wait()
	return errors.Join(errs...)
}

// Recover waits until every replica has caught up. Like a supervisor, it starts again a broker that had good reason
// to exit. No fault may have a claim on any.
func (in *Injector) Recover(ctx context.Context) error {
	return in.Cluster.Await(ctx, func() error {
		for _, b := range in.Cluster.AllBrokers() {
			if b.Running() {
				continue
			}
			in.Note("%s has exited, and is started again", b)
			if err := b.Start(ctx); err != nil {
				return err
			}
		}
		ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		return in.Cluster.AwaitHealthy(ctx)
	})
}

// attack is one fault under way.
type attack struct {
	*Injector
	Fault
	random *rand.Rand
	group  string
	// disturbed is set if another fault may be on, or the cluster may not have recovered from one.
	disturbed bool
	held      []string
	target    string // empty until the fault has begun
}

func (a *attack) run(ctx context.Context) error {
	defer a.finish()
	switch a.Kind {
	case Kill, Restart, Pause, PowerLoss, Wipe, FlipBit, FillDisk, FailSyncs, WrongName, WrongSetting, LoseObject, DamageObject:
		if b, ok := claimOne(a, a.candidates(ctx)); ok {
			return a.hitBroker(ctx, b)
		}
	case Blackout:
		return a.blackout(ctx)
	case KillInStep, PowerInStep, BlackoutInStep, FillInStep:
		return a.strikeInStep(ctx)
	case BucketDown, BucketSlow, BucketWrong:
		a.troubleBucket(ctx)
	case LoseTail, OldCopy:
		return a.ambush(ctx)
	case JumpClock:
		return a.jumpClock(ctx)
	case Stray:
		return a.stray(ctx)
	case Twin:
		return a.twin(ctx)
	case Reshape:
		a.reshape(ctx)
	case Retire:
		return a.retire(ctx)
	case Restore:
		return a.restore(ctx)
	case Upgrade:
		return a.upgrade(ctx)
	case KillNameServer:
		if ns, ok := claimOne(a, shuffled(a, a.Cluster.NameServers)); ok {
			a.begin("%s", ns)
			ns.Kill()
			a.last(ctx)
			return ns.Start(ctx)
		}
	case KillConsumer, RestartConsumer, PauseConsumer, CutConsumer:
		if m, ok := claimOne(a, shuffled(a, a.Load.Members)); ok {
			return a.hitConsumer(ctx, m)
		}
	case Transfer:
		a.transfer(ctx)
	default:
		a.impairLinks(ctx)
	}
	return nil
}

// candidates returns the brokers of the group, best target first.
func (a *attack) candidates(ctx context.Context) []*testbed.Broker {
	brokers := shuffled(a, a.Cluster.Brokers(a.group))
	leader, _ := a.Cluster.Leader(ctx, a.group)
	if i := slices.Index(brokers, leader); i >= 0 {
		to := len(brokers) - 1
		if a.Leader {
			to = 0
		}
		brokers[i], brokers[to] = brokers[to], brokers[i]
		a.Note("%s leads", leader)
	}
	return brokers
}

func shuffled[T any](a *attack, items []T) []T {
	items = slices.Clone(items)
	a.random.Shuffle(len(items), func(i, j int) { items[i], items[j] = items[j], items[i] })
	return items
}

// claimOne claims the first process that no other fault has.
func claimOne[T fmt.Stringer](a *attack, processes []T) (claimed T, ok bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, p := range processes {
		if name := p.String(); !a.claimed[name] {
			a.claimed[name], a.held = true, append(a.held, name)
			return p, true
		}
	}
	return claimed, false
}

// claimAll waits until it has every server. It takes them in order, and callers take NameServers before brokers, so
// two callers cannot block each other.
func claimAll[T fmt.Stringer](ctx context.Context, a *attack, servers []T) error {
	for i := range servers {
		for _, ok := claimOne(a, servers[i:i+1]); !ok; _, ok = claimOne(a, servers[i:i+1]) {
			if sleep.For(ctx, 10*time.Millisecond) != nil {
				return ctx.Err()
			}
		}
	}
	return nil
}

// claimGroup claims the group's brokers, and returns them with the best target first.
func (a *attack) claimGroup(ctx context.Context) ([]*testbed.Broker, error) {
	if err := claimAll(ctx, a, a.Cluster.Brokers(a.group)); err != nil {
		return nil, err
	}
	return a.candidates(ctx), nil
}

func startAll(ctx context.Context, brokers []*testbed.Broker) error {
	for _, b := range brokers {
		if err := b.Start(ctx); err != nil {
			return err
		}
	}
	return nil
}

func killAll(brokers []*testbed.Broker) {
	for _, b := range brokers {
		b.Kill()
	}
}

// persist repeats a step of an operator's, which other faults may thwart for a while.
func (a *attack) persist(ctx context.Context, step func() error) error {
	return a.Cluster.Await(ctx, func() error {
		err := step()
		if err != nil {
			_ = sleep.For(ctx, a.Menu.Longest/25)
		}
		return err
	})
}

func (a *attack) begin(format string, args ...any) {
	a.target = fmt.Sprintf(format, args...)
	a.Note("%s %s", a.Kind, a.target)
}

// last waits while the fault lasts.
func (a *attack) last(ctx context.Context) { _ = sleep.For(ctx, a.For) }

func (a *attack) finish() {
	if a.target != "" {
		a.Note("%s %s is over", a.Kind, a.target)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.target != "" {
		a.counts[a.Kind]++
	}
	for _, name := range a.held {
		delete(a.claimed, name)
	}
}
