package batch

import (
	"encoding/binary"
	"hash/crc32"

	"github.com/perigeemq/perigee/proto/errcode"
)

// Header is a name and a value that travel with a message.
type Header struct{ Name, Value string }

// Message is a message to encode. An empty key or tag means none.
type Message struct {
	Key        string
	LookupKeys []string
	Tag        string
	Headers    []Header
	// Time is in Unix milliseconds. Zero means the batch's.
	Time int64
	Body []byte
}

// Check returns an error if m is over a limit, and otherwise an upper bound on what it adds to a batch.
func (m *Message) Check(maxBody int) (size int, err error) {
	const entryBound = 1 + 4 + 3 + binary.MaxVarintLen64 + 2 + 2 + 1
	switch {
	case len(m.Body) > maxBody:
		return 0, errBodySize(len(m.Body), maxBody)
	case len(m.Key) > MaxKey:
		return 0, errOver("key", len(m.Key), MaxKey)
	case len(m.Tag) > MaxTag:
		return 0, errOver("tag", len(m.Tag), MaxTag)
	case len(m.LookupKeys) > MaxLookupKeys:
		return 0, errcode.New(errcode.TooLarge, "the message has %d look-up keys; the limit is %d", len(m.LookupKeys), MaxLookupKeys)
	}
	size = entryBound + len(m.Body) + len(m.Key) + len(m.Tag)
	for _, key := range m.LookupKeys {
		if key == "" {
			return 0, errcode.New(errcode.InvalidArgument, "a look-up key is empty")
		}
		if len(key) > MaxKey {
			return 0, errOver("look-up key", len(key), MaxKey)
		}
		size += 2 + len(key)
	}
	headers := 0
	for _, h := range m.Headers {
		if h.Name == "" {
			return 0, errcode.New(errcode.InvalidArgument, "a header's name is empty")
		}
		headers += 6 + len(h.Name) + len(h.Value)
	}
	if headers > MaxHeaders {
		return 0, errOver("header block", headers, MaxHeaders)
	}
	return size + headers, nil
}

func errOver(what string, size, limit int) error {
	return errcode.New(errcode.TooLarge, "a %s of %d bytes is over the limit of %d", what, size, limit)
}

func errBodySize(size, limit int) error {
	return errcode.New(errcode.TooLarge, "a body of %d bytes is over the limit of %d (the broker's max_body setting)", size, limit)
}

// Builder encodes one batch after another, and keeps its buffers between them. Call Reset first.
type Builder struct {
	buf       []byte // what Reset was given, then the header and the payload so far
	start     int    // of the header in buf
	directory []byte
	count     int
	time      int64
	flags     byte
}

// NewBuilder returns a Builder that keeps its directory in room for as long as that fits.
func NewBuilder(room []byte) Builder { return Builder{directory: room} }

// Reset begins a batch that Finish will return appended to dst. Time is in Unix milliseconds.
func (b *Builder) Reset(dst []byte, time int64) {
	var header [headerSize]byte
	*b = Builder{buf: append(dst, header[:]...), start: len(dst), directory: b.directory[:0], time: time}
}

// Count returns how many messages the batch holds. The caller keeps it within MaxMessages.
func (b *Builder) Count() int { return b.count }

// Size returns the size of the batch if it were finished now, uncompressed.
func (b *Builder) Size() int { return len(b.buf) - b.start + len(b.directory) + checksumSize }

// Add copies m, which must have passed Check, into the batch.
func (b *Builder) Add(m *Message) {
	headers := len(b.buf)
	for _, h := range m.Headers {
		b.buf = appendSized(appendSized(b.buf, h.Name), h.Value)
	}
	headers = len(b.buf) - headers
	b.buf = append(b.buf, m.Body...)

	entry := len(b.directory)
	d := binary.AppendUvarint(append(b.directory, 0), uint64(len(m.Body)))
	var has byte
	if headers > 0 {
		has, b.flags = has|hasHeaders, b.flags|flagHeaders
		d = binary.AppendUvarint(d, uint64(headers))
	}
	if m.Time != 0 && m.Time != b.time {
		has |= hasTime
		d = binary.AppendVarint(d, m.Time-b.time)
	}
	if m.Key != "" {
		has, b.flags = has|hasKey, b.flags|flagKeyed
		d = appendSized(d, m.Key)
	}
	if m.Tag != "" {
		has |= hasTag
		d = appendSized(d, m.Tag)
	}
	if len(m.LookupKeys) > 0 {
		has, b.flags = has|hasLookupKeys, b.flags|flagLookedUp
		d = append(d, byte(len(m.LookupKeys)))
		for _, key := range m.LookupKeys {
			d = appendSized(d, key)
		}
	}
	d[entry] = has
	b.directory = d
	b.count++
}

func appendSized(dst []byte, s string) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(s))), s...)
}

// Finish returns the dst given to Reset with the batch appended, and lets go of it. The batch must hold a
// message. It stays uncompressed if codec would not shrink it.
func (b *Builder) Finish(codec Codec) []byte {
	buf, payloadAt := b.buf, b.start+headerSize
	b.buf = nil
	raw := len(buf) - payloadAt
	stored, codec := compressInPlace(buf[payloadAt:], codec)
	buf = append(buf[:payloadAt+stored], b.directory...)

	header := buf[b.start:]
	header[0], header[1], header[2], header[3] = magic, version, byte(codec), b.flags
	le.PutUint32(header[4:], uint32(b.count))
	le.PutUint64(header[8:], uint64(b.time))
	le.PutUint32(header[16:], uint32(stored))
	le.PutUint32(header[20:], uint32(raw))
	return le.AppendUint32(buf, crc32.Checksum(header, castagnoli))
}
