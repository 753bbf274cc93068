package record

import (
	"bytes"
	"io"
	"sync"

	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/perigeemq/perigee/proto/errcode"
)

// The codecs of a sysFlag. Clients that name none use zlib.
const (
	codecUnnamed = iota
	codecLZ4
	codecZstd
	codecZlib
)

// maxWindow is enough for any body, and bounds what a zstd frame can make the decoder allocate.
const maxWindow = 16 << 20

// Inflater decompresses bodies, so that every consumer can read them, and keeps its memory between them.
// Its zero value is ready.
type Inflater struct {
	source bytes.Reader
	plain  bytes.Buffer
	zlib   io.ReadCloser
	lz4    *lz4.Reader
	zstd   *zstd.Decoder
}

var inflaters = sync.Pool{New: func() any { return new(Inflater) }}

// Compressed reports whether a send's sysFlag says that its body is.
func Compressed(sysFlag int64) bool { return sysFlag&sysCompressed != 0 }

// GetInflater returns one that the caller must Release.
func GetInflater() *Inflater { return inflaters.Get().(*Inflater) }

// Release ends the life of what Inflate returned.
func (f *Inflater) Release() {
	f.source.Reset(nil)
	inflaters.Put(f)
}

// Inflate returns a body decompressed, or an error if that is more than limit bytes.
func (f *Inflater) Inflate(sysFlag int64, body []byte, limit int) ([]byte, error) {
	f.source.Reset(body)
	f.plain.Reset()
	r, err := f.open(sysFlag >> sysCodecShift & 7)
	if err == nil {
		_, err = f.plain.ReadFrom(io.LimitReader(r, int64(limit)+1))
	}
	switch {
	case err != nil:
		return nil, illegal("the body does not decompress: %v", err)
	case f.plain.Len() > limit:
		return nil, errcode.New(errcode.TooLarge, "the body decompresses to more than the limit of %d bytes (the broker's max_body setting)", limit)
	}
	return f.plain.Bytes(), nil
}

func (f *Inflater) open(codec int64) (_ io.Reader, err error) {
	switch codec {
	case codecUnnamed, codecZlib:
		if f.zlib != nil {
			return f.zlib, f.zlib.(zlib.Resetter).Reset(&f.source, nil)
		}
		r, err := zlib.NewReader(&f.source)
		if err == nil {
			f.zlib = r
		}
		return r, err
	case codecLZ4:
		if f.lz4 == nil {
			f.lz4 = lz4.NewReader(nil)
		}
		f.lz4.Reset(&f.source)
		return f.lz4, nil
	case codecZstd:
		if f.zstd == nil {
			// With a concurrency of one it starts no goroutine, and so needs no Close.
			if f.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxWindow)); err != nil {
				return nil, err
			}
		}
		return f.zstd, f.zstd.Reset(&f.source)
	}
	return nil, illegal("codec %d is unknown", codec)
}
