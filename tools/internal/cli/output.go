package cli

import (
	"encoding/json"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/perigeemq/perigee/admin-console/notation"
	"github.com/perigeemq/perigee/proto/names"
	perigee "github.com/perigeemq/perigee/sdk-go"
)

// note writes a line to standard error, after the data so far. Control characters in it are escaped,
// because errors quote users' text.
func (a *app) note(format string, args ...any) {
	_ = a.out.Flush() // the writer keeps its error for Main
	lines := strings.Split(fmt.Sprintf(format, args...), "\n")
	for i := range lines {
		lines[i] = escape(lines[i])
	}
	fmt.Fprintln(a.stderr, strings.Join(lines, "\n"))
}

// printJSON prints value as one line. A list of things other than messages is one array.
func (a *app) printJSON(value any) error {
	var line strings.Builder
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	_, err := a.out.Write(a.endJSON([]byte(strings.TrimSuffix(line.String(), "\n")), 0))
	return err
}

// endJSON ends the line of JSON that starts at b[start]. On a terminal it escapes the control characters
// that JSON allows in strings.
func (a *app) endJSON(b []byte, start int) []byte {
	if a.terminal {
		line := string(b[start:])
		b = b[:start]
		for _, r := range line {
			if steersTerminal(r) {
				b = fmt.Appendf(b, `\u%04x`, r)
			} else {
				b = utf8.AppendRune(b, r)
			}
		}
	}
	return append(b, '\n')
}

// appendMessage appends m as a line: an object with --json, and else its body, escaped only on a terminal.
func (a *app) appendMessage(b []byte, m *perigee.Received) []byte {
	switch {
	case a.json:
		return a.endJSON(notation.Writer{}.Append(b, m), len(b))
	case a.terminal:
		return append(append(b, escape(string(m.Body))...), '\n')
	}
	return append(append(b, m.Body...), '\n')
}

// steersTerminal reports whether r could move the cursor, start an escape sequence or reorder a line.
func steersTerminal(r rune) bool {
	return unicode.IsControl(r) || r == '\u2028' || r == '\u2029' || (r >= '\u202a' && r <= '\u202e') || (r >= '\u2066' && r <= '\u2069')
}

// escape writes control characters, and bytes that are not UTF-8, as Go would: \n, \x1b, \u202e.
func escape(text string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, steersTerminal) {
		return text
	}
	var b strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if steersTerminal(r) || (r == utf8.RuneError && size == 1) {
			b.WriteString(strings.Trim(fmt.Sprintf("%+q", text[:size]), `"`))
		} else {
			b.WriteString(text[:size])
		}
		text = text[size:]
	}
	return b.String()
}

// table prints aligned columns. Cells are always escaped, so a row is a line, and an empty one shows as "-".
type table struct{ w *tabwriter.Writer }

// table starts a table. Without headings it suits "name: value" pairs.
func (a *app) table(headings ...string) table {
	t := table{tabwriter.NewWriter(a.out, 0, 0, 2, ' ', 0)}
	if len(headings) > 0 {
		fmt.Fprintln(t.w, strings.Join(headings, "\t"))
	}
	return t
}

// row adds cells as fmt.Sprint shows them, and times as in JSON.
func (t table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		if at, ok := cell.(time.Time); ok {
			cell = formatTime(at)
		}
		if texts[i] = escape(fmt.Sprint(cell)); texts[i] == "" {
			texts[i] = "-"
		}
	}
	fmt.Fprintln(t.w, strings.Join(texts, "\t"))
}

// end prints the table.
func (t table) end() error { return t.w.Flush() }

// formatTime returns t as --since and --from read it, or "" for the zero time.
func formatTime(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(notation.TimeLayout)
}

// count returns a phrase such as "1 message" or "12,000 messages".
func count[N int | int64](n N, thing string) string {
	if stem, found := strings.CutSuffix(thing, "retry"); found && n != 1 {
		thing = stem + "retries"
	} else if n != 1 {
		thing += "s"
	}
	return humanize.Comma(int64(n)) + " " + thing
}

// shellWord returns a valid name as the last argument of a command that the user may copy.
func shellWord(name string) string {
	if strings.HasPrefix(name, "-") {
		return "-- " + names.Quote(name)
	}
	return names.Quote(name)
}

// preview returns as much of an error or a body as a table of several columns shows.
func preview(text string) string { return shorten(text, 40) }

func shorten(text string, runes int) string {
	if start := fmt.Sprintf("%.*s", runes, text); len(start) < len(text) {
		return start + "..."
	}
	return text
}
