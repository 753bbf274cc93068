package batch

import "github.com/perigeemq/perigee/proto/errcode"

// Validate checks all of a batch: checksum, limits, structure, and that it decompresses to the size it
// claims. Every reader can read a batch that passes. Errors are MalformedBatch or TooLarge.
func Validate(data []byte, maxBody int) (Batch, error) {
	b, err := Parse(data)
	if err != nil {
		return Batch{}, err
	}
	limit := maxBody + Slack
	if size := len(data) - len(b.payload) + b.rawSize; size > limit || len(data) > limit {
		return Batch{}, errcode.New(errcode.TooLarge, "a batch of %d bytes, %d decompressed, is over the limit of %d (the broker's max_body setting and 1 MiB)",
			len(data), size, limit)
	}
	plain := b
	if b.Codec != None {
		buf := getScratch(b.rawSize)
		defer scratch.Put(buf)
		if plain, err = b.Decompress(*buf); err != nil {
			return Batch{}, err
		}
	}
	r := plain.Directory()
	if b.flags&flagHeaders != 0 {
		r.payload = plain.payload
	}
	for r.skipShort(maxBody); r.Next(); r.skipShort(maxBody) {
		if r.bodySize > maxBody {
			return Batch{}, errBodySize(r.bodySize, maxBody)
		}
		if r.headersSize > MaxHeaders {
			return Batch{}, errOver("header block", r.headersSize, MaxHeaders)
		}
		for f := (fields{rest: r.headers}); len(f.rest) > 0; {
			f.filled(MaxHeaders)
			if f.sized(MaxHeaders); f.bad {
				return Batch{}, malformed("the headers of message %d are cut short, or one has no name", r.Index)
			}
		}
	}
	switch {
	case r.Err() != nil:
		return Batch{}, r.Err()
	case r.payloadLeft > 0 || len(r.directory.rest) > 0:
		return Batch{}, malformed("%d bytes belong to no message", r.payloadLeft+len(r.directory.rest))
	case r.flags != b.flags:
		return Batch{}, malformed("flags %#x, where its messages imply %#x", b.flags, r.flags)
	}
	return b, nil
}
