package textfile

import (
	"encoding/binary"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"unicode/utf16"
	"unicode/utf8"
)

func encode(order binary.AppendByteOrder, text string) string {
	var b []byte
	for _, unit := range utf16.Encode([]rune("\uFEFF" + text)) {
		b = order.AppendUint16(b, unit)
	}
	return string(b)
}

func TestReader(t *testing.T) {
	const text = "Grüße 😀 \uFFFD\r\n"
	for name, c := range map[string]struct {
		in, want string
		err      error
	}{
		"empty":           {},
		"plain":           {in: text, want: text},
		"binary":          {in: "\x00\x00\xff\xfe", want: "\x00\x00\xff\xfe"},
		"part of a mark":  {in: "\xEF\xBB", want: "\xEF\xBB"},
		"only a mark":     {in: "\xEF\xBB\xBF"},
		"UTF-8":           {in: "\uFEFF" + text, want: text},
		"UTF-16LE":        {in: encode(binary.LittleEndian, text), want: text},
		"UTF-16BE":        {in: encode(binary.BigEndian, text), want: text},
		"empty UTF-16":    {in: "\xFF\xFE"},
		"odd length":      {in: "\xFF\xFEa\x00b", want: "a", err: ErrBadUTF16},
		"lone surrogate":  {in: "\xFF\xFEa\x00\x00\xD8b\x00", want: "a", err: ErrBadUTF16},
		"final surrogate": {in: "\xFF\xFEa\x00\x00\xD8", want: "a", err: ErrBadUTF16},
		"UTF-32":          {in: "\xFF\xFE\x00\x00a\x00\x00\x00", err: ErrUTF32},
	} {
		for _, source := range []io.Reader{strings.NewReader(c.in), iotest.OneByteReader(strings.NewReader(c.in))} {
			got, err := io.ReadAll(iotest.HalfReader(NewReader(source)))
			if string(got) != c.want || !errors.Is(err, c.err) {
				t.Errorf("%s: got %q, %v; want %q, %v", name, got, err, c.want, c.err)
			}
		}
	}
}

// A short line typed at a terminal must not wait for the bytes that a mark would have.
func TestShortInputIsNotHeldBack(t *testing.T) {
	more := errors.New("read beyond what had come")
	for _, in := range []string{"\n", encode(binary.LittleEndian, "\n")} {
		p := make([]byte, 8)
		r := NewReader(io.MultiReader(strings.NewReader(in), readerFunc(func() error { t.Error(more); return more })))
		if n, err := r.Read(p); err != nil || string(p[:n]) != "\n" {
			t.Errorf("%q gave %q, %v", in, p[:n], err)
		}
	}
}

type readerFunc func() error

func (f readerFunc) Read([]byte) (int, error) { return 0, f() }

func FuzzUTF16(f *testing.F) {
	f.Add("a😀\n")
	f.Fuzz(func(t *testing.T, text string) {
		if !utf8.ValidString(text) {
			t.Skip()
		}
		got, err := io.ReadAll(NewReader(strings.NewReader(encode(binary.BigEndian, text))))
		if err != nil || string(got) != text {
			t.Fatalf("got %q, %v", got, err)
		}
	})
}
