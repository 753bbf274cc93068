package web

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/perigeemq/perigee/admin-console/internal/api"
)

const (
	previewBytes = 200
	// shownBytes bounds a body on its own page, and listedBytes one of many.
	shownBytes  = 128 << 10
	listedBytes = 8 << 10
	// maxNesting bounds the JSON that is indented, whose size grows with the square of its depth.
	maxNesting = 64
)

// cut returns at most limit bytes, and does not end inside a character.
func cut(data []byte, limit int) []byte {
	if len(data) <= limit {
		return data
	}
	for end := limit; end > limit-utf8.UTFMax; end-- {
		if utf8.RuneStart(data[end]) {
			return data[:end]
		}
	}
	return data[:limit]
}

// preview is the start of a body, on one line.
func preview(c api.Content) string {
	if c.Encoding() == "hex" {
		return fmt.Sprintf("% x", c.Raw.Body[:min(len(c.Raw.Body), previewBytes/3)])
	}
	return visible(strings.Join(strings.Fields(string(cut(c.Raw.Body, previewBytes))), " "))
}

// bodyView is a body in each way that it can be shown.
type bodyView struct {
	// Encoding is the one to show first.
	Encoding string
	// JSON is empty if the body is none, or is cut.
	JSON []token
	// Hex has 16 bytes on a line, and NarrowHex 8.
	Text, Hex, NarrowHex string
	Size, Shown          int
}

// token is a piece of JSON. Its Kind is key, string, literal or empty.
type token struct{ Kind, Text string }

func bodyOf(c api.Content, limit int) bodyView {
	shown := cut(c.Raw.Body, limit)
	v := bodyView{Encoding: c.Encoding(), Text: visible(string(shown)), Hex: hexDump(shown, 16), NarrowHex: hexDump(shown, 8), Size: len(c.Raw.Body), Shown: len(shown)}
	if v.Encoding == "json" {
		// Indent keeps numbers, key order and repeated keys as they are.
		var indented bytes.Buffer
		if nesting(shown) <= maxNesting && json.Indent(&indented, bytes.TrimSpace(shown), "", "  ") == nil {
			v.JSON = tokens(indented.String())
		} else {
			v.Encoding = "text"
		}
	}
	return v
}

// hexDump writes lines of an offset, bytes and their ASCII.
func hexDump(data []byte, perLine int) string {
	var b strings.Builder
	for at := 0; at < len(data); at += perLine {
		line := data[at:min(at+perLine, len(data))]
		fmt.Fprintf(&b, "%05x  % -*x  ", at, 3*perLine-1, line)
		for _, c := range line {
			if c < ' ' || c > '~' {
				c = '.'
			}
			b.WriteByte(c)
		}
		b.WriteByte('\n')
	}
	return b.String()
}

// nesting returns how deep JSON goes, as far as it is valid.
func nesting(text []byte) (deepest int) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	for depth := 0; ; deepest = max(deepest, depth) {
		switch t, err := decoder.Token(); {
		case err != nil:
			return deepest
		case t == json.Delim('[') || t == json.Delim('{'):
			depth++
		case t == json.Delim(']') || t == json.Delim('}'):
			depth--
		}
	}
}

// tokens splits JSON that is valid and indented.
func tokens(text string) (all []token) {
	const punctuation = "{}[],: \n"
	for text != "" {
		kind, end := "", len(text)-len(strings.TrimLeft(text, punctuation))
		if text[0] == '"' {
			for end = 1; text[end] != '"'; end++ {
				if text[end] == '\\' {
					end++
				}
			}
			if kind, end = "string", end+1; strings.HasPrefix(text[end:], ":") {
				kind = "key"
			}
		} else if end == 0 {
			kind, end = "literal", strings.IndexAny(text, punctuation) // an object or array closes after it
		}
		all, text = append(all, token{kind, visible(text[:end])}), text[end:]
	}
	return all
}
