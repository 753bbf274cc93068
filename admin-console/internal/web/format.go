package web

import (
	"encoding/json"
	"fmt"
	"html/template"
	"math"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/perigeemq/perigee/admin-console/internal/api"
	"github.com/perigeemq/perigee/internal/units"
)

// functions return no template.HTML or the like, so that all they give is escaped.
var functions = template.FuncMap{
	"path":       url.PathEscape,
	"join":       strings.Join,
	"has":        slices.Contains[[]string],
	"add":        func(a, b int) int { return a + b },
	"list":       func(items ...any) []any { return items },
	"number":     number,
	"count":      count,
	"rate":       rate,
	"bounded":    bounded,
	"advice":     forConsole,
	"size":       size,
	"percent":    func(share float64) string { return fmt.Sprintf("%.0f%%", 100*share) },
	"share":      share,
	"stamp":      func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04:05.000") },
	"when":       func(t time.Time) string { return t.UTC().Format("2006-01-02 15:04 UTC") },
	"seconds":    func(s float64) string { return (time.Duration(s+1) * time.Second).String() },
	"visible":    visible,
	"preview":    preview,
	"shownBody":  func(c api.Content) bodyView { return bodyOf(c, shownBytes) },
	"listedBody": func(c api.Content) bodyView { return bodyOf(c, listedBytes) },
	"rateChart": func(h api.History) chart {
		return chartOf(h, "Throughput", "msg/s", func(s api.Sample) (float64, bool) { return s.Rate, s.RatePartial })
	},
	"lagChart": func(h api.History) chart {
		return chartOf(h, "Lag", "waiting", func(s api.Sample) (float64, bool) { return float64(s.Lag), s.LagPartial })
	},
	"loginTo": func(nameServers []string) api.LoginRequest { return api.LoginRequest{NameServers: nameServers} },
	"json": func(value any) (string, error) {
		text, err := json.Marshal(value)
		return string(text), err
	},
}

// integer takes an integer of any type, or a pointer to one, as templates pass them.
func integer(n any) int64 {
	return reflect.Indirect(reflect.ValueOf(n)).Convert(reflect.TypeFor[int64]()).Int()
}

func number(n any) string { return humanize.Comma(integer(n)) }
func size(n any) string   { return units.Size(integer(n)) }

func count(n any, noun string) string {
	if integer(n) != 1 {
		noun += "s"
	}
	return number(n) + " " + noun
}

// bounded qualifies a figure, such as "0" or "5 letters", that lacks some broker group's share.
func bounded(figure string, partial bool) string {
	switch number, _, _ := strings.Cut(figure, " "); {
	case !partial:
		return figure
	case number == "0":
		return "unknown"
	}
	return "at least " + figure
}

// rate keeps a decimal only where it matters, and is 0 only for none.
func rate(perSecond float64) string {
	if perSecond > 0 {
		perSecond = max(perSecond, 0.1)
	}
	if perSecond < 10 {
		return humanize.Ftoa(math.Round(10*perSecond) / 10)
	}
	return humanize.Commaf(math.Round(perSecond))
}

// share is the width of a bar, in percent. A part that is not zero can be seen.
func share(part, whole int64) int64 {
	if part <= 0 || whole <= 0 {
		return 0
	}
	return min(max(100*part/whole, 1), 100)
}

// visible spells out what would not show, or would reorder the text around it.
func visible(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, width := utf8.DecodeRuneInString(text)
		switch {
		case r == utf8.RuneError && width == 1:
			fmt.Fprintf(&b, `\x%02x`, text[0])
		case unicode.IsControl(r) && r != '\n' && r != '\t', unicode.Is(unicode.Bidi_Control, r):
			b.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		default:
			b.WriteRune(r)
		}
		text = text[width:]
	}
	return b.String()
}
