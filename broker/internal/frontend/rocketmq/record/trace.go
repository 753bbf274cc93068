package record

import (
	"bytes"
	"maps"
	"slices"
	"strings"
)

// TraceProducers begins the producer group with which clients send their trace records.
const TraceProducers = "_INNER_TRACE_PRODUCER"

// SplitTrace returns the body of a batch send that stands for a trace message, or nil if that can be stored as it is.
//
// A client gathers trace records into one message, with every id and key that they mention as its KEYS. Those are how a
// trace is found, and only MaxKeys of a message can be looked up. So the records are dealt into several, in order.
// A record ends in valueEnd, and its fields in nameEnd.
func SplitTrace(sent *Sent) (items []byte) {
	if len(sent.Properties) > MaxProperties {
		return nil
	}
	isKey := make(map[string]bool)
	for name, value := range sentProperties(sent.Properties) {
		if name == Keys {
			for key := range strings.FieldsSeq(value) {
				isKey[key] = true
			}
		}
	}
	if len(isKey) <= MaxKeys {
		return nil
	}
	var (
		part       = make(map[string]bool) // the keys of the records from start to end
		start, end int
	)
	for traced := range bytes.SplitAfterSeq(sent.Body, []byte{valueEnd}) {
		own, more := keysIn(traced, isKey), 0
		for key := range own {
			if !part[key] {
				more++
			}
		}
		if more > 0 && len(part) > 0 && len(part)+more > MaxKeys {
			items, start = appendItem(items, sent.Body[start:end], part), end
			clear(part)
		}
		maps.Copy(part, own)
		end += len(traced)
	}
	if start == 0 {
		return nil
	}
	return appendItem(items, sent.Body[start:], part)
}

// keysIn returns those that a record mentions.
func keysIn(traced []byte, isKey map[string]bool) (keys map[string]bool) {
	for word := range bytes.FieldsFuncSeq(traced, func(r rune) bool { return r == nameEnd || r == valueEnd || r == ' ' }) {
		if isKey[string(word)] {
			if keys == nil {
				keys = make(map[string]bool)
			}
			keys[string(word)] = true
		}
	}
	return keys
}

// appendItem writes what NextItem reads.
func appendItem(items, body []byte, keys map[string]bool) []byte {
	start, properties := len(items), Keys+string(rune(nameEnd))+strings.Join(slices.Sorted(maps.Keys(keys)), " ")
	items = append(be.AppendUint32(append(items, make([]byte, 16)...), uint32(len(body))), body...)
	items = append(be.AppendUint16(items, uint16(len(properties))), properties...)
	be.PutUint32(items[start:], uint32(len(items)-start))
	return items
}
