package batch

import (
	"encoding/binary"
	"iter"
)

// View is a message inside a batch. Its slices alias the batch or its decompressed payload, and have no
// spare capacity.
type View struct {
	Key, Tag []byte
	// Time is in Unix milliseconds.
	Time int64
	// Body is nil when only the directory is read.
	Body []byte

	lookupKeys  []byte
	headers     []byte
	bodySize    int
	headersSize int
}

// Size returns about how many bytes the message has in a batch that is not compressed.
func (v *View) Size() int {
	return len(v.Key) + len(v.Tag) + len(v.lookupKeys) + len(v.headers) + len(v.Body)
}

// LookupKeys yields the message's look-up keys.
func (v *View) LookupKeys() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for f := (fields{rest: v.lookupKeys}); len(f.rest) > 0; {
			if !yield(f.sized(MaxKey)) {
				return
			}
		}
	}
}

// Headers yields the names and values of the message's headers, in the order given.
func (v *View) Headers() iter.Seq2[[]byte, []byte] {
	return func(yield func(name, value []byte) bool) {
		for f := (fields{rest: v.headers}); len(f.rest) > 0; {
			if !yield(f.sized(MaxHeaders), f.sized(MaxHeaders)) {
				return
			}
		}
	}
}

// HasLookupKeys reports whether LookupKeys would yield anything.
func (v *View) HasLookupKeys() bool { return len(v.lookupKeys) > 0 }

// HasHeaders reports whether Headers would yield anything.
func (v *View) HasHeaders() bool { return len(v.headers) > 0 }

// Message returns the message in the form that a Builder takes. Only its Body aliases the batch.
func (v *View) Message() Message {
	m := Message{Key: string(v.Key), Tag: string(v.Tag), Time: v.Time, Body: v.Body}
	for key := range v.LookupKeys() {
		m.LookupKeys = append(m.LookupKeys, string(key))
	}
	for name, value := range v.Headers() {
		m.Headers = append(m.Headers, Header{string(name), string(value)})
	}
	return m
}

// Reader steps through the messages of a batch.
//
//	for r.Next() { use(&r.View) }
//	if err := r.Err(); err != nil { ... }
type Reader struct {
	// View is the current message.
	View
	// Index is its place in the batch, from zero.
	Index int

	directory   fields
	payload     []byte // nil when only the directory is read
	payloadLeft int
	count       int
	time        int64
	flags       byte // as the messages so far imply
}

// Directory returns a reader of keys, tags and times only. It never decompresses.
func (b *Batch) Directory() Reader {
	return Reader{Index: -1, directory: fields{rest: b.directory}, payloadLeft: b.rawSize, count: b.Count, time: b.Time}
}

// Messages returns a reader of whole messages. A compressed payload is decompressed into new memory.
func (b *Batch) Messages() (Reader, error) {
	plain, err := b.Decompress(nil)
	if err != nil {
		return Reader{}, err
	}
	r := plain.Directory()
	r.payload = plain.payload
	return r, nil
}

// Next moves to the next message. It returns false at the end, and at an entry that is malformed.
func (r *Reader) Next() bool {
	d := &r.directory
	if r.Index+1 == r.count || d.bad {
		return false
	}
	r.Index++
	v := &r.View
	// Field by field: a View built aside and copied costs as much as the rest of this function.
	v.Time, v.headersSize = r.time, 0
	v.Key, v.Tag, v.lookupKeys = nil, nil, nil
	if e := shortEntryAt(d.rest); e.end > 0 {
		if e.keyAt < e.end {
			v.Key, r.flags = d.rest[e.keyAt:e.end:e.end], r.flags|flagKeyed
		}
		v.bodySize, d.rest = e.bodySize, d.rest[e.end:]
		v.Time += int64(e.late>>1 ^ -(e.late & 1))
	} else {
		has := d.number(hasUnknown - 1)
		v.bodySize = d.number(r.payloadLeft)
		r.optionalFields(has)
	}
	if r.payloadLeft -= v.headersSize + v.bodySize; r.payloadLeft < 0 || d.bad {
		d.fail()
		return false
	}
	if r.payload != nil {
		end := v.headersSize + v.bodySize
		v.headers, v.Body, r.payload = r.payload[:v.headersSize], r.payload[v.headersSize:end:end], r.payload[end:]
	}
	return true
}

func (r *Reader) optionalFields(has int) {
	d, v := &r.directory, &r.View
	if has&hasHeaders != 0 {
		v.headersSize = d.number(MaxHeaders + SystemHeaders)
		r.flags |= flagHeaders
	}
	if has&hasTime != 0 {
		v.Time += d.signed()
	}
	if has&hasKey != 0 {
		v.Key = d.filled(MaxKey)
		r.flags |= flagKeyed
	}
	if has&hasTag != 0 {
		v.Tag = d.filled(MaxTag)
	}
	if has&hasLookupKeys != 0 {
		count := d.number(MaxLookupKeys)
		keys := d.rest
		for range count {
			d.filled(MaxKey)
		}
		v.lookupKeys = keys[:len(keys)-len(d.rest)]
		r.flags |= flagLookedUp
	}
}

// Err returns why Next stopped early, or nil.
func (r *Reader) Err() error {
	if r.directory.bad {
		return malformed("the entry of message %d is cut short, or a size in it is out of bounds", r.Index)
	}
	return nil
}

// fields reads varints and sized strings. After a fault it is empty, and reads give zero values.
type fields struct {
	rest []byte
	bad  bool
}

func (f *fields) fail() { f.rest, f.bad = nil, true }

func (f *fields) number(limit int) int {
	value, n := binary.Uvarint(f.rest)
	if n <= 0 || value > uint64(limit) {
		f.fail()
		return 0
	}
	f.rest = f.rest[n:]
	return int(value)
}

func (f *fields) signed() int64 {
	value, n := binary.Varint(f.rest)
	if n <= 0 {
		f.fail()
		return 0
	}
	f.rest = f.rest[n:]
	return value
}

func (f *fields) sized(limit int) []byte {
	if rest := f.rest; len(rest) > 0 && int(rest[0]) < min(0x80, len(rest), limit) { // most have a size of one byte
		end := 1 + int(rest[0])
		f.rest = rest[end:]
		return rest[1:end:end]
	}
	n := f.number(limit)
	if n > len(f.rest) {
		f.fail()
		return nil
	}
	value := f.rest[:n:n]
	f.rest = f.rest[n:]
	return value
}

// filled reads a sized string that may not be empty.
func (f *fields) filled(limit int) []byte {
	value := f.sized(limit)
	if len(value) == 0 {
		f.fail()
	}
	return value
}
