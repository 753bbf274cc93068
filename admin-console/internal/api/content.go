package api

import (
	"encoding/json"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

// Content is what a producer sent. As in the command's JSON, a field whose bytes are not UTF-8 gives way to
// one whose name ends in _base64.
type Content struct {
	Topic            string     `json:"topic"`
	Key              string     `json:"key,omitempty"`
	KeyBase64        []byte     `json:"key_base64,omitempty"`
	LookupKeys       []string   `json:"lookup_keys,omitempty"`
	LookupKeysBase64 [][]byte   `json:"lookup_keys_base64,omitempty"`
	Tag              string     `json:"tag,omitempty"`
	TagBase64        []byte     `json:"tag_base64,omitempty"`
	Headers          []Header   `json:"headers,omitempty"`
	SentTime         *time.Time `json:"sent_time,omitempty" doc:"By the producer's clock."`
	Body             string     `json:"body,omitempty"`
	BodyBase64       []byte     `json:"body_base64,omitempty"`

	// Raw is for the pages.
	Raw perigee.Message `json:"-"`
}

type Header struct {
	Name        string `json:"name,omitempty"`
	NameBase64  []byte `json:"name_base64,omitempty"`
	Value       string `json:"value,omitempty"`
	ValueBase64 []byte `json:"value_base64,omitempty"`
}

func textOrBytes(text string) (string, []byte) {
	if utf8.ValidString(text) {
		return text, nil
	}
	return "", []byte(text)
}

func contentOf(m perigee.Message) Content {
	c := Content{Topic: m.Topic, LookupKeys: m.LookupKeys, Raw: m}
	c.Key, c.KeyBase64 = textOrBytes(m.Key)
	c.Tag, c.TagBase64 = textOrBytes(m.Tag)
	c.Body, c.BodyBase64 = textOrBytes(string(m.Body))
	if slices.ContainsFunc(m.LookupKeys, func(key string) bool { return !utf8.ValidString(key) }) {
		c.LookupKeys, c.LookupKeysBase64 = nil, convert(m.LookupKeys, func(key string) []byte { return []byte(key) })
	}
	c.Headers = convert(m.Headers, func(h perigee.Header) (out Header) {
		out.Name, out.NameBase64 = textOrBytes(h.Name)
		out.Value, out.ValueBase64 = textOrBytes(h.Value)
		return out
	})
	// A producer may give any time, and RFC 3339 cannot express them all.
	if sent := m.Time.UTC(); sent.Year() >= 0 && sent.Year() <= 9999 {
		c.SentTime = &sent
	}
	return c
}

// Encoding guesses how the body is best shown: json, text or hex.
func (c Content) Encoding() string {
	trimmed := strings.TrimSpace(c.Body)
	switch {
	case c.BodyBase64 != nil || strings.ContainsFunc(c.Body, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }):
		return "hex"
	case trimmed != "" && (trimmed[0] == '{' || trimmed[0] == '[') && json.Valid(c.Raw.Body):
		return "json"
	}
	return "text"
}
