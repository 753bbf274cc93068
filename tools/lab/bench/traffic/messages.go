package traffic

import (
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"sync"
	"unsafe"
)

const (
	// period is a prime, so that bodies of any size start at different places until this many were sent.
	period = 4_194_301
	// MaxSize is the largest body.
	MaxSize = 4096
	keySize = 12
	// keysAtOnce is how many keys share an allocation.
	keysAtOnce = 1024
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Noise returns the random bytes that bodies are cut from. Nothing may change them.
var Noise = sync.OnceValue(func() []byte {
	noise := make([]byte, period+MaxSize)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // never fails
	return noise
})

// Body returns the body of message number i. It stays valid, so a client need not copy it.
func Body(i int64, size int) []byte { return cut(Noise(), i, size) }

func cut(noise []byte, i int64, size int) []byte {
	start := int(uint64(i) * uint64(size) % period)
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

// Check returns an error unless got is the tally of exactly the job's messages.
func (j Job) Check(got Tally) error {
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
	return nil
}
