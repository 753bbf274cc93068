package faults

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/perigeemq/perigee/admin-console/workflow"
	"github.com/perigeemq/perigee/broker"
	"github.com/perigeemq/perigee/proto/sleep"
	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
	"github.com/perigeemq/perigee/tools/lab/internal/history"
	"github.com/perigeemq/perigee/tools/lab/internal/testbed"
)

// This file does what docs/operations.md and docs/scaling.md tell an operator to do, while other faults go on.

// crowded is the number of queues from which a topic is moved to fewer, and not expanded.
const crowded = 7

// nameHeld outlasts the two seconds for which the home takes a group that it has heard from to be running.
const nameHeld = 2500 * time.Millisecond

// reshape expands or moves a topic. Another fault may thwart that, so a failure is only noted.
func (a *attack) reshape(ctx context.Context) {
	name := shuffled(a, a.Load.Topics())[0]
	ctx, cancel := context.WithTimeout(ctx, 2*a.Menu.Longest)
	defer cancel()
	topic, err := a.Load.Admin.Topic(ctx, name)
	if err != nil {
		return
	}
	change, spec := a.Load.Admin.ExpandTopic, admin.ChangeSpec{Topic: name, Queues: len(topic.Queues) + 1 + a.random.IntN(2)}
	if len(topic.Queues) >= crowded || a.random.IntN(2) == 0 {
		change, spec.Queues = a.Load.Admin.MoveTopic, 2+a.random.IntN(3)
	}
	a.begin("%s from %d to %d queues", name, len(topic.Queues), spec.Queues)
	if _, err := change(ctx, spec); err != nil {
		a.Note("the change of %s failed: %v", name, err)
	}
}

// retire empties a group and throws its disks away. So that the trial can go on, a new group then takes its name.
func (a *attack) retire(ctx context.Context) error {
	a.begin("group %s", a.group)
	client := a.Load.Admin
	runner := workflow.New(client)
	for _, step := range []func() error{
		func() error { _, err := client.MarkRetired(ctx, a.group); return err },
		func() error { return a.Load.NoteRetirement(ctx, a.group) },
		func() error {
			r, err := runner.Retire(ctx, workflow.RetireRequest{Group: a.group})
			if err == nil && !r.Done {
				err = fmt.Errorf("group %s is not retired: %s", a.group, r.Next)
			}
			return err
		},
	} {
		if err := a.persist(ctx, step); err != nil {
			return err
		}
	}
	if err := a.tempt(ctx); err != nil {
		return err
	}
	if err := a.foundAgain(ctx); err != nil {
		return err
	}
	for _, topic := range a.Load.Topics() {
		if err := a.persist(ctx, func() error {
			_, err := client.MoveTopic(ctx, admin.ChangeSpec{Topic: topic, Queues: 2 * len(a.Cluster.Groups), Groups: a.Cluster.Groups})
			return err
		}); err != nil {
			return err
		}
	}
	return nil
}

// tempt creates a topic, which must get no queue on the retired group whether or not it asks for one.
func (a *attack) tempt(ctx context.Context) error {
	spec := admin.TopicSpec{Name: "after-retirement", Queues: 2 * len(a.Cluster.Groups)}
	if a.random.IntN(2) == 0 {
		spec.Groups = []string{a.group}
	}
	if topic, err := a.Load.Admin.CreateTopic(ctx, spec); err == nil && slices.Contains(topic.Hosts(), a.group) {
		return history.Violationf(history.RetiredUsed, "a new topic has queues on group %s, which may be switched off", a.group)
	}
	return a.persist(ctx, func() error {
		if err := a.Load.Admin.DeleteTopic(ctx, spec.Name); !errors.Is(err, perigee.ErrTopicNotFound) {
			return err
		}
		return nil
	})
}

func (a *attack) foundAgain(ctx context.Context) error {
	brokers, err := a.claimGroup(ctx)
	if err != nil {
		return err
	}
	a.Note("group %s is switched off", a.group)
	for _, b := range brokers {
		b.Terminate()
		if err := b.Wipe(); err != nil {
			return err
		}
	}
	_ = sleep.For(ctx, nameHeld)
	// With two groups, the other one is the home by now.
	home := a.Cluster.Groups[1-a.Group]
	return a.Cluster.Found(ctx, a.group, "--home="+home)
}

// restore backs a group up, lets it go on for a while, and then loses every replica.
func (a *attack) restore(ctx context.Context) error {
	a.begin("group %s", a.group)
	var remote broker.Remote
	remote.NameServers, remote.Client = a.Load.Admin.Transport()
	backup := a.Cluster.Bed.Disk("backup-" + a.group)
	var since time.Time
	if err := a.persist(ctx, func() error {
		if err := backup.Wipe(); err != nil {
			return err
		}
		since = time.Now()
		_, err := backup.Backup(ctx, broker.BackupConfig{Remote: remote, Group: a.group})
		return err
	}); err != nil {
		return err
	}
	a.last(ctx)
	brokers, err := a.claimGroup(ctx)
	if err != nil {
		return err
	}
	a.Note("group %s is lost", a.group)
	killAll(brokers)
	a.Load.NoteLoss(since)
	// A backup does not know of later leases, so those must have ended. A real restore takes longer than any lease.
	_ = sleep.For(ctx, a.Menu.Longest*2/3)
	first := brokers[0]
	config := broker.RestoreConfig{Node: first.Node, PeerAdvertise: first.PeerAddress, Remote: &remote}
	if a.Menu.Bucket && a.random.IntN(2) == 0 { // or else the objects come back to the disk, and are uploaded later
		b := a.Cluster.Bed.Bucket()
		config.Archive, config.ArchiveEndpoint, config.ArchiveAccessKey, config.ArchiveSecretKey, config.OpenBucket = b.Archive, b.Endpoint, b.AccessKey, b.SecretKey, b.Open
	}
	if err := a.persist(ctx, func() error {
		if err := first.Wipe(); err != nil {
			return err
		}
		_, err := first.Disk.Restore(ctx, backup, config)
		return err
	}); err != nil {
		return err
	}
	first.SetJoin()
	if err := errors.Join(first.Start(ctx), backup.Wipe()); err != nil {
		return err
	}
	// Until it leads, it is the restored broker that gives way to a former replica.
	if _, _, err := a.Cluster.AwaitLeader(ctx, a.group); err != nil {
		return err
	}
	return a.addAgain(ctx, brokers[1:])
}

// addAgain adds the former replicas of a restored group to it. Some are first started on what they held.
func (a *attack) addAgain(ctx context.Context, brokers []*testbed.Broker) error {
	for _, b := range brokers {
		if a.random.IntN(3) == 0 {
			if err := a.mustExit(ctx, b, "as a replica from before the restore"); err != nil {
				return err
			}
		}
		b.SetJoin()
		if err := errors.Join(b.Wipe(), b.Start(ctx)); err != nil {
			return err
		}
		if err := a.persist(ctx, func() error { return a.Load.Admin.AddReplica(ctx, a.group, b.Node, b.PeerAddress) }); err != nil {
			return err
		}
	}
	return nil
}
