package monitoring

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"gopkg.in/yaml.v3"

	"github.com/perigeemq/perigee/proto/wire"
	"github.com/perigeemq/perigee/tools/lab/internal/fixture"
)

const (
	dashboardPath = "../../../deploy/monitoring/dashboard.json"
	rulesPath     = "../../../deploy/monitoring/alerts.yml"
	docsPath      = "../../../../docs/monitoring.md"
)

// inventory is the metrics that were scraped, by name.
type inventory map[string]*metric

type metric struct {
	histogram bool
	labels    map[string][]string // the values seen of each
}

func (inv inventory) add(scraped families) {
	for name, family := range scraped {
		if inv[name] == nil {
			inv[name] = &metric{histogram: family.GetType() == dto.MetricType_HISTOGRAM, labels: make(map[string][]string)}
		}
		for _, m := range family.Metric {
			for _, label := range m.Label {
				inv[name].labels[label.GetName()] = append(inv[name].labels[label.GetName()], label.GetValue())
			}
		}
	}
}

// series returns the labels that a name has in Prometheus, or nil if there is no such name. A label without
// values may have any.
func (inv inventory) series(name string) map[string][]string {
	labels := map[string][]string{"job": nil, "instance": nil}
	if name == "up" {
		return labels
	}
	if m := inv[name]; m != nil && !m.histogram {
		maps.Copy(labels, m.labels)
		return labels
	}
	for _, suffix := range []string{"_bucket", "_sum", "_count"} {
		if base, cut := strings.CutSuffix(name, suffix); cut && inv[base] != nil && inv[base].histogram {
			if maps.Copy(labels, inv[base].labels); suffix == "_bucket" {
				labels["le"] = nil
			}
			return labels
		}
	}
	return nil
}

var (
	selectorPattern = regexp.MustCompile(`\b([a-zA-Z_]\w*)\s*(\(|\{[^}]*\})?`)
	matcherPattern  = regexp.MustCompile(`(\w+)\s*(=~|!~|!=|=)\s*"([^"]*)"`)
	groupingPattern = regexp.MustCompile(`\b(by|on|without|ignoring)\s*\(([^)]*)\)`)
	rangePattern    = regexp.MustCompile(`\[[^\]]*\]`)
	templatePattern = regexp.MustCompile(`\{\{\s*(?:\$labels\.)?(\w+)\s*\}\}`)
)

// checkQuery looks for names that do not exist, in a query and in the text that its results fill in. It knows
// as much PromQL as that takes: a word is a metric unless it is an operator or a bracket follows.
func (inv inventory) checkQuery(query, template string) error {
	used := make(map[string]bool)
	bare := rangePattern.ReplaceAllString(groupingPattern.ReplaceAllString(query, ""), "")
	for _, selector := range selectorPattern.FindAllStringSubmatch(bare, -1) {
		name := selector[1]
		if selector[2] == "(" || slices.Contains([]string{"and", "or", "unless", "offset"}, name) {
			continue
		}
		labels := inv.series(name)
		if labels == nil {
			return fmt.Errorf("there is no metric %s", name)
		}
		for label := range labels {
			used[label] = true
		}
		for _, matcher := range matcherPattern.FindAllStringSubmatch(selector[2], -1) {
			if err := checkMatcher(labels, matcher[1], matcher[3]); err != nil {
				return fmt.Errorf("%s %w", name, err)
			}
		}
	}
	if len(used) == 0 {
		return fmt.Errorf("%q names no metric", query)
	}
	var kept []string // by the outermost aggregation
	for _, grouping := range groupingPattern.FindAllStringSubmatch(query, -1) {
		labels := strings.Fields(strings.ReplaceAll(grouping[2], ",", " "))
		if i := slices.IndexFunc(labels, func(label string) bool { return !used[label] }); i >= 0 {
			return fmt.Errorf("no metric of the query has the label %s", labels[i])
		}
		if kept == nil && grouping[1] == "by" {
			kept = labels
		}
	}
	for _, field := range templatePattern.FindAllStringSubmatch(template, -1) {
		if !used[field[1]] || kept != nil && !slices.Contains(kept, field[1]) {
			return fmt.Errorf("the result has no label %s", field[1])
		}
	}
	return nil
}

func checkMatcher(labels map[string][]string, label, text string) error {
	values, exists := labels[label]
	if !exists {
		return fmt.Errorf("has no label %s", label)
	}
	for value := range strings.SplitSeq(text, "|") {
		known := values == nil || strings.HasPrefix(value, "$") || slices.Contains(values, value)
		if label == "code" { // most never occur in a test
			_, err := wire.CodeFromString(value)
			known = err == nil
		}
		if !known {
			return fmt.Errorf("never has %s=%q", label, value)
		}
	}
	return nil
}

func TestTheQueryCheckFindsEachKindOfMistake(t *testing.T) {
	inv := inventory{"took": {histogram: true, labels: map[string][]string{"method": {"Send"}, "code": {"Busy"}}}}
	fixture.Must(t, inv.checkQuery(`sum by (le, method) (rate(took_bucket{method="Send", code=~"Busy|Internal"}[5m])) > 1e3 and up`, "{{method}}"))
	for query, template := range map[string]string{
		`took`: "", `rate(tok_count[5m])`: "", `up and tok_sum`: "", `took_sum{le="1"}`: "", `took_sum{method="Sent"}`: "", `1`: "",
		`took_sum{code="Bussy"}`: "", `sum by (topic) (took_sum)`: "", `sum by (code) (took_sum)`: "{{ $labels.method }}", `up`: "{{method}}",
	} {
		if inv.checkQuery(query, template) == nil {
			t.Errorf("%s with %q passed", query, template)
		}
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	text, err := os.ReadFile(path)
	fixture.Must(t, err)
	return text
}

func (inv inventory) checkDashboard(t *testing.T) {
	var dashboard struct {
		Panels []struct {
			Title, Type string
			Targets     []struct{ Expr, LegendFormat string }
		}
		Templating struct {
			List []struct{ Name, Type, Query string }
		}
	}
	fixture.Must(t, json.Unmarshal(read(t, dashboardPath), &dashboard))
	if len(dashboard.Panels) == 0 {
		t.Error("the dashboard has no panels")
	}
	for _, panel := range dashboard.Panels {
		if panel.Type != "row" && len(panel.Targets) == 0 {
			t.Errorf("panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			if err := inv.checkQuery(target.Expr, target.LegendFormat); err != nil {
				t.Errorf("panel %q: %v", panel.Title, err)
			}
		}
	}
	for _, variable := range dashboard.Templating.List {
		if variable.Type != "query" {
			continue
		}
		parts := regexp.MustCompile(`^label_values\((.*), (\w+)\)$`).FindStringSubmatch(variable.Query)
		if parts == nil {
			t.Errorf("variable %s has the query %q", variable.Name, variable.Query)
		} else if err := inv.checkQuery(parts[1], "{{"+parts[2]+"}}"); err != nil {
			t.Errorf("variable %s: %v", variable.Name, err)
		}
	}
}

func (inv inventory) checkRules(t *testing.T) {
	var file struct {
		Groups []struct {
			Rules []struct {
				Alert, Expr string
				Annotations struct{ Summary, Description string }
			}
		}
	}
	fixture.Must(t, yaml.Unmarshal(read(t, rulesPath), &file))
	var alerts []string
	for _, group := range file.Groups {
		for _, rule := range group.Rules {
			alerts = append(alerts, rule.Alert)
			if err := inv.checkQuery(rule.Expr, rule.Annotations.Summary+rule.Annotations.Description); err != nil {
				t.Errorf("alert %s: %v", rule.Alert, err)
			}
		}
	}
	if documented := quoted(`Perigee[A-Z]\w+`, string(read(t, docsPath))); len(alerts) == 0 || !slices.Equal(documented, slices.Sorted(slices.Values(alerts))) {
		t.Errorf("the rules have %v, and the docs %v", alerts, documented)
	}
}

// quoted returns, sorted, the different matches that stand between backticks.
func quoted(pattern, text string) (words []string) {
	for _, match := range regexp.MustCompile("`("+pattern+")`").FindAllStringSubmatch(text, -1) {
		words = append(words, match[1])
	}
	return slices.Compact(slices.Sorted(slices.Values(words)))
}

func (inv inventory) checkDocs(t *testing.T) {
	text := string(read(t, docsPath))
	for _, name := range regexp.MustCompile(`\b(?:perigee|go|process)_[a-z_]+`).FindAllString(text, -1) {
		if inv[name] == nil && inv.series(name) == nil {
			t.Errorf("the docs name %s, which no server has", name)
		}
	}
	for name, m := range inv {
		if !strings.HasPrefix(name, "perigee_") {
			continue
		}
		row := regexp.MustCompile("(?m)^\\| `" + name + "` \\|([^|]*)\\|").FindStringSubmatch(text)
		if row == nil {
			t.Errorf("the docs have no row for %s", name)
			continue
		}
		labels := slices.Sorted(maps.Keys(m.labels))
		if !strings.HasPrefix(name, "perigee_nameserver_") { // the docs give these once for all of a broker's metrics
			labels = slices.DeleteFunc(labels, func(label string) bool { return label == "broker_group" || label == "replica" })
		}
		if documented := quoted(`\w+`, row[1]); !slices.Equal(documented, labels) {
			t.Errorf("%s has the labels %v, and the docs say %v", name, labels, documented)
		}
	}
}
