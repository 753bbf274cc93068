package remoting

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf8"
)

func framed(encoding Encoding, header, body string) []byte {
	frame := be.AppendUint32(nil, uint32(4+len(header)+len(body)))
	return append(append(be.AppendUint32(frame, uint32(encoding)<<24|uint32(len(header))), header...), body...)
}

// goldenBinary is a send from Go, with opaque 7 and the fields a="xy" and n="-12".
const goldenBinary = "000a" + "09" + "013d" + "00000007" + "00000000" + "00000000" + "00000013" +
	"0001" + "61" + "00000002" + "7879" + "0001" + "6e" + "00000003" + "2d3132"

func TestParseReadsBothEncodings(t *testing.T) {
	binaryHeader, _ := hex.DecodeString(goldenBinary)
	for name, frame := range map[string][]byte{
		"binary": framed(Binary, string(binaryHeader), "body"),
		"JSON":   framed(JSON, `{"code":10,"language":"GO","version":317,"opaque":7,"flag":0,"remark":"","extFields":{"a":"xy","n":"-12"}}`, "body"),
		"loose JSON": framed(JSON, ` { "extFields" : {"\u0061":"x\u0079", "a":"second", "n":-12, "gone":null}, "new":[{"x":[1,true]},{}],
			"opaque":7, "language":"GO", "code":10 } `, "body"),
	} {
		var f Frame
		if err := f.Parse(frame); err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		n, err := f.Int("n")
		if f.Code != 10 || f.Opaque != 7 || f.Language != Go || f.Text("a") != "xy" || n != -12 || err != nil || string(f.Body) != "body" {
			t.Errorf("%s: got %+v", name, f)
		}
	}
}

var malformedFrames = map[string][]byte{
	"no header":           framed(JSON, "", ""),
	"too short":           {0, 0, 0, 2, 0, 0, 0, 0},
	"too long":            {1, 0, 0, 1, 0, 0, 0, 2},
	"negative size":       {0xff, 0xff, 0xff, 0xff, 0, 0, 0, 2},
	"header too long":     {0, 0x10, 0, 0, 0, 4, 0, 1},
	"header past the end": {0, 0, 0, 6, 0, 0, 0, 3, '{', '}'},
	"unknown encoding":    framed(2, `{"code":1}`, ""),
	"no code":             framed(JSON, `{}`, ""),
	"not an object":       framed(JSON, `[10]`, ""),
	"unclosed":            framed(JSON, `{"code":10,"remark":"a`, ""),
	"bad escape":          framed(JSON, `{"code":10,"remark":"\u12"}`, ""),
	"code out of range":   framed(JSON, `{"code":4294967306}`, ""),
	"trailing text":       framed(JSON, `{"code":10}x`, ""),
	"nested field":        framed(JSON, `{"code":10,"extFields":{"a":{}}}`, ""),
	"too deep":            framed(JSON, `{"code":10,"x":`+strings.Repeat("[", 100)+strings.Repeat("]", 100)+`}`, ""),
	"too many fields":     framed(JSON, `{"code":10,"extFields":{`+strings.Repeat(`"a":"b",`, maxFields)+`"a":"b"}}`, ""),
	"binary cut short":    framed(Binary, "\x00\x0a\x00", ""),
	"binary remark size":  framed(Binary, strings.Repeat("\x00", 13)+"\xff\xff\xff\xff\x00\x00\x00\x00", ""),
	"binary field size":   framed(Binary, strings.Repeat("\x00", 17)+"\x00\x00\x00\x03\x00\x09a", ""),
}

func TestParseRefusesMalformedFrames(t *testing.T) {
	for name, frame := range malformedFrames {
		if err := new(Frame).Parse(frame); err == nil {
			t.Errorf("%s: it was accepted", name)
		}
	}
}

func TestParseNamesATLSHandshake(t *testing.T) {
	if err := new(Frame).Parse([]byte{0x16, 3, 1, 5, 0xc0, 1, 0, 5}); err == nil || !strings.Contains(err.Error(), "tls_cert") {
		t.Errorf("the start of a ClientHello gave %v", err)
	}
}

func TestParsingASendAllocatesNothing(t *testing.T) {
	frame := framed(JSON, `{"code":310,"extFields":{"b":"orders","e":"3","i":"TAGS\u0001a\u0002"},"language":"JAVA","opaque":1}`, "body")
	var f Frame
	if n := testing.AllocsPerRun(10, func() { _ = f.Parse(frame); _, _ = f.Int("e") }); n > 0 || f.Text("i") != "TAGS\x01a\x02" {
		t.Errorf("%v allocations, and properties %q", n, f.Text("i"))
	}
}

// FuzzFrame checks that whatever is parsed can be written in either encoding and read back, and that the
// fields of a JSON header are those that encoding/json finds.
func FuzzFrame(f *testing.F) {
	for _, frame := range malformedFrames {
		f.Add(frame)
	}
	f.Add(framed(JSON, `{"code":10,"extFields":{"a":"\ud83d\ude00 \ud83d \n\/\"","é":"\u00e9"}}`, "body"))
	f.Add(AppendRequest(nil, Binary, SendMessage, 1, []Field{Text("a", "\x00\xff"), Int("n", -1)}, []byte("body")))
	f.Fuzz(func(t *testing.T, data []byte) {
		var parsed Frame
		if parsed.Parse(data) != nil || len(data) > MaxHeader/8 {
			return
		}
		var fields []Field
		for _, field := range parsed.clone().fields {
			fields = append(fields, Text(string(field.name), string(field.value)))
		}
		for _, encoding := range []Encoding{JSON, Binary} {
			var again Frame
			if err := again.Parse(AppendRequest(nil, encoding, 1, parsed.Opaque, fields, parsed.Body)); err != nil {
				t.Fatal(err)
			}
			if again.Opaque != parsed.Opaque || !bytes.Equal(again.Body, parsed.Body) || len(again.fields) != len(fields) {
				t.Fatalf("wrote %+v and read %+v", parsed, again)
			}
			for i, field := range again.fields {
				if Text(string(field.name), string(field.value)) != fields[i] {
					t.Fatalf("wrote %+v and read %q", fields[i], field)
				}
			}
		}
		header := data[prefixSize : len(data)-len(parsed.Body)]
		var outer map[string]json.RawMessage
		var want map[string]string
		if parsed.Encoding != JSON || !utf8.Valid(header) || json.Unmarshal(header, &outer) != nil || json.Unmarshal(outer["extFields"], &want) != nil {
			return
		}
		for name, value := range want {
			if found := value == ""; !found {
				for _, field := range fields {
					found = found || field == Text(name, value)
				}
				if !found {
					t.Fatalf("%q is %q in %s, and the fields are %+v", name, value, header, fields)
				}
			}
		}
	})
}

func BenchmarkParseSend(b *testing.B) {
	frame := framed(JSON, `{"code":310,"extFields":{"a":"senders","b":"orders","c":"TBW102","d":"4","e":"3","f":"0","g":"1767225600000","h":"0",`+
		`"i":"UNIQ_KEY\u00017F0000010001000000000000000A0001\u0002WAIT\u0001true\u0002","j":"0","k":"false","m":"false","n":"a"},`+
		`"flag":0,"language":"JAVA","opaque":12345,"serializeTypeCurrentRPC":"JSON","version":479}`, strings.Repeat("x", 100))
	var f Frame
	for b.Loop() {
		if err := f.Parse(frame); err != nil {
			b.Fatal(err)
		}
	}
}
