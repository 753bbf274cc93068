package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// ErrUpgradeNeeded matches the error of a request that has to wait until some servers are upgraded or started.
var ErrUpgradeNeeded error = errcode.Unsupported

// Finalization says where Finalize left the cluster.
type Finalization struct {
	// FeatureVersion is the latest that any server understands, and so the one that was aimed for.
	FeatureVersion int
	// Groups are by name.
	Groups  []Finalized
	Catalog Finalized
}

// Finalized is the outcome for one broker group, or for the catalog, which has no Name.
type Finalized struct {
	Name string
	// FeatureVersion is the one that it has now, or zero if that is unknown.
	FeatureVersion int
	// Err is why it has not reached the version that was aimed for, or is not known to have.
	Err error
}

// HighestFeatureVersion returns the latest feature version that any server is known to understand.
func (s ClusterStatus) HighestFeatureVersion() (highest int) {
	for _, ns := range s.NameServerStatuses {
		highest = max(highest, ns.HighestFeatureVersion)
	}
	for _, g := range s.Groups {
		for _, r := range g.Replicas {
			highest = max(highest, r.HighestFeatureVersion)
		}
	}
	return highest
}

// Outdated names the servers that are known to understand less than HighestFeatureVersion.
func (s ClusterStatus) Outdated() []string { return s.below(s.HighestFeatureVersion()) }

// below names the servers that are known to understand less than a feature version.
func (s ClusterStatus) below(highest int) (servers []string) {
	for _, g := range s.Groups {
		for _, r := range g.Replicas {
			if r.HighestFeatureVersion > 0 && r.HighestFeatureVersion < highest {
				servers = append(servers, fmt.Sprintf("broker %s/%s", g.Name, r.Node))
			}
		}
	}
	for _, ns := range s.NameServerStatuses {
		if ns.HighestFeatureVersion > 0 && ns.HighestFeatureVersion < highest {
			servers = append(servers, "the NameServer at "+ns.Address)
		}
	}
	return servers
}

// Silent names the servers that did not answer, and so may be of any release. Those of a Dispensable group are left out.
func (s ClusterStatus) Silent() (servers []string) {
	for _, g := range s.Groups {
		if g.Dispensable {
			continue
		}
		if len(g.Replicas) == 0 {
			servers = append(servers, "broker group "+g.Name)
		}
		for _, r := range g.Replicas {
			if r.Err != nil {
				servers = append(servers, fmt.Sprintf("broker %s/%s", g.Name, r.Node))
			}
		}
	}
	for _, ns := range s.NameServerStatuses {
		if ns.Err != nil {
			servers = append(servers, "the NameServer at "+ns.Address)
		}
	}
	return servers
}

// checkUpgraded says which servers stand in the way of Finalize.
func (s ClusterStatus) checkUpgraded() error {
	to, outdated, silent := s.HighestFeatureVersion(), strings.Join(s.Outdated(), ", "), strings.Join(s.Silent(), ", ")
	switch {
	case !s.Unfinalized() && outdated != "":
		return errcode.New(errcode.Unsupported, "the cluster is at feature version %d already, which not every server understands; upgrade %s", to, outdated)
	case outdated != "":
		return errcode.New(errcode.Unsupported, "nothing was raised to feature version %d; first upgrade %s", to, outdated)
	case s.Unfinalized() && silent != "":
		return errcode.New(errcode.Unsupported, "nothing was raised to feature version %d, since not every server answers; first start %s", to, silent)
	}
	return nil
}

// Unfinalized reports whether the catalog or a broker group is known to be below HighestFeatureVersion.
func (s ClusterStatus) Unfinalized() bool {
	highest := s.HighestFeatureVersion()
	return s.CatalogFeatureVersion < highest ||
		slices.ContainsFunc(s.Groups, func(g BrokerGroupStatus) bool { return g.FeatureVersion > 0 && g.FeatureVersion < highest })
}

// Finalize ends an upgrade: it raises the feature version of every broker group, and then the catalog's. After
// that no broker or NameServer can be put back to an earlier release. It is safe to repeat.
//
// While a server runs an earlier release than the others, or does not answer, it changes nothing, and the error
// is ErrUpgradeNeeded with their names. The result holds also with an error, unless it has no Groups.
func (c *Client) Finalize(ctx context.Context) (Finalization, error) {
	status, err := c.ClusterStatus(ctx)
	if err != nil {
		return Finalization{}, err
	}
	status.Groups = slices.DeleteFunc(status.Groups, func(g BrokerGroupStatus) bool { return g.Dispensable && !g.Writable() })
	to := status.HighestFeatureVersion()
	out := Finalization{FeatureVersion: to, Catalog: Finalized{FeatureVersion: status.CatalogFeatureVersion}}
	for _, g := range status.Groups {
		out.Groups = append(out.Groups, Finalized{Name: g.Name, FeatureVersion: g.FeatureVersion})
	}
	if err := status.checkUpgraded(); err != nil {
		out.refuse(err)
		return out, err
	}

	// The home's call raises the catalog too, so it comes last.
	others := slices.DeleteFunc(slices.Clone(status.Groups), func(g BrokerGroupStatus) bool { return g.Name == status.Home })
	outcomes, _ := inParallel(others, func(g BrokerGroupStatus) (Finalized, error) { return c.finalizeGroup(ctx, g, to, false), nil })
	if i := slices.IndexFunc(status.Groups, func(g BrokerGroupStatus) bool { return g.Name == status.Home }); i >= 0 {
		behind := out.Catalog.FeatureVersion < to
		home := c.finalizeGroup(ctx, status.Groups[i], to, behind)
		if behind {
			out.Catalog = catalogOutcome(out.Catalog.FeatureVersion, to, home.Err)
		}
		if home.FeatureVersion >= to {
			home.Err = nil
		}
		outcomes = slices.Insert(outcomes, i, home)
	}
	out.Groups = outcomes
	return out, out.err()
}

func catalogOutcome(before, to int, err error) Finalized {
	switch {
	case err == nil:
		return Finalized{FeatureVersion: to}
	case errcode.Of(err).Uncertain():
		return Finalized{Err: err}
	}
	return Finalized{FeatureVersion: before, Err: err}
}

func (f *Finalization) refuse(why error) {
	for i := range f.Groups {
		if f.Groups[i].FeatureVersion < f.FeatureVersion {
			f.Groups[i].Err = why
		}
	}
	if f.Catalog.FeatureVersion < f.FeatureVersion {
		f.Catalog.Err = why
	}
}

func (f *Finalization) err() error {
	var errs []error
	for _, g := range f.Groups {
		errs = append(errs, g.Err)
	}
	if !slices.Contains(errs, f.Catalog.Err) { // it is the home's, if that was not raised either
		errs = append(errs, f.Catalog.Err)
	}
	return errors.Join(errs...)
}

// finalizeGroup raises one broker group. With forCatalog it makes the call even if the group has the version already,
// since the home's call also raises the catalog.
func (c *Client) finalizeGroup(ctx context.Context, g BrokerGroupStatus, to int, forCatalog bool) Finalized {
	out := Finalized{Name: g.Name, FeatureVersion: g.FeatureVersion}
	switch {
	case g.FeatureVersion >= to && !forCatalog:
		return out
	case !slices.ContainsFunc(g.Replicas, func(r ReplicaStatus) bool { return r.Err == nil }):
		out.Err = errcode.New(errcode.Unsupported, "the feature version of broker group %s is unknown, since none of its brokers answers; start them", g.Name)
		return out
	}
	// The home's leader waits a moment for the word of the other groups.
	policy := cluster.Policy{Timeout: 15 * time.Second}
	if _, out.Err = cluster.CallWith(ctx, c.cluster.Group(g.Name), policy, c.cluster.Broker.Finalize, &wire.Empty{}); errors.Is(out.Err, errcode.Forbidden) {
		return out
	}
	// The group may have been raised although the call failed, or have had a leader that aimed lower.
	var replicas []*wire.Replica
	for _, r := range g.Replicas {
		replicas = append(replicas, &wire.Replica{Node: r.Node, Address: r.Address})
	}
	now := featureOf(c.askReplicas(ctx, g.Name, replicas, true))
	if out.FeatureVersion = now; now < to {
		out.Err = cmp.Or[error](out.Err, errcode.New(errcode.OutcomeUnknown, "broker group %s does not show feature version %d; ask again", g.Name, to))
	}
	return out
}

// featureOf returns a group's feature version: the highest that a replica has applied, or zero if none that has a
// log answered.
func featureOf(reports []report) (version int) {
	for _, r := range reports {
		if r.status != nil && r.status.LastIndex > 0 {
			version = max(version, int(feature.Reported(r.status.FeatureVersion)))
		}
	}
	return version
}

// nameOutdated returns err, or if that says that a call is unsupported, the servers below the version that it needs.
// A broker of the first release knows neither the call nor the other servers' versions.
func (c *Client) nameOutdated(ctx context.Context, err error, needed feature.Version) error {
	if !errors.Is(err, errcode.Unsupported) {
		return err
	}
	return cmp.Or(c.outdated(ctx, needed), err)
}

// outdated returns an error that names the servers which are known to be below a version, if there are any.
func (c *Client) outdated(ctx context.Context, needed feature.Version) error {
	status, _ := c.ClusterStatus(ctx) // without one, none is known
	if old := status.below(int(needed)); len(old) > 0 {
		return errcode.New(errcode.Unsupported, "nothing was changed, since this needs feature version %d; first upgrade %s", needed, strings.Join(old, ", "))
	}
	return nil
}

// checkRaisable fails if some server is below a feature version. It comes before a change that raises the version of each
// broker group separately, since that must not succeed on only some of them.
func (c *Client) checkRaisable(ctx context.Context, needed feature.Version) error {
	info, err := c.cluster.Info(ctx)
	if err != nil || feature.Reported(info.CatalogFeatureVersion) >= needed {
		return err
	}
	return c.outdated(ctx, needed)
}
