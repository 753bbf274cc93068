package record

import (
	"bytes"
	"compress/zlib"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/perigeemq/perigee/proto/batch"
)

func propertiesIn(encoded string) map[string]string {
	return maps.Collect(sentProperties([]byte(encoded)))
}

func TestWhatTheFormatCannotHoldIsNamed(t *testing.T) {
	_, got := recordOf(t, &batch.Message{Key: "k", LookupKeys: []string{"bad\x02"}, Tag: "bad\x01", Headers: []batch.Header{
		{Name: "huge", Value: strings.Repeat("x", 40_000)}, {Name: "binary", Value: "\x02TAGS\x01forged"}, {Name: Tags, Value: "forged"},
		{Name: "perigee.attempt", Value: "2"}, {Name: "fine", Value: "yes"}, {Name: "fine", Value: "twice"}, {Name: "empty"}, {Name: "a \x01", Value: "b"},
	}})
	if got != separated("fine=yes;PERIGEE_OMITTED=TAGS KEYS huge binary TAGS fine empty a+%01;"+region) {
		t.Errorf("got %.200q", got)
	}
}

func TestOmissionsAreNamedWhenThereIsNoRoomLeft(t *testing.T) {
	var m batch.Message
	for i := range 3000 {
		m.Headers = append(m.Headers, batch.Header{Name: fmt.Sprint("header", i), Value: "value"})
	}
	_, encoded := recordOf(t, &m)
	got := propertiesIn(encoded)
	first := slices.IndexFunc(m.Headers, func(h batch.Header) bool { return got[h.Name] != h.Value })
	if first < 1900 || !strings.HasPrefix(got[Omitted], m.Headers[first].Name+" ") || !strings.HasSuffix(got[Omitted], " ...") {
		t.Errorf("header %d is the first to be left out, and the message says %q", first, got[Omitted])
	}
}

func TestEveryMessageThatWasTakenIsDeliveredAndRetriedWhole(t *testing.T) {
	const before = "UNIQ_KEY=U;TAGS=x;KEYS=a b;big="
	retry := Place{Topic: "%RETRY%g", RetryOf: "orders", Optional: []batch.Header{{Name: OriginID, Value: strings.Repeat("0", 32)}}}
	for size := MaxProperties - 120; size <= MaxProperties; size++ {
		sent := separated(before) + strings.Repeat("x", size-len(before))
		var in Incoming
		if err := in.Read(&Sent{Properties: []byte(sent), Body: []byte("a")}, 100); err != nil {
			t.Fatal(err)
		}
		for _, at := range []*Place{&place, &retry} {
			record, encoded := recordAt(t, at, &in.Message)
			got, topic := propertiesIn(encoded), string(record[90:90+record[89]])
			if at == &retry && topic != "orders" && got[RetryTopic] != "orders" {
				t.Fatalf("with %d bytes, a retry has lost its topic", size)
			}
			maps.DeleteFunc(got, func(name, _ string) bool { return name == RetryTopic || name == OriginID || name == Region })
			if !maps.Equal(got, propertiesIn(sent)) {
				t.Fatalf("with %d bytes, %s has %.60q", size, at.Topic, got)
			}
		}
	}
}

func TestAnEmptyBodyIsDeflated(t *testing.T) {
	record, _ := recordOf(t, &batch.Message{})
	inflated, err := zlib.NewReader(bytes.NewReader(record[88 : 88+be.Uint32(record[84:])]))
	if err != nil {
		t.Fatal(err)
	}
	if body, err := io.ReadAll(inflated); len(body) > 0 || err != nil || !Compressed(int64(be.Uint32(record[36:]))) {
		t.Errorf("the record %x has the body %q, %v", record, body, err)
	}
}

func TestKeysBeyondTheLookUpKeysComeBack(t *testing.T) {
	for keys, indexed := range map[string]int{strings.Repeat("key ", 200) + "last": MaxKeys, "short " + strings.Repeat("k", 2000): 1, strings.Repeat("k", 2000): 0} {
		var in Incoming
		if err := in.Read(&Sent{Properties: []byte(separated("KEYS=" + keys))}, 100); err != nil {
			t.Fatal(err)
		}
		if _, got := recordOf(t, &in.Message); propertiesIn(got)[Keys] != keys || len(in.LookupKeys) != indexed {
			t.Errorf("%d keys can be looked up, and the properties are %.100q", len(in.LookupKeys), got)
		}
	}
}

func TestTranslatingAllocatesNothing(t *testing.T) {
	var in Incoming
	sent := Sent{Properties: []byte(separated("TAGS=x;UNIQ_KEY=U;KEYS=a b;WAIT=true;colour=red;")), Body: []byte("a")}
	var builder batch.Builder
	builder.Reset(nil, 1)
	_ = in.Read(&sent, 100)
	builder.Add(&in.Message)
	b, _ := batch.Parse(builder.Finish(batch.None))
	r, _ := b.Messages()
	r.Next()
	buffer := make([]byte, 0, 1024)
	if n := testing.AllocsPerRun(10, func() { _ = in.Read(&sent, 100); Append(buffer, &place, &r.View) }); n > 0 {
		t.Errorf("%v allocations", n)
	}
}

// traceOf returns a trace message with a record for each of count messages.
func traceOf(count int) *Sent {
	var keys, body []string
	for i := range count {
		keys = append(keys, fmt.Sprint("ID", i), fmt.Sprint("order-", i))
		body = append(body, fmt.Sprintf("Pub=1=orders=ID%d=tag=order-%d all=;", i, i))
	}
	return &Sent{Properties: []byte(separated("KEYS=all " + strings.Join(keys, " "))), Body: []byte(separated(strings.Join(body, "")))}
}

func TestEveryKeyOfATraceFindsItsRecord(t *testing.T) {
	if SplitTrace(traceOf(15)) != nil {
		t.Error("a trace with 31 keys was split")
	}
	sent := traceOf(100)
	found := make(map[string]string)
	for rest := SplitTrace(sent); len(rest) > 0; {
		var (
			part Sent
			in   Incoming
			err  error
		)
		if rest, err = NextItem(rest, &part); err != nil || in.Read(&part, 1<<20) != nil {
			t.Fatalf("the part %q is malformed: %v", part.Properties, err)
		}
		for _, key := range in.LookupKeys {
			found[key] += string(in.Body)
		}
	}
	for i := range 100 {
		if want := separated(fmt.Sprintf("=ID%d=", i)); !strings.Contains(found[fmt.Sprint("ID", i)], want) || !strings.Contains(found[fmt.Sprint("order-", i)], want) {
			t.Errorf("record %d is not found by its keys", i)
		}
	}
	if found["all"] != string(sent.Body) {
		t.Errorf("the parts are %q", found["all"])
	}
}

func FuzzSplitTrace(f *testing.F) {
	seed := traceOf(20)
	f.Add(seed.Properties, seed.Body)
	f.Fuzz(func(t *testing.T, properties, body []byte) {
		var joined []byte
		items := SplitTrace(&Sent{Properties: properties, Body: body})
		for rest := items; len(rest) > 0; {
			var part Sent
			var err error
			if rest, err = NextItem(rest, &part); err != nil {
				t.Fatal(err)
			}
			joined = append(joined, part.Body...)
		}
		if items != nil && !bytes.Equal(joined, body) {
			t.Fatalf("the parts make %q", joined)
		}
	})
}

// FuzzHeaders requires that a header arrives whole, or that the message says it has lost something.
func FuzzHeaders(f *testing.F) {
	f.Add("a", "b", "a", "c\x01", uint16(32_760))
	f.Fuzz(func(t *testing.T, name1, value1, name2, value2 string, padding uint16) {
		m := batch.Message{Headers: []batch.Header{{Name: name1, Value: value1 + strings.Repeat("x", int(padding))}, {Name: name2, Value: value2}}}
		if _, err := m.Check(1); err != nil {
			return
		}
		_, encoded := recordOf(t, &m)
		got := propertiesIn(encoded)
		for _, h := range m.Headers {
			if value, ok := got[h.Name]; (!ok || value != h.Value) && got[Omitted] == "" && !strings.HasPrefix(h.Name, systemPrefix) {
				t.Fatalf("%.40q is lost without a word", h.Name)
			}
		}
	})
}
