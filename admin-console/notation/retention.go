package notation

import (
	"fmt"
	"strings"
	"time"

	"github.com/perigeemq/perigee/internal/catalog"
	"github.com/perigeemq/perigee/internal/units"
	"github.com/perigeemq/perigee/proto/names"
	"github.com/perigeemq/perigee/sdk-go/admin"
)

// The parsers of a topic's retention return a field of an admin.RetentionChange. Each takes this word for the default.
const byDefault = "default"

// ParseRetention reads an age such as "7d", or "forever" or "default".
func ParseRetention(text string) (*time.Duration, error) {
	if text == byDefault {
		return new(time.Duration), nil
	}
	age, err := units.ParseRetention(text)
	if err == nil && age < catalog.MinRetention {
		err = fmt.Errorf("a topic's retention is %s at least, not %s", units.Retention(catalog.MinRetention), units.Retention(age))
	}
	return &age, err
}

// ParseRetentionBytes reads a size such as "10GiB", or "none" or "default".
func ParseRetentionBytes(text string) (*int64, error) {
	if text == byDefault || text == "none" {
		return new(int64), nil
	}
	bytes, err := units.ParseSize(text)
	if err != nil || bytes < catalog.MinRetentionBytes || bytes > catalog.MaxRetentionBytes {
		err = fmt.Errorf("%.40q is not a size from %s to %s; write one such as 10GiB, or none for no cap",
			text, units.Size(catalog.MinRetentionBytes), units.Size(catalog.MaxRetentionBytes))
	}
	return &bytes, err
}

// ParseUnread reads "keep", "drop" or "default", and returns whether unread messages may be dropped.
func ParseUnread(text string) (*bool, error) {
	if text != "keep" && text != "drop" && text != byDefault {
		return nil, fmt.Errorf("%.40q is neither keep nor drop", text)
	}
	return new(text == "drop"), nil
}

// FormatAge writes how long a topic keeps messages, as ParseRetention reads it. For a topic without an age of its own
// that is defaultAge, or "default" if that is zero.
func FormatAge(r admin.Retention, defaultAge time.Duration) string {
	switch {
	case r.Age != 0:
		return units.Retention(r.Age)
	case defaultAge != 0:
		return units.Retention(defaultAge)
	}
	return byDefault
}

// FormatUnread writes what ParseUnread reads.
func FormatUnread(r admin.Retention) string {
	if r.DropUnread {
		return "drop"
	}
	return "keep"
}

// FormatRetention writes a whole retention for people: "7d; unread messages stay; at most 10 GiB on each broker group, read or not".
func FormatRetention(r admin.Retention, defaultAge time.Duration) string {
	var text strings.Builder
	switch {
	case r.Age != 0:
		text.WriteString(units.Retention(r.Age))
	case defaultAge != 0:
		text.WriteString(units.Retention(defaultAge) + " (the brokers' default)")
	default:
		text.WriteString("the brokers' default")
	}
	switch {
	case r.Age == admin.Forever:
	case r.DropUnread:
		text.WriteString("; unread messages are dropped too")
	default:
		text.WriteString("; unread messages stay")
	}
	if r.Bytes != 0 {
		text.WriteString("; at most " + units.Size(r.Bytes) + " on each broker group, read or not")
	}
	return text.String()
}

// FormatCause names what dropped unread messages, for a sentence that goes "deleted by ...".
func FormatCause(cause admin.DropCause) string {
	switch cause {
	case admin.DroppedByCap:
		return "a size cap"
	case admin.DroppedByPurge:
		return "a purge"
	case admin.DroppedByRetention:
	}
	return "the topic's retention"
}

// FormatLasts writes how long a disk will last, as roughly as that is known: "40 min", "7 h", "12 days".
func FormatLasts(d time.Duration) string {
	const day = 24 * time.Hour
	switch {
	case d < time.Minute:
		return "under 1 min"
	case d < 2*time.Hour:
		return fmt.Sprintf("%d min", d/time.Minute)
	case d < 2*day:
		return fmt.Sprintf("%d h", d/time.Hour)
	case d < 365*day:
		return fmt.Sprintf("%d days", d/day)
	}
	return "over a year"
}

// FormatShortening returns the warning that goes with an expansion or a move, or nothing for nil.
func FormatShortening(topic string, s *admin.Shortening) string {
	if s == nil {
		return ""
	}
	return fmt.Sprintf("Topic %s follows its brokers' retention, which is %s now and only %s on broker group %s. To keep it: perigee topic set %[1]s --retention %[2]s",
		names.Quote(topic), units.Retention(s.Now), units.Retention(s.Age), s.Group)
}
