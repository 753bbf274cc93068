package workflow

import (
	"context"
	"errors"
	"slices"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

func (r *Runner) releaseMigrating(ctx context.Context, topic admin.Topic, group string) error {
	// A flag cannot be taken back, so a mistyped name must not get one.
	_, err := r.client.DescribeGroup(ctx, group)
	if errors.Is(err, perigee.ErrGroupNotFound) {
		if target, linking := r.client.Linked(ctx, *topic.Successor); linking == nil {
			_, err = target.DescribeGroup(ctx, group)
		}
	}
	marks := admin.Link{ClusterID: topic.Successor.ClusterID, Released: []string{group}, Abandoned: []string{group}}
	if err == nil && topic.Successor.Finished {
		_, err = r.client.MarkMigration(ctx, topic, marks)
	} else if err == nil {
		_, err = r.mark(ctx, topic, marks, false)
	}
	return err
}

// releaseArriving writes the done flag on the new cluster. A group that has it can only be waiting for a change here.
func (r *Runner) releaseArriving(ctx context.Context, topic admin.Topic, group string) error {
	_, err := r.client.DescribeGroup(ctx, group)
	if err == nil && slices.Contains(topic.Origin.Released, group) {
		return r.client.ReleaseGroup(ctx, group, topic.Name)
	} else if err == nil {
		_, err = r.client.MarkMigration(ctx, topic, admin.Link{ClusterID: topic.Origin.ClusterID, Released: []string{group}})
	}
	return err
}

// Release lets a consumer group go on to the new queues although it has not drained the old ones. That
// breaks the order of its keys. In a migration, what it has left on the old cluster is lost to it. It also
// works on the new cluster alone, for when the old one is gone for good.
func (r *Runner) Release(ctx context.Context, name, group string) (Status, error) {
	topic, err := r.client.Topic(ctx, name)
	if err != nil {
		return Status{}, err
	}
	switch {
	case topic.Successor != nil:
		err = r.releaseMigrating(ctx, topic, group)
	case arriving(topic):
		err = r.releaseArriving(ctx, topic, group)
	default:
		err = r.client.ReleaseGroup(ctx, group, topic.Name)
	}
	if err != nil {
		return Status{}, err
	}
	return r.Resume(ctx, name)
}
