// Package remoting speaks the protocol of RocketMQ's clients. It has what the NameServer and the broker
// share: frames, codes, a server with a table of routes, and the numbers that these clients give queues.
//
// A frame is big-endian:
//
//	u32 size of the rest | u8 encoding | u24 size of the header | header | body
//
// The header is JSON or binary (header_json.go, header_binary.go). Replies are matched to requests by their
// opaque and may come in any order, and the server sends requests of its own on the same connection.
package remoting

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
)

const (
	// MaxFrame bounds a frame after its first four bytes, as RocketMQ does.
	MaxFrame = 16 << 20
	// MaxHeader holds the largest properties, even if JSON escapes every byte of them.
	MaxHeader = 256 << 10
	maxFields = 64

	// prefixSize is that of the two sizes and the encoding.
	prefixSize = 8

	flagResponse = 1 << 0
	flagOneWay   = 1 << 1

	// version is RocketMQ 5.3.3, as a position in its list of releases. Clients turn features off below it.
	version = 479
	// busyRetriedFrom is 5.3.0, the first whose producers try again after SystemBusy.
	busyRetriedFrom = 473
)

var be = binary.BigEndian

// Encoding is that of a header.
type Encoding uint8

const (
	JSON Encoding = iota
	Binary
)

// Language is what a client says it is written in. Only those of the clients that are tested have a name.
type Language uint8

const (
	_ Language = iota
	Java
	Go
	Cpp
)

// String returns RocketMQ's name for it.
func (l Language) String() string { return [...]string{"OTHER", "JAVA", "GO", "CPP"}[l] }

// Frame is a request or a response that has been read. It aliases the bytes that it was parsed from.
type Frame struct {
	Encoding Encoding
	Language Language
	// Code is a RequestCode or a Status.
	Code   int32
	Opaque int32
	Remark []byte
	Body   []byte

	flag, version int32
	fields        []rawField
	// unescaped backs the strings that JSON had to escape.
	unescaped []byte
}

type rawField struct{ name, value []byte }

var errShortHeader = errors.New("the header is cut short")

// tlsHandshake is the first two bytes of one. As a frame's, they would give a size beyond MaxFrame.
const tlsHandshake = 0x1603

// sizes reads a frame's prefix, and returns where the header and the frame end.
func sizes(prefix []byte) (headerEnd, end int, err error) {
	rest, header := be.Uint32(prefix), be.Uint32(prefix[4:])&(1<<24-1)
	switch {
	case rest>>16 == tlsHandshake:
		return 0, 0, errors.New("the client starts a TLS handshake where a frame should be; set tls_cert, or turn the client's TLS off")
	case rest > MaxFrame:
		return 0, 0, fmt.Errorf("a frame of %d bytes is over the limit of %d", rest, MaxFrame)
	case Encoding(prefix[4]) > Binary:
		return 0, 0, fmt.Errorf("unknown header encoding %d", prefix[4])
	case header > MaxHeader:
		return 0, 0, fmt.Errorf("a header of %d bytes is over the limit of %d", header, MaxHeader)
	case header+4 > rest:
		return 0, 0, fmt.Errorf("a header of %d bytes in a frame of %d", header, rest)
	}
	return prefixSize + int(header), 4 + int(rest), nil
}

// Parse reads one whole frame into f, whose memory it uses again.
func (f *Frame) Parse(data []byte) error {
	if len(data) < prefixSize {
		return errShortHeader
	}
	headerEnd, end, err := sizes(data)
	if err != nil {
		return err
	}
	if end != len(data) {
		return fmt.Errorf("a frame of %d bytes claims %d", len(data), end)
	}
	return f.parse(data, headerEnd)
}

// parse takes whatever follows the header as the body.
func (f *Frame) parse(data []byte, headerEnd int) error {
	*f = Frame{Encoding: Encoding(data[4]), Body: data[headerEnd:], fields: f.fields[:0], unescaped: f.unescaped[:0]}
	if f.Encoding == Binary {
		return f.parseBinary(data[prefixSize:headerEnd])
	}
	return f.parseJSON(data[prefixSize:headerEnd])
}

func (f *Frame) addField(name, value []byte) error {
	if len(f.fields) == maxFields {
		return fmt.Errorf("the header has more than %d fields", maxFields)
	}
	f.fields = append(f.fields, rawField{name, value})
	return nil
}

// clone returns a copy of f that aliases nothing.
func (f *Frame) clone() Frame {
	size := len(f.Remark) + len(f.Body)
	for _, field := range f.fields {
		size += len(field.name) + len(field.value)
	}
	memory := make([]byte, 0, size)
	keep := func(b []byte) []byte {
		memory = append(memory, b...)
		return slices.Clip(memory[len(memory)-len(b):])
	}
	c := *f
	c.Remark, c.Body, c.fields, c.unescaped = keep(f.Remark), keep(f.Body), make([]rawField, len(f.fields)), nil
	for i, field := range f.fields {
		c.fields[i] = rawField{keep(field.name), keep(field.value)}
	}
	return c
}

// Version returns the sender's, as a position in RocketMQ's list of releases.
func (f *Frame) Version() int32 { return f.version }

// IsResponse tells a response from a request.
func (f *Frame) IsResponse() bool { return f.flag&flagResponse != 0 }

// Bytes returns a field's value, or nil. Of two with one name, the first counts.
func (f *Frame) Bytes(name string) []byte {
	for i := range f.fields {
		if string(f.fields[i].name) == name {
			return f.fields[i].value
		}
	}
	return nil
}

// Text returns a copy of a field's value, or "".
func (f *Frame) Text(name string) string { return string(f.Bytes(name)) }

// Bool reports whether a field is "true", or "1" as the C++ client writes that.
func (f *Frame) Bool(name string) bool {
	value := f.Bytes(name)
	return string(value) == "true" || string(value) == "1"
}

// Int returns a field that must be there, and be a number.
func (f *Frame) Int(name string) (int64, error) {
	value := f.Bytes(name)
	n, err := strconv.ParseInt(string(value), 10, 64)
	if err != nil {
		return 0, Malformed("the field %s is %.30q, which is not a number", name, value)
	}
	return n, nil
}

// IntOr is Int for a field that may be missing.
func (f *Frame) IntOr(name string, missing int64) (int64, error) {
	if len(f.Bytes(name)) == 0 {
		return missing, nil
	}
	return f.Int(name)
}

// Field is a field of a header to write.
type Field struct {
	name, text string
	number     int64
	numeric    bool
}

// Text returns a field that is a string.
func Text(name, value string) Field { return Field{name: name, text: value} }

// Int returns a field that is a number.
func Int(name string, value int64) Field { return Field{name: name, number: value, numeric: true} }

// Response is a reply to write. Its zero value is a plain success.
type Response struct {
	Status Status
	Remark string
	Fields []Field
	Body   []byte
	// Pooled says that Body is from rpc.GetBuffer, and is given away with the response.
	Pooled bool
}

// outgoing is a frame to write, but for its fields and body.
type outgoing struct {
	encoding           Encoding
	code, opaque, flag int32
}

func (o outgoing) append(dst []byte, remark string, fields []Field, body []byte) []byte {
	return append(o.appendHeader(dst, remark, fields, len(body)), body...)
}

// appendHeader appends all of a frame but its body.
func (o outgoing) appendHeader(dst []byte, remark string, fields []Field, bodySize int) []byte {
	start := len(dst)
	dst = append(dst, make([]byte, prefixSize)...)
	if o.encoding == Binary {
		dst = o.appendBinary(dst, remark, fields)
	} else {
		dst = o.appendJSON(dst, remark, fields)
	}
	be.PutUint32(dst[start+4:], uint32(o.encoding)<<24|uint32(len(dst)-start-prefixSize))
	be.PutUint32(dst[start:], uint32(len(dst)-start-4+bodySize))
	return dst
}

// AppendRequest appends a request that expects a reply. The binary encoding holds codes up to 32,767.
func AppendRequest(dst []byte, encoding Encoding, code RequestCode, opaque int32, fields []Field, body []byte) []byte {
	return outgoing{encoding: encoding, code: int32(code), opaque: opaque}.append(dst, "", fields, body)
}
