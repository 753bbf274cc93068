// Package textfile reads text as editors and shells save it: with or without a byte order mark, and in
// UTF-8 or, as Windows PowerShell writes it, UTF-16.
package textfile

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"unicode/utf16"
	"unicode/utf8"
)

// The errors of a reader, beside those of its source.
var (
	ErrBadUTF16 = errors.New("the input starts with a UTF-16 byte order mark, but is not valid UTF-16; save it as UTF-8")
	ErrUTF32    = errors.New("the input is UTF-32; save it as UTF-8")
)

// NewReader returns source without its byte order mark, and converted to UTF-8 if the mark says UTF-16.
// Input without a mark passes unchanged, whatever it holds. Nothing is ever replaced by U+FFFD, as the
// decoders of x/text would do.
func NewReader(source io.Reader) io.Reader { return &reader{source: bufio.NewReader(source)} }

type reader struct {
	source  *bufio.Reader
	started bool
	order   binary.ByteOrder // nil unless the source is UTF-16
	decoded []byte
	err     error // due once decoded is empty
}

func (r *reader) Read(p []byte) (int, error) {
	if !r.started {
		r.started = true
		r.readMark()
	}
	if r.order == nil && r.err == nil {
		return r.source.Read(p)
	}
	// Only the first character is waited for, so a line that has come is not held back.
	for r.err == nil && (len(r.decoded) == 0 || len(r.decoded) < len(p) && r.source.Buffered() >= 4) {
		var c rune
		if c, r.err = r.readRune(); r.err == nil {
			r.decoded = utf8.AppendRune(r.decoded, c)
		}
	}
	if len(r.decoded) == 0 {
		return 0, r.err
	}
	n := copy(p, r.decoded)
	r.decoded = append(r.decoded[:0], r.decoded[n:]...)
	return n, nil
}

func (r *reader) readMark() {
	switch {
	case r.skip("\xEF\xBB\xBF"):
	case r.skip("\xFF\xFE\x00\x00"), r.skip("\x00\x00\xFE\xFF"):
		r.err = ErrUTF32
	case r.skip("\xFF\xFE"):
		r.order = binary.LittleEndian
	case r.skip("\xFE\xFF"):
		r.order = binary.BigEndian
	}
}

// skip consumes mark if the source starts with it. It waits for a byte only while those before it match.
func (r *reader) skip(mark string) bool {
	for n := 1; n <= len(mark); n++ {
		if n > r.source.Buffered() && r.err != nil {
			return false
		}
		head, err := r.source.Peek(n)
		if err != nil && (n == 1 || !errors.Is(err, io.EOF)) {
			r.err = err
		}
		if string(head) != mark[:n] {
			return false
		}
	}
	_, err := r.source.Discard(len(mark))
	return err == nil
}

func (r *reader) readRune() (rune, error) {
	first, err := r.readUnit()
	if err != nil || !utf16.IsSurrogate(first) {
		return first, err
	}
	second, err := r.readUnit()
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	if c := utf16.DecodeRune(first, second); c != utf8.RuneError {
		return c, nil
	}
	return 0, ErrBadUTF16
}

func (r *reader) readUnit() (rune, error) {
	unit, err := r.source.Peek(2)
	if len(unit) == 1 && errors.Is(err, io.EOF) {
		return 0, ErrBadUTF16
	}
	if err != nil {
		return 0, err
	}
	c := rune(r.order.Uint16(unit))
	_, err = r.source.Discard(2)
	return c, err
}
