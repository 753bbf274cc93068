package msgid

import (
	"strings"
	"testing"
)

func TestText(t *testing.T) {
	id := ID{Cluster: 0x01020304, Group: GroupHash("a"), Epoch: 5, Ordinal: 6}
	const text = "01020304" + "e8b7be43" + "00000005" + "0000000000000006"
	if got, err := Parse(text); id.String() != text || got != id || err != nil {
		t.Errorf("String = %s; Parse = %+v, %v", id, got, err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(ID{Ordinal: 0xABC}.String())
	f.Add("12")
	f.Fuzz(func(t *testing.T, text string) {
		if id, err := Parse(text); err == nil && !strings.EqualFold(id.String(), text) {
			t.Fatalf("%q parses as %s", text, id)
		}
	})
}
