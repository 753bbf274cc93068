package batch

import (
	"fmt"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// Codec is how a batch's headers and bodies are compressed.
type Codec uint8

// The codecs.
const (
	None Codec = iota
	LZ4
	Zstd
)

var codecNames = []string{None: "none", LZ4: "lz4", Zstd: "zstd"}

func (c Codec) String() string {
	if c > Zstd {
		return fmt.Sprintf("codec %d", uint8(c))
	}
	return codecNames[c]
}

// UnmarshalText reads what String wrote.
func (c *Codec) UnmarshalText(text []byte) error {
	i := slices.Index(codecNames, string(text))
	if i < 0 {
		return fmt.Errorf("unknown compression %.20q; use none, lz4 or zstd", text)
	}
	*c = Codec(i)
	return nil
}

// The zstd constructors fail only for bad options, and start no goroutine without a stream.
var (
	zstdEncoder = sync.OnceValue(func() *zstd.Encoder {
		encoder, _ := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false))
		return encoder
	})
	zstdDecoder = sync.OnceValue(func() *zstd.Decoder {
		decoder, _ := zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true), zstd.WithDecoderMaxMemory(16<<20))
		return decoder
	})
)

var scratch = sync.Pool{New: func() any { return new([]byte) }}

func getScratch(size int) *[]byte {
	buf := scratch.Get().(*[]byte)
	*buf = slices.Grow((*buf)[:0], size)
	return buf
}

// compressInPlace compresses payload to its own front if that shrinks it, and says what it did.
func compressInPlace(payload []byte, codec Codec) (size int, used Codec) {
	if codec == None || len(payload) == 0 {
		return len(payload), None
	}
	buf := getScratch(lz4.CompressBlockBound(len(payload)))
	defer scratch.Put(buf)
	var packed []byte
	switch codec {
	case LZ4:
		if n, err := lz4.CompressBlock(payload, (*buf)[:cap(*buf)], nil); err == nil {
			packed = (*buf)[:n]
		}
	case Zstd:
		packed = zstdEncoder().EncodeAll(payload, *buf)
	}
	if len(packed) == 0 || len(packed) >= len(payload) {
		return len(payload), None
	}
	return copy(payload, packed), codec
}

// Decompress returns the batch with its payload decompressed: into buf if that has room for RawSize
// bytes, else into new memory. It never produces more than RawSize bytes.
func (b *Batch) Decompress(buf []byte) (Batch, error) {
	plain := *b
	if b.Codec == None {
		return plain, nil
	}
	if buf == nil || cap(buf) < b.rawSize {
		buf = make([]byte, b.rawSize)
	}
	buf = buf[:b.rawSize:b.rawSize]
	var n int
	var err error
	if b.Codec == LZ4 {
		n, err = lz4.UncompressBlock(b.payload, buf)
	} else {
		buf, err = zstdDecoder().DecodeAll(b.payload, buf[:0])
		n = len(buf)
	}
	if err != nil {
		return Batch{}, malformed("its payload does not decompress to the %d bytes it claims: %v", b.rawSize, err)
	}
	if n != b.rawSize {
		return Batch{}, malformed("its payload decompresses to %d bytes and claims %d", n, b.rawSize)
	}
	plain.Codec, plain.payload = None, buf
	return plain, nil
}
