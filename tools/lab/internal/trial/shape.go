package trial

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/perigeemq/perigee/tools/lab/internal/faults"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
	"github.com/perigeemq/perigee/tools/lab/internal/workload"
)

// These make a fault and its recovery take a second or two. With a shorter timeout, the brokers' probes give up
// before the forwarders have had their turn on a busy machine, and no group stays whole.
const (
	electionTimeout = time.Second
	longestFault    = 5 * electionTimeout / 2
)

// The brokers' own defaults, and the retention of shapes that are Expiring or Archiving.
const (
	defaultElectionTimeout = 2 * time.Second
	defaultRetention       = 72 * time.Hour
	shortRetention         = 15 * time.Second
	briefRetention         = 5 * time.Second
)

// Shape is the cluster and the workload of a trial.
type Shape struct {
	Groups   int  `json:"groups"`
	Replicas int  `json:"replicas"`
	Sync     bool `json:"sync,omitempty"`
	// Defaults gives the brokers no setting but those that the rest of the shape needs. Faults then last twice as long.
	Defaults bool `json:"defaults,omitempty"`
	// Blackouts lets a whole group lose power although it flushes late, and Restores has groups restored from backups.
	// The last messages before each may then be lost, and what is checked is that consumers are told and skip
	// nothing new. Both exclude Expiring and Reshaping.
	Blackouts bool `json:"blackouts,omitempty"`
	Restores  bool `json:"restores,omitempty"`
	// Expiring has retention delete segments during the trial.
	Expiring bool `json:"expiring,omitempty"`
	// Archiving is Expiring with topics beside the usual ones that have policies of their own, so that much is archived.
	// With Restores those policies are fixed and lose nothing. Bucket has the objects uploaded, if the bed can.
	Archiving bool `json:"archiving,omitempty"`
	Bucket    bool `json:"bucket,omitempty"`
	// Reshaping is for the script Reshape, and adds the faults that reshape and retire. It needs two groups.
	Reshaping bool `json:"reshaping,omitempty"`
	// Upgrading starts every server as the last release, if the bed can.
	Upgrading bool `json:"upgrading,omitempty"`
	// Features adds consumer groups, timers and transactions, and Uses adds to those.
	Features bool          `json:"features,omitempty"`
	Uses     workload.Uses `json:"uses,omitempty"`
	// Secure turns on TLS and authentication.
	Secure bool `json:"secure,omitempty"`
}

var shapes = []Shape{
	{Groups: 1, Replicas: 3},
	{Groups: 2, Replicas: 3, Expiring: true},
	{Groups: 1, Replicas: 3, Sync: true},
	{Groups: 1, Replicas: 5},
	{Groups: 1, Replicas: 3, Blackouts: true},
	{Groups: 1, Replicas: 3, Expiring: true},
	{Groups: 2, Replicas: 3, Reshaping: true, Expiring: true},
	{Groups: 1, Replicas: 3, Sync: true, Expiring: true},
	{Groups: 1, Replicas: 3, Defaults: true},
	{Groups: 1, Replicas: 3, Upgrading: true},
	{Groups: 2, Replicas: 3, Restores: true},
	{Groups: 2, Replicas: 3, Reshaping: true},
	{Groups: 1, Replicas: 1, Defaults: true},
	{Groups: 2, Replicas: 3},
	{Groups: 1, Replicas: 3, Restores: true},
	{Groups: 2, Replicas: 1},
	{Groups: 1, Replicas: 3, Archiving: true},
	{Groups: 1, Replicas: 3, Archiving: true, Bucket: true},
	{Groups: 1, Replicas: 1, Archiving: true},
	{Groups: 1, Replicas: 3, Archiving: true, Bucket: true, Restores: true},
	{Groups: 1, Replicas: 3, Archiving: true, Sync: true},
	{Groups: 2, Replicas: 1, Archiving: true, Bucket: true},
	{Groups: 1, Replicas: 3, Archiving: true, Restores: true},
	{Groups: 2, Replicas: 3, Archiving: true, Reshaping: true},
}

// ShapeOf returns the shape that goes with a seed. Any 24 seeds in a row cover every cluster. The seed also draws
// two of the JobUses, and three others.
func ShapeOf(seed uint64) Shape {
	s := shapes[(seed-1)%uint64(len(shapes))]
	s.Features = true
	random := rand.New(rand.NewPCG(seed, 3))
	for _, bit := range random.Perm(bits.OnesCount(uint(workload.AllUses &^ workload.JobUses)))[:3] {
		s.Uses |= 1 << bit
	}
	for _, bit := range random.Perm(bits.OnesCount(uint(workload.JobUses)))[:2] {
		s.Uses |= workload.Shared << bit
	}
	return s
}

// fit leaves out what the bed cannot do, and the Uses of which nothing is promised in such a trial.
func (s Shape) fit(bed testbed.Bed) Shape {
	s.Upgrading = s.Upgrading && bed.Can(testbed.RunRelease)
	s.Bucket = s.Bucket && bed.Can(testbed.UseBuckets)
	if s.undoes() {
		s.Uses &^= workload.Seeks | workload.Skips | workload.DeadLetters | workload.Latest
	}
	if s.Upgrading { // the release does not ask a queue's owner, and has none of the others
		s.Uses &^= workload.Skips | workload.Shared | workload.SharedOrdered | workload.Orders
	}
	if !s.Features {
		s.Uses &= workload.LargeBodies
	}
	return s
}

// undoes reports whether a fault may undo what an operator did, and where a group began.
func (s Shape) undoes() bool { return s.Blackouts || s.Restores }

func (s Shape) String() string {
	text := fmt.Sprintf("%dx%d", s.Groups, s.Replicas)
	for _, option := range []struct {
		set  bool
		name string
	}{
		{s.Sync, "sync"}, {s.Blackouts, "blackouts"}, {s.Expiring, "expiring"}, {s.Archiving, "archiving"}, {s.Bucket, "bucket"},
		{s.Features, "features"}, {s.Reshaping, "reshaping"},
		{s.Defaults, "defaults"}, {s.Restores, "restores"}, {s.Upgrading, "upgrading"}, {s.Secure, "secure"}, {s.Uses != 0, s.Uses.String()},
	} {
		if option.set {
			text += " " + option.name
		}
	}
	return text
}

// syncs reports whether the brokers flush before they acknowledge. A lone one does by default.
func (s Shape) syncs() bool { return s.Sync || s.Replicas == 1 && !s.Blackouts }

// suits reports whether the shape has what a fault needs, and is promised to survive it.
func (s Shape) suits(k faults.Kind) bool {
	switch k {
	case faults.KillConsumer, faults.RestartConsumer, faults.PauseConsumer, faults.CutConsumer:
		return s.Features
	case faults.Reshape:
		return s.Reshaping
	case faults.Retire: // which would wait for the topic that is kept for ever
		return s.Reshaping && s.Features && !s.Archiving
	case faults.KillInStep, faults.FillInStep:
		return s.Archiving
	case faults.PowerInStep:
		return s.Archiving && s.suits(faults.PowerLoss)
	case faults.BlackoutInStep:
		return s.Archiving && s.suits(faults.Blackout)
	case faults.LoseObject, faults.DamageObject:
		return s.Archiving && s.Replicas > 1
	case faults.BucketDown, faults.BucketSlow, faults.BucketWrong:
		return s.Bucket
	case faults.Restore:
		return s.Restores
	case faults.Upgrade:
		return s.Upgrading
	case faults.Wipe:
		return s.Replicas > 1
	// The release is built without the faults of disks, and makes no promise about clocks and wrong starts.
	case faults.Blackout:
		return !s.Upgrading && (s.syncs() || s.Blackouts)
	case faults.FlipBit, faults.LoseTail, faults.OldCopy, faults.WrongSetting:
		return !s.Upgrading && s.Replicas > 1
	case faults.PowerLoss, faults.FailSyncs: // of a lone broker that flushes late, these are blackouts
		return !s.Upgrading && (s.Replicas > 1 || s.syncs())
	case faults.FillDisk, faults.JumpClock, faults.WrongName, faults.Stray, faults.Twin:
		return !s.Upgrading
	}
	return true
}

// menu returns the faults that suit the shape, out of kinds. The shape has been fitted to the bed.
func (c Config) menu(kinds []faults.Kind) faults.Menu {
	menu := faults.Menu{Groups: c.Shape.Groups, Sync: c.Shape.syncs(), Bucket: c.Shape.Bucket, Longest: longestFault}
	if c.Shape.Defaults {
		menu.Longest *= defaultElectionTimeout / electionTimeout
	}
	menu.Kinds = slices.DeleteFunc(slices.Clone(kinds), func(k faults.Kind) bool { return !c.Shape.suits(k) })
	return menu
}

func (s Shape) retention() time.Duration {
	switch {
	case s.Archiving && !s.undoes(): // or else a message could be deleted, and its offset be used again
		return briefRetention
	case s.Archiving, s.Expiring:
		return shortRetention
	}
	return defaultRetention
}

// flags are the brokers' settings.
func (s Shape) flags() (flags []string) {
	if !s.Defaults {
		flags = []string{
			"--segment-size=128KiB", "--checkpoint-interval=1s", "--election-timeout=" + electionTimeout.String(),
			fmt.Sprintf("--disk-reserve=%d", faults.DiskReserve), "--consumer-lease=1500ms",
			"--transaction-check-after=300ms", "--transaction-check-interval=500ms", "--transaction-checks=1000",
		}
	}
	if s.Sync {
		flags = append(flags, "--flush=sync")
	} else if s.Blackouts {
		flags = append(flags, "--flush=async")
	}
	if s.Expiring || s.Archiving {
		flags = append(flags, "--retention="+s.retention().String())
	}
	if s.Archiving {
		flags = append(flags, "--segment-size=64KiB")
	}
	return flags
}
