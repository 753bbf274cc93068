package keyindex

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"
	"sync"

	"github.com/cespare/xxhash/v2"

	"github.com/perigeemq/perigee/storelib/internal/codec"
	"github.com/perigeemq/perigee/storelib/internal/consumequeue"
)

const (
	magic = "PGIX"
	// Headers and filter lines are one block each, and a stretch is padded to whole blocks.
	blockSize    = 64
	wordsPerLine = 7
	keysPerLine  = 4 * wordsPerLine // 16 bits a key: about 1 look-up in 200 passes the filter wrongly
	// itemBound is the most that a batch takes in a directory, beside its fingerprints.
	itemBound = 8 * binary.MaxVarintLen64
)

var le = binary.LittleEndian

// Item is a batch and the serial of its queue.
type Item struct {
	Serial uint64
	consumequeue.Entry
}

func (it Item) endOrdinal() uint64 { return it.Ordinal + uint64(it.Count) }

// Key is a key's hash mixed with its topic's seed.
type Key uint64

// Seed returns what NewKey needs to know of a topic.
func Seed(topic string) uint64 { return xxhash.Sum64String(topic) }

// NewKey mixes well enough that the caller's hashes need not be uniform.
func NewKey(seed, hash uint64) Key {
	high, low := bits.Mul64(hash^seed, 0x9E3779B97F4A7C15)
	return Key(high ^ low)
}

// word returns which of n words of a filter holds the key's bits.
func (k Key) word(n int) int { return int(uint64(k>>32) * uint64(n) >> 32) }

func (k Key) mask() uint64 {
	return 1<<(k&63) | 1<<(k>>6&63) | 1<<(k>>12&63) | 1<<(k>>18&63) | 1<<(k>>24&63)
}

func (k Key) fingerprint() uint16 { return uint16(k * 0xD6E8FEB86659FD93 >> 48) }

func wordOffset(word int) int { return word/wordsPerLine*blockSize + word%wordsPerLine*8 }

// Point is a place in the index. The zero Point is its beginning.
type Point struct {
	File   int64 // position of the file's first batch
	Length int64
}

func fileName(position int64) string { return fmt.Sprintf("%020d", position) }

// fileHeader chains the files, so that one Point is enough to tell whether any is missing or short.
type fileHeader struct {
	firstOrdinal uint64
	previous     Point
}

func (h fileHeader) encode() []byte {
	b := le.AppendUint64(nil, h.firstOrdinal)
	b = le.AppendUint64(b, uint64(h.previous.File))
	b = le.AppendUint64(b, uint64(h.previous.Length))
	return codec.Frame(magic, append(b, make([]byte, blockSize-codec.FrameOverhead-len(b))...))
}

func decodeFileHeader(b []byte) (fileHeader, error) {
	body, err := codec.Unframe(magic, b)
	if err != nil {
		return fileHeader{}, err
	}
	if len(body) != blockSize-codec.FrameOverhead {
		return fileHeader{}, codec.ErrCorrupt
	}
	return fileHeader{le.Uint64(body), Point{int64(le.Uint64(body[8:])), int64(le.Uint64(body[16:]))}}, nil
}

// stretch is consecutive batches in memory. Its slices are only appended to, so a copy is a snapshot.
type stretch struct {
	items   []Item
	keyEnds []int // for each item, where its keys end
	keys    []Key
}

func (s *stretch) keysOf(i int) []Key {
	if i == 0 {
		return s.keys[:s.keyEnds[0]]
	}
	return s.keys[s.keyEnds[i-1]:s.keyEnds[i]]
}

// sizeBound is at least what appendTo appends.
func (s *stretch) sizeBound() int {
	return 3*blockSize + int(FilterSize(len(s.keys))) + len(s.items)*itemBound + 2*len(s.keys)
}

// appendTo appends the stretch as it is on disk: header, filter and directory.
func (s *stretch) appendTo(b []byte) []byte {
	start, lines := len(b), linesFor(len(s.keys))
	b = AppendFilter(append(b, make([]byte, blockSize)...), s.keys, 0)

	directory := len(b)
	b = binary.AppendUvarint(b, uint64(len(s.items)))
	previous := new(Item)
	minTime, maxTime := s.items[0].Time, s.items[0].Time
	for i := range s.items {
		it := &s.items[i]
		b = appendItem(b, it, previous, s.keysOf(i))
		previous, minTime, maxTime = it, min(minTime, it.Time), max(maxTime, it.Time)
	}
	b = le.AppendUint32(b, 0)
	codec.Seal(b[directory:], 0)

	header := b[start : start+blockSize]
	for i, v := range [...]uint64{s.items[0].Ordinal, previous.endOrdinal(), uint64(minTime), uint64(maxTime)} {
		le.PutUint64(header[8*i:], v)
	}
	le.PutUint32(header[32:], uint32(lines))
	le.PutUint32(header[36:], uint32(len(b)-directory))
	codec.Seal(header, 0)
	return append(b, make([]byte, -(len(b)-start)&(blockSize-1))...)
}

// filterWords holds filters while they are built: whole words are quicker to update than lines of bytes.
var filterWords = sync.Pool{New: func() any { return new([]uint64) }}

func fillFilter(filter []byte, keys []Key, salt uint32) {
	lines := len(filter) / blockSize
	buffer := filterWords.Get().(*[]uint64)
	defer filterWords.Put(buffer)
	*buffer = append((*buffer)[:0], make([]uint64, lines*wordsPerLine)...)
	words := *buffer
	for _, k := range keys {
		words[k.word(len(words))] |= k.mask()
	}
	for i := range lines {
		line := filter[i*blockSize:][:blockSize]
		for j, word := range words[i*wordsPerLine:][:wordsPerLine] {
			le.PutUint64(line[8*j:], word)
		}
		codec.Seal(line, salt+uint32(i))
	}
}

func appendItem(b []byte, it, previous *Item, keys []Key) []byte {
	n := len(b)
	b = slices.Grow(b, itemBound+2*len(keys))
	b = b[:cap(b)]
	n += binary.PutUvarint(b[n:], it.Serial)
	n += binary.PutUvarint(b[n:], it.Offset)
	n += binary.PutUvarint(b[n:], uint64(it.Size))
	n += binary.PutUvarint(b[n:], uint64(it.Count))
	n += binary.PutUvarint(b[n:], it.Term)
	n += binary.PutVarint(b[n:], it.Position-previous.Position)
	n += binary.PutVarint(b[n:], it.Time-previous.Time)
	n += binary.PutUvarint(b[n:], uint64(len(keys)))
	out := b[n:][:2*len(keys)]
	for i, k := range keys {
		le.PutUint16(out[2*i:2*i+2], k.fingerprint())
	}
	return b[:n+len(out)]
}

// block is a stretch on disk whose header has been checked. Its slices alias the file.
type block struct {
	firstOrdinal, endOrdinal uint64
	minTime, maxTime         int64
	filter, directory        []byte
	size                     int64
}

func decodeBlock(b []byte) (block, error) {
	if len(b) < blockSize || !codec.Sealed(b[:blockSize], 0) {
		return block{}, codec.ErrCorrupt
	}
	directory := blockSize * (1 + int64(le.Uint32(b[32:])))
	end := directory + int64(le.Uint32(b[36:]))
	size := (end + blockSize - 1) / blockSize * blockSize
	if size > int64(len(b)) {
		return block{}, codec.ErrCorrupt
	}
	return block{
		firstOrdinal: le.Uint64(b), endOrdinal: le.Uint64(b[8:]),
		minTime: int64(le.Uint64(b[16:])), maxTime: int64(le.Uint64(b[24:])),
		filter: b[blockSize:directory], directory: b[directory:end], size: size,
	}, nil
}

func (b block) lines() int { return len(b.filter) / blockSize }

func (b block) lineIsWhole(line int) bool {
	return codec.Sealed(b.filter[line*blockSize:][:blockSize], uint32(line))
}

func (b block) wordOf(k Key) int { return k.word(b.lines() * wordsPerLine) }

// mayHold reads one line of the filter.
func (b block) mayHold(k Key) (bool, error) {
	if b.lines() == 0 {
		return false, nil
	}
	word := b.wordOf(k)
	if !b.lineIsWhole(word / wordsPerLine) {
		return false, codec.ErrCorrupt
	}
	return le.Uint64(b.filter[wordOffset(word):])&k.mask() == k.mask(), nil
}

// each calls fn with every item and the fingerprints of its keys.
func (b block) each(fn func(it Item, fingerprints []byte)) error {
	if !codec.Sealed(b.directory, 0) {
		return codec.ErrCorrupt
	}
	d := codec.NewDecoder(b.directory[:len(b.directory)-4])
	var it Item
	it.Ordinal = b.firstOrdinal
	for range d.Count(8) {
		it.Ordinal = it.endOrdinal()
		it.Serial, it.Offset = d.Uvarint(), d.Uvarint()
		it.Size, it.Count, it.Term = uint32(d.Uvarint()), uint32(d.Uvarint()), d.Uvarint()
		it.Position += d.Varint()
		it.Time += d.Varint()
		fn(it, d.Items(2))
	}
	if it.endOrdinal() != b.endOrdinal {
		return codec.ErrCorrupt
	}
	return d.Finish()
}
