package catalog

import (
	"cmp"
	"maps"
	"slices"

	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/feature"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/proto/wire"
)

const (
	// The bounds of a quota's rate, in bytes a second, inclusive. The lower one catches a number whose unit was left out.
	MinRate = 1 << 10
	MaxRate = 1 << 40
	// MaxQuotaUsers is how many users' quotas a catalog records, deleted ones included.
	MaxQuotaUsers = 10_000
)

// Limits reports whether a quota, which may be nil, limits anything.
func Limits(q *wire.Quota) bool { return q != nil && (q.SendRate > 0 || q.ConsumeRate > 0) }

// CheckRate refuses a rate that no quota could have. Zero is no limit.
func CheckRate(rate int64) error {
	if rate != 0 && (rate < MinRate || rate > MaxRate) {
		return errcode.New(errcode.InvalidArgument, "a quota is from %s to %s a second, not %d bytes", units.Size(MinRate), units.Size(MaxRate), rate)
	}
	return nil
}

// HasQuotas reports whether any user or live topic is limited.
func (c *Catalog) HasQuotas() bool { return c.limited > 0 }

// HostCount returns how many broker groups have a queue.
func (c *Catalog) HostCount() int { return len(c.hosted) }

// UserQuota returns the record of a user's quota, or nil.
func (c *Catalog) UserQuota(user string) *wire.UserQuota { return c.userQuotas[user] }

// QuotaUsers returns how many such records there are.
func (c *Catalog) QuotaUsers() int { return len(c.userQuotas) }

// NextUserQuota returns the delta that makes the next version, in which a record is added or replaced. It sets the
// record's Version.
func (c *Catalog) NextUserQuota(record *wire.UserQuota) *wire.CatalogDelta {
	delta := c.nextDelta()
	record.Version, delta.Quotas = delta.Version, []*wire.UserQuota{record}
	return delta
}

// quotasSince returns the records of a later version, by user.
func (c *Catalog) quotasSince(version int64) (records []*wire.UserQuota) {
	for record := range maps.Values(c.userQuotas) {
		if record.Version > version {
			records = append(records, record)
		}
	}
	slices.SortFunc(records, func(a, b *wire.UserQuota) int { return cmp.Compare(a.User, b.User) })
	return records
}

func (c *Catalog) takeQuotas(records []*wire.UserQuota) {
	for _, record := range records {
		if record.Version <= c.version {
			continue
		}
		if c.userQuotas == nil {
			c.userQuotas = make(map[string]*wire.UserQuota)
		}
		if old := c.userQuotas[record.User]; old != nil {
			c.countLimited(old.Quota, -1)
		}
		c.userQuotas[record.User] = record
		c.countLimited(record.Quota, 1)
	}
}

func (c *Catalog) countLimited(q *wire.Quota, by int) {
	if Limits(q) {
		c.limited += by
	}
}

func checkQuotas(records []*wire.UserQuota) error {
	if len(records) > MaxQuotaUsers {
		return errcode.New(errcode.LimitReached, "a catalog with the quotas of %d users; the limit is %d", len(records), MaxQuotaUsers)
	}
	for _, record := range records {
		if err := names.User.Check(record.User); err != nil {
			return err
		}
		if record.Quota == nil {
			return errcode.New(errcode.InvalidArgument, "the record of user %s has no quota", record.User)
		}
	}
	return nil
}

// CheckQuotaFeature keeps a quota out of a catalog that some server would copy without it.
func (c *Catalog) CheckQuotaFeature(q *wire.Quota) error {
	if q != nil && c.Feature() < feature.Quotas {
		return errcode.New(errcode.Unsupported, "a quota needs feature version %d, and the catalog is at %d", feature.Quotas, c.Feature())
	}
	return nil
}

// withLaterQuota is withLaterRetention for a topic's quota.
func withLaterQuota(topic, other *wire.Topic) *wire.Topic {
	if other.Quota == nil || topic.Quota != nil && other.Quota.Changed <= topic.Quota.Changed {
		return topic
	}
	merged := *topic
	merged.Quota = other.Quota
	return &merged
}

// disputedQuotas returns the later form of each user's quota that ours lacks, or that theirs lacks and would not be sent.
func disputedQuotas(ours, theirs *wire.CatalogDelta) (disputed []*wire.UserQuota) {
	own, other := quotasByUser(ours), quotasByUser(theirs)
	for _, t := range theirs.Quotas {
		if o := own[t.User]; o == nil || t.Quota.Changed > o.Quota.Changed {
			disputed = append(disputed, t)
			delete(own, t.User)
		}
	}
	for _, o := range ours.Quotas {
		if t := other[o.User]; own[o.User] == o && o.Version <= theirs.Version && (t == nil || !same(o, t)) {
			disputed = append(disputed, o)
		}
	}
	return disputed
}

func quotasByUser(whole *wire.CatalogDelta) map[string]*wire.UserQuota {
	byUser := make(map[string]*wire.UserQuota, len(whole.Quotas))
	for _, record := range whole.Quotas {
		byUser[record.User] = record
	}
	return byUser
}
