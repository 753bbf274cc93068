package faults

import (
	"fmt"
	"slices"
	"strings"
)

// Kind is a sort of fault.
type Kind string

const (
	Kill    Kind = "kill"
	Restart Kind = "restart" // by SIGTERM
	Pause   Kind = "pause"

	Isolate     Kind = "isolate"      // one broker from the rest of its group
	Split       Kind = "split"        // a minority from the majority
	CutLink     Kind = "cut-link"     // between two brokers, while the others reach both
	Mute        Kind = "mute"         // nothing that a broker sends reaches its group
	Deafen      Kind = "deafen"       // nothing that its group sends reaches a broker
	Firewall    Kind = "firewall"     // calls fail in one direction and work in the other
	CutClients  Kind = "cut-clients"  // between a broker and all clients
	DropAnswers Kind = "drop-answers" // clients' requests arrive, and the answers do not
	SlowLinks   Kind = "slow-links"

	PowerLoss Kind = "power-loss"
	Blackout  Kind = "blackout" // a power loss on every replica of a group
	Wipe      Kind = "wipe"
	FlipBit   Kind = "flip-bit"
	FillDisk  Kind = "fill-disk"
	FailSyncs Kind = "fail-syncs"

	// LoseTail and OldCopy make a replica forget what it has acknowledged, and then leave it alone with those that
	// never had that.
	LoseTail Kind = "lose-tail" // by a power loss
	OldCopy  Kind = "old-copy"  // by an earlier copy of its directory

	// These four wait for a stage of the archive's work, and strike just there.
	KillInStep     Kind = "kill-in-step"
	PowerInStep    Kind = "power-in-step"
	BlackoutInStep Kind = "blackout-in-step"
	FillInStep     Kind = "fill-in-step"

	LoseObject   Kind = "lose-object" // its file, on one replica
	DamageObject Kind = "damage-object"

	BucketDown  Kind = "bucket-down"
	BucketSlow  Kind = "bucket-slow"
	BucketWrong Kind = "bucket-wrong" // it garbles, drops and disowns what it is given and asked for

	JumpClock Kind = "jump-clock" // of a broker or a NameServer

	WrongName    Kind = "wrong-name"    // a broker is started under another cluster's, group's or node's
	WrongSetting Kind = "wrong-setting" // a broker leads with settings that would delete everything
	Stray        Kind = "stray"         // an empty broker is started for a group, without --join
	Twin         Kind = "twin"          // a copy of a running broker is started

	Reshape Kind = "reshape" // a topic is expanded or moved
	Retire  Kind = "retire"  // a group is retired, switched off, and founded again
	Restore Kind = "restore" // a group is lost, and restored from a backup
	Upgrade Kind = "upgrade" // servers are upgraded or put back, and in the end the upgrade is finalized

	KillNameServer Kind = "kill-nameserver"
	Transfer       Kind = "transfer"

	KillConsumer    Kind = "kill-consumer"
	RestartConsumer Kind = "restart-consumer"
	PauseConsumer   Kind = "pause-consumer"
	CutConsumer     Kind = "cut-consumer" // from every broker, while the other consumers go on
)

// rivalry says which faults must not meet in one round. A round with any such fault begins only once the cluster has
// recovered.
type rivalry int

const (
	none rivalry = iota
	// forgetting can take from a replica what it has acknowledged, or its say in what is kept. A group has one at a time.
	forgetting
	// unflushed is forgetting, unless the brokers flush before they acknowledge.
	unflushed
	// clocks and operations are each one at a time in the cluster.
	clocks
	operations
	// everything has a round to itself.
	everything
)

// traits are what a plan must know of a kind.
type traits struct {
	kind   Kind
	weight int
	// brief is set if the others react without a timeout, so that the fault need not last long.
	brief   bool
	rivalry rivalry
}

var catalog = []traits{
	{kind: Kill, weight: 8, brief: true},
	{kind: Restart, weight: 4, brief: true},
	{kind: Pause, weight: 4},
	{kind: Isolate, weight: 4},
	{kind: Split, weight: 1},
	{kind: CutLink, weight: 2},
	{kind: Mute, weight: 2},
	{kind: Deafen, weight: 2},
	{kind: Firewall, weight: 2},
	{kind: CutClients, weight: 2},
	{kind: DropAnswers, weight: 3},
	{kind: SlowLinks, weight: 3},
	{kind: PowerLoss, weight: 8, brief: true, rivalry: unflushed},
	{kind: Blackout, weight: 4, brief: true, rivalry: unflushed},
	{kind: Wipe, weight: 4, brief: true, rivalry: forgetting},
	{kind: FlipBit, weight: 4, brief: true, rivalry: forgetting},
	{kind: FillDisk, weight: 3, brief: true},
	{kind: FailSyncs, weight: 2, rivalry: forgetting},
	{kind: LoseTail, weight: 1, rivalry: forgetting},
	{kind: OldCopy, weight: 1, rivalry: forgetting},
	{kind: KillInStep, weight: 6, brief: true},
	{kind: PowerInStep, weight: 8, brief: true, rivalry: unflushed},
	{kind: BlackoutInStep, weight: 6, brief: true, rivalry: unflushed},
	{kind: FillInStep, weight: 6},
	{kind: LoseObject, weight: 2, brief: true, rivalry: forgetting},
	{kind: DamageObject, weight: 3, brief: true, rivalry: forgetting},
	{kind: BucketDown, weight: 3},
	{kind: BucketSlow, weight: 2},
	{kind: BucketWrong, weight: 5},
	{kind: JumpClock, weight: 5, rivalry: clocks},
	{kind: WrongName, weight: 1, brief: true},
	{kind: WrongSetting, weight: 2, rivalry: forgetting},
	{kind: Stray, weight: 2, brief: true},
	{kind: Twin, weight: 1, rivalry: everything},
	{kind: Reshape, weight: 10, rivalry: operations},
	{kind: Retire, weight: 5, rivalry: operations},
	{kind: Restore, weight: 8, brief: true, rivalry: forgetting},
	{kind: Upgrade, weight: 16, brief: true, rivalry: operations},
	{kind: KillNameServer, weight: 3, brief: true},
	{kind: Transfer, weight: 3},
	{kind: KillConsumer, weight: 3, brief: true},
	{kind: RestartConsumer, weight: 3, brief: true},
	{kind: PauseConsumer, weight: 3},
	{kind: CutConsumer, weight: 3},
}

// Kinds returns every kind.
func Kinds() []Kind {
	var kinds []Kind
	for _, t := range catalog {
		kinds = append(kinds, t.kind)
	}
	return kinds
}

// ParseKinds reads a list of kinds with commas between them.
func ParseKinds(text string) (kinds []Kind, err error) {
	for name := range strings.SplitSeq(text, ",") {
		if !slices.Contains(Kinds(), Kind(name)) {
			return nil, fmt.Errorf("there is no fault %q", name)
		}
		kinds = append(kinds, Kind(name))
	}
	return kinds, nil
}
