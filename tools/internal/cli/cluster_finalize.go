package cli

import (
	"cmp"
	"context"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/perigeemq/perigee/sdk-go/admin"
)

type finalizationJSON struct {
	Finalized      bool            `json:"finalized"`
	FeatureVersion int             `json:"feature_version"`
	Groups         []finalizedJSON `json:"groups"`
	Catalog        finalizedJSON   `json:"catalog"`
}

type finalizedJSON struct {
	Name           string `json:"name,omitempty"`
	FeatureVersion *int   `json:"feature_version"`
	Error          string `json:"error,omitempty"`
}

// knownFeature is a feature version for JSON, in which one that is unknown is null.
func knownFeature(version int) *int {
	if version == 0 {
		return nil
	}
	return &version
}

func featureText(version int) string {
	if version == 0 {
		return "unknown"
	}
	return strconv.Itoa(version)
}

// programText describes a server's program, with the latest feature version that it understands.
func programText(version string, highest int) string {
	if highest == 0 {
		return "unknown"
	}
	return cmp.Or(version, "unknown") + "/" + strconv.Itoa(highest)
}

func (a *app) finalizeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "finalize",
		Short: "End an upgrade by raising the feature version; no broker can be put back afterwards",
		Long: `Raises every broker group, and then the catalog, to the latest feature version that the servers understand.
While any server runs an earlier release or does not answer, it names them and changes nothing.
Exits 0 only if all were raised. Safe to repeat.`,
		Args: arguments(),
		RunE: a.withAdmin(func(ctx context.Context, client *admin.Client, _ []string) error {
			f, err := client.Finalize(ctx)
			if len(f.Groups) == 0 {
				return err
			}
			return cmp.Or(err, a.printFinalization(f, err == nil))
		}),
	}
}

func (a *app) printFinalization(f admin.Finalization, done bool) error {
	if a.json {
		toJSON := func(one admin.Finalized) finalizedJSON {
			return finalizedJSON{one.Name, knownFeature(one.FeatureVersion), errorText(one.Err)}
		}
		out := finalizationJSON{Finalized: done, FeatureVersion: f.FeatureVersion, Catalog: toJSON(f.Catalog)}
		for _, g := range f.Groups {
			out.Groups = append(out.Groups, toJSON(g))
		}
		return a.printJSON(out)
	}
	t := a.table("WHAT", "FEATURE-VERSION")
	for _, g := range f.Groups {
		t.row("group "+g.Name, featureText(g.FeatureVersion))
	}
	t.row("catalog", featureText(f.Catalog.FeatureVersion))
	err := t.end()
	if done {
		a.note("The cluster is at feature version %d, the latest that its servers understand.", f.FeatureVersion)
	}
	return err
}
