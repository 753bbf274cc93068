package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// changed tells of a change to a broker group.
func (a *app) changed(action, group, node, note string) error {
	if a.json {
		return a.printJSON(struct {
			Action string `json:"action"`
			Group  string `json:"broker_group"`
			Node   string `json:"node"`
		}{action, group, node})
	}
	a.note("%s Next: perigee cluster status", note)
	return nil
}

func peerAddressFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("peer-address", "", "the new broker's peer address, as `HOST:PORT` (default: the one it registered)")
}

// addReplica has no time limit, because copying a log can take hours.
func (a *app) addReplica(ctx context.Context, client *admin.Client, group, node, peerAddress string) error {
	a.note("Adding %s to group %s. It votes once it has copied the log.", node, group)
	return client.AddReplica(ctx, group, node, peerAddress)
}

func (a *app) addReplicaCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "add-replica GROUP NODE",
		Short:   "Add a running broker to its group",
		Long:    "Start the new broker first, with --join. Returns once it has caught up and votes. Safe to interrupt and repeat.",
		Example: "  perigee-broker --dir /data --group a --node n4 --join ...\n  perigee cluster add-replica a n4",
		Args:    arguments(names.BrokerGroup, names.Node),
	}
	peerAddress := peerAddressFlag(cmd)
	cmd.RunE = a.withAdmin(func(_ context.Context, client *admin.Client, args []string) error {
		group, node := args[0], args[1]
		if err := a.addReplica(cmd.Context(), client, group, node, *peerAddress); err != nil {
			return err
		}
		return a.changed("added", group, node, fmt.Sprintf("Added %s to group %s.", node, group))
	})
	return cmd
}

func (a *app) removeReplicaCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "remove-replica GROUP NODE",
		Short: "Take a broker, running or not, out of its group",
		Args:  arguments(names.BrokerGroup, names.Node),
	}
	yes := yesFlag(cmd)
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
		return a.confirm(cmd.Context(), *yes, fmt.Sprintf("remove %s from group %s", args[1], args[0]))
	}
	cmd.RunE = a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
		group, node := args[0], args[1]
		if err := checkMember(ctx, client, group, node); err != nil {
			return err
		}
		if err := client.RemoveReplica(ctx, group, node); err != nil {
			return err
		}
		return a.changed("removed", group, node, fmt.Sprintf("Removed %s from group %s; its process can be stopped.", node, group))
	})
	return cmd
}

func (a *app) replaceReplicaCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replace-replica GROUP OLD NEW",
		Short: "Add a running broker to a group, then remove another",
		Long:  "Start NEW first, with --join. OLD leaves only after NEW has caught up, so the group never has fewer copies.",
		Args:  arguments(names.BrokerGroup, names.Node, names.Node),
	}
	yes, peerAddress := yesFlag(cmd), peerAddressFlag(cmd)
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
		if args[1] == args[2] {
			return usagef("OLD and NEW are both %s; a broker that lost its disk needs only to be started again", args[1])
		}
		return a.confirm(cmd.Context(), *yes, fmt.Sprintf("add %s to group %s and remove %s", args[2], args[0], args[1]))
	}
	cmd.RunE = a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
		group, old, node := args[0], args[1], args[2]
		if err := checkMember(ctx, client, group, old); err != nil {
			return err
		}
		if err := a.addReplica(cmd.Context(), client, group, node, *peerAddress); err != nil {
			return err
		}
		ctx, cancel := a.bounded(cmd.Context())
		defer cancel()
		if err := client.RemoveReplica(ctx, group, old); err != nil {
			return fmt.Errorf("added %s, but could not remove %s; repeat the command: %w", node, old, err)
		}
		return a.changed("replaced", group, node, fmt.Sprintf("Replaced %s by %s in group %s.", old, node, group))
	})
	return cmd
}

func groupStatus(ctx context.Context, client *admin.Client, group string) (admin.BrokerGroupStatus, error) {
	status, err := client.ClusterStatus(ctx)
	if err != nil {
		return admin.BrokerGroupStatus{}, err
	}
	if i := slices.IndexFunc(status.Groups, func(g admin.BrokerGroupStatus) bool { return g.Name == group }); i >= 0 {
		return status.Groups[i], nil
	}
	return admin.BrokerGroupStatus{}, fmt.Errorf("there is no broker group %q; perigee cluster status lists them", group)
}

// checkMember catches a mistyped node, whose removal the broker would take for a repeat and call done.
func checkMember(ctx context.Context, client *admin.Client, group, node string) error {
	status, err := groupStatus(ctx, client, group)
	if err == nil && !slices.ContainsFunc(status.Replicas, func(r admin.ReplicaStatus) bool { return r.Node == node }) {
		err = fmt.Errorf("group %s has no replica %q; perigee cluster status lists them", group, node)
	}
	return err
}

func (a *app) transferCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "transfer GROUP [NODE]",
		Short: "Hand a group's leadership to NODE, or to the best follower",
		Args:  arguments(names.BrokerGroup, names.Node),
		RunE: a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
			group, node := args[0], append(args, "")[1]
			if err := client.TransferLeadership(ctx, group, node); err != nil {
				return err
			}
			return a.changed("transferred", group, node, fmt.Sprintf("Handed over the leadership of group %s.", group))
		}),
	}
}

func (a *app) forceRecoverCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "force-recover GROUP NODE",
		Short: "Let a replica vote although it may have lost the end of its log",
		Long: `After a power cut, a group waits for all its replicas, to take the longest log. If one will never
return, this lets the group go on without it. Acknowledged messages may be lost; consumers are told which.`,
		Args: arguments(names.BrokerGroup, names.Node),
	}
	yes := yesFlag(cmd)
	cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
		return a.confirm(cmd.Context(), *yes, fmt.Sprintf("let %s of group %s vote, which may lose acknowledged messages", args[1], args[0]))
	}
	cmd.RunE = a.withAdmin(func(ctx context.Context, client *admin.Client, args []string) error {
		group, node := args[0], args[1]
		if err := client.ForceRecover(ctx, group, node); err != nil {
			return err
		}
		return a.changed("recovered", group, node, fmt.Sprintf("%s of group %s may vote again.", node, group))
	})
	return cmd
}
