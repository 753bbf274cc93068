package filter

import (
	"bytes"

	"github.com/perigeemq/perigee/proto/batch"
)

// The headers in which a message from one of RocketMQ's producers keeps its keys.
const (
	UniqueKeyHeader       = "UNIQ_KEY"
	GoShardingKeyHeader   = "SHARDING_KEY"
	JavaShardingKeyHeader = "__SHARDINGKEY"
	// AllKeysHeader has KEYS as it was sent, if the look-up keys cannot hold it.
	AllKeysHeader = "perigee.rocketmq_keys"
)

// Keys is those of a message as RocketMQ's consumers are shown them. It is here so that a filter sees the same.
type Keys struct {
	// Unique is the id that the producer gave the message, or nil.
	Unique []byte
	// OtherHeaders is set if the message has any header but the one that gave Unique.
	OtherHeaders bool

	all []byte
	// sharded means that the key is a sharding key, which is shown apart.
	sharded bool
}

// KeysOf takes a message that was read with its headers.
func KeysOf(m *batch.View) (k Keys) {
	for name, value := range m.Headers() {
		if string(name) == UniqueKeyHeader && k.Unique == nil {
			k.Unique = value
			continue
		}
		k.OtherHeaders = true
		switch string(name) {
		case AllKeysHeader:
			k.all = value
		case GoShardingKeyHeader, JavaShardingKeyHeader:
			k.sharded = k.sharded || bytes.Equal(value, m.Key)
		}
	}
	return k
}

// Append appends the property KEYS, which may be empty: a native producer's key and the look-up keys, between spaces.
func (k *Keys) Append(dst []byte, m *batch.View) []byte {
	if k.all != nil {
		return append(dst, k.all...)
	}
	start := len(dst)
	k.Each(m, func(key []byte) {
		if len(dst) > start {
			dst = append(dst, ' ')
		}
		dst = append(dst, key...)
	})
	return dst
}

// Each visits a native producer's key, and the look-up keys but the unique one.
func (k *Keys) Each(m *batch.View, visit func(key []byte)) {
	if !k.sharded && len(m.Key) > 0 {
		visit(m.Key)
	}
	for key := range m.LookupKeys() {
		if !bytes.Equal(key, k.Unique) {
			visit(key)
		}
	}
}

// shownKeys is KEYS for RocketMQ's consumers.
func shownKeys(m *batch.View) ([]byte, bool) {
	keys := KeysOf(m)
	text := keys.Append(nil, m)
	return text, len(text) > 0
}

// nativeKeys is KEYS for native consumers: the key, which a message from RocketMQ's producers seldom has.
func nativeKeys(m *batch.View) ([]byte, bool) {
	if len(m.Key) > 0 || !m.HasLookupKeys() || KeysOf(m).Unique == nil {
		return m.Key, len(m.Key) > 0
	}
	return shownKeys(m)
}
