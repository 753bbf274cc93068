package report

import (
	"fmt"
	"html"
	"slices"
	"strings"

	"github.com/perigeemq/perigee/internal/units"
)

// Sizes in the chart, in pixels.
const (
	margin     = 20
	panelWidth = 430
	nameWidth  = 106
	barWidth   = 210
	barStep    = 20
	titleStep  = 24
)

const chartStyle = `text{font:12px "DejaVu Sans",Helvetica,Arial,sans-serif;fill:#24292f}.title{font-weight:bold;font-size:13px}.note{fill:#57606a}`

// Chart renders the rows on which systems compete as SVG: a panel for each, and a column for each number of replicas.
func (r Results) Chart() string {
	all, replicas := slices.DeleteFunc(r.keys(), func(k Key) bool { return !k.charted() }), r.replicas()
	var c canvas
	y := margin
	for _, info := range rows {
		for _, m := range info.metrics {
			height := 0
			for column, n := range replicas {
				bars := slices.DeleteFunc(slices.Clone(all), func(k Key) bool { return k.Row != info.row || k.Replicas != n })
				if len(bars) > 0 {
					c.panel(margin+column*panelWidth, y, r, m, bars)
					height = max(height, titleStep+len(bars)*barStep+margin)
				}
			}
			y += height
		}
	}
	notes := []string{"Bars are medians, and lines the range. Each panel has its own scale. For times, shorter is better."}
	if slices.ContainsFunc(all, r.capped) {
		notes[0] += " * stopped at the time cap."
	}
	if len(r.Invocations) > 1 {
		notes = append(notes, fmt.Sprintf("From %d invocations. Where several measured a bar, it is the median of their medians.", len(r.Invocations)))
	}
	for _, in := range r.Invocations {
		note := fmt.Sprintf("Bursts of %s on %s.", units.Size(in.Volume), in.Machine)
		if !slices.Contains(notes, note) && slices.ContainsFunc(in.Series, func(s *Series) bool { return s.charted() }) {
			notes = append(notes, note)
		}
	}
	for _, note := range notes {
		c.text(margin, y+12, "note", note)
		y += barStep
	}
	width, height := 2*margin+max(len(replicas), 2)*panelWidth, y+margin/2
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" role="img">
<title>Perigee beside its peers</title>
<style>%s</style>
<rect width="%[1]d" height="%[2]d" fill="#fff"/>
%[4]s</svg>
`, width, height, chartStyle, c.String())
}

// charted leaves out the systems that are only compared under the same client.
func (k Key) charted() bool {
	return k.Row.info().charted && !slices.Contains([]string{perigeeRemoting, perigeeGRPC, rocketMQProxy}, k.System)
}

type canvas struct{ strings.Builder }

func (c *canvas) text(x, y int, class, text string) {
	fmt.Fprintf(c, "<text x=\"%d\" y=\"%d\" class=%q>%s</text>\n", x, y, class, html.EscapeString(text))
}

func (c *canvas) panel(x, y int, r Results, m metric, bars []Key) {
	c.text(x, y+12, "title", m.label(bars[0].Row)+", "+replicaCount(bars[0].Replicas))
	highest := 0.0
	for _, s := range bars {
		highest = max(highest, r.over(m, s).high)
	}
	at := func(v float64) int { return x + nameWidth + max(int(per(v, highest)*barWidth), 1) }
	for i, s := range bars {
		top := y + titleStep + i*barStep
		c.text(x, top+12, "name", s.System)
		v := r.over(m, s)
		if v.median == 0 {
			c.text(x+nameWidth, top+12, "note", "failed")
			continue
		}
		colour := "#afb8c1"
		if s.System == perigee {
			colour = "#2f81f7"
		}
		fmt.Fprintf(c, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"15\" fill=%q/>\n", x+nameWidth, top, at(v.median)-x-nameWidth, colour)
		fmt.Fprintf(c, "<path d=\"M%d %d.5H%d\" stroke=\"#24292f\"/>\n", at(v.low), top+7, at(v.high))
		label := figure(v.median) + " " + m.unit
		if r.capped(s) {
			label += " *"
		}
		c.text(at(v.high)+6, top+12, "value", label)
	}
}
