package cli

import (
	"context"
	"crypto/tls"
	"os"

	"github.com/spf13/cobra"

	perigee "github.com/perigeemq/perigee/sdk-go"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

func (a *app) clientConfig() perigee.Config {
	if a.ownCluster {
		return perigee.Config{NameServers: a.nameServers, IgnoreEnv: true, Logger: a.logger}
	}
	config := perigee.Config{NameServers: a.nameServers, CAFile: a.tlsCA, User: a.user, SecretFile: a.secretFile, Logger: a.logger}
	if a.tls && os.Getenv("PERIGEE_TLS_CA") == "" {
		config.TLS = &tls.Config{}
	}
	return config
}

// onOwnCluster marks a command that starts the cluster that it calls. The credentials of another do not apply.
func (a *app) onOwnCluster(cmd *cobra.Command) *cobra.Command {
	cmd.PreRun = func(*cobra.Command, []string) { a.ownCluster = true }
	return cmd
}

// bounded returns a context for one request, which ends after --timeout.
func (a *app) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, a.timeout)
}

// finishing is bounded for work that must be done after an interrupt too, such as a last commit.
func (a *app) finishing(ctx context.Context) (context.Context, context.CancelFunc) {
	return a.bounded(context.WithoutCancel(ctx))
}

func (a *app) connect(ctx context.Context) (*perigee.Client, error) {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	return perigee.Connect(ctx, a.clientConfig())
}

func (a *app) connectAdmin(ctx context.Context) (*admin.Client, error) {
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	return admin.Connect(ctx, a.clientConfig())
}

// withAdmin makes the RunE of a command that is a request or two. The context of run ends after --timeout;
// a command that prompts or runs long takes cmd.Context() and bounds each request itself.
func (a *app) withAdmin(run func(ctx context.Context, client *admin.Client, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		client, err := a.connectAdmin(cmd.Context())
		if err != nil {
			return err
		}
		defer client.Close()
		ctx, cancel := a.bounded(cmd.Context())
		defer cancel()
		return run(ctx, client, args)
	}
}
