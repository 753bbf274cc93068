package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/proto/wire/shared"
	"github.com/perigeemq/perigee/sdk-go/internal/cluster"
)

// GroupSettings is what an operator has stored for a consumer group. A field that is nil or zero is not stored. One
// that is stored wins over what the group's consumers are configured with.
type GroupSettings struct {
	// Shared and Ordered fix the group's kind, and consumers of another kind are refused.
	Shared, Ordered *bool
	// MaxRetries is how often a message is delivered again before it is a dead letter. It may be 0.
	MaxRetries *int
	// RetryDelays are the waits before the retries, of which the last repeats: 64 at most, each from 1 ms to a day.
	RetryDelays []time.Duration
	// Invisible is how long a shared group's leases last, from 100 ms to 12 h.
	Invisible time.Duration
}

// GroupSetting names a field of GroupSettings.
type GroupSetting string

// The settings of a group.
const (
	SettingShared      GroupSetting = "shared"
	SettingOrdered     GroupSetting = "ordered"
	SettingMaxRetries  GroupSetting = "max_retries"
	SettingRetryDelays GroupSetting = "retry_delays"
	SettingInvisible   GroupSetting = "invisible"
)

// GroupChange changes some of a group's stored settings, and leaves the others.
type GroupChange struct {
	// Unset are removed, and then those of Set are stored.
	Unset []GroupSetting
	Set   GroupSettings
}

// SetGroup changes a consumer group's stored settings, and returns them all. It makes the group if there is none.
// Running members follow the change.
//
// It fails with perigee.ErrGroupConflict if the group's kind or order would change while it has members or messages in
// flight. Nothing changes unless every broker group answers and agrees. If one fails after that, the error says so,
// and the call is to be repeated. The change then goes to the clusters that the group's topics migrate to or from.
func (c *Client) SetGroup(ctx context.Context, name string, change GroupChange) (GroupSettings, error) {
	settings, err := c.setGroupHere(ctx, name, change)
	if err != nil {
		return GroupSettings{}, err
	}
	if _, err := c.onOtherClusters(ctx, name, func(ctx context.Context, other *Client) (bool, error) {
		_, err := other.DescribeGroup(ctx, name) // so that none is made there
		if err != nil {
			return false, err
		}
		_, err = other.setGroupHere(ctx, name, change)
		return true, err
	}); err != nil {
		return GroupSettings{}, fmt.Errorf("this cluster has the new settings, and another may not, so repeat the change: %w", err)
	}
	return settings, nil
}

func (c *Client) setGroupHere(ctx context.Context, name string, change GroupChange) (GroupSettings, error) {
	if err := names.ConsumerGroup.Check(name); err != nil {
		return GroupSettings{}, err
	}
	if err := change.applyTo(new(wire.GroupSettings)); err != nil {
		return GroupSettings{}, err
	}
	s, err := c.groupService(ctx)
	if err != nil {
		return GroupSettings{}, err
	}
	const tries = 10 // each failure means that another operator's change has gone through
	for try := 1; ; try++ {
		settings, err := s.set(ctx, c.cluster.Shared, name, change)
		if err == nil {
			return settingsFrom(settings), nil
		}
		if !errors.Is(err, errcode.ChangeConflict) || try == tries {
			return GroupSettings{}, err
		}
	}
}

func (s *groupService) set(ctx context.Context, stub shared.Client, name string, change GroupChange) (*wire.GroupSettings, error) {
	d, err := s.describe(ctx, name, nil)
	if err = cmp.Or(err, d.Incomplete); err != nil && !errors.Is(err, errcode.GroupNotFound) {
		return nil, err
	}
	settings := *cmp.Or(d.stored, new(wire.GroupSettings))
	settings.Version++
	if err := change.applyTo(&settings); err != nil {
		return nil, err
	}
	ask := func(hosts []*cluster.Group, dryRun, mayBeOvertaken bool) error {
		request := &wire.SetGroupRequest{Group: &wire.GroupRef{ClusterID: s.clusterID, Group: name}, Settings: &settings, DryRun: dryRun}
		_, errs := inParallel(hosts, func(g *cluster.Group) (*wire.Empty, error) { return cluster.Call(ctx, g, stub.SetGroup, request) })
		return cmp.Or(slices.DeleteFunc(errs, func(err error) bool { return mayBeOvertaken && errors.Is(err, errcode.ChangeConflict) })...)
	}
	if err := ask(s.hosts, true, false); err != nil {
		return nil, err
	}
	// The first broker group decides between changes that are made at once. A later one builds on this one.
	if err := ask(s.hosts[:1], false, false); err != nil {
		return nil, err
	}
	if err := ask(s.hosts[1:], false, true); err != nil {
		return nil, fmt.Errorf("only some broker groups have the new settings, so repeat the change: %w", err)
	}
	return &settings, nil
}

// applyTo checks only that the values fit their fields. The brokers have the limits.
func (c GroupChange) applyTo(s *wire.GroupSettings) error {
	for _, setting := range c.Unset {
		switch setting {
		case SettingShared:
			s.Shared = nil
		case SettingOrdered:
			s.Ordered = nil
		case SettingMaxRetries:
			s.MaxRetries = nil
		case SettingRetryDelays:
			s.RetryDelaysMs = nil
		case SettingInvisible:
			s.InvisibleMs = nil
		default:
			return errcode.New(errcode.InvalidArgument, "a group has no setting %.40q; it has shared, ordered, max_retries, retry_delays and invisible", setting)
		}
	}
	set := c.Set
	s.Shared, s.Ordered = cmp.Or(set.Shared, s.Shared), cmp.Or(set.Ordered, s.Ordered)
	if n := set.MaxRetries; n != nil {
		if *n < 0 || *n > math.MaxInt32 {
			return errcode.New(errcode.InvalidArgument, "the most retries are %d; give a number from 0 to %d", *n, math.MaxInt32)
		}
		s.MaxRetries = new(int32(*n))
	}
	for _, d := range append([]time.Duration{set.Invisible}, set.RetryDelays...) {
		if d < 0 || d%time.Millisecond != 0 {
			return errcode.New(errcode.InvalidArgument, "a group's settings take whole milliseconds above zero, and not %v", d)
		}
	}
	if set.Invisible > math.MaxInt32*time.Millisecond {
		return errcode.New(errcode.InvalidArgument, "the invisible time is %v; it must be from 100ms to 12h", set.Invisible)
	}
	if set.Invisible != 0 {
		s.InvisibleMs = new(int32(set.Invisible.Milliseconds()))
	}
	if len(set.RetryDelays) > 0 {
		s.RetryDelaysMs = nil
		for _, d := range set.RetryDelays {
			s.RetryDelaysMs = append(s.RetryDelaysMs, d.Milliseconds())
		}
	}
	return nil
}

func settingsFrom(s *wire.GroupSettings) (settings GroupSettings) {
	if s == nil {
		return settings
	}
	settings = GroupSettings{Shared: s.Shared, Ordered: s.Ordered, Invisible: time.Duration(s.GetInvisibleMs()) * time.Millisecond}
	if s.MaxRetries != nil {
		settings.MaxRetries = new(int(*s.MaxRetries))
	}
	for _, ms := range s.RetryDelaysMs {
		settings.RetryDelays = append(settings.RetryDelays, time.Duration(ms)*time.Millisecond)
	}
	return settings
}

// latestSettings returns nil if no broker group has any.
func latestSettings(shares []*wire.GroupDescription) (latest *wire.GroupSettings) {
	for _, share := range shares {
		if s := share.Settings; s != nil && (latest == nil || s.Version > latest.Version) {
			latest = s
		}
	}
	return latest
}
