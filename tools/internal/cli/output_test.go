package cli

import (
	"encoding/json"
	"strings"
	"testing"

	perigee "github.com/perigeemq/perigee/sdk-go"
)

func TestControlCharactersAreEscapedOnlyOnATerminal(t *testing.T) {
	const body = "é😀\uFFFD\x1b[2J\r\n\u009b\x7f\u202e"
	m := &perigee.Received{Message: perigee.Message{Key: body, Body: []byte(body + "\xff")}}
	if got := string(new(app).appendMessage(nil, m)); got != body+"\xff\n" {
		t.Errorf("into a pipe: %q", got)
	}
	if got, want := string((&app{terminal: true}).appendMessage(nil, m)), "é😀\uFFFD"+`\x1b[2J\r\n\u009b\x7f\u202e\xff`+"\n"; got != want {
		t.Errorf("on a terminal: %q; want %q", got, want)
	}
	line := (&app{terminal: true, json: true}).appendMessage(nil, m)
	var decoded struct{ Key string }
	if err := json.Unmarshal(line, &decoded); err != nil || decoded.Key != body || strings.ContainsFunc(string(line[:len(line)-1]), steersTerminal) {
		t.Errorf("as JSON on a terminal: %q, %v", line, err)
	}
}
