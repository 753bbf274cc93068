package traffic

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"sync"
	"unsafe"
)

const (
	// period is the words of the noise at which a body may start. It is a prime, so that bodies of any size start
	// at different ones until this many were sent.
	period   = 1_048_573
	wordSize = 4
	// The product of these is 1 in 32 bits.
	mix, unmix = 0x9e3779b1, 0x0e8b2f51
	// MaxSize is the largest body.
	MaxSize = 4096
	keySize = 12
	// keysAtOnce is how many keys share an allocation.
	keysAtOnce = 1024
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Noise returns the bytes that bodies are cut from. Nothing may change them. They do not compress, yet each word
// tells its place.
var Noise = sync.OnceValue(func() []byte {
	var noise []byte
	for place := range uint32(period + MaxSize/wordSize) {
		word := place * mix
		noise = binary.LittleEndian.AppendUint32(noise, word^word>>16)
	}
	return noise
})

func placeOf(word uint32) uint32 { return (word ^ word>>16) * unmix }

func words(size int) int { return (size + wordSize - 1) / wordSize }

// Body returns the body of message number i. It stays valid, so a client need not copy it.
func Body(i int64, size int) []byte { return cut(Noise(), i, size) }

func cut(noise []byte, i int64, size int) []byte {
	start := int(uint64(i)*uint64(words(size))%period) * wordSize
	return noise[start : start+size : start+size]
}

// AppendKey appends the key of message number i: twelve hexadecimal digits.
func AppendKey(to []byte, i int64) []byte {
	for shift := 4 * (keySize - 1); shift >= 0; shift -= 4 {
		to = append(to, "0123456789abcdef"[i>>shift&15])
	}
	return to
}

// AsString spares a client that takes keys as strings a copy that would be the benchmark's, and not its own.
// Nobody changes a key.
func AsString(key []byte) string { return unsafe.String(unsafe.SliceData(key), len(key)) }

// AsBytes is the reverse of AsString.
func AsBytes(key string) []byte { return unsafe.Slice(unsafe.StringData(key), len(key)) }

// keyMaker makes keys that stay valid and unchanged.
type keyMaker struct{ free []byte }

func (k *keyMaker) key(i int64) []byte {
	if cap(k.free) == 0 {
		k.free = make([]byte, 0, keySize*keysAtOnce)
	}
	key := AppendKey(k.free, i)
	k.free = key[keySize:]
	return key[:keySize:keySize]
}

// Tally sums up messages in any order: the low half counts them, and the high half adds up the CRC-32C of
// each one's body and key. Tallies add.
type Tally uint64

// TallyOf returns the tally of one message.
func TallyOf(key, body []byte) Tally {
	sum := crc32.Checksum(body, castagnoli)
	if len(key) > 0 {
		sum = crc32.Update(sum, castagnoli, key)
	}
	return Tally(sum)<<32 | 1
}

// Count is the number of messages.
func (t Tally) Count() int64 { return int64(uint32(t)) }

// Check returns an error unless exactly the job's messages were read, and each queue's in order.
func (j Job) Check(read Outcome) error {
	got := read.Tally
	if got.Count() != j.Messages {
		return fmt.Errorf("read back %d of %d messages", got.Count(), j.Messages)
	}
	var want Tally
	var key []byte
	for i := j.First; i < j.First+j.Messages; i++ {
		if j.Keyed {
			key = AppendKey(key[:0], i)
		}
		want += TallyOf(key, Body(i, j.Size))
	}
	if got != want {
		return fmt.Errorf("the %d messages read back are not those sent: some are changed, or repeat in place of others", j.Messages)
	}
	if read.Disordered > 0 {
		return fmt.Errorf("%d of %d queues gave their messages in another order than they were sent in", read.Disordered, j.Topic.Queues)
	}
	return nil
}
