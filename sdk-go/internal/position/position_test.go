package position

import (
	"errors"
	"testing"
	"time"

	"github.com/perigeemq/perigee/proto/errcode"
	"github.com/perigeemq/perigee/proto/msgid"
)

var noon = time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)

func TestParse(t *testing.T) {
	id := msgid.ID{Cluster: 1, Group: 2, Epoch: 3, Ordinal: 4}
	for text, want := range map[string]Position{
		"earliest":                  {},
		"latest":                    Latest(),
		"15m":                       AtTime(noon.Add(-15 * time.Minute)),
		"2026-01-02T13:00:00+01:00": AtTime(noon),
		"3:120":                     AtOffset(3, 120),
		"id:" + id.String():         AtID(id),
		"key:a:b c":                 AtKey("a:b c"),
	} {
		if got, err := Parse(text, noon); err != nil || got != want {
			t.Errorf("Parse(%q) = %v, %v; want %v", text, got, err, want)
		}
	}
	for _, text := range []string{"", "first", "0", "12", "-5m", "3:", ":3", "-1:3", "3:-1", "4294967296:0", "id:12", "key:", "2026-01-02"} {
		if _, err := Parse(text, noon); !errors.Is(err, errcode.InvalidArgument) {
			t.Errorf("Parse(%q) gives the error %v", text, err)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, text := range []string{"latest", "1h30m", "2026-01-02T15:04:05.678Z", "1:2", "key:k", "id:" + msgid.ID{}.String()} {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		p, err := Parse(text, noon)
		if err != nil || time.UnixMilli(p.time).UTC().Year() > 9999 {
			return
		}
		if again, err := Parse(p.String(), noon); err != nil || again != p {
			t.Fatalf("%q reads as %v, and that as %v, %v", text, p, again, err)
		}
	})
}
