package batch

import (
	"bytes"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/perigeemq/perigee/proto/errcode"
)

const batchTime = 1_700_000_000_000

func encode(codec Codec, messages ...Message) []byte {
	var b Builder
	b.Reset(nil, batchTime)
	for i := range messages {
		b.Add(&messages[i])
	}
	return b.Finish(codec)
}

// decode also holds Keys to the messages that it reads.
func decode(t testing.TB, b Batch) []Message {
	t.Helper()
	r, err := b.Messages()
	if err != nil {
		t.Fatal(err)
	}
	var messages []Message
	for r.Next() {
		messages = append(messages, r.Message())
	}
	if err := r.Err(); err != nil {
		t.Fatal(err)
	}
	var keys, want []string
	for key := range b.Keys() {
		keys = append(keys, string(key))
	}
	for _, m := range messages {
		if m.Key != "" {
			want = append(want, m.Key)
		}
		want = append(want, m.LookupKeys...)
	}
	if !slices.Equal(keys, want) {
		t.Fatalf("Keys yields %q, and the messages have %q", keys, want)
	}
	return messages
}

// reseal gives edited bytes a checksum that matches, as a faulty producer would.
func reseal(data []byte) []byte {
	end := len(data) - checksumSize
	return le.AppendUint32(bytes.Clone(data[:end]), crc32.Checksum(data[:end], castagnoli))
}

var sample = []Message{
	{Body: []byte("hi")},
	{Key: "k", LookupKeys: []string{"a", "bc"}, Tag: "t", Headers: []Header{{"h", "v"}}, Time: batchTime - 1, Body: []byte{0}},
}

func TestGoldenBytes(t *testing.T) {
	sealed := append(make([]byte, EnvelopeSize), encode(None, sample...)...)
	envelope := Envelope{TopicID: 1, LayoutEpoch: 2, Queue: 3, Producer: 4, Sequence: 5, ProducerEpoch: 6}
	envelope.Put(sealed)
	want := strings.Join([]string{
		"0100000000000000", "02000000", "03000000", "0400000000000000", "0500000000000000", "06000000", "33000000", // envelope
		"b7", "01", "00", "07", "02000000", "0068e5cf8b010000", "07000000", "07000000", // header
		"6869", "01680176", "00", // payload
		"0002", "1f010401" + "016b" + "0174" + "02" + "0161" + "026263", // directory
		"a94a5c52",
	}, "")
	if got := hex.EncodeToString(sealed); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	got, data, rest, err := NextEnvelope(sealed)
	if err != nil || got != envelope || len(rest) != 0 || !bytes.Equal(data, sealed[EnvelopeSize:]) {
		t.Errorf("NextEnvelope = %+v, %d bytes left, %v", got, len(rest), err)
	}
}

func TestRoundTrip(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	texts := []string{"", "", "a", "ключ", "鍵", "\x00\xff", strings.Repeat("x", MaxTag)}
	text := func() string { return texts[random.IntN(len(texts))] }
	for round := range 300 {
		codec := Codec(round % 3)
		messages := make([]Message, 1+random.IntN(20))
		bound := headerSize + checksumSize
		for i := range messages {
			m := Message{Key: text(), Tag: text(), Time: batchTime + random.Int64N(3)*random.Int64N(1<<40), Body: bytes.Repeat([]byte(text()), random.IntN(50))}
			for range random.IntN(3) {
				m.LookupKeys = append(m.LookupKeys, "l"+text())
				m.Headers = append(m.Headers, Header{"h" + text(), text()})
			}
			size, err := m.Check(DefaultMaxBody)
			if err != nil {
				t.Fatal(err)
			}
			messages[i], bound = m, bound+size
		}
		data := encode(codec, messages...)
		if len(data) > bound {
			t.Fatalf("round %d: %d bytes, and Check promised %d at most", round, len(data), bound)
		}
		b, err := Validate(data, DefaultMaxBody)
		if err != nil {
			t.Fatalf("round %d: %v", round, err)
		}
		if diff := cmp.Diff(messages, decode(t, b), cmp.Comparer(bytes.Equal)); diff != "" {
			t.Fatalf("round %d, %v:\n%s", round, codec, diff)
		}
	}
}

func TestEntriesAtTheEdgesOfTheShortForm(t *testing.T) {
	var messages []Message
	for _, size := range []int{0, 127, 128, 1<<14 - 1, 1 << 14} {
		for _, late := range []int64{0, 1, -1, 63, -64, 64, -65, 1<<13 - 1, -1 << 13, 1 << 13, -1<<13 - 1} {
			for _, key := range []int{0, 1, 127, 128} {
				messages = append(messages, Message{Key: strings.Repeat("k", key), Time: batchTime + late, Body: bytes.Repeat([]byte{7}, size)})
			}
		}
	}
	b, err := Validate(encode(None, messages...), DefaultMaxBody)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(messages, decode(t, b), cmp.Comparer(bytes.Equal)); diff != "" {
		t.Fatal(diff)
	}
}

func TestCompressionIsUsedOnlyWhenItShrinks(t *testing.T) {
	noise := make([]byte, 4096)
	rand.NewChaCha8([32]byte{}).Read(noise) //nolint:errcheck // it cannot fail
	for _, codec := range []Codec{LZ4, Zstd} {
		if b, _ := Parse(encode(codec, Message{Body: make([]byte, 4096)})); b.Codec != codec || len(b.payload) > 100 {
			t.Errorf("%v: zeros are stored as %v in %d bytes", codec, b.Codec, len(b.payload))
		}
		if b, _ := Parse(encode(codec, Message{Body: noise})); b.Codec != None {
			t.Errorf("%v: noise is stored as %v", codec, b.Codec)
		}
	}
}

func TestValidateRefuses(t *testing.T) {
	const maxBody = 1000
	good := encode(None, sample...)
	edit := func(data []byte, at int, with ...byte) []byte {
		data = bytes.Clone(data)
		copy(data[at:], with)
		return reseal(data)
	}
	short := encode(None, Message{Key: "key", Body: []byte("hi")}, Message{Key: "key", Body: []byte("hi")})
	flipped := bytes.Clone(good)
	flipped[headerSize] ^= 1
	many := make([]Message, 2000)
	for i := range many {
		many[i].Body = make([]byte, maxBody)
	}
	for _, c := range []struct {
		name string
		data []byte
		code errcode.Code
		says string
	}{
		{"empty", nil, errcode.MalformedBatch, "too few"},
		{"flipped bit", flipped, errcode.MalformedBatch, "checksum"},
		{"newer version", edit(good, 1, 2), errcode.MalformedBatch, "version 2"},
		{"unknown codec", edit(good, 2, 9), errcode.MalformedBatch, "codec 9"},
		{"hidden keys", edit(good, 3, flagHeaders), errcode.MalformedBatch, "flags"},
		{"no messages", edit(good, 4, 0), errcode.MalformedBatch, "0 messages"},
		{"count too high", edit(good, 4, 3), errcode.MalformedBatch, "message 2"},
		{"count too low", edit(good, 4, 1), errcode.MalformedBatch, "no message"},
		{"payload past the end", edit(good, 16, 0xff, 0xff, 0xff, 0xff), errcode.MalformedBatch, "payload"},
		{"header past its block", edit(good, headerSize+2, 9), errcode.MalformedBatch, "headers of message 1"},
		{"body over the limit", encode(None, Message{Body: make([]byte, maxBody+1)}), errcode.TooLarge, "1001 bytes"},
		{"short entry's body over the limit", encode(None, Message{Key: "key", Body: make([]byte, maxBody+1)}), errcode.TooLarge, "1001 bytes"},
		{"short entry's body past the payload", edit(short, headerSize+5, 9), errcode.MalformedBatch, "message 0"},
		{"short entry beyond the count", edit(short, 4, 1), errcode.MalformedBatch, "no message"},
		{"short entry's key hidden", edit(short, 3, 0), errcode.MalformedBatch, "flags"},
		{"zstd past the limit", encode(Zstd, many...), errcode.TooLarge, "decompressed"},
		{"lz4 past the limit", encode(LZ4, many...), errcode.TooLarge, "decompressed"},
		{"zstd past its claim", edit(encode(Zstd, many...), 20, 100, 0, 0, 0), errcode.MalformedBatch, "decompress"},
		{"lz4 past its claim", edit(encode(LZ4, many...), 20, 100, 0, 0, 0), errcode.MalformedBatch, "decompress"},
	} {
		if _, err := Validate(c.data, maxBody); !errors.Is(err, c.code) || !strings.Contains(err.Error(), c.says) {
			t.Errorf("%s: got %v, want %v that says %q", c.name, err, c.code, c.says)
		}
	}
}

func TestCheckNamesTheLimit(t *testing.T) {
	long := strings.Repeat("x", MaxKey+1)
	for says, m := range map[string]Message{
		"body of 11":      {Body: make([]byte, 11)},
		"a key of":        {Key: long},
		"tag of":          {Tag: long},
		"look-up key of":  {LookupKeys: []string{long}},
		"key is empty":    {LookupKeys: []string{""}},
		"33 look-up keys": {LookupKeys: make([]string, MaxLookupKeys+1)},
		"name is empty":   {Headers: []Header{{"", "v"}}},
		"header block":    {Headers: []Header{{"h", strings.Repeat("x", MaxHeaders)}}},
	} {
		if _, err := m.Check(10); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("got %v, want an error that says %q", err, says)
		}
	}
}

// FuzzValidate holds that whatever a broker accepts, every reader can read.
func FuzzValidate(f *testing.F) {
	for codec := range Zstd + 1 {
		f.Add(encode(codec, append(sample, Message{Body: make([]byte, 200)})...))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if len(data) >= checksumSize {
			data = reseal(data)
		}
		b, err := Validate(data, 1<<10)
		if err != nil {
			if code := errcode.Of(err); code != errcode.MalformedBatch && code != errcode.TooLarge {
				t.Fatalf("%v has code %v", err, code)
			}
			return
		}
		if got := len(decode(t, b)); got != b.Count {
			t.Fatalf("read %d of %d messages", got, b.Count)
		}
	})
}

func FuzzNextEnvelope(f *testing.F) {
	sealed := append(make([]byte, EnvelopeSize), encode(None, sample...)...)
	(&Envelope{TopicID: 1}).Put(sealed)
	f.Add(sealed)
	f.Fuzz(func(t *testing.T, data []byte) {
		envelope, inner, rest, err := NextEnvelope(data)
		if err != nil {
			return
		}
		again := append(make([]byte, EnvelopeSize), inner...)
		envelope.Put(again)
		if !bytes.Equal(append(again, rest...), data) {
			t.Fatal("the envelope does not encode back to its bytes")
		}
	})
}

func BenchmarkValidate(b *testing.B) {
	messages := make([]Message, 1000)
	for i := range messages {
		messages[i] = Message{Key: "order-123456", Body: make([]byte, 128)}
	}
	data := encode(None, messages...)
	b.SetBytes(int64(len(data)))
	for b.Loop() {
		if _, err := Validate(data, DefaultMaxBody); err != nil {
			b.Fatal(err)
		}
	}
}
